"""Takes receipts from the outbox to the sink. A Run never calls a sink itself."""

import contextlib
import itertools
import logging
import math
from collections.abc import Callable

import attrs
import trio

from spectre._errors.crashes import label
from spectre._store import outbox
from spectre._store.database import StoreError
from spectre._store.records import Lease, OutboxEntry
from spectre._store.store import Store
from spectre._store.watches import Watches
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

    async def finish(self, *, in_a_hurry: bool) -> None:
        """Deliver what is left when the Runtime closes.

        A durable store keeps the rest for the next Runtime. The memory store cannot, so its
        receipts go on for as long as the sink keeps taking them.
        """
        grace, is_last_chance = self._limits.shutdown_grace, not self._store.durable
        patience = max(grace, _SINK_TIMEOUT) if is_last_chance and not in_a_hurry else 0
        with trio.move_on_after(patience or grace) as scope, contextlib.suppress(StoreError):

            def wait_longer() -> None:
                scope.deadline = max(scope.deadline, trio.current_time() + patience)

            await self.deliver(wait_longer)
        if scope.cancelled_caught and is_last_chance:
            _log.error("the Runtime closed before its sink took every receipt: the rest are lost")

    async def deliver(self, taken: Callable[[], None] = lambda: None) -> trio.Event:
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
                        nursery.start_soon(
                            _in_order, self._sink, [*of_one_run], done, failed, taken
                        )
            finally:
                with trio.move_on_after(self._limits.shutdown_grace, shield=True):
                    await self._store.write(outbox.settle, done, failed, _RETRY_PAUSE)
            for uid in {entry.uid for entry in done}:
                self._watches.wake(uid)


@trio.lowlevel.enable_ki_protection
async def _in_order(
    sink: Sink,
    entries: list[OutboxEntry],
    done: list[OutboxEntry],
    failed: list[OutboxEntry],
    taken: Callable[[], None],
) -> None:
    for entry in entries:
        if (fault := await _offer(sink, entry)) is not None:
            _log.warning("the sink did not take receipt %s: %s", entry.receipt.id, fault)
            if entry.required:
                failed.append(entry)
                return
        else:
            taken()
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
