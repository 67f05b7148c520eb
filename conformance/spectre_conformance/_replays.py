"""One reply, delivered in every way and cut at every point."""

import contextlib
from collections.abc import Iterator
from typing import Any

import attrs

from spectre_conformance._bench import BOUNDS, Bench
from spectre_conformance._check import Breach, noting, show
from spectre_conformance._reading import Decoded
from spectre_conformance._scripts import CALL, FRAGMENTED, REASONING, calling_tools
from spectre_conformance._subject import Script


def richer_replies(bench: Bench) -> Iterator[tuple[list[Any], Decoded]]:
    """A reply with reasoning and a tool call, if the adapter can read one. If it cannot, other
    checks report that.
    """
    reading = Decoded()
    with contextlib.suppress(Exception):
        if bench.carries(tool_calls=(CALL,)):
            wire = bench.wire(attrs.evolve(calling_tools(FRAGMENTED), reasoning=REASONING))
            reading = bench.decode(wire)
        elif bench.carries(reasoning=REASONING):
            reading = bench.decode(wire := bench.wire(Script(reasoning=REASONING)))
    if reading.finish is not None:
        yield wire, reading


def pieces(body: Any, size: int = BOUNDS.max_transport_chunk_bytes) -> list[Any]:
    return [body[at : at + size] for at in range(0, len(body), size)]


def expect_any_size(bench: Bench, body: Any, whole: Decoded) -> None:
    for size in BOUNDS.max_transport_chunk_bytes, 1, 2, 3, 7:
        with noting(f"with the body in items of {size}"):
            _expect_same(bench.decode(pieces(body, size)), whole)


def expect_any_split(bench: Bench, body: Any, whole: Decoded) -> None:
    expect_any_size(bench, body, whole)
    for at in range(1, len(body)):
        with noting(f"with the body split at {at}, before {body[at : at + 20]!r:.80}"):
            _expect_same(bench.decode([*pieces(body[:at]), *pieces(body[at:])]), whole)


def _expect_same(reading: Decoded, whole: Decoded) -> None:
    if whole.finish is not None:
        reading.expect_same(whole)
    # A decoder that raises loses the events of that item, so only the failure has to be the same.
    elif getattr(reading.error, "code", None) != getattr(whole.error, "code", None):
        raise Breach(f"the ending {show(reading.ending)} in place of {show(whole.ending)}")
    else:
        reading.expect_same(whole, "finish")


def expect_no_cut_completes(bench: Bench, wire: list[Any], whole: Decoded) -> None:
    for items in _cuts(bench, wire):
        with noting(f"with the body cut at {sum(map(_length, items))}, after {_tail(items)}"):
            cut = bench.decode(items)
            if cut.finish is None:
                # The provider's own error may come before the cut, and be a true refusal.
                if whole.finish is not None:
                    cut.expect_billable()
                continue
            # Losing only what trails the finish reason leaves a whole answer.
            parts = ("text", "reasoning", *(("finish", "tool_calls") if whole.finish else ()))
            if any(getattr(cut, part) != getattr(whole, part) for part in parts):
                raise Breach(cut.story)


def _cuts(bench: Bench, wire: list[Any]) -> Iterator[list[Any]]:
    if (body := bench.joined(wire)) is None:
        return (wire[:at] for at in range(len(wire)))
    return (pieces(body[:at]) for at in range(len(body)))


def _length(item: Any) -> int:
    return len(item) if isinstance(item, bytes | list) else 1


def _tail(items: list[Any]) -> str:
    return repr(items[-1][-40:] if items and isinstance(items[-1], bytes) else items[-1:])[-160:]
