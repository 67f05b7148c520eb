"""Going back to a call whose connection was lost."""

from typing import Any

from spectre.adapter import Capability
from spectre_conformance._bench import BOUNDS, Bench, closing
from spectre_conformance._check import Breach, check, noting, show
from spectre_conformance._reading import Decoded


@check(
    "A resumed reply goes on exactly where it was cut: no gap, no repeat and no second start.",
    "Move the cursor only past whole events that were returned, and ask for those after it.",
    needs="round-trip",
)
async def resume(bench: Bench) -> None:
    bench.need(Capability.RESUME)
    bench.need_provider(follow_up=True)
    whole, items = await bench.call()
    resumed = False
    for head in _heads(bench, bench.wire() if bench.server else items):
        reading, decoder = Decoded(), bench.decoder()
        reading.feed(decoder, head)
        if reading.ending is not None or decoder.finishing or (cursor := decoder.cursor()) is None:
            continue
        if not isinstance(cursor, str):
            raise Breach(f"the cursor {show(cursor)}, which is no str")
        resumed |= reading.has_text
        with noting(f"resumed from {show(cursor)}, after {show(head[-1:])}"):
            async with closing(
                await bench.adapter.resume(bench.descriptor, BOUNDS, cursor)
            ) as rest:
                await reading.read(bench.decoder(cursor=cursor), rest)
            reading.expect_same(whole)
            reading.expect_one_start()
            reading.expect_one_ending()
            reading.expect_numbering()
    if not resumed:
        raise Breach("no cursor at any place after the first text")


def _heads(bench: Bench, items: list[Any]) -> list[list[Any]]:
    """What may have come before a cut: whole items, and in a byte stream half of the next."""
    heads = [items[:at] for at in range(1, len(items))]
    if bench.is_byte_stream:
        heads += [[*items[:at], item[: len(item) // 2 + 1]] for at, item in enumerate(items)]
    return heads


@check(
    "reconcile() gives every event of a call that has ended, as its stream did.",
    "Put the call's id in ProviderStarted, and return a start, the text, usage and the ending.",
    needs="round-trip usage",
)
async def reconcile(bench: Bench) -> None:
    bench.need(Capability.RECONCILE)
    bench.need_provider(follow_up=True)
    whole, _ = await bench.call()
    if whole.request_id is None:
        raise Breach("a ProviderStarted with no request_id")
    events = await bench.adapter.reconcile(bench.descriptor, BOUNDS, whole.request_id)
    if events is None:
        raise Breach("None, for a call that had ended")
    reading = Decoded()
    reading.add(events)
    reading.expect_one_start()
    reading.expect_one_ending()
    reading.expect_numbering()
    reading.expect_same(whole)
