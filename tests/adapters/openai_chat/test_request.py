import pytest

from spectre import File, Image, Message, Reasoning, SpectreError, Tool, ToolCall, ToolResult
from spectre.adapter import Capability, Endpoint, Request
from spectre_adapters.openai_chat import OpenAIChatAdapter
from tests.support.sdk_types import fits

PNG = Image(data=b"png", media_type="image/png")
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
HELLO = Message("user", "Hello")


def adapter(**wire):
    return OpenAIChatAdapter(Endpoint(name="p", base_url="http://127.0.0.1/v1", wire=wire))


def lower(*messages, wire=None, **fields):
    request = Request(model="m", messages=messages or (HELLO,), **fields)
    return adapter(**wire or {}).compile(request)


def fates(descriptor):
    return [(decision.field, decision.disposition) for decision in descriptor.decisions]


def test_plain_request_asks_only_for_a_stream_with_usage():
    descriptor = lower(system="Be brief.")
    assert (descriptor.path, fates(descriptor)) == ("/chat/completions", [])
    assert descriptor.body == {
        "model": "m",
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hello"},
        ],
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def test_zero_is_sent():
    body = lower(temperature=0, seed=0).body
    assert (body["temperature"], body["seed"]) == (0, 0)


def test_wire_settings_shape_the_body():
    wire = {
        "max_tokens_field": "max_completion_tokens",
        "seed_field": "random_seed",
        "stream_usage": False,
        "top_k": True,
        "store": False,
    }
    assert lower(wire=wire, max_output_tokens=5, seed=1, top_k=3).body == {
        "model": "m",
        "messages": [{"role": "user", "content": "Hello"}],
        "stream": True,
        "max_completion_tokens": 5,
        "random_seed": 1,
        "top_k": 3,
        "store": False,
    }
    assert lower(max_output_tokens=5).body["max_tokens"] == 5


def test_key_goes_in_the_chosen_header():
    assert adapter().headers("k") == {"authorization": "Bearer k"}
    assert adapter(auth_header="api-key").headers("k") == {"api-key": "k"}
    assert adapter().headers(None) == {}
    with pytest.raises(SpectreError, match="auth_header"):
        adapter(auth_header="a\r\nb")


def test_cost_is_a_capability_only_when_declared():
    assert adapter(cost_usage=True).capabilities("m") - adapter().capabilities("m") == {
        Capability.COST_USAGE
    }


def test_what_the_wire_cannot_carry_is_reported():
    files = [File(url="https://example.com/a.pdf"), File(data=b"x", media_type="audio/ogg")]
    descriptor = lower(
        Message("user", ["See", *files]),
        Message("assistant", [Reasoning(text="Hm"), ToolCall("a", "f", signature="s")]),
        Message("tool", ToolResult("a", [ToolCall("b", "g")])),
        top_k=3,
    )
    assert fates(descriptor) == [
        ("messages[0].content[1]", "rejected"),
        ("messages[0].content[2]", "rejected"),
        ("messages[1].content[0]", "dropped"),
        ("messages[1].content[1].signature", "dropped"),
        ("messages[2].content[0].content[0]", "rejected"),
        ("top_k", "rejected"),
    ]


def test_plain_reasoning_goes_back_where_the_server_wants_it():
    turn = Message("assistant", [Reasoning(text="Hm"), "Yes"])
    assert lower(turn, wire={"reasoning_field": "reasoning_content"}).body["messages"] == [
        {"role": "assistant", "content": "Yes", "reasoning_content": "Hm"}
    ]


def test_media_from_tools_follow_all_the_results():
    first, second, media = lower(
        Message("tool", ToolResult("a", ["Here", PNG])),
        Message("tool", ToolResult("b", "no disk", is_error=True)),
    ).body["messages"]
    assert first == {"role": "tool", "tool_call_id": "a", "content": "Here"}
    assert second == {"role": "tool", "tool_call_id": "b", "content": "Error: no disk"}
    assert media["role"] == "user"
    assert media["content"][1]["image_url"] == {"url": "data:image/png;base64,cG5n"}


def test_json_mode_is_told_the_schema():
    body = lower(wire={"structured_output": "json_object"}, output_schema=SCHEMA).body
    assert body["response_format"] == {"type": "json_object"}
    assert '{"n":{"type":"integer"}}' in body["messages"][0]["content"]


@pytest.mark.parametrize("value", [{1}, b"a", float("nan"), [None, range]])
def test_arguments_that_are_not_json_are_refused(value):
    with pytest.raises(SpectreError, match="plain JSON"):
        lower(Message("assistant", ToolCall("a", "f", {"n": value})))


@pytest.mark.parametrize(
    ("wire", "choice"),
    [
        ({}, "f"),
        ({"max_tokens_field": "max_completion_tokens", "structured_output": "strict"}, "required"),
        ({"structured_output": "json_object"}, "none"),
    ],
)
def test_full_request_fits_the_openai_sdk_types(wire, choice):
    params = pytest.importorskip("openai.types.chat.completion_create_params")
    media = [
        PNG,
        Image(url="https://example.com/a.png"),
        File(data=b"pdf", media_type="application/pdf"),
        File(data=b"wav", media_type="audio/wav"),
    ]
    descriptor = lower(
        Message("system", "Be kind."),
        Message("user", ["Look", *media]),
        Message("assistant", ToolCall("a", "f", {"n": 1})),
        Message("tool", ToolResult("a", PNG)),
        Message("assistant", "Done."),
        wire=wire | {"vendor": "openai"},
        system="Be brief.",
        max_output_tokens=9,
        temperature=0.5,
        top_p=0.9,
        seed=1,
        stop="END",
        tools=(Tool("f", "Does it.", SCHEMA), Tool("g")),
        tool_choice=choice,
        output_schema=SCHEMA,
        reasoning_effort="low",
    )
    assert fates(descriptor) == []
    assert fits(descriptor.body, params.CompletionCreateParamsStreaming)
    wrong = descriptor.body | {"messages": [{"role": "tool", "content": "no id"}]}
    assert not fits(wrong, params.CompletionCreateParamsStreaming)
