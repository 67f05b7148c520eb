"""Takes receipts from the outbox to the sink. A Run never calls a sink itself."""

import itertools
import logging
import math

import attrs
import trio

from spectre._store import outbox
from spectre._store.records import Lease, OutboxEntry
from spectre._store.store import Store
from spectre._store.watches import Watches
from spectre._values.crashes import label
from spectre._values.limits import Limits
from spectre._values.receipts import Sink

_BATCH = 64
_SINK_TIMEOUT = 10.0
_RETRY_PAUSE = 0.5

_log = logging.getLogger("spectre")


@attrs.frozen
class ReceiptDelivery:
    """Owns the sink."""

    _sink: Sink
    _store: Store
    _lease: Lease
    _limits: Limits
    _watches: Watches

    async def deliver_when_due(self) -> None:
        written = await self.deliver()
        with trio.move_on_after(_RETRY_PAUSE if self._store.durable else math.inf):
            await written.wait()

    async def deliver(self) -> trio.Event:
        """Empty the outbox of what is due. The event is set when there may be more."""
        while True:
            written = self._store.next_write()
            if not (due := await self._store.read(outbox.due, self._lease.owner, _BATCH)):
                return written
            done: list[OutboxEntry] = []
            failed: list[OutboxEntry] = []
            try:
                async with trio.open_nursery() as nursery:
                    for _, of_one_run in itertools.groupby(due, lambda entry: entry.uid):
                        nursery.start_soon(_in_order, self._sink, list(of_one_run), done, failed)
            finally:
                with trio.move_on_after(self._limits.shutdown_grace, shield=True):
                    await self._store.write(outbox.settle, done, failed, _RETRY_PAUSE)
            for uid in {entry.uid for entry in done}:
                self._watches.wake(uid)


@trio.lowlevel.enable_ki_protection
async def _in_order(
    sink: Sink, entries: list[OutboxEntry], done: list[OutboxEntry], failed: list[OutboxEntry]
) -> None:
    for entry in entries:
        if (fault := await _offer(sink, entry)) is not None:
            _log.warning("the sink did not take receipt %s: %s", entry.receipt.id, fault)
            if entry.required:
                failed.append(entry)
                return
        done.append(entry)


async def _offer(sink: Sink, entry: OutboxEntry) -> str | None:
    with trio.move_on_after(_SINK_TIMEOUT):
        try:
            if entry.payload is not None:
                await sink.put_payload(entry.receipt.payload_digest, entry.payload)
            answer: object = await sink.append(entry.receipt)  # type: ignore[func-returns-value]
        except Exception as error:  # noqa: BLE001 - users' code
            return label(error)
        return "it returned False" if answer is False else None
    return "it timed out"
