import pytest

from spectre import File, Image, Message, Reasoning, SpectreError, Tool, ToolCall, ToolResult
from spectre.adapter import Endpoint, Request
from spectre_adapters.ollama import OllamaAdapter

PNG = Image(data=b"png", media_type="image/png")
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOLS = (Tool("f", "Does it.", SCHEMA),)
HISTORY = (
    Message("user", ["What is ", PNG, "this?"]),
    Message("assistant", [Reasoning(text="Hm."), ToolCall("a", "f", {"n": 1}), ToolCall("b", "g")]),
    Message("tool", [ToolResult("b", "no", is_error=True), ToolResult("a", ["this", PNG])]),
)
EVERYTHING = {
    "system": "Be brief.",
    "max_output_tokens": 5,
    "temperature": 0,
    "top_p": 0.5,
    "top_k": 3,
    "seed": 0,
    "stop": "END",
    "tools": TOOLS,
    "tool_choice": "auto",
    "output_schema": SCHEMA,
    "reasoning_effort": "low",
    "wire": {"num_ctx": 8192, "keep_alive": 0, "truncate": True, "shift": True},
}


def lower(*messages, wire=None, **fields):
    adapter = OllamaAdapter(Endpoint(name="p", base_url="http://127.0.0.1", wire=wire or {}))
    messages = messages or (Message("user", "Hello"),)
    return adapter.compile(Request(model="m", messages=messages, **fields))


def fates(descriptor):
    return [(decision.field, decision.disposition) for decision in descriptor.decisions]


def test_plain_request_forbids_the_silent_loss_of_context():
    descriptor = lower()
    assert (descriptor.path, fates(descriptor)) == ("/api/chat", [])
    assert descriptor.body == {
        "model": "m",
        "messages": [{"role": "user", "content": "Hello"}],
        "stream": True,
        "truncate": False,
        "shift": False,
    }


def test_every_request_field_and_setting_is_sent():
    assert lower(**EVERYTHING | {"tool_choice": "none"}).body["format"] == SCHEMA
    descriptor = lower(**EVERYTHING | {"output_schema": None})
    assert fates(descriptor) == []
    function = {"name": "f", "description": "Does it.", "parameters": SCHEMA}
    assert descriptor.body == {
        "model": "m",
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hello"},
        ],
        "stream": True,
        "truncate": True,
        "shift": True,
        "keep_alive": 0,
        "options": {
            "num_ctx": 8192,
            "num_predict": 5,
            "temperature": 0,
            "top_p": 0.5,
            "top_k": 3,
            "seed": 0,
            "stop": ["END"],
        },
        "tools": [{"type": "function", "function": function}],
        "think": "low",
    }


def test_history_carries_images_thinking_calls_and_named_results():
    descriptor = lower(*HISTORY)
    assert fates(descriptor) == []
    assert descriptor.body["messages"] == [
        {"role": "user", "content": "What is this?", "images": ["cG5n"]},
        {
            "role": "assistant",
            "content": "",
            "thinking": "Hm.",
            "tool_calls": [
                {"id": "a", "function": {"name": "f", "arguments": {"n": 1}}},
                {"id": "b", "function": {"name": "g", "arguments": {}}},
            ],
        },
        {"role": "tool", "content": "Error: no", "tool_call_id": "b", "tool_name": "g"},
        {
            "role": "tool",
            "content": "this",
            "images": ["cG5n"],
            "tool_call_id": "a",
            "tool_name": "f",
        },
    ]


def test_no_effort_turns_thinking_off():
    assert lower(reasoning_effort="none").body["think"] is False


def test_forbidding_calls_offers_no_tools():
    descriptor = lower(tools=TOOLS, tool_choice="none")
    assert ("tools" in descriptor.body, fates(descriptor)) == (False, [])


@pytest.mark.parametrize("choice", ["required", "f"])
def test_forcing_a_call_is_rejected(choice):
    assert fates(lower(tools=TOOLS, tool_choice=choice)) == [("tool_choice", "rejected")]


def test_what_the_wire_cannot_carry_is_reported():
    pdf = File(data=b"pdf", media_type="application/pdf")
    descriptor = lower(
        Message("user", [Image(url="https://example.com/a.png"), pdf]),
        Message("assistant", [Reasoning(encrypted="x"), ToolCall("a", "f", signature="s")]),
        Message("tool", ToolResult("a", [pdf, ToolCall("b", "f")])),
    )
    assert fates(descriptor) == [
        ("messages[0].content[0]", "rejected"),
        ("messages[0].content[1]", "rejected"),
        ("messages[1].content[0]", "dropped"),
        ("messages[1].content[1].signature", "dropped"),
        ("messages[2].content[0].content[0]", "rejected"),
        ("messages[2].content[0].content[1]", "rejected"),
    ]


@pytest.mark.parametrize("wire", [{"num_ctx": 0}, {"keep_alive": True}, {"numctx": 8}])
def test_bad_setting_is_refused(wire):
    with pytest.raises(SpectreError) as caught:
        lower(wire=wire)
    assert caught.value.code == "invalid_provider"


def test_body_survives_the_sdks_types():
    from ollama._types import ChatRequest, Message, Options

    body = lower(*HISTORY, **EVERYTHING).body
    # The server has these four fields, and its Python SDK does not.
    del body["truncate"], body["shift"]
    for message in body["messages"]:
        message.pop("tool_call_id", None)
        for call in message.get("tool_calls", ()):
            del call["id"]
    typed = {
        "options": Options(**body["options"]),
        "messages": [
            Message(**m | {"images": [{"value": image} for image in m.get("images", ())] or None})
            for m in body["messages"]
        ],
    }
    assert ChatRequest(**body | typed).model_dump(exclude_none=True) == body
