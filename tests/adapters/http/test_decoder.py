"""The shared decoder, through a small dialect that uses all of it."""

import json
from typing import Any, Literal

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectre import Finish, Reasoning, SpectreError
from spectre.adapter import Bounds, Descriptor, Endpoint, ProviderArguments, ProviderDelta
from spectre_adapters.http import Frame, FrameDecoder, wire_settings
from tests.support.recordings import chunkings, decode, sse


class Say(Frame, tag="say"):
    text: str
    id: str | None = None


class Do(Frame, tag="do"):
    method: str
    given: dict[str, Any] = msgspec.field(default_factory=dict)


class Toy(FrameDecoder):
    frame_type = Say | Do
    end_marker = b"END"

    def request_id(self, frame):
        return getattr(frame, "id", None)

    def read(self, frame, reply):
        if isinstance(frame, Say):
            reply.text(frame.text)
            self.place = frame.id
        elif frame.method == "stop":
            reason = frame.given["reason"]
            reply.stop({finish.value: finish for finish in Finish}.get(reason, reason))
        else:
            getattr(reply, frame.method)(**frame.given)


class ToyLines(Toy):
    framing = "ndjson"


class Dialect:
    def __init__(self, decoder, body=None):
        self.decoder = decoder
        self.compile = lambda request: Descriptor(body=body or {})


def say(text, **more):
    return {"type": "say", "text": text, **more}


def do(method, **given):
    return {"type": "do", "method": method, "given": given}


def call(**given):
    return do("tool_call", **given)


def run(body, decoder=Toy, **limits):
    outcome = decode(Dialect(decoder), body, **limits)
    for chunks in chunkings(body):
        assert decode(Dialect(decoder), chunks, **limits).comparable() == outcome.comparable()
    return outcome


def calls(*fragments):
    completed = run(sse(*fragments, b"END")).completed
    assert len({made.id for made in completed.tool_calls}) == len(completed.tool_calls)
    return [(made.name, made.arguments) for made in completed.tool_calls]


STOP = do("stop", reason="stop")


def test_each_wire_delta_is_one_event_and_nothing_follows_the_end():
    outcome = run(sse(say("a", id="r1"), say(""), say("b"), b"END", say("c"), b"{"))
    assert outcome.events[0].request_id == "r1"
    assert outcome.events[1:-1] == [ProviderDelta("a"), ProviderDelta("b")]
    assert outcome.completed.finish == "stop"


def test_keep_alives_and_unknown_types_are_skipped():
    noise = b": hi\n\nevent: ping\ndata: 12:00\n\nid: 4\n\nodd: 1\n\n"
    noise += sse(b"", b"ping", {"type": "new", "text": 1})
    assert run(noise + sse(say("a")) + noise).events[1:] == [ProviderDelta("a")]


def test_events_beyond_a_batch_wait_for_more_even_after_finish():
    body = sse(say("abcdefgh"), STOP, say("ijklmnop")).rstrip()
    outcome = run(body, max_events_per_item=1, max_delta_bytes=4)
    assert (outcome.text, outcome.code) == ("abcdefghijklmnop", None)


@given(st.text("aé€🐢", max_size=30), st.integers(1, 12))
def test_long_deltas_are_split_without_loss(text, limit):
    outcome = decode(Dialect(Toy), sse(say(text)), max_delta_bytes=limit)
    assert outcome.text == text
    for piece in (event.text for event in outcome.events[1:]):
        assert len(piece if isinstance(piece, bytes) else piece.encode()) <= limit


def test_item_may_be_exactly_the_chunk_bound():
    body = sse(say("a"), b"END")
    assert decode(Dialect(Toy), [body], max_transport_chunk_bytes=len(body)).code is None
    outcome = decode(Dialect(Toy), [body], max_transport_chunk_bytes=len(body) - 1)
    assert (outcome.code, outcome.error.dispatch) == ("provider_stream_overflow", "unknown")


@pytest.mark.parametrize(
    ("bad", "code", "dispatch"),
    [
        (sse(b"{oops"), "provider_protocol_error", "unknown"),
        (sse(say(5)), "provider_protocol_error", "unknown"),
        (sse(None), "provider_protocol_error", "unknown"),
        (sse(b'{"x":' + b"[" * 5_000 + b"]" * 5_000 + b"}"), "provider_protocol_error", "unknown"),
        (sse(b"9" * 5_000), "provider_protocol_error", "unknown"),
        (sse(say("x" * 30_000)), "provider_stream_overflow", "unknown"),
        (sse(do("stop", reason="abort")), "provider_error", "unknown"),
        (sse({"type": "error", "message": "no"}), "provider_error", None),
        (sse(do("end") | {"error": "no"}), "provider_error", None),
        (sse(STOP, {"error": "no"}), "provider_error", None),
        (b"event: error\ndata: no\n\n", "provider_error", None),
        (b'{\n  "error": {"code": 503}\n}\n', "provider_unavailable", None),
    ],
    ids=lambda value: value[:30] if isinstance(value, bytes) else "",
)
def test_failure_comes_after_the_text_before_it(bad, code, dispatch):
    outcome = run(sse(say("a")) + bad + sse(STOP, b"END"), max_parser_residual_bytes=20_000)
    assert (outcome.text, outcome.code, outcome.error.dispatch) == ("a", code, dispatch)


@pytest.mark.parametrize("decoder", [Toy, ToyLines])
@pytest.mark.parametrize(
    ("body", "code", "words"),
    [
        (b'{"error": "no room"}', "provider_error", "no room"),
        (b'\n{\n"error":\n\n"no room"\n}\n', "provider_error", "no room"),
        (b'{\n"detail": "no route"}', "provider_error", "no route"),
        (b'{\n"answer": "private"}', "streaming_unsupported", "before it"),
        (b"<html>\n\n<p>Sign in</p>", "provider_protocol_error", "Sign in"),
        (b"busy\n\n" * 14_000, "provider_protocol_error", ""),
    ],
    ids=range(6),
)
def test_body_that_is_no_stream_says_what_it_is(decoder, body, code, words):
    outcome = decode(Dialect(decoder), body)
    assert outcome.code == code
    assert outcome.error.message.endswith(words)


@pytest.mark.parametrize("decoder", [Toy, ToyLines])
def test_body_cut_anywhere_before_its_reason_is_truncated_and_after_it_is_whole(decoder):
    frames = [say("é"), STOP, do("usage", input_tokens=1)]
    body = sse(*frames) if decoder is Toy else "\n".join(map(json.dumps, frames)).encode()
    whole = body.index(b"}}") + 2
    for end in range(len(body) + 1):
        code = decode(Dialect(decoder), body[:end]).code
        assert code == ("provider_truncated" if end < whole else None)


def test_finishing_holds_from_the_reason_until_more_output():
    decoder = Toy(Descriptor(body={}), Bounds())
    seen = []
    for frame in (say("a"), STOP, say(""), say("b")):
        decoder.feed(sse(frame))
        seen.append(decoder.finishing)
    assert seen == [False, True, True, False]


def test_trailing_stop_does_not_hide_the_token_limit():
    assert run(sse(do("stop", reason="length"), STOP)).completed.finish == "length"


def test_placeholder_usage_is_not_reported():
    assert run(sse(do("usage", input_tokens=0, output_tokens=0), STOP)).usage == {}


def test_resumed_decoder_does_not_start_and_has_no_cursor_while_it_holds_events():
    decoder = Toy(Descriptor(body={}), Bounds(max_events_per_item=1), "1")
    assert decoder.feed(sse(say("a", id="2"), say("b", id="3"))) == [ProviderDelta("a")]
    assert decoder.cursor() is None
    assert decoder.more() == [ProviderDelta("b")]
    assert decoder.cursor() == "3"


def test_bad_utf8_is_replaced_and_half_a_pair_is_passed_on():
    outcome = run(sse(b'{"type":"say","text":"a\xff"}', say("\ud83d")))
    assert outcome.events[1:] == [ProviderDelta("a\ufffd"), ProviderDelta("\ud83d")]


def test_calls_and_traces_are_valid_text():
    assert calls(
        call(id="\ud83d", name="f\udc22", arguments='{"a":"\ud83d'),
        call(arguments='\udc22","\\ud83d":1}'),
    ) == [("f\ufffd", {"a": "🐢", "\ufffd": 1})]
    pieces = do("trace", key=0, text="\ud83d"), do("trace", key=0, text="\udc22", signature="s")
    assert run(sse(*pieces, STOP)).completed.traces == (Reasoning(text="🐢", signature="s"),)


@pytest.mark.parametrize(
    "fragments",
    [
        pytest.param(["a0f{", "b1g{", "-0-}", "-1-}"], id="by index"),
        pytest.param(["a0f{", "b0g{", "a0-}", "b0-}"], id="by id"),
        pytest.param(["--f{", "---}", "--g{", "---}"], id="by order"),
        pytest.param(["a0f{", "a1g{", "a0-}", "a1-}"], id="one id for all"),
        pytest.param(["a0f{", "b0-}", "c1g{", "d1-}"], id="an id for each fragment"),
        pytest.param(["-0f{", "-0f}", "-0g{", "-0g}"], id="repeated names"),
    ],
)
def test_fragments_find_their_call(fragments):
    def fragment(spec):
        id, index, name, text = (None if c == "-" else c for c in spec)
        return call(id=id, index=index and int(index), name=name, arguments=text)

    assert calls(*map(fragment, fragments)) == [("f", {}), ("g", {})]


def test_whole_calls_to_one_tool_stay_apart_without_ids():
    fragments = [call(name="f", arguments={"n": n}) for n in range(12)]
    assert calls(*fragments) == [("f", {"n": n}) for n in range(12)]


def test_made_up_ids_differ_between_turns():
    body = sse(call(name="f"), STOP)
    first, second = (decode(Dialect(Toy, {"turn": n}), body).completed for n in (1, 2))
    assert first.tool_calls[0].id != second.tool_calls[0].id


@pytest.mark.parametrize(
    "frames",
    [
        *[[call(name="f", arguments=text)] for text in ("{", "[]", '{"a":NaN}', '{"a":1e999}')],
        [call(name="f", arguments='{"a":' * 200 + "1" + "}" * 200)],
        [call(id="a", arguments="{}")],
        [call(name="f"), do("stop", reason="length")],
    ],
)
def test_unusable_call_fails(frames):
    assert run(sse(*frames, b"END")).code == "invalid_tool_call"


def test_arguments_are_progress_and_are_bounded():
    body = sse(call(name="f", arguments='{"a":'), call(arguments="1}"), STOP)
    outcome = run(body, max_reply_bytes=7)
    assert (outcome.joined(ProviderArguments), outcome.code) == ('{"a":1}', None)
    assert run(body, max_reply_bytes=6).code == "provider_response_too_large"


@pytest.mark.parametrize("frame", [lambda n: call(id=f"{n}"), lambda n: do("trace", key=n)])
def test_endless_empty_calls_and_traces_are_bounded(frame):
    outcome = decode(Dialect(Toy), sse(*map(frame, range(5_000))), max_reply_bytes=1)
    assert outcome.code == "provider_response_too_large"


class Settings(msgspec.Struct):
    stream_usage: bool = True
    mode: Literal["a", "b"] = "a"


@pytest.mark.parametrize(
    ("wire", "cure"),
    [
        ({"stream_usge": False}, 'did you mean "stream_usage"'),
        ({"zzz": 1}, "use one of stream_usage, mode"),
        ({"stream_usage": "no"}, "true, false"),
        ({"mode": "c"}, "use one of 'a', 'b'"),
    ],
)
def test_bad_wire_setting_names_the_cure(wire, cure):
    with pytest.raises(SpectreError, match=cure) as caught:
        wire_settings(Endpoint(name="p", wire=wire), Settings)
    assert caught.value.code == "invalid_provider"
