"""Each bound is checked at its limit and just past it. The limit is set to the size of the wire
items, so they need no padding.
"""

import gc
import re
import sys
import types
from typing import Any

import attrs

from spectre.adapter import Bounds
from spectre_conformance._bench import SCRIPT, Bench
from spectre_conformance._check import Breach, Skip, check, not_checked, noting, show
from spectre_conformance._reading import Decoded, utf8
from spectre_conformance._replays import richer_replies

_LONG = attrs.evolve(SCRIPT, deltas=("short ", "long " * 120 + "日本語🙂" * 4, " short"))
_EMPTY_EVENTS = 600
_MAX_OBJECTS = 100_000


@check(
    "A batch holds at most max_events_per_item events, and none is lost.",
    "Keep the events that do not fit, and hand them over from more().",
    needs="chunking",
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
    "Text, reasoning and arguments come in pieces of at most max_delta_bytes, and none is refused.",
    "Measure text in UTF-8 bytes, and emit several deltas for what is longer.",
    needs="text",
)
async def delta_size(bench: Bench) -> None:
    longest = len(_LONG.deltas[1].encode())
    wire = bench.wire(_LONG)
    (whole := bench.decode(wire)).expect(_LONG.text)
    cases = [(wire, whole, limit) for limit in (longest, longest - 1, 5)]
    for wire, whole, limit in *cases, *((*reply, 5) for reply in richer_replies(bench)):
        with noting(f"with a limit of {limit}"):
            reading = bench.decode(wire, Bounds(max_delta_bytes=limit))
            for event in reading.events:
                if (size := _size(getattr(event, "text", None))) > limit:
                    raise Breach(f"{size} bytes in {show(event)}")
            reading.expect_same(whole)


@check(
    "A reply of exactly max_reply_bytes is accepted.",
    "Compare with >, and count the reply's text rather than its wire.",
    needs="delta-size",
)
async def reply_at_limit(bench: Bench) -> None:
    limit = len(_LONG.text.encode())
    with noting(f"with a reply and a limit of {limit} bytes"):
        bench.decode(bench.wire(_LONG), Bounds(max_reply_bytes=limit)).expect(_LONG.text)


@check(
    "An item of exactly max_transport_chunk_bytes is accepted.",
    "Compare with >, and apply the limit to each item alone.",
    needs="delta-size",
)
async def item_at_limit(bench: Bench) -> None:
    wire, size = _largest_item(bench)
    with noting(f"with an item and a limit of {size} bytes"):
        bench.decode(wire, Bounds(max_transport_chunk_bytes=size)).expect(_LONG.text)


@check(
    "An item one byte past max_transport_chunk_bytes is refused.",
    "Measure each item first in feed(), and fail with provider_stream_overflow.",
    needs="item-at-limit",
)
async def item_past_limit(bench: Bench) -> None:
    wire, size = _largest_item(bench)
    with noting(f"with an item of {size} bytes and a limit of {size - 1}"):
        _expect_overflow(bench.decode(wire, Bounds(max_transport_chunk_bytes=size - 1)))


@check(
    "A wire event of exactly max_parser_residual_bytes is accepted.",
    "Compare with >, and measure one event, without the line ends around it.",
    needs="chunking delta-size",
)
async def event_at_limit(bench: Bench) -> None:
    wire, at = _largest_event(bench)
    size = _line_size(wire[at]) if _is_lines(wire) else len(wire[at])
    for how, items in _deliveries(wire).items():
        with noting(f"with event {at} and a limit of {size} bytes, sent {how}"):
            bench.decode(items, Bounds(max_parser_residual_bytes=size)).expect(_LONG.text)


@check(
    "A wire event one byte past max_parser_residual_bytes is refused, whether or not it ends.",
    "Measure whole events and the unfinished one, and fail with provider_stream_overflow.",
    needs="event-at-limit",
)
async def event_past_limit(bench: Bench) -> None:
    wire, at = _largest_event(bench)
    if _is_lines(wire):
        size = _line_size(wire[at])
        limit, unended = size - 1, wire[at].rstrip(b"\r\n")
    else:
        # Whether a binary frame's header counts is the adapter's choice.
        size = len(wire[at])
        limit, unended = size // 2, wire[at][:-1]
    for how, items in (_deliveries(wire) | {"without its end": [*wire[:at], unended]}).items():
        with noting(f"with event {at} of {size} bytes and a limit of {limit}, sent {how}"):
            reading = Decoded()
            reading.feed(bench.decoder(Bounds(max_parser_residual_bytes=limit)), items)
            _expect_overflow(reading)


@check(
    "A decoder does not grow with events that hold no output, which no limit counts.",
    "Keep the unfinished event and what the ending needs, and not the frames that were read.",
    needs="text",
)
async def memory(bench: Bench) -> None:
    wire = bench.wire(attrs.evolve(SCRIPT, deltas=("a", *[""] * _EMPTY_EVENTS, "z")))
    if len(wire) < _EMPTY_EVENTS:
        raise not_checked("have encode give an item for an empty delta too")
    reading, decoder, third = Decoded(), bench.decoder(), _EMPTY_EVENTS // 3
    reading.feed(decoder, wire[:third])
    before = _footprint(decoder)
    reading.feed(decoder, wire[third : 2 * third])
    # A decoder may keep a list of the deltas' texts, which costs one pointer for each.
    if (growth := _footprint(decoder) - before) > 16 * third:
        raise Breach(f"{growth:,} more bytes held after {third} empty deltas")


def _footprint(root: object) -> int:
    """The bytes of the data that can be reached from an object."""
    found, waiting = {id(root): root}, [root]
    while waiting and len(found) < _MAX_OBJECTS:
        for inner in gc.get_referents(waiting.pop()):
            is_code = isinstance(inner, type | types.ModuleType | types.FunctionType)
            if not is_code and id(inner) not in found:
                found[id(inner)] = inner
                waiting.append(inner)
    return sum(map(sys.getsizeof, found.values()))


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


def _largest_event(bench: Bench) -> tuple[list[bytes], int]:
    if not bench.is_byte_stream:
        raise Skip("the items are no byte stream, so no parser holds half an event")
    wire = bench.wire(_LONG)
    if wire[0].startswith((b"data:", b"event:", b"id:", b":")):
        # An item may hold two server-sent events, or one line of an event.
        events = re.findall(rb".+?(?:\n\r?\n|\Z)", b"".join(wire), re.DOTALL)
        wire = events if len(events) > 1 else wire
    sizes = list(map(_line_size if _is_lines(wire) else len, wire))
    return wire, sizes.index(max(sizes))


def _is_lines(wire: list[bytes]) -> bool:
    """Whether line ends separate the events. In a binary frame they are ordinary bytes."""
    return all(
        event.endswith((b"\n", b"\r")) and not re.search(rb"[\0-\x08]", event)
        for event in wire[:-1]
    )


def _line_size(event: bytes) -> int:
    return len(event.replace(b"\r\n", b"\n").strip(b"\r\n"))


def _deliveries(wire: list[bytes]) -> dict[str, list[bytes]]:
    body = b"".join(wire)
    return {
        "an event at a time": wire,
        "in one item": [body],
        "a byte at a time": [bytes([byte]) for byte in body],
    }


def _expect_overflow(reading: Decoded) -> None:
    if not reading.overflowed:
        raise Breach(f"the ending {show(reading.ending)} in place of provider_stream_overflow")
