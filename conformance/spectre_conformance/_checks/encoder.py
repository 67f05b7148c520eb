"""The Subject's own `encode`, so that its faults are not taken for the adapter's."""

import contextlib
import json
import re

from spectre import Finish
from spectre_conformance._bench import SCRIPT, Bench
from spectre_conformance._check import SubjectFault, check, show
from spectre_conformance._replays import pieces


@check(
    "The Subject's encode gives an item for each wire event, and the same for the same script.",
    "Correct the Subject. This says nothing about the adapter.",
    needs="descriptor",
)
async def encoder(bench: Bench) -> None:
    wire = bench.wire()
    if bench.encode(SCRIPT) != wire:
        raise SubjectFault("the Subject's encode gives other items each time: use no clock or id")
    for count in range(1, len(SCRIPT.deltas) + 1):
        bench.head(count)
    if bench.is_byte_stream and len(wire) < len(SCRIPT.deltas):
        raise SubjectFault("the Subject's encode joins wire events: give an item for each")
    # A provider's real format may look odd, so the encoder is blamed for an apparent flaw only if
    # the adapter also fails to read the reply.
    if not _completes(bench, wire) and (flaw := _flaw(bench, wire)):
        raise SubjectFault(f"the Subject's encode gives {flaw}")


def _completes(bench: Bench, items: list[object]) -> bool:
    with contextlib.suppress(Exception):
        return bench.decode(items).finish is not None
    return False


def _flaw(bench: Bench, wire: list[bytes]) -> str | None:
    for item in wire if bench.is_byte_stream else ():
        if item.startswith((b"data:", b"event:")) and not re.search(rb"\n\r?\n", b"".join(wire)):
            return f"the event {show(item)} with no blank line after it"
        if item.startswith(b"{") and b"\n" not in b"".join(wire):
            return f"the line {show(item)} with no line end"
        if payload := re.fullmatch(rb"(?:event:[^\n]*\n)?(?:data:)? ?(\{.*\})\s*", item, re.DOTALL):
            try:
                json.loads(payload[1])
            except ValueError:
                return f"the broken JSON {show(item)}"
    if bench.head(len(SCRIPT.deltas)) == wire and not bench.carries(finish=Finish.LENGTH):
        return f"no ending after the last delta, {show(wire[-1])}"
    for recording in bench.subject.recordings:
        body = recording.body
        if _completes(bench, pieces(body) if isinstance(body, bytes) else list(body)):
            return f"{show(wire)}, which the adapter cannot read as it can {recording.name!r}"
    return None
