import itertools
import tracemalloc

import pytest
from httpx_sse._decoders import SSEDecoder
from hypothesis import given
from hypothesis import strategies as st

from spectre_adapters.http._framing import (
    ERROR,
    MESSAGE,
    OVERFLOW,
    STRAY,
    NdjsonFraming,
    SseFraming,
    parse_block,
)
from tests.support.recordings import cut

WORDS = [b"data: ", b"data:", b"event: ", b"id: 1", b"error:", b":", b" ", b"x", b"{}", b"\xff"]
BODIES = st.lists(
    st.sampled_from([*WORDS, b"\n", b"\n\n", b"\r", b"\r\n", b"\xef\xbb\xbf"]), max_size=30
).map(b"".join)


def events(framing, chunks):
    found = []
    for chunk in chunks:
        for event in framing.feed(chunk):
            found.append(event)
            if event[0] == OVERFLOW:
                return found
    return found + framing.finish()


def test_private_httpx_sse_decoder_still_behaves_as_assumed():
    decoder = SSEDecoder()
    assert decoder.decode("") is None
    assert [decoder.decode(line) for line in ("data:  a\x85", "data", "retry: x")] == [None] * 3
    event = decoder.decode("")
    assert (event.event, event.data) == ("message", " a\x85\n")
    decoder.decode("event: named")
    assert decoder.decode("").event == "named"


LINES = st.tuples(
    st.sampled_from([b"data: ", b"data: ", b"event: ", b"data:", b"id: ", b":"]),
    st.lists(st.sampled_from(WORDS), max_size=3).map(b"".join),
).map(b"".join)


@given(st.lists(LINES, min_size=1, max_size=3).map(b"\n".join))
def test_fast_paths_agree_with_httpx_sse(block):
    assert SseFraming(1000).feed(block + b"\n\n") == parse_block(block)


@pytest.mark.parametrize("framing", [SseFraming, NdjsonFraming])
@given(BODIES, st.lists(st.integers(0, 9)), st.integers(1, 40))
def test_events_never_depend_on_chunking(framing, body, sizes, limit):
    whole = events(framing(limit), [body])
    assert events(framing(limit), cut(body, sizes)) == whole
    assert events(framing(limit), cut(body, itertools.repeat(1))) == whole


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"\xef\xbb\xbfdata: a\n\n", [(MESSAGE, b"a")]),
        (b"data: a\r\rdata: b\r\n\r\n", [(MESSAGE, b"a"), (MESSAGE, b"b")]),
        (b"data: a\ndata:b\nevent: e\n\n", [("e", b"a\nb")]),
        ("data: a\u2028b\n\n".encode(), [(MESSAGE, "a\u2028b".encode())]),
        (b": ping\n\n\n\ndata: last", [(MESSAGE, b"last")]),
        (b"error: no\ndata: a\n\n", [(ERROR, b"no"), (MESSAGE, b"a")]),
        (b': wait\n{\n "a": 1\n}', [(STRAY, b'{\n "a": 1\n}')]),
        (b"dat", []),
    ],
)
def test_sse_forms(body, expected):
    assert events(SseFraming(100), [body]) == expected


@pytest.mark.parametrize(
    ("framing", "event", "end"),
    [
        (SseFraming, b"data: 12345", b"\n\n"),
        (SseFraming, b"data: 12345", b"\r\n\r\n"),
        (SseFraming, b"data: 1\ndata: 2", b"\n\n\n"),
        (NdjsonFraming, b'{"a": 1}', b"\n"),
        (NdjsonFraming, b'{"a": 1}', b"\r\n"),
    ],
)
@pytest.mark.parametrize("size", [1, 100])
def test_exactly_the_limit_passes_and_one_byte_more_does_not(framing, event, end, size):
    chunks = cut((event + end) * 2, itertools.repeat(size))
    assert [name for name, _ in events(framing(len(event)), chunks)] == [MESSAGE, MESSAGE]
    assert [name for name, _ in events(framing(len(event) - 1), chunks)] == [OVERFLOW]


@pytest.mark.parametrize(
    ("framing", "chunk"), [(SseFraming, b"x"), (SseFraming, b"data:\n"), (NdjsonFraming, b"x")]
)
def test_endless_event_is_refused_in_bounded_memory(framing, chunk):
    tracemalloc.start()
    try:
        found = events(framing(200_000), itertools.repeat(chunk * 100, 100_000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found == [(OVERFLOW, b"")]
    assert peak < 800_000
