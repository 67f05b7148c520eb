"""Each bound, from both sides. A limit is set to the wire's size, so the wire needs no padding."""

from typing import Any

import attrs

from spectre.adapter import Bounds
from spectre_conformance._bench import SCRIPT, Bench
from spectre_conformance._check import Breach, Skip, check, show
from spectre_conformance._reading import Reading, noting, utf8

_LONG = attrs.evolve(SCRIPT, deltas=("short ", "long " * 120 + "日本語🙂" * 4, " short"))


@check(
    "A batch holds at most max_events_per_item events, and none is lost.",
    "Keep the events that do not fit, and hand them over from more().",
)
async def batch_size(bench: Bench) -> None:
    wire = bench.wire()
    body = bench.joined(wire) if bench.is_byte_stream else None
    for limit in 1, 2:
        with noting(f"with a limit of {limit}"):
            reading = bench.decode([body] if body else wire, Bounds(max_events_per_item=limit))
            if len(largest := max(reading.batches, key=len, default=())) > limit:
                raise Breach(f"a batch of {len(largest)}: {show(largest)}")
            reading.expect(SCRIPT.text)


@check(
    "A delta holds at most max_delta_bytes, and longer text is split, not refused.",
    "Measure text in UTF-8 bytes, and emit several deltas for what is longer.",
)
async def delta_size(bench: Bench) -> None:
    longest = len(_LONG.deltas[1].encode())
    for limit in longest, longest - 1, 5:
        with noting(f"with a limit of {limit}"):
            reading = bench.decode(bench.wire(_LONG), Bounds(max_delta_bytes=limit))
            for event in reading.events:
                if (size := _size(getattr(event, "text", None))) > limit:
                    raise Breach(f"{size} bytes in {show(event)}")
            reading.expect(_LONG.text)


@check(
    "A reply of exactly max_reply_bytes is accepted.",
    "Compare with >, and count the reply's text rather than its wire.",
)
async def reply_at_limit(bench: Bench) -> None:
    limit = len(_LONG.text.encode())
    with noting(f"with a reply and a limit of {limit} bytes"):
        bench.decode(bench.wire(_LONG), Bounds(max_reply_bytes=limit)).expect(_LONG.text)


@check(
    "An item of exactly max_transport_chunk_bytes is accepted.",
    "Compare with >, and apply the limit to each item alone.",
)
async def item_at_limit(bench: Bench) -> None:
    wire, size = _largest_item(bench)
    with noting(f"with an item and a limit of {size} bytes"):
        bench.decode(wire, Bounds(max_transport_chunk_bytes=size)).expect(_LONG.text)


@check(
    "An item one byte past max_transport_chunk_bytes is refused.",
    "Measure each item first in feed(), and fail with provider_stream_overflow.",
)
async def item_past_limit(bench: Bench) -> None:
    wire, size = _largest_item(bench)
    with noting(f"with an item of {size} bytes and a limit of {size - 1}"):
        _expect_overflow(bench.decode(wire, Bounds(max_transport_chunk_bytes=size - 1)))


@check(
    "A wire event of exactly max_parser_residual_bytes is accepted.",
    "Compare with >, and measure one event, without the line ends around it.",
)
async def event_at_limit(bench: Bench) -> None:
    wire, at, size = _largest_event(bench)
    for how, items in _deliveries(wire).items():
        with noting(f"with event {at} and a limit of {size} bytes, sent {how}"):
            bench.decode(items, Bounds(max_parser_residual_bytes=size)).expect(_LONG.text)


@check(
    "A wire event one byte past max_parser_residual_bytes is refused, whether or not it ends.",
    "Measure whole events and the unfinished one, and fail with provider_stream_overflow.",
)
async def event_past_limit(bench: Bench) -> None:
    wire, at, size = _largest_event(bench)
    unended = {"without its end": [*wire[:at], wire[at].rstrip(b"\r\n")]}
    for how, items in (_deliveries(wire) | unended).items():
        with noting(f"with event {at} of {size} bytes and a limit of {size - 1}, sent {how}"):
            reading = Reading()
            reading.feed(bench.decoder(Bounds(max_parser_residual_bytes=size - 1)), items)
            _expect_overflow(reading)


def _size(item: Any) -> int:
    """The bytes of text in an item. Other objects have no size that the suite can know."""
    if isinstance(item, list):
        return sum(map(_size, item))
    return len(utf8(item)) if isinstance(item, str | bytes) else 0


def _largest_item(bench: Bench) -> tuple[list[Any], int]:
    wire = bench.wire(_LONG)
    if not (size := max(map(_size, wire))):
        raise Skip("the items are objects, which have no size in bytes")
    return wire, size


def _largest_event(bench: Bench) -> tuple[list[bytes], int, int]:
    if not bench.is_byte_stream:
        raise Skip("the items are no byte stream, so no parser holds half an event")
    wire = bench.wire(_LONG)
    sizes = [len(event.replace(b"\r\n", b"\n").strip(b"\r\n")) for event in wire]
    return wire, sizes.index(max(sizes)), max(sizes)


def _deliveries(wire: list[bytes]) -> dict[str, list[bytes]]:
    body = b"".join(wire)
    return {
        "an event at a time": wire,
        "in one item": [body],
        "a byte at a time": [bytes([byte]) for byte in body],
    }


def _expect_overflow(reading: Reading) -> None:
    if not reading.overflowed:
        raise Breach(f"the ending {show(reading.ending)} in place of provider_stream_overflow")
