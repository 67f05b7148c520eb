"""The receipts of new Runs, byte for byte. On the mock clock even their ids repeat."""

import trio

import spectre
from spectre.receipts import Receipts
from tests.store.kept.history import OLD_TEXT, RICH, WIRE
from tests.store.kept.identities import EVERY_PART
from tests.store.kept.provider import Sink
from tests.store.kept.vendor import Vendor
from tests.support.cluster import open_cluster
from tests.support.fake import Fake


async def _steered(worker):
    run = await worker.start("stall", run_id="run", **OLD_TEXT)
    await trio.sleep(1)
    await run.steer("whole")


async def _never_read(worker):
    limits = spectre.Limits(attach_timeout=1)
    async with await worker.stream("whole", run_id="run", limits=limits, **OLD_TEXT):
        await trio.sleep(2)


def _start(prompt, **options):
    return lambda worker: worker.start(prompt, run_id="run", **OLD_TEXT | options)


_WITH_TEXT = {"mode": "required", "include_text": True}
_CASES = {
    "observational": (_start("whole"), {}),
    "required, on a route that falls back": (
        _start("whole", model=None, route="fallback"),
        {"mode": "required"},
    ),
    "a bill that is held": (_start("cut"), {"mode": "required"}),
    "a Stream that is never read": (_never_read, {}),
    "with text, every part and option": (_start(EVERY_PART, **RICH), _WITH_TEXT),
    "with text, steered": (_steered, _WITH_TEXT),
}


async def receipts():
    """For each case, its receipts in order, each followed by any payload that is kept apart."""
    found = {}
    for number, (name, (call, settings)) in enumerate(_CASES.items(), 1):
        await trio.sleep_until(100 * number)
        options = {**Vendor().options(wire=WIRE), "receipts": Receipts(sink := Sink(), **settings)}
        async with open_cluster(Fake(), **options) as cluster:
            await call(await cluster.worker())
            await trio.sleep(30)
        found[name] = []
        for receipt in sink.receipts.values():
            found[name].append(receipt.to_json().decode())
            if receipt.payload is None:
                found[name].append(sink.payloads[receipt.payload_digest].decode())
    return found
