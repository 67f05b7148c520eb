"""The events that a decoder makes of a reply, however it is cut."""

from typing import Any

import attrs

from spectre import Dispatch, Finish, SpectreError, Usage
from spectre.adapter import ProviderFailed
from spectre_conformance._bench import SCRIPT, Bench
from spectre_conformance._check import Breach, Skip, SubjectFault, check, not_checked, noting, show
from spectre_conformance._replays import (
    expect_any_size,
    expect_any_split,
    expect_no_cut_completes,
    richer_replies,
)
from spectre_conformance._scripts import REASONING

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
# A decoder that invents an ending would choose `stop`, so a script that ends with `length` shows
# whether the ending was really read.
_CAPPED = attrs.evolve(SCRIPT, finish=Finish.LENGTH)
# Python's splitlines() ends a line at U+2028 and U+0085, which JSON does not have to escape.
_SPACED = attrs.evolve(
    SCRIPT, deltas=("\n", " ", " ", "a\u2028b\x85c", "\t", "\n\n", "data: [DONE] ", "\u00a0", "\n")
)
_WORDS = "The engine stalled"


@check(
    "A decoder returns sequences of provider events, whose fields have their declared types.",
    "Return a list of the events in spectre.adapter, and an empty one for half an event.",
    needs="encoder",
)
async def event_types(bench: Bench) -> None:
    reading = bench.decode(bench.wire())
    for event in reading.events:
        for name, kind in _TYPES.items():
            if hasattr(event, name) and not isinstance(getattr(event, name), kind):
                raise Breach(f"the {name} of {show(event)}")
    if reading.error:
        raise Breach(f"{show(reading.error)} for the wire {show(bench.wire())}")


@check(
    "ProviderStarted comes first, and once.",
    "Emit it before the events of the first frame, and remember that you have.",
    needs="event-types",
)
async def started_first(bench: Bench) -> None:
    bench.decode(bench.wire()).expect_one_start()


@check(
    "A reply has exactly one terminal event, which is its last.",
    "Hold ProviderCompleted back until trailing usage has come, and emit nothing after it.",
    needs="event-types",
)
async def one_ending(bench: Bench) -> None:
    bench.decode(bench.wire()).expect_one_ending()


@check(
    "Every event is numbered or none is, and numbers rise by exactly one.",
    "Count the events that you emit, not the provider's frames, or leave sequence unset.",
    needs="one-ending started-first",
)
async def numbering(bench: Bench) -> None:
    reading = bench.decode(bench.wire())
    if all(event.sequence is None for event in reading.events):
        raise Skip("the adapter numbers no event")
    reading.expect_numbering()


@check(
    "The deltas add up to the provider's text, which is whole UTF-8 at the end.",
    "Pass text on as it is: do not strip, repeat or re-encode it.",
    needs="one-ending",
)
async def text(bench: Bench) -> None:
    bench.decode(bench.wire()).expect(SCRIPT.text)


@check(
    "White space is text like any other, and so is a delta that repeats or looks like framing.",
    "Skip only empty text, end lines only at CR and LF, and compare an end marker whole.",
    needs="text",
)
async def white_space(bench: Bench) -> None:
    bench.decode(bench.wire(_SPACED)).expect(_SPACED.text)


@check(
    "Reasoning is reported whole, and apart from the text.",
    "Emit it as ProviderReasoning. On the kit, use reply.reasoning().",
    needs="text",
)
async def reasoning(bench: Bench) -> None:
    bench.need_carried(reasoning=REASONING)
    reading = bench.decode(bench.wire(attrs.evolve(SCRIPT, reasoning=REASONING)))
    reading.expect(SCRIPT.text)
    if reading.reasoning != (wanted := "".join(REASONING)):
        raise Breach(f"the reasoning {show(reading.reasoning)} in place of {show(wanted)}")


@check(
    "ProviderCompleted has the provider's reason for ending.",
    "Map each of the provider's reasons to its Finish.",
    needs="text",
)
async def finish_reason(bench: Bench) -> None:
    bench.need_carried(finish=Finish.LENGTH)
    _expect_finishes(bench, Finish.STOP, Finish.LENGTH)


@check(
    "A reply that was filtered or paused says so.",
    "Map each of the provider's reasons to its Finish.",
    needs="finish-reason",
)
async def other_finishes(bench: Bench) -> None:
    others = [f for f in (Finish.CONTENT_FILTER, Finish.PAUSE) if f in bench.subject.finishes]
    if not others:
        raise not_checked("list content_filter or pause in finishes, if the provider has them")
    for finish in others:
        if not bench.carries(finish=finish):
            raise SubjectFault(f"the Subject lists the finish {finish}, but encodes it as stop")
    _expect_finishes(bench, *others)


def _expect_finishes(bench: Bench, *finishes: Finish) -> None:
    for finish in finishes:
        reading = bench.decode(bench.wire(attrs.evolve(SCRIPT, finish=finish)))
        if reading.finish != finish:
            raise Breach(f"{show(reading.ending)} for the reason {finish}")


@check(
    "An error inside the stream fails the call, in the provider's words.",
    "Emit ProviderFailed with its message, and nothing after it.",
    needs="text",
)
async def stream_error(bench: Bench) -> None:
    bench.need_carried(error=_WORDS)
    for when, deltas in ("after some text", SCRIPT.deltas), ("before any output", ()):
        script = attrs.evolve(SCRIPT, deltas=deltas, error=_WORDS)
        with noting(f"for an error {when}"):
            wire = bench.wire(script)
            reading = bench.decode([b"".join(wire)] if bench.is_byte_stream else wire)
            if reading.error is None:
                raise Breach(f"no error, but {reading.story}")
            if bench.carries(script, error="Other") and _WORDS not in reading.error.message:
                raise Breach(f"{show(reading.error)}, without the words {_WORDS!r}")
            if reading.dispatch is Dispatch.NOT_SENT:
                raise Breach(f"the dispatch not_sent on {show(reading.error)}")
            if any(isinstance(event, ProviderFailed) for event in reading.events):
                reading.expect_one_ending()


@check(
    "A reply decodes alike however the transport cuts it into items.",
    "Keep the unfinished event as bytes until its end comes, and read every event of an item.",
    needs="text",
)
async def chunking(bench: Bench) -> None:
    if (body := bench.joined(bench.wire())) is None:
        raise Skip("the items are messages, which are never cut or joined")
    whole = bench.decode(bench.wire())
    whole.expect()
    expect_any_split(bench, body, whole)
    for wire, whole in richer_replies(bench):
        expect_any_size(bench, bench.joined(wire), whole)


@check(
    "A reply that is cut short, wherever that is, neither completes nor counts as refused.",
    "Emit ProviderCompleted only once the provider has said so. Else finish() returns nothing.",
    needs="chunking",
)
async def truncation(bench: Bench) -> None:
    whole = bench.decode(bench.wire(_CAPPED))
    whole.expect(_CAPPED.text)
    expect_no_cut_completes(bench, bench.wire(_CAPPED), whole)
    for wire, whole in richer_replies(bench):
        expect_no_cut_completes(bench, wire, whole)


@check(
    "What is not the provider's format fails the call as a SpectreError, and is never skipped.",
    "Fail with provider_protocol_error and the dispatch unknown.",
    needs="truncation",
)
async def malformed(bench: Bench) -> None:
    wire, at = bench.wire(), len(bench.head(1)) - 1
    if not isinstance(event := wire[at], bytes | str):
        raise Skip("the items are objects, which the adapter's own source has parsed")
    page, quoted = "<html>\r\n<p>Sign in</p>\r\n</html>\r\n\r\n", f'"{SCRIPT.deltas[0]}'
    # Without its opening quote the text is no JSON, and a frame keeps its length.
    spoiled = f"?{SCRIPT.deltas[0]}"
    broken: bytes | str
    if isinstance(event, str):
        broken = event.replace(quoted, spoiled)
    else:
        broken = event.replace(quoted.encode(), spoiled.encode())
    with noting("for a web page in place of a reply"):
        if (reading := bench.decode([page if isinstance(event, str) else page.encode()])).finish:
            raise Breach(reading.story)
    if broken != event:
        with noting(f"for the event {show(broken)}"):
            reading = bench.decode([*wire[:at], broken, *wire[at + 1 :]])
            if reading.finish and reading.answer != SCRIPT.text:
                raise Breach(reading.story)
            reading.expect_billable()
