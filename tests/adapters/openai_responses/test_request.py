import pytest

from spectre import File, Image, Message, Reasoning, SpectreError, Tool, ToolCall, ToolResult
from spectre.adapter import Capability, Endpoint, Request
from spectre_adapters.openai_responses import OpenAIResponsesAdapter
from tests.support.recordings import decode, sse
from tests.support.responses import ending, message
from tests.support.sdk_types import fits

HELLO = Message("user", "Hello")
PNG = Image(data=b"png", media_type="image/png")
SEALED = Reasoning(text="Hm.", id="rs", encrypted="sealed")
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}


def adapter(background=False, **wire):
    url = "http://127.0.0.1/v1"
    return OpenAIResponsesAdapter(
        Endpoint(name="p", base_url=url, wire=wire, background=background)
    )


def lower(*messages, by=None, **fields):
    return (by or adapter()).compile(Request(model="m", messages=messages or (HELLO,), **fields))


def fates(descriptor):
    return [(decision.field, decision.disposition) for decision in descriptor.decisions]


def test_plain_request_is_stateless_and_asks_for_nothing_more():
    descriptor = lower(system="Be brief.", temperature=0)
    assert (descriptor.path, fates(descriptor)) == ("/responses", [])
    assert descriptor.body == {
        "model": "m",
        "instructions": "Be brief.",
        "input": [{"type": "message", "role": "user", "content": "Hello"}],
        "stream": True,
        "store": False,
        "temperature": 0,
    }


@pytest.mark.parametrize(
    ("settings", "sent"),
    [
        ({"store": True}, {"store": True}),
        ({"store": "omit"}, {}),
        ({"background": True}, {"store": True, "background": True}),
        ({"background": True, "store": "omit"}, {"background": True}),
    ],
)
def test_storage_follows_the_settings(settings, sent):
    body = lower(by=adapter(**settings)).body
    assert {key: body[key] for key in ("store", "background") if key in body} == sent


@pytest.mark.parametrize(
    "settings", [{"background": True, "store": False}, {"store": "no"}, {"auth_header": "a b"}]
)
def test_impossible_settings_are_refused(settings):
    with pytest.raises(SpectreError) as caught:
        adapter(**settings)
    assert caught.value.code == "invalid_provider"


def test_only_background_calls_outlive_their_connection():
    extra = adapter(background=True).capabilities("m") - adapter().capabilities("m")
    assert extra == {Capability.RESUME, Capability.RECONCILE}


def test_key_goes_in_the_chosen_header():
    assert adapter().headers("k") == {"authorization": "Bearer k"}
    assert adapter(auth_header="Api-Key").headers("k") == {"api-key": "k"}
    assert adapter().headers(None) == {}


def test_encrypted_reasoning_is_asked_of_models_known_to_reason():
    assert lower(reasoning_effort="low").body["include"] == ["reasoning.encrypted_content"]
    assert "include" in lower(Message("assistant", [SEALED, "Hi"]), HELLO).body
    assert "include" in lower(by=adapter(encrypted_reasoning=True)).body
    assert "include" not in lower(by=adapter(encrypted_reasoning=False), reasoning_effort="a").body


def test_decoded_turn_is_replayed_as_it_came():
    sealed = {"id": "a", "summary": [{"type": "summary_text", "text": "Hm."}]}
    plain = {"id": "b", "summary": [], "content": [{"type": "reasoning_text", "text": "So."}]}
    thoughts = [
        {"type": "reasoning", **item} for item in (sealed | {"encrypted_content": "x"}, plain)
    ]
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"n":"é"}'}
    last = ending(*thoughts, message("Checking.", phase="commentary"), call)
    outcome = decode(adapter(), sse(last))
    # This trace is how the first release stored the phase.
    mark = Reasoning(signature="responses:commentary")
    turn = [*outcome.completed.traces, mark, outcome.text, *outcome.completed.tool_calls]
    descriptor = lower(Message("assistant", turn), Message("tool", ToolResult("c", "1")))
    assert fates(descriptor) == []
    assert descriptor.body["input"] == [
        *thoughts,
        {"type": "message", "role": "assistant", "content": "Checking.", "phase": "commentary"},
        call,
        {"type": "function_call_output", "call_id": "c", "output": "1"},
    ]


def test_what_cannot_be_sent_is_reported():
    descriptor = lower(
        Message("assistant", [Reasoning(text="Hm.", id="rs"), ToolCall("a", "f", signature="s")]),
        Message("assistant", SEALED),
        Message("user", File(url="https://example.com/a", media_type="audio/wav")),
    )
    assert fates(descriptor) == [
        ("messages[0].content[0]", "dropped"),
        ("messages[0].content[1].signature", "dropped"),
        ("messages[1].content[0]", "dropped"),
        ("messages[2].content[0]", "rejected"),
    ]
    assert all(item["type"] != "reasoning" for item in descriptor.body["input"])


def test_failed_tool_is_told_in_words():
    results = [ToolResult("a", "boom", is_error=True), ToolResult("b", PNG, is_error=True)]
    first, second = lower(Message("tool", results)).body["input"]
    assert (first["output"], second["output"][0]["text"]) == ("Error: boom", "Error:")


def test_arguments_that_are_not_json_are_refused():
    with pytest.raises(SpectreError, match="plain JSON"):
        lower(Message("assistant", ToolCall("a", "f", {"n": {1}})))


@pytest.mark.parametrize(
    ("settings", "choice"),
    [
        ({}, "f"),
        ({"background": True, "structured_output": "strict", "reasoning_summary": "auto"}, "auto"),
    ],
)
def test_full_request_fits_the_openai_sdk_types(settings, choice):
    params = pytest.importorskip("openai.types.responses.response_create_params")
    media = [
        PNG,
        Image(url="https://example.com/a.png"),
        File(data=b"pdf", media_type="application/pdf"),
        File(url="https://example.com/a.pdf"),
        File(data=b"wav", media_type="audio/wav"),
    ]
    descriptor = lower(
        Message("system", "Be kind."),
        Message("user", ["Look", *media]),
        Message("assistant", [SEALED, "Checking.", ToolCall("a", "f", {"n": 1})]),
        Message("tool", ToolResult("a", ["Here", *media])),
        by=adapter(vendor="openai", **settings),
        system="Be brief.",
        max_output_tokens=100,
        temperature=0.5,
        top_p=0.5,
        tools=(Tool("f", "Does it.", SCHEMA),),
        tool_choice=choice,
        output_schema=SCHEMA,
        reasoning_effort="low",
    )
    assert fates(descriptor) == []
    assert fits(descriptor.body, params.ResponseCreateParamsStreaming)
    assert not fits(descriptor.body | {"seed": 1}, params.ResponseCreateParamsStreaming)
