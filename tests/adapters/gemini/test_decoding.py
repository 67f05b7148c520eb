import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectre import Reasoning
from spectre.adapter import Bounds, Endpoint
from spectre_adapters.gemini import GeminiAdapter
from tests.support.recordings import REQUEST, cut, damaged, decode, recordings, sse

ADAPTER = GeminiAdapter(Endpoint(name="p", base_url="http://127.0.0.1"))


def chunk(*parts, finish=None, **usage):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": finish}
    counts = {f"{name}TokenCount": count for name, count in usage.items()}
    return {"responseId": "r1", "candidates": [candidate], "usageMetadata": counts}


def read(*frames):
    return decode(ADAPTER, sse(*frames))


FULL = [
    chunk({"text": "Hm", "thought": True}, prompt=20),
    chunk({"text": ".", "thought": True, "thoughtSignature": "t"}, "Tide 🌊"),
    chunk({"toolCall": {"id": "hosted"}, "thoughtSignature": "h"}, {"executableCode": {}}),
    chunk({"functionCall": {"name": "f", "args": {"n": 1}}, "thoughtSignature": "c"}),
    chunk({"functionCall": {"name": "f"}}, {"functionCall": {"id": "own", "name": "g"}}),
    chunk(
        {"text": "", "thoughtSignature": "a"},
        finish="STOP",
        prompt=10,
        toolUsePrompt=4,
        cachedContent=6,
        candidates=5,
        thoughts=3,
    ),
]


@pytest.mark.parametrize("recording", recordings("gemini"))
def test_stream_gives_its_expected_outcome(recording):
    recording.check(ADAPTER)


def test_parts_become_text_calls_and_traces():
    outcome = read(*FULL)
    assert (outcome.events[0].request_id, outcome.text) == ("r1", "Tide 🌊")
    calls = outcome.completed.tool_calls
    assert [(call.name, call.arguments, call.signature) for call in calls] == [
        ("f", {"n": 1}, "c"),
        ("f", {}, None),
        ("g", {}, None),
    ]
    assert (len({call.id for call in calls}), calls[2].id) == (3, "own")
    assert outcome.completed.traces == (
        Reasoning(text="Hm.", signature="t"),
        Reasoning(signature="a"),
    )
    assert outcome.usage == {
        "input_tokens": 14,
        "output_tokens": 8,
        "cache_read_tokens": 6,
        "reasoning_tokens": 3,
    }


def test_usage_after_the_reason_counts_and_a_later_gap_erases_nothing():
    late = {"usageMetadata": {"promptTokenCount": 4, "candidatesTokenCount": 2}}
    outcome = read({"candidates": []}, chunk("a", finish="STOP"), late, chunk(prompt=4))
    assert outcome.usage == {"input_tokens": 4, "output_tokens": 2}


@pytest.mark.parametrize(
    ("reason", "finish"),
    [("MAX_TOKENS", "length"), ("SAFETY", "content_filter"), ("RECITATION", "content_filter")],
)
def test_reason_gives_the_finish_whatever_stops_surround_it(reason, finish):
    frames = [chunk("a", finish="STOP"), chunk(finish=reason), chunk(finish="STOP")]
    assert read(*frames).completed.finish == finish


@pytest.mark.parametrize("reason", ["OTHER", "MISSING_THOUGHT_SIGNATURE", "abort"])
def test_other_reason_is_a_failure(reason):
    assert reason in read(chunk("a", finish=reason)).error.message


def test_unspecified_reason_is_no_reason():
    frame = chunk("a", finish="FINISH_REASON_UNSPECIFIED")
    frame["promptFeedback"] = {"blockReason": "BLOCKED_REASON_UNSPECIFIED"}
    assert read(frame).code == "provider_truncated"


@pytest.mark.parametrize(
    ("reasons", "finishing"),
    [(["STOP"], False), (["STOP", "STOP"], False), ([None, "STOP"], True), (["MAX_TOKENS"], True)],
)
def test_silence_ends_the_answer_only_after_a_reason_that_must_be_last(reasons, finishing):
    decoder = ADAPTER.decoder(ADAPTER.compile(REQUEST), Bounds())
    decoder.feed(sse(*(chunk("a", finish=reason) for reason in reasons)))
    assert decoder.finishing is finishing


def test_stop_on_every_chunk_loses_no_text_and_hides_no_cut():
    body = sse(chunk("a", finish="STOP"), chunk("b", finish="STOP"))
    assert (decode(ADAPTER, body).text, decode(ADAPTER, body).code) == ("ab", None)
    assert decode(ADAPTER, body[:-9]).code == "provider_truncated"


def test_every_cut_before_the_reason_is_truncation():
    body = sse(*FULL).rstrip()
    codes = {decode(ADAPTER, body[:size]).code for size in range(len(b"data:"), len(body))}
    assert codes == {"provider_truncated"}


@pytest.mark.parametrize(
    "frame", [sse, lambda e: json.dumps(e).encode(), lambda e: json.dumps(e, indent=2).encode()]
)
def test_error_outranks_the_reason_however_it_is_framed(frame):
    report = {"error": {"code": 503, "message": "no capacity", "status": "UNAVAILABLE"}}
    error = decode(ADAPTER, sse(chunk("a", finish="STOP")) + frame(report)).error
    assert error.code == "provider_unavailable"
    assert "no capacity" in error.message


def test_noise_is_skipped_and_a_split_pair_is_joined():
    other = {"candidates": [{"index": 1, "content": {"parts": [{"text": "no"}]}}]}
    frames = [chunk("\ud83c"), {}, b"", other, chunk("\udf0a", finish="STOP"), b"[DONE]"]
    outcome = decode(ADAPTER, b"\xef\xbb\xbf: hello\r\n\r\n" + sse(*frames))
    assert (outcome.text, outcome.code) == ("🌊", None)


@pytest.mark.parametrize(
    "frame",
    [
        chunk({"functionCall": {"args": {}}}),
        chunk({"functionCall": {"name": "f", "willContinue": True}}),
        chunk({"text": [7]}),
    ],
)
def test_malformed_chunk_is_a_protocol_error(frame):
    assert read(frame, chunk(finish="STOP")).code == "provider_protocol_error"


@pytest.mark.parametrize("wrap", [lambda reply: reply, lambda reply: [reply]])
def test_whole_reply_is_not_passed_off_as_a_stream(wrap):
    body = json.dumps(wrap(chunk("private", finish="STOP")), indent=2).encode()
    error = decode(ADAPTER, body).error
    assert error.code == "streaming_unsupported"
    assert "private" not in error.message


@given(damaged(FULL), st.lists(st.integers(1, 200), max_size=12))
def test_damaged_frames_give_one_typed_outcome_however_they_are_cut(frames, sizes):
    body = sse(*frames)
    outcome = decode(ADAPTER, body)
    assert outcome.completed or outcome.code.startswith(("provider_", "invalid_tool_call"))
    assert decode(ADAPTER, cut(body, sizes)).comparable() == outcome.comparable()
