"""The events that a decoder makes of a reply, however it is cut."""

from collections.abc import Iterator
from typing import Any

import attrs

from spectre import Finish, SpectreError, Usage
from spectre_conformance._bench import SCRIPT, Bench
from spectre_conformance._check import Breach, Skip, check, show
from spectre_conformance._reading import noting

_TYPES: dict[str, Any] = {
    "request_id": str | None,
    "text": str | bytes,
    "usage": Usage,
    "finish": Finish,
    "tool_calls": tuple,
    "traces": tuple,
    "error": SpectreError,
    "sequence": int | None,
}
# A decoder that presumes an ending presumes `stop`, so this one tells the two apart.
_CAPPED = attrs.evolve(SCRIPT, finish=Finish.LENGTH)


@check(
    "A decoder returns sequences of provider events, whose fields have their declared types.",
    "Return a list of the events in spectre.adapter, and an empty one for half an event.",
)
async def event_types(bench: Bench) -> None:
    reading = bench.decode(bench.wire())
    for event in reading.events:
        for name, kind in _TYPES.items():
            if hasattr(event, name) and not isinstance(getattr(event, name), kind):
                raise Breach(f"the {name} of {show(event)}")
    reading.expect()


@check(
    "ProviderStarted comes first, and once.",
    "Emit it before the events of the first frame, and remember that you have.",
)
async def started_first(bench: Bench) -> None:
    bench.decode(bench.wire()).expect_one_start()


@check(
    "A reply has exactly one terminal event, which is its last.",
    "Hold ProviderCompleted back until trailing usage has come, and emit nothing after it.",
)
async def one_ending(bench: Bench) -> None:
    bench.decode(bench.wire()).expect_one_ending()


@check(
    "Every event is numbered or none is, and numbers rise by exactly one.",
    "Count the events that you emit, not the provider's frames, or leave sequence unset.",
)
async def numbering(bench: Bench) -> None:
    reading = bench.decode(bench.wire())
    reading.expect()
    if all(event.sequence is None for event in reading.events):
        raise Skip("the adapter numbers no event")
    reading.expect_numbering()


@check(
    "The deltas add up to the provider's text, which is whole UTF-8 at the end.",
    "Pass text on as it is: do not strip, repeat or re-encode it.",
)
async def text(bench: Bench) -> None:
    bench.decode(bench.wire()).expect(SCRIPT.text)


@check(
    "ProviderCompleted has the provider's reason for ending.",
    "Map each of the provider's reasons to its Finish.",
)
async def finish_reason(bench: Bench) -> None:
    if not bench.carries(finish=Finish.LENGTH):
        raise Skip("the Subject encodes no finish reason")
    for script in SCRIPT, _CAPPED:
        reading = bench.decode(bench.wire(script))
        if reading.finish != script.finish:
            raise Breach(f"{show(reading.ending)} for the reason {script.finish}")


@check(
    "A reply decodes alike however the transport cuts it into items.",
    "Keep the unfinished event as bytes until its end comes, and read every event of an item.",
)
async def chunking(bench: Bench) -> None:
    wire = bench.wire()
    if (body := bench.joined(wire)) is None:
        raise Skip("the items are messages, which are never cut or joined")
    expected = bench.decode(wire)
    expected.expect()
    for how, items in _chunkings(body):
        with noting(f"with the body {how}"):
            bench.decode(items).expect_same(expected)


def _chunkings(body: Any) -> Iterator[tuple[str, list[Any]]]:
    yield "in one item", [body]
    for size in 1, 2, 3, 7:
        yield f"in items of {size}", [body[at : at + size] for at in range(0, len(body), size)]
    for at in range(1, len(body)):
        yield f"split at {at}, before {show(body[at : at + 20])}", [body[:at], body[at:]]


@check(
    "A reply that is cut short, wherever that is, never completes.",
    "Emit ProviderCompleted only once the provider has said so. Else finish() returns nothing.",
)
async def truncation(bench: Bench) -> None:
    wire = bench.wire(_CAPPED)
    whole = bench.decode(wire)
    whole.expect(_CAPPED.text)
    body = bench.joined(wire)
    for at in range(len(wire if body is None else body)):
        kept = wire[:at] if body is None else body[:at]
        with noting(f"with the body cut at {at}, after {show(kept[-40:])}"):
            cut = bench.decode(kept if body is None or not kept else [kept])
            # Losing only what trails the finish reason leaves a whole answer.
            if cut.finish is not None and (cut.finish, cut.text) != (whole.finish, whole.text):
                raise Breach(cut.story)
