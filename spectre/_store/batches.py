"""Carries reads and writes to the database, in worker threads.

The reads that are waiting share one round trip, and the writes share one commit. So a slow network
makes batches larger, and not queues longer. The memory store is called inline instead, so that a
mock clock never races a thread.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import outcome
import trio

from spectre._store.database import Change, Database, Hear, Query, Row, StoreError, Take

# These keep a batch short, so that it holds neither a lock nor a connection for long.
_MOST_ITEMS = 256
_MOST_BYTES = 2_000_000


@attrs.define(eq=False)
class _Order:
    """One caller's queries or changes. `answer` is a result for each, with the store's clock."""

    items: Sequence[Any]
    size: int
    done: trio.Event = attrs.Factory(trio.Event)
    awaited: bool = True
    answer: tuple[float, list[Any]] = (0, [])
    error: BaseException | None = None


@attrs.define(eq=False)
class _Lane:
    """The queue of reads, or of writes. A task waits on each order, which bounds its length."""

    call: Callable[[list[Any]], tuple[float, list[Any]]]
    waiting: deque[_Order] = attrs.Factory(deque)
    busy: int = 0

    def take(self) -> list[_Order]:
        batch: list[_Order] = []
        items = size = 0
        while self.waiting and items < _MOST_ITEMS:
            if batch and size + self.waiting[0].size > _MOST_BYTES:
                break
            if (order := self.waiting.popleft()).awaited:
                batch.append(order)
                items, size = items + len(order.items), size + order.size
        return batch


class Batches:
    """Owns the queue of reads, the queue of writes, and the count of calls that are under way."""

    def __init__(self, database: Database, timeout: float, *, inline: bool) -> None:
        self._database = database
        self._timeout = timeout
        self._inline = inline
        self._reads = _Lane(lambda queries: database.read(queries))
        self._writes = _Lane(self._commit)
        self._lanes = [self._writes, self._reads]
        self._dispatch_due = False
        self._scans = trio.CapacityLimiter(1)
        self._idle = trio.lowlevel.ParkingLot()

    async def open(self, hear: Hear) -> None:
        token = trio.lowlevel.current_trio_token()

        def relay(notices: list[str]) -> None:
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(hear, notices)

        def connect() -> Exception | None:
            # Returned, so that the driver's error, which holds the password, is not its context.
            try:
                self._database.open(relay)
            except self._database.errors as error:
                return self._database.explain(error)
            return None

        with trio.CancelScope(shield=True):
            failure = connect() if self._inline else await trio.to_thread.run_sync(connect)
        if failure is not None:
            raise failure

    async def aclose(self) -> None:
        if self._inline:
            self._database.close()
            return
        with trio.move_on_after(self._timeout, shield=True):
            while self._reads.busy or self._writes.busy:
                await self._idle.park()
        if self._reads.busy or self._writes.busy:
            self._database.hang_up(after=0)
        with (
            trio.move_on_after(self._timeout, shield=True),
            contextlib.suppress(*self._database.errors),
        ):
            await trio.to_thread.run_sync(self._database.close, abandon_on_cancel=True)

    async def read(self, queries: Sequence[Query]) -> tuple[float, list[list[Row]]]:
        return await self._submit(self._reads, _Order(queries, 0))

    async def write(self, changes: Sequence[Change]) -> list[bool]:
        order = _Order(changes, sum(change.size for change in changes))
        return (await self._submit(self._writes, order))[1]

    async def scan(self, query: Query, take: Take) -> None:
        """`take` is called in the scan's own thread. One scan runs at a time."""

        def take_unless_cancelled(found: list[Row]) -> None:
            trio.from_thread.check_cancelled()
            take(found)

        def scan(take: Take) -> Exception | None:
            try:
                self._database.scan(query, take)
            except self._database.errors as error:
                return self._database.explain(error)
            return None

        if self._inline:
            await trio.lowlevel.checkpoint()
            failure = scan(take)
        else:
            failure = await trio.to_thread.run_sync(
                scan, take_unless_cancelled, limiter=self._scans, abandon_on_cancel=True
            )
        if failure is not None:
            raise failure

    async def scrub(self) -> None:
        """Another program's open read can prevent it, and the next checkpoint then does it."""
        if not self._inline:
            with contextlib.suppress(*self._database.errors):
                await trio.to_thread.run_sync(self._database.scrub)

    def silence(self) -> StoreError:
        return StoreError(
            "store_unavailable",
            f"the store did not answer in {self._timeout:g} s: check that it is reachable and "
            "not locked",
            retryable=True,
        )

    @trio.lowlevel.enable_ki_protection
    async def _submit(self, lane: _Lane, order: _Order) -> tuple[float, list[Any]]:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._inline:
            self._carry(lane, [order])
            await trio.lowlevel.cancel_shielded_checkpoint()
        else:
            lane.waiting.append(order)
            self._dispatch_soon()
            try:
                with trio.move_on_after(self._timeout) as wait:
                    await order.done.wait()
            finally:
                order.awaited = False
            if wait.cancelled_caught:
                self._database.hang_up(after=self._timeout / 2)
                raise self.silence()
        if order.error is not None:
            raise order.error
        return order.answer

    def _dispatch_soon(self) -> None:
        """The tasks that are ready to run get to join the batch first."""
        if not self._dispatch_due:
            self._dispatch_due = True
            trio.lowlevel.current_trio_token().run_sync_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_due, most = False, self._database.connections
        for lane in tuple(self._lanes):
            while (
                self._reads.busy + self._writes.busy < most
                and lane.busy < max(most // 2, 1)
                and (batch := lane.take())
            ):
                self._start(lane, batch)

    def _start(self, lane: _Lane, batch: list[_Order]) -> None:
        token = trio.lowlevel.current_trio_token()

        def finish() -> None:
            lane.busy -= 1
            for order in batch:
                order.done.set()
            self._idle.unpark_all()
            self._dispatch()

        def deliver(_: outcome.Outcome[None]) -> None:
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(finish)

        lane.busy += 1
        self._lanes.sort(key=lambda other: other is lane)  # The other lane has the next turn.
        trio.lowlevel.start_thread_soon(lambda: self._carry(lane, batch), deliver, "spectre-store")

    def _commit(self, changes: list[Change]) -> tuple[float, list[bool]]:
        refused = self._database.write(changes)
        return 0, [index not in refused for index in range(len(changes))]

    def _carry(self, lane: _Lane, batch: Sequence[_Order]) -> None:
        try:
            now, results = lane.call([item for order in batch for item in order.items])
        except Exception as error:  # noqa: BLE001 - raised again in the tasks that asked
            known = isinstance(error, self._database.errors)
            # One order may have caused this error, so try each alone and let the others succeed.
            apart = len(batch) > 1 and not (known and self._database.explain(error).retryable)
            for order in batch:
                if apart:
                    self._carry(lane, [order])
                else:
                    order.error = self._database.explain(error) if known else error
            return
        start = 0
        for order in batch:
            order.answer = (now, results[start : (start := start + len(order.items))])
