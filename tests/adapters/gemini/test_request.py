import json

import pytest

import spectre
from spectre import File, Image, Message, Reasoning, Tool, ToolCall, ToolResult
from spectre.adapter import Capability, Endpoint, Request
from spectre_adapters.gemini import GeminiAdapter
from tests.support.recordings import sse
from tests.support.server import serve

ADAPTER = GeminiAdapter(Endpoint(name="p", base_url="http://127.0.0.1"))
PNG = Image(data=b"png", media_type="image/png")
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
HELLO = Message("user", "Hello")


def lower(*messages, model="m", **fields):
    return ADAPTER.compile(Request(model=model, messages=messages or (HELLO,), **fields))


def fates(descriptor):
    return [(decision.field, decision.disposition) for decision in descriptor.decisions]


def response(id, name, **content):
    return {"functionResponse": {"id": id, "name": name, "response": content}}


def test_plain_request_holds_only_the_conversation():
    assert lower().body == {"contents": [{"role": "user", "parts": [{"text": "Hello"}]}]}
    assert Capability.INCREMENTAL_USAGE in ADAPTER.capabilities("m")


@pytest.mark.parametrize(
    ("model", "resource"),
    [
        ("gemini-3.5", "models/gemini-3.5"),
        ("models/g", "models/g"),
        ("tunedModels/g", "tunedModels/g"),
        ("../a b?c#é", "models/..%2Fa%20b%3Fc%23%C3%A9"),
    ],
)
def test_model_name_is_one_path_segment(model, resource):
    assert lower(model=model).path == f"/v1beta/{resource}:streamGenerateContent?alt=sse"


def test_options_reach_the_generation_config():
    options = {"temperature": 0, "top_p": 0.5, "top_k": 3, "seed": 0, "stop": "END"}
    assert lower(max_output_tokens=9, output_schema={}, **options).body["generationConfig"] == {
        "maxOutputTokens": 9,
        "temperature": 0,
        "topP": 0.5,
        "topK": 3,
        "seed": 0,
        "stopSequences": ["END"],
        "responseMimeType": "application/json",
        "responseJsonSchema": {},
    }


@pytest.mark.parametrize(
    ("effort", "config"),
    [
        ("low", {"thinkingLevel": "LOW", "includeThoughts": True}),
        ("512", {"thinkingBudget": 512, "includeThoughts": True}),
        ("none", {"thinkingBudget": 0}),
    ],
)
def test_effort_is_a_level_or_a_budget(effort, config):
    assert lower(reasoning_effort=effort).body["generationConfig"] == {"thinkingConfig": config}


def test_late_system_message_joins_the_instruction_and_says_so():
    descriptor = lower(Message("system", "B"), HELLO, Message("system", "C"), HELLO, system="A")
    assert descriptor.body == {
        "systemInstruction": {"parts": [{"text": "A"}, {"text": "B"}, {"text": "C"}]},
        "contents": [{"role": "user", "parts": [{"text": "Hello"}] * 2}],
    }
    assert fates(descriptor) == [("messages[2].position", "dropped")]


def test_results_take_the_names_and_order_of_their_calls():
    _, model, results, user = lower(
        HELLO,
        Message("assistant", [ToolCall("a", "f"), ToolCall("b", "g")]),
        Message("tool", ToolResult("b", "no", is_error=True)),
        Message("tool", ToolResult("a", ["yes", PNG])),
        HELLO,
    ).body["contents"]
    signatures = [part.get("thoughtSignature") for part in model["parts"]]
    assert signatures == ["skip_thought_signature_validator", None]
    assert results["parts"] == [response("a", "f", output="yes"), response("b", "g", error="no")]
    assert user["parts"] == [
        {"text": "Returned by tool call a:"},
        {"inlineData": {"mimeType": "image/png", "data": "cG5n"}},
        {"text": "Hello"},
    ]


def test_what_cannot_be_carried_is_named():
    descriptor = lower(
        HELLO,
        Message("assistant", [Reasoning(encrypted="e"), ToolCall("a", "f")]),
        Message("tool", [ToolResult("unknown", "x"), ToolResult("a", ToolCall("b", "g"))]),
    )
    assert fates(descriptor) == [
        ("messages[1].content[0]", "dropped"),
        ("messages[2].content[0]", "rejected"),
        ("messages[2].content[1].content[0]", "rejected"),
    ]


def test_full_request_fits_the_google_sdk_types():
    types = pytest.importorskip("google.genai.types")
    media = [
        PNG,
        Image(url="https://example.com/a.png"),
        File(url="https://example.com/a.pdf", media_type="application/pdf"),
        File(data=b"wav", media_type="audio/wav"),
    ]
    traces = [Reasoning(text="Hm.", signature="c2ln"), Reasoning(signature="c2ln")]
    for choice, effort in ("f", "high"), ("required", "none"), ("none", "9"), ("auto", "minimal"):
        descriptor = lower(
            Message("user", ["Look", *media]),
            Message("assistant", [*traces, "Wait.", ToolCall("a", "f", {"n": 1})]),
            Message("tool", ToolResult("a", ["Here", PNG])),
            system="Be brief.",
            max_output_tokens=9,
            temperature=0.5,
            top_p=0.9,
            top_k=3,
            seed=1,
            stop="END",
            tools=(Tool("f", "Does it.", SCHEMA), Tool("g")),
            tool_choice=choice,
            output_schema=SCHEMA,
            reasoning_effort=effort,
        )
        assert fates(descriptor) == []
        # The SDK keeps all but the contents in one flat config, which forbids unknown keys.
        body = dict(descriptor.body)
        contents, generation = body.pop("contents"), body.pop("generationConfig")
        types.GenerationConfig.model_validate_json(json.dumps(generation))
        config = types.GenerateContentConfig.model_validate_json(json.dumps(body | generation))
        assert [f.name for f in config.tools[0].function_declarations] == ["f", "g"]
        user, *_ = [types.Content.model_validate_json(json.dumps(turn)) for turn in contents]
        assert user.parts[1].inline_data.data == b"png"
    with pytest.raises(ValueError, match="Extra inputs"):
        types.Content.model_validate({"parts": [{"media": []}]})


async def test_tool_loop_sends_each_signature_back_on_its_part():
    thought = {"text": "Hm.", "thought": True}
    call = {"functionCall": {"name": "f", "args": {"n": 1}}, "thoughtSignature": "for-call"}
    closing = {"text": "", "thoughtSignature": "for-text"}
    answers = [[thought, call], [{"text": "Two."}, closing], [{"text": "Bye."}]]

    async def handler(request, reply):
        candidate = {"content": {"parts": answers.pop(0)}, "finishReason": "STOP"}
        await reply.send(sse({"candidates": [candidate]}))

    async with serve(handler) as server:
        provider = spectre.Provider("lab", api="gemini", base_url=server.url, api_key="key-1")
        async with spectre.open_runtime(providers=[provider]) as runtime:
            user, options = runtime.instance("user"), {"model": "lab/a b/c", "tools": [Tool("f")]}
            first = await user.generate([HELLO], **options)
            id = first.tool_calls[0].id
            history = [HELLO, first.message, Message("tool", ToolResult(id, "2"))]
            second = await user.generate(history, **options)
            await user.generate([*history, second.message, HELLO], **options)

    assert (first.finish, second.text) == ("tool_calls", "Two.")
    last = server.requests[-1]
    assert last.path == "/v1beta/models/a%20b%2Fc:streamGenerateContent?alt=sse"
    assert (last.headers["x-goog-api-key"], "authorization" in last.headers) == ("key-1", False)
    call["functionCall"]["id"] = id
    assert last.json["contents"][1:4] == [
        {"role": "model", "parts": [thought, call]},
        {"role": "user", "parts": [response(id, "f", output="2")]},
        {"role": "model", "parts": [{"text": "Two.", "thoughtSignature": "for-text"}]},
    ]
