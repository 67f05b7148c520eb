"""Every dialect's bodies, with all that it takes in them, against its vendor's own SDK types."""

import importlib

import pytest

from spectre import Data, File, Image, Message, Provider, Tool, ToolCall, ToolResult
from tests.support.explaining import explain
from tests.support.sdk_types import fits

PNG = Image(data=b"png", media_type="image/png", detail="low")
PDF = File(data=b"pdf", media_type="application/pdf", name="a.pdf")
WAV = File(data=b"wav", media_type="audio/wav")
CLIP = File(url="https://x.invalid/a.mp4", media_type="video/mp4")
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
SHARED = {
    "system": "Be brief.",
    "max_output_tokens": 9000,
    "tools": [Tool("f", "Does it.", SCHEMA, strict=True), Tool("g", parameters={})],
    "output_schema": SCHEMA,
    "cache_prefix": True,
    "safety_identifier": "u1",
}
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "seed": 1, "stop": "END"}
SERIAL = {"parallel_tool_calls": False, "service_tier": "auto"}
RESPONSES = "openai.types.responses.response_create_params:ResponseCreateParamsStreaming"
MESSAGES = "anthropic.types.message_create_params:MessageCreateParamsStreaming"


def history(*media):
    id = "functions.f:0"
    return [
        Message("user", ["Look", Data({"n": 1}), *media], name="pilot"),
        Message("assistant", []),
        Message("user", "Well?"),
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm."},
        Message("assistant", ToolCall(id, "f", {"n": 1})),
        Message("tool", ToolResult(id, [{"n": 2}, PNG])),
        Message("user", "So?"),
    ]


async def bodies(model, media, *providers, choices=("f", "auto", "required", "none"), **options):
    found_bodies = []
    for choice, effort in zip(choices, ("low", "none", "high", None), strict=False):
        asked = SHARED | {"tool_choice": choice, "reasoning_effort": effort} | options
        found = await explain(model, history(PNG, *media), *providers, **asked)
        assert found.error is None
        found_bodies.append(found.body)
    return found_bodies


def sdk_type(path):
    module, name = path.split(":")
    pytest.importorskip(module.partition(".")[0])
    return getattr(importlib.import_module(module), name)


@pytest.mark.parametrize(
    ("model", "media", "options", "path"),
    [
        (
            "openai/m",
            [PDF, WAV],
            SAMPLING | SERIAL | {"verbosity": "low"},
            "openai.types.chat.completion_create_params:CompletionCreateParamsStreaming",
        ),
        (
            "azure/m",
            [PDF, WAV],
            SERIAL | {"verbosity": "low", "max_tool_calls": 2, "temperature": 0.5},
            RESPONSES,
        ),
        ("openai/gpt-5.6", [PDF], SERIAL | {"reasoning_effort": "low"}, RESPONSES),
        *(
            (f"anthropic/claude-{name}", [PDF], SERIAL | {"stop": "END"}, MESSAGES)
            for name in ("sonnet-4-0", "haiku-4-5", "opus-5", "sonnet-5-5")
        ),
        *(
            (
                f"groq/{name}",
                [],
                SAMPLING | SERIAL,
                "groq.types.chat.completion_create_params:CompletionCreateParams",
            )
            for name in ("llama-3.3-70b-versatile", "openai/gpt-oss-20b")
        ),
    ],
)
async def test_body_fits_the_sdks_typed_dicts(model, media, options, path):
    kind = sdk_type(path)
    azure = Provider("azure", api="openai-responses", base_url="https://x.invalid")
    if "claude" in model:
        # Most cannot be made to call a tool while they reason, and Sonnet 5.5 never can.
        forced = "auto" if model.endswith("5-5") else "f"
        options = options | {"choices": ("auto", forced, "auto", "none")}
    for body in await bodies(model, media, azure, **options):
        if model.startswith("groq/"):
            # Groq's server takes this, though its SDK leaves it to `extra_body`.
            del body["stream_options"]
        assert fits(body, kind)
        assert not fits(body | {"tools": [{"nome": "f"}]}, kind)


def survives(value, dumped):
    """Whether a pydantic model kept all of a body. It may add defaults."""
    if isinstance(value, dict):
        return isinstance(dumped, dict) and all(
            survives(item, dumped.get(key)) for key, item in value.items()
        )
    if isinstance(value, list):
        return len(value) == len(dumped or ()) and all(map(survives, value, dumped or ()))
    return value == dumped


@pytest.mark.parametrize(
    ("model", "media", "path"),
    [
        ("mistral/m", [PDF, WAV], "mistralai.client.models:ChatCompletionStreamRequest"),
        (
            "openrouter/anthropic/claude-opus-5",
            [PDF, WAV, CLIP],
            "openrouter.components:ChatRequest",
        ),
    ],
)
async def test_body_survives_the_sdks_models(model, media, path):
    kind = sdk_type(path)
    for body in await bodies(model, media, **SAMPLING, **SERIAL):
        dumped = kind.model_validate(body).model_dump(by_alias=True, mode="json")
        assert survives(body, dumped), (body, dumped)
        assert not survives(body | {"unknown": 1}, dumped)


@pytest.mark.parametrize("name", ["gemini-2.5-flash", "gemini-3-flash"])
async def test_gemini_body_fits_the_sdks_models(name):
    types = pytest.importorskip("google.genai.types")
    for body in await bodies(f"gemini/{name}", [PDF, WAV, CLIP], **SAMPLING, service_tier="flex"):
        # These models refuse an unknown key, and warn of an unknown member of an enum.
        contents = [types.Content.model_validate(turn) for turn in body.pop("contents")]
        config = types.GenerateContentConfig.model_validate(body.pop("generationConfig") | body)
        assert (contents[0].parts[-2].file_data.mime_type, config.service_tier) == (
            "video/mp4",
            types.ServiceTier.FLEX,
        )


async def test_ollama_body_survives_the_sdks_models():
    types = pytest.importorskip("ollama._types")
    for body in await bodies("ollama/m", [], choices=("auto", "none"), **SAMPLING):
        # The server has these four fields, and its Python SDK does not.
        del body["truncate"], body["shift"]
        for turn in body["messages"]:
            turn.pop("tool_call_id", None)
            for call in turn.get("tool_calls", ()):
                del call["id"]
        turns = [
            types.Message(**turn | {"images": [{"value": one} for one in turn.get("images", ())]})
            for turn in body["messages"]
        ]
        typed = {"messages": turns, "options": types.Options(**body["options"])}
        assert survives(body, types.ChatRequest(**body | typed).model_dump())
