import re

import pytest

import spectre
from spectre import File, Image, Message, Reasoning, Tool, ToolCall, ToolResult
from spectre.adapter import Endpoint, Request
from spectre_adapters.anthropic import AnthropicAdapter
from tests.support.recordings import sse
from tests.support.sdk_types import fits
from tests.support.server import serve

PNG = Image(data=b"png", media_type="image/png")
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
HELLO = Message("user", "Hello")


def adapter(**wire):
    return AnthropicAdapter(Endpoint(name="p", base_url="http://127.0.0.1", wire=wire))


def lower(*messages, wire=None, model="m", **fields):
    return adapter(**wire or {}).compile(
        Request(model=model, messages=messages or (HELLO,), **fields)
    )


def fates(descriptor):
    return [(decision.field, decision.disposition) for decision in descriptor.decisions]


def text(words):
    return {"type": "text", "text": words}


def test_plain_request_has_the_default_cap():
    assert lower().body == {
        "model": "m",
        "max_tokens": 16_384,
        "stream": True,
        "messages": [{"role": "user", "content": [text("Hello")]}],
    }
    assert lower(wire={"default_max_tokens": 9}).body["max_tokens"] == 9
    assert lower(wire={"default_max_tokens": 9}, max_output_tokens=50).body["max_tokens"] == 50


@pytest.mark.parametrize(
    ("model", "cap"),
    [
        ("claude-opus-9", 128_000),
        ("claude-sonnet-4-6", 128_000),
        ("claude-opus-4-5@20251101", 64_000),
        ("claude-sonnet-4-20250514", 64_000),
        ("claude-opus-4-20250514", 32_000),
        ("claude-3-7-sonnet-latest", 64_000),
        ("claude-3-5-haiku-20241022", 8192),
        ("claude-3-haiku-20240307", 4096),
        ("MiniMax-M2.7", 131_072),
        ("MiniMax-M3", 524_288),
        ("unknown", 16_384),
    ],
)
def test_a_call_with_no_cap_gets_the_models_maximum(model, cap):
    def caps(**options):
        descriptor = lower(model=model, **options)
        return descriptor.body["max_tokens"], descriptor.default_cap

    assert caps() == (cap, cap)
    assert caps(wire={"default_max_tokens": 200_000}) == (200_000, 200_000)
    assert caps(max_output_tokens=50) == (50, None)


def test_an_unknown_models_cap_leaves_room_beyond_a_budget():
    assert lower(reasoning_effort="20000").default_cap == 24_096


def test_media_that_the_server_would_skip_is_rejected_unless_a_tool_gave_it():
    shown = Message("user", ["What is this?", PNG])
    assert fates(lower(shown, model="MiniMax-M2.7")) == [("messages[0].content[1]", "rejected")]
    assert fates(lower(shown, model="MiniMax-M3")) == []
    called = Message("assistant", [ToolCall("a", "f", {})])
    descriptor = lower(HELLO, called, Message("tool", [ToolResult("a", [PNG])]), model="MiniMax-M2")
    assert fates(descriptor) == [("messages[2].content[0].content[0]", "dropped")]
    [result] = descriptor.body["messages"][2]["content"]
    assert result["content"] == [text("[omitted tool output: image]")]


def test_sampling_is_sent_unless_the_server_would_ignore_it():
    body = lower(temperature=0, top_p=0.5, top_k=3).body
    assert (body["temperature"], body["top_p"], body["top_k"]) == (0, 0.5, 3)
    wire = {"unsupported": ["temperature", "top_k", "stop"]}
    assert fates(lower(wire=wire, temperature=0, top_p=0.5)) == [("temperature", "rejected")]
    assert "seed" not in AnthropicAdapter.fields


def test_key_may_be_a_bearer_token():
    assert adapter(auth_header="Authorization").headers("k")["authorization"] == "Bearer k"
    assert adapter().headers(None) == {"anthropic-version": "2023-06-01"}


def test_late_system_message_keeps_its_place_or_says_that_it_moved():
    messages = Message("system", "B"), HELLO, Message("system", "C")
    moved = lower(*messages, system="A")
    assert (moved.body["system"], fates(moved)) == (
        "A\n\nB\n\nC",
        [("messages[2].position", "dropped")],
    )
    kept = lower(*messages, wire={"system_turns": True})
    assert (kept.body["system"], fates(kept)) == ("B", [])
    assert kept.body["messages"][1] == {"role": "system", "content": [text("C")]}


def test_neighbours_merge_with_results_first_under_ids_that_the_api_takes():
    _, assistant, user = lower(
        HELLO,
        Message("assistant", ""),
        Message("user", "Go"),
        Message("assistant", ToolCall("functions.f:0", "f")),
        Message("user", "Also"),
        Message("tool", ToolResult("functions.f:0", "", is_error=True)),
    ).body["messages"]
    id = assistant["content"][0]["id"]
    assert re.fullmatch(r"\w+", id)
    assert user["content"] == [
        {"type": "tool_result", "tool_use_id": id, "content": [text("Error")], "is_error": True},
        text("Also"),
    ]


def test_what_the_api_would_refuse_in_an_answer_is_dropped():
    parts = [Reasoning(text="unsigned"), "\n", ToolCall("a", "f", signature="s")]
    assert fates(lower(HELLO, Message("assistant", parts))) == [
        (f"messages[1].content[{place}", "dropped") for place in ("0]", "1]", "2].signature")
    ]


def test_empty_last_question_does_not_become_a_prefill():
    descriptor = lower(HELLO, Message("assistant", "Hi"), Message("user", ""))
    assert fates(descriptor) == [("messages", "rejected")]


@pytest.mark.parametrize(
    "media",
    [
        Image(data=b"x", media_type="image/tiff"),
        File(data=b"x", media_type="audio/wav"),
        File(data=b"\xff", media_type="text/plain"),
        File(url="https://example.com/a.csv", media_type="text/csv"),
    ],
)
def test_media_that_the_api_cannot_read_is_rejected(media):
    assert fates(lower(Message("user", ["Look", media]))) == [
        ("messages[0].content[1]", "rejected")
    ]


@pytest.mark.parametrize(
    ("effort", "thinking", "config"),
    [
        ("high", {"type": "adaptive", "display": "summarized"}, {"effort": "high"}),
        ("none", {"type": "disabled"}, None),
        ("2048", {"type": "enabled", "budget_tokens": 2048}, None),
    ],
)
def test_effort_is_a_level_or_a_budget(effort, thinking, config):
    body = lower(reasoning_effort=effort).body
    assert (body["thinking"], body.get("output_config")) == (thinking, config)


@pytest.mark.parametrize("budget", ["1023", "2000"])
def test_budget_out_of_range_is_rejected(budget):
    descriptor = lower(reasoning_effort=budget, max_output_tokens=2000)
    assert fates(descriptor) == [("reasoning_effort", "rejected")]


def test_schema_is_closed_and_its_other_constraints_are_described():
    item = {"type": "object", "properties": {"minimum": {"type": "integer", "minimum": 1}}}
    schema = {"type": "array", "items": {"oneOf": [{"$ref": "#/$defs/I"}]}, "$defs": {"I": item}}
    descriptor = lower(output_schema=schema)
    assert descriptor.body["output_config"]["format"]["schema"] == {
        "type": "array",
        "items": {"anyOf": [{"$ref": "#/$defs/I"}]},
        "$defs": {
            "I": {
                "type": "object",
                "properties": {"minimum": {"type": "integer", "description": '{"minimum":1}'}},
                "additionalProperties": False,
            }
        },
    }
    assert fates(descriptor) == [("output_schema.enforcement", "dropped")]
    assert "additionalProperties" not in item


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"type": "object"},
        SCHEMA | {"additionalProperties": {"type": "string"}},
        SCHEMA | {"required": ["other"]},
        {"type": "array", "items": True},
    ],
)
def test_schema_that_closing_would_spoil_is_an_instruction(schema):
    descriptor = lower(output_schema=schema)
    assert "output_config" not in descriptor.body
    assert "satisfies this schema" in descriptor.body["system"]
    assert fates(descriptor) == [("output_schema.enforcement", "dropped")]


def test_server_without_structured_output_is_told_the_schema():
    body = lower(wire={"structured_output": "instruction"}, output_schema=SCHEMA).body
    assert "output_config" not in body
    assert '{"n":{"type":"integer"}}' in body["system"]


def test_full_request_fits_the_anthropic_sdk_types():
    params = pytest.importorskip("anthropic.types.message_create_params")
    media = [
        PNG,
        Image(url="https://example.com/a.png"),
        File(url="https://example.com/a.pdf"),
        File(data=b"pdf", media_type="application/pdf", name="a.pdf"),
        File(data=b"a,b", media_type="text/csv; charset=utf-8"),
    ]
    traces = [Reasoning(text="Hm.", signature="s"), Reasoning(encrypted="e")]
    for choice, effort in ("f", "max"), ("required", "none"), ("none", "1024"), ("auto", "low"):
        descriptor = lower(
            Message("user", ["Look", *media]),
            Message("system", "Be kind."),
            Message("assistant", [*traces, "Wait.", ToolCall("a", "f", {"n": 1})]),
            Message("tool", ToolResult("a", ["Here", *media], is_error=True)),
            wire={"system_turns": True, "structured_output": "json_schema"},
            cache_prefix=True,
            system="Be brief.",
            stop="END",
            tools=(Tool("f", "Does it.", SCHEMA), Tool("g", parameters={})),
            tool_choice=choice,
            output_schema=SCHEMA,
            reasoning_effort=effort,
        )
        assert fates(descriptor) == []
        assert fits(descriptor.body, params.MessageCreateParamsStreaming)
    wrong = descriptor.body | {"messages": [{"role": "tool", "content": "x"}]}
    assert not fits(wrong, params.MessageCreateParamsStreaming)


async def test_tool_loop_sends_the_models_blocks_back_as_they_came():
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": "sig"},
        {"type": "thinking", "thinking": "", "signature": "omitted"},
        {"type": "redacted_thinking", "data": "secret"},
        text("Checking."),
        {"type": "tool_use", "id": "toolu_1", "name": "f", "input": {"n": 1}},
    ]
    answers = [blocks, [text('{"n":2}')], [text("Other.")]]

    async def handler(request, reply):
        events = []
        for index, block in enumerate(answers.pop(0)):
            events.append({"type": "content_block_start", "index": index, "content_block": block})
            events.append({"type": "content_block_stop", "index": index})
        await reply.send(sse(*events, {"type": "message_stop"}))

    async with serve(handler) as server:
        provider = spectre.Provider("lab", api="anthropic", base_url=server.url, api_key="sk-1")
        async with spectre.open_runtime(providers=[provider]) as runtime:
            user, tools = runtime.instance("user"), [Tool("f")]
            first = await user.generate([HELLO], model="lab/m", tools=tools)
            history = [HELLO, first.message, Message("tool", ToolResult("toolu_1", "2"))]
            second = await user.generate(history, model="lab/m", tools=tools, output_schema=SCHEMA)
            await user.generate(history, model="lab/other", tools=tools)

    assert (first.finish, second.text) == ("tool_calls", '{"n":2}')
    _, same, other = server.requests
    assert (same.path, same.headers["x-api-key"]) == ("/v1/messages", "sk-1")
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [text("2")]}
    assert same.json["messages"][1:] == [
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": [result]},
    ]
    assert other.json["messages"][1]["content"] == blocks[3:]
