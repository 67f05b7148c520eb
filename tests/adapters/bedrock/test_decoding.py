import json
import struct
from zlib import crc32

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectre import Reasoning, ToolCall
from spectre.adapter import Endpoint
from spectre_adapters.bedrock import BedrockAdapter
from tests.support.clouds import (
    BEGINNING,
    HELLO,
    delta,
    ending,
    event,
    exception,
    header,
    message,
    offline,  # noqa: F401
    start,
    stop,
)
from tests.support.recordings import cut, damaged, decode, recordings

ADAPTER = BedrockAdapter(Endpoint(name="p", wire={"region": "us-east-1"}))
FULL = [
    ("messageStart", {"role": "assistant"}),
    ("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"reasoningContent": {"text": "Hm"}}}),
    (
        "contentBlockDelta",
        {"contentBlockIndex": 0, "delta": {"reasoningContent": {"signature": "s"}}},
    ),
    ("contentBlockDelta", {"contentBlockIndex": 1, "delta": {"text": "Tide 🌊"}}),
    (
        "contentBlockStart",
        {"contentBlockIndex": 2, "start": {"toolUse": {"toolUseId": "a", "name": "f"}}},
    ),
    ("contentBlockDelta", {"contentBlockIndex": 2, "delta": {"toolUse": {"input": '{"n":'}}}),
    ("contentBlockDelta", {"contentBlockIndex": 2, "delta": {"toolUse": {"input": "1}"}}}),
    ("contentBlockStop", {"contentBlockIndex": 2}),
    (
        "contentBlockDelta",
        {"contentBlockIndex": 3, "delta": {"reasoningContent": {"redactedContent": "eA=="}}},
    ),
    (
        "contentBlockStart",
        {"contentBlockIndex": 4, "start": {"toolUse": {"toolUseId": "b", "name": "g"}}},
    ),
    ("messageStop", {"stopReason": "tool_use"}),
    ("metadata", {"usage": {"inputTokens": 5, "outputTokens": 9, "totalTokens": 14}}),
]


def stream(events):
    kind = header(":message-type", "event")
    return b"".join(message(header(":event-type", name) + kind, data) for name, data in events)


def read(*pieces, **limits):
    return decode(ADAPTER, b"".join(pieces), **limits)


@pytest.mark.parametrize("recording", recordings("bedrock"))
def test_real_stream_gives_its_expected_outcome(recording):
    expected = recording.label["expected"]
    label = {"expected": expected | {"reasoning": expected["reasoning"] or None}}
    attrs.evolve(recording, label=label).check(ADAPTER)


@pytest.mark.parametrize("recording", recordings("bedrock"))
def test_real_stream_with_any_byte_changed_fails(recording):
    body, text = recording.body, recording.label["expected"]["text"]
    for at in range(0, len(body), 1 if len(body) < 2000 else 7):
        outcome = read(body[:at], bytes([body[at] ^ 1 << at % 8]), body[at + 1 :])
        assert outcome.code == "provider_protocol_error", at
        assert "checksum" in outcome.error.message
        assert text.startswith(outcome.text)


def test_the_tests_encoder_writes_what_botocore_reads():
    from botocore.eventstream import EventStreamBuffer

    (buffer := EventStreamBuffer()).add_data(stream(FULL))
    assert [(m.headers[":event-type"], json.loads(m.payload)) for m in buffer] == FULL


def test_text_before_a_bad_checksum_counts_and_the_damaged_text_does_not():
    outcome = read(
        BEGINNING, delta(text="good"), delta(text="bad").replace(b"bad", b"sad"), ending()
    )
    assert (outcome.text, outcome.code) == ("good", "provider_protocol_error")


def test_parts_keep_their_order():
    outcome = read(stream(FULL))
    assert (outcome.text, outcome.reasoning) == ("Tide 🌊", "Hm")
    assert outcome.completed.tool_calls == (ToolCall("a", "f", {"n": 1}), ToolCall("b", "g"))
    assert outcome.completed.traces == (
        Reasoning(text="Hm", signature="s"),
        Reasoning(encrypted="eA=="),
    )
    assert outcome.completed.layout == (
        ("reasoning", 1),
        ("text", 7),
        ("tool_call", 1),
        ("reasoning", 1),
        ("tool_call", 1),
    )


def test_a_cut_before_the_reason_is_never_a_success():
    body = stream(FULL)
    whole = len(stream(FULL[:-1]))
    for end in range(len(body)):
        outcome = read(body[:end])
        assert outcome.code == (None if end >= whole else "provider_truncated")
        assert outcome.usage == {}


def test_usage_without_a_reason_is_a_cut():
    assert read(stream([*FULL[:4], FULL[-1]])).code == "provider_truncated"


def test_usage_may_come_before_the_reason():
    outcome = read(stream([*FULL[:4], FULL[-1], ("messageStop", {"stopReason": "max_tokens"})]))
    assert (outcome.completed.finish, outcome.usage["output_tokens"]) == ("length", 9)


@pytest.mark.parametrize(
    ("reason", "finish"),
    [
        ("end_turn", "stop"),
        ("stop_sequence", "stop"),
        ("max_tokens", "length"),
        ("model_context_window_exceeded", "length"),
        ("guardrail_intervened", "content_filter"),
        ("content_filtered", "content_filter"),
        ("malformed_model_output", None),
        ("malformed_tool_use", None),
    ],
)
def test_reason_becomes_a_finish_or_a_failure(reason, finish):
    outcome = read(BEGINNING, delta(text="a"), ending(reason))
    assert (outcome.completed and outcome.completed.finish) == finish
    assert outcome.code == (None if finish else "provider_error")


@pytest.mark.parametrize(("stated", "total"), [(5, 137), (5, None), (135, 137)])
def test_input_counts_the_cache_once(stated, total):
    cached = {"cacheReadInputTokens": 100, "cacheWriteInputTokens": 30}
    usage = read(BEGINNING, ending(inputTokens=stated, totalTokens=total, **cached)).usage
    assert usage == {
        "input_tokens": 135,
        "output_tokens": 2,
        "cache_read_tokens": 100,
        "cache_write_tokens": 30,
    }


def test_an_impossible_count_is_left_out():
    outcome = read(BEGINNING, delta(text="a"), ending(cacheReadInputTokens=-4))
    assert (outcome.code, outcome.usage) == (None, {"output_tokens": 2})


def test_hosted_tools_citations_and_images_are_details_and_no_calls():
    hosted = {"toolUseId": "h", "name": "nova_grounding", "type": "server_tool_use"}
    outcome = read(
        BEGINNING,
        start(0, toolUse=hosted),
        delta(0, toolUse={"input": "{}"}),
        stop(0),
        delta(1, citation={"title": "Tides"}),
        delta(2, image={"source": {"bytes": "eA=="}}),
        ending(),
    )
    assert outcome.completed.tool_calls == ()
    assert outcome.completed.details == {
        "blocks": [
            {"contentBlockIndex": 0, "start": {"toolUse": hosted}},
            {"contentBlockIndex": 0, "delta": {"toolUse": {"input": "{}"}}},
        ],
        "citations": [{"title": "Tides"}],
        "media": [{"contentBlockIndex": 2, "delta": {"image": {"source": {"bytes": "eA=="}}}}],
    }


@pytest.mark.parametrize(
    ("kind", "code", "retryable", "dispatch"),
    [
        ("throttlingException", "provider_rate_limited", True, None),
        ("serviceUnavailableException", "provider_unavailable", True, None),
        ("internalServerException", "provider_error", True, None),
        ("modelStreamErrorException", "provider_error", True, None),
        ("modelTimeoutException", "provider_unavailable", True, "unknown"),
        ("validationException", "provider_rejected", False, None),
        ("somethingNewException", "provider_error", False, None),
    ],
)
def test_exception_in_the_stream_fails_it(kind, code, retryable, dispatch):
    outcome = read(BEGINNING, delta(text="a"), exception(kind, "Oh no."), ending())
    error = outcome.error
    assert (error.code, error.retryable, error.dispatch) == (code, retryable, dispatch)
    assert (outcome.text, error.message.endswith("Oh no.")) == ("a", True)


def test_an_error_in_the_headers_alone_fails_the_stream():
    fields = {":message-type": "error", ":error-code": "InternalError", ":error-message": "Oh no."}
    headers = b"".join(header(*field) for field in fields.items())
    assert "Oh no." in read(BEGINNING, message(headers, b"")).error.message


def test_unknown_events_and_headers_of_every_type_are_skipped():
    sizes = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
    odd = b"".join(bytes([1, 97 + kind, kind]) + b"\x07" * size for kind, size in sizes.items())
    headers = odd + b"\x01z\x06\x00\x02\xff\xfe" + header(":event-type", "contentBlockDelta")
    unknown = message(header(":event-type", "news"), b"\xff" * 300)
    body = BEGINNING + unknown * 9 + message(headers, {"delta": {"text": "a"}}) + ending()
    outcome = decode(ADAPTER, cut(body, [50] * 100), max_parser_residual_bytes=400)
    assert (outcome.text, outcome.code) == ("a", None)


def prelude(size, header_size):
    lengths = struct.pack(">II", size, header_size)
    return lengths + struct.pack(">I", crc32(lengths))


@pytest.mark.parametrize(
    "fault",
    [
        prelude(0, 0),
        prelude(20, 5),
        message(b"\x05ab", {}),
        message(b"\x01a\x07\x00\x09ab", {}),
        message(b"\x01a\x63", {}),
        message(header(":event-type", "contentBlockDelta"), b"{"),
        delta(7, toolUse={"input": "{}"}),
        BEGINNING,
        b"".join(start(index, image={}) for index in range(1025)),
    ],
    ids=range(9),
)
def test_a_malformed_stream_is_a_protocol_error(fault):
    assert read(BEGINNING, fault, ending()).code == "provider_protocol_error"


def test_a_message_too_large_is_refused_from_its_length_alone():
    assert read(prelude(5000, 0), max_parser_residual_bytes=999).code == "provider_stream_overflow"


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b'{"output": {"message": {"content": [{"text": "Hi"}]}}}', "streaming_unsupported"),
        (b'{"message": "No such route"}', "provider_error"),
        (b"<html>Sign in</html>", "provider_protocol_error"),
        (b"data: {}\n\n" * 10_000, "provider_protocol_error"),
    ],
    ids=range(4),
)
def test_a_body_in_another_format_is_named(body, code):
    error = read(body).error
    assert error.code == code
    assert "checksum" not in error.message


def test_text_after_a_whole_reply_is_not_read():
    assert read(HELLO, event("contentBlockDelta", delta={"text": "!"})).text == "Hello"


@given(damaged([data for _, data in FULL]), st.lists(st.integers(1, 200), max_size=20))
def test_damaged_events_never_break_the_decoder(payloads, sizes):
    body = stream(zip((name for name, _ in FULL), payloads, strict=True))
    assert decode(ADAPTER, cut(body, sizes)).comparable() == read(body).comparable()
