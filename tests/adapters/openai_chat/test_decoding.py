from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spectre import Message
from spectre.adapter import Endpoint, ProviderUsage, Request
from spectre_adapters.openai_chat import OpenAIChatAdapter
from tests.support.recordings import cut, damaged, decode, recordings, sse


def adapter(**wire):
    return OpenAIChatAdapter(Endpoint(name="p", base_url="http://127.0.0.1/v1", wire=wire))


CHAT = adapter()
ROUTER = adapter(cost_usage=True, tool_signatures=True)
DONE = b"[DONE]"
# These are labelled with the text that the sanitizer leaves.
MARKED_UP = {
    "think-tags-split": "<think>Check the timetable.</think>\n\nThe ferry leaves at noon.",
    "think-without-opening-tag": "Check the timetable.\n</think>\n\nThe ferry leaves at noon.",
}


def chunk(finish=None, **delta):
    return {"id": "c1", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


@pytest.mark.parametrize("recording", recordings("openai-chat"))
def test_stream_gives_its_expected_outcome(recording):
    if recording.name in MARKED_UP:
        assert recording.check(CHAT, ignore={"text"}).text == MARKED_UP[recording.name]
    else:
        recording.check(CHAT)


def test_refusal_is_text_that_finishes_as_filtered():
    outcome = decode(CHAT, sse(chunk(refusal="I cannot."), chunk("stop"), DONE))
    assert (outcome.text, outcome.completed.finish) == ("I cannot.", "content_filter")


@pytest.mark.parametrize("frame", [sse, lambda payload: payload])
def test_whole_completion_is_not_passed_off_as_a_stream(frame):
    body = frame(b'{"choices":[{"message":{"content":"private"},"finish_reason":"stop"}]}')
    error = decode(CHAT, body).error
    assert (error.code, error.dispatch) == ("streaming_unsupported", "unknown")
    assert "private" not in error.message


@pytest.mark.parametrize(
    "frame",
    [
        chunk("error") | {"error": {"message": "why"}},
        {"choices": [{"finish_reason": "stop", "error": {"message": "why"}}]},
        {"x_groq": {"error": "why"}},
        {"object": "error", "message": "why", "code": 400},
    ],
)
def test_error_is_found_wherever_it_sits(frame):
    error = decode(CHAT, sse(frame, DONE)).error
    assert error.message.endswith("why")
    assert error.dispatch is None


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"cached_tokens": 4}, {"cache_read_tokens": 4}),
        ({"prompt_cache_hit_tokens": 4}, {"cache_read_tokens": 4}),
        ({"prompt_tokens_details": {"cache_write_tokens": 2}}, {"cache_write_tokens": 2}),
        ({"completion_tokens_details": {"reasoning_tokens": 2}}, {"reasoning_tokens": 2}),
        ({"total_tokens": 20}, {"output_tokens": 11}),
        ({"cost": 0.0133176}, {"cost": Decimal("0.0133176")}),
        ({"cost": {"total_cost": 1}}, {}),
        (
            {"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}},
            {"cost": Decimal("2.1")},
        ),
    ],
)
def test_usage_is_read_in_each_form_and_follows_its_text(usage, expected):
    frame = chunk("stop", content="a") | {
        "usage": {"prompt_tokens": 9, "completion_tokens": 3} | usage
    }
    outcome = decode(ROUTER, sse(frame))
    assert outcome.usage == {"input_tokens": 9, "output_tokens": 3} | expected
    assert isinstance(outcome.events[-2], ProviderUsage)


def test_hosted_tool_is_no_call_and_an_id_may_come_before_its_function():
    entries = [
        {"index": 0, "id": "h", "type": "web_search"},
        {"index": 1, "id": "a"},
        {"index": 1, "function": {"name": "f"}},
    ]
    (call,) = decode(CHAT, sse(chunk("stop", tool_calls=entries))).completed.tool_calls
    assert (call.id, call.name, call.arguments) == ("a", "f", {})


def test_cost_in_unknown_units_is_not_believed():
    assert decode(CHAT, sse({"usage": {"prompt_tokens": 1, "cost": 5}})).usage == {
        "input_tokens": 1
    }


TEXT = {"type": "reasoning.text", "format": "f", "index": 0}
SEALED = {"type": "reasoning.encrypted", "format": "f", "index": 0, "id": "r", "data": "xyz"}
CALL = {
    "id": "a",
    "type": "function",
    "function": {"name": "f", "arguments": '{"n":1}'},
    "extra_content": {"google": {"thought_signature": "t"}},
}
RICH = [
    chunk(reasoning="Hm", reasoning_details=[TEXT | {"text": "Hm"}]),
    chunk(reasoning_details=[TEXT | {"text": "m.", "signature": ""}]),
    chunk(reasoning_details=[{"signature": "s"}, SEALED]),
    chunk(content=[{"type": "text", "text": "Yes"}]),
    chunk("tool_calls", tool_calls=[CALL | {"index": 0}]),
    {"usage": {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7, "cost": 0.5}},
]


def test_reasoning_blocks_and_signatures_go_back_as_they_came():
    outcome = decode(ROUTER, sse(*RICH, DONE))
    assert outcome.reasoning == "Hmm."
    turn = Message("assistant", [*outcome.completed.traces, "Yes", *outcome.completed.tool_calls])
    descriptor = ROUTER.compile(Request(model="m", messages=(turn,)))
    (message,) = descriptor.body["messages"]
    assert message["reasoning_details"] == [TEXT | {"text": "Hmm.", "signature": "s"}, SEALED]
    assert message["tool_calls"] == [CALL]
    assert not descriptor.decisions


CODES = {
    None,
    "invalid_tool_call",
    "provider_error",
    "provider_protocol_error",
    "provider_truncated",
    "streaming_unsupported",
}


@settings(max_examples=3 * settings().max_examples)
@given(damaged(RICH))
def test_wrongly_typed_frames_give_a_typed_outcome(frames):
    assert decode(ROUTER, sse(*frames, DONE)).code in CODES


@given(
    st.integers(0, 1200), st.integers(0, 20), st.binary(max_size=4), st.lists(st.integers(1, 300))
)
def test_corrupt_bytes_give_one_typed_outcome_however_they_are_cut(start, length, junk, sizes):
    body = sse(*RICH, DONE)
    body = body[:start] + junk + body[start + length :]
    outcome = decode(ROUTER, body)
    assert outcome.code in CODES
    assert decode(ROUTER, cut(body, sizes)).comparable() == outcome.comparable()
