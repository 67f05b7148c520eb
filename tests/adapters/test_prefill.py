"""What each preset is sent after its answer was cut, when the model is declared with `prefill`."""

import json

import httpx
import pytest

import spectre
from spectre import Message, Model, Provider, Tool, ToolCall, ToolResult
from tests.adapters.test_sdk_types import MESSAGES, sdk_type, survives
from tests.support.chat import END, frame
from tests.support.sdk_types import fits

pytestmark = pytest.mark.mock_clock

CUT = "The sky is bl"
TURN = {"role": "assistant", "content": "The sky is"}
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


def events(*payloads):
    return "".join(f"data: {json.dumps(payload)}\n\n" for payload in payloads).encode()


def cut_reply(path):
    if path.endswith("/messages"):
        return events(
            {"type": "message_start", "message": {"id": "m"}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text"}},
            {
                "type": "content_block_delta",
                "index": 0,
                "delta": {"type": "text_delta", "text": CUT},
            },
        )
    if path.endswith("/responses"):
        place = {"item_id": "i", "output_index": 0, "content_index": 0}
        return events({"type": "response.output_text.delta", "delta": CUT, **place})
    if path.endswith("streamGenerateContent"):
        return events({"candidates": [{"content": {"parts": [{"text": CUT}]}}]})
    if path.endswith("/api/chat"):
        return json.dumps({"message": {"content": CUT}, "done": False}).encode() + b"\n"
    return frame(CUT)


async def converse(model, reply, prompt="Hi", settings=None, **options):
    """The outcome and the two requests of a call whose first answer is cut."""
    sent = []

    def handle(request):
        sent.append(request)
        content = reply if reply and len(sent) > 1 else cut_reply(request.url.path)
        return httpx.Response(200, stream=httpx.ByteStream(content))

    preset, _, name = model.partition("/")
    provider = Provider(preset, api_key="k", models=[Model(name, prefill=True)], **settings or {})
    retry = spectre.Retry(interrupted=True, max_attempts=2)
    async with (
        httpx.AsyncClient(transport=httpx.MockTransport(handle)) as client,
        spectre.open_runtime(providers=[provider], http_client=client, retry=retry) as runtime,
    ):
        try:
            return await runtime.instance().generate(prompt, model=model, **options), *sent
        except spectre.SpectreError as error:
            return error, *sent


async def bodies(model, **options):
    error, *sent = await converse(model, None, **options)
    assert error.code == "provider_truncated"
    return [json.loads(request.read()) for request in sent]


@pytest.mark.parametrize(
    ("preset", "on_turn", "on_body"),
    [
        ("deepseek", {"prefix": True}, {}),
        ("mistral", {"prefix": True}, {}),
        ("kimi", {"partial": True}, {}),
        ("vllm", {}, CONTINUE),
        ("llamacpp", {}, CONTINUE),
        ("sglang", {}, {"continue_final_message": True}),
        ("groq", {}, {}),
        ("openrouter", {}, {}),
        ("ollama", {}, {}),
    ],
)
async def test_last_turn_is_marked_as_its_server_wants(preset, on_turn, on_body):
    first, second = await bodies(f"{preset}/m")
    assert second == first | on_body | {"messages": [*first["messages"], TURN | on_turn]}
    assert not on_body.keys() & first.keys()


@pytest.mark.parametrize(
    ("model", "rest"), [("kimi/m", [" blue."]), ("mistral/m", ["The sky is", " blue."])]
)
async def test_answer_is_whole_whether_or_not_the_server_repeats_the_prefix(model, rest):
    reply = b"".join(map(frame, rest)) + frame(finish="stop", usage=(5, 2)) + END
    result, *_ = await converse(model, reply)
    assert result.text == "The sky is blue."


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/beta"])
async def test_deepseek_is_asked_at_its_beta_address(suffix):
    home = "https://api.deepseek.com"
    _, first, second = await converse("deepseek/m", None, settings={"base_url": home + suffix})
    assert first.url == f"{home}{suffix.rstrip('/')}/chat/completions"
    assert second.url == f"{home}/beta/chat/completions"


USED_A_TOOL = [
    Message("user", "Hi"),
    Message("assistant", ToolCall("c", "f", {})),
    Message("tool", ToolResult("c", "Done.")),
]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("openai/gpt-4o", {}),
        ("openai/gpt-5.6", {"tools": [Tool("f")]}),
        ("azure/m", {"settings": {"base_url": "https://x.invalid"}}),
        ("deepseek/m", {"tools": [Tool("f")]}),
        ("deepseek/m", {"prompt": USED_A_TOOL}),
        ("anthropic/claude-opus-4-6", {}),
        ("anthropic/claude-sonnet-5", {}),
        ("anthropic/claude-haiku-4-5", {"reasoning_effort": "low"}),
        ("gemini/gemini-3.5-flash-lite", {}),
        ("gemini/gemini-3.6-flash", {}),
    ],
)
async def test_step_starts_again_where_the_server_has_no_way(model, options):
    first, second = await bodies(model, **options)
    assert second == first


@pytest.mark.parametrize(
    "model", ["anthropic/claude-haiku-4-5", "anthropic/claude-opus-4-20250514", "minimax/m"]
)
@pytest.mark.parametrize("effort", [None, "none"])
async def test_anthropic_body_ends_in_the_prefix_and_fits_the_sdks_types(model, effort):
    _, body = await bodies(model, reasoning_effort=effort)
    assert body["messages"][-1] == TURN | {"content": [{"type": "text", "text": "The sky is"}]}
    assert fits(body, sdk_type(MESSAGES))


@pytest.mark.parametrize("name", ["gemini-2.5-flash", "gemini-3.5-flash"])
async def test_gemini_body_ends_in_the_prefix_and_fits_the_sdks_types(name):
    _, body = await bodies(f"gemini/{name}")
    last = sdk_type("google.genai.types:Content").model_validate(body["contents"][-1])
    assert (last.role, [part.text for part in last.parts]) == ("model", ["The sky is"])


@pytest.mark.parametrize(
    ("preset", "path"),
    [
        ("mistral", "mistralai.client.models:AssistantMessage"),
        ("openrouter", "openrouter.components:ChatAssistantMessage"),
        ("ollama", "ollama:Message"),
    ],
)
async def test_last_turn_survives_the_sdks_model(preset, path):
    _, body = await bodies(f"{preset}/m")
    turn = body["messages"][-1]
    assert survives(turn, sdk_type(path).model_validate(turn).model_dump(mode="json"))
