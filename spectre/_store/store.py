"""Runs operations, which are plain functions of a `Tx`, each after the writes asked before it.

A durable store has a thread of its own, where the writes that are waiting share one commit, and
the reads follow it. The memory store runs inline, so a mock clock never races a thread.
"""

import contextlib
import math
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import attrs
import msgspec
import trio

from spectre._store.database import Database, Hear, StoreError, Tx
from spectre._values.errors import SpectreError

_P = ParamSpec("_P")
_T = TypeVar("_T")

# Keeps the write lock short enough for other processes to get a turn.
_MOST_PER_COMMIT = 256


@attrs.define(eq=False)
class _Order:
    operation: Callable[[Tx], Any]
    writing: bool
    done: trio.Event = attrs.Factory(trio.Event)
    awaited: bool = True
    value: Any = None
    error: Exception | None = None


class _RollBack(Exception):
    pass


class Store:
    """Every method raises `StoreError` if the database fails or is silent for `timeout`."""

    def __init__(self, database: Database, *, timeout: float, inline: bool = False) -> None:
        self.durable = database.durable
        self.failed_at = -math.inf
        self._database = database
        self._timeout = timeout
        self._inline = inline or not database.durable
        # Each order has a task waiting on it, so the number of tasks bounds the queue.
        self._orders: queue.SimpleQueue[_Order | None] = queue.SimpleQueue()
        self._stopped = trio.Event()
        self._written: trio.Event | None = None

    async def open(self, hear: Hear) -> None:
        """`hear` is given the Runs that any process has notices. It can miss some."""
        token = trio.lowlevel.current_trio_token()

        def relay(uids: list[str]) -> None:
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(hear, uids)

        def connect() -> SpectreError | None:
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
        if not self._inline:
            name = "spectre-store"
            threading.Thread(target=self._serve, args=[token], name=name, daemon=True).start()

    async def aclose(self) -> None:
        if self._inline:
            self._database.close()
            return
        self._orders.put(None)
        with trio.move_on_after(self._timeout, shield=True):
            await self._stopped.wait()

    async def read(
        self, operation: Callable[Concatenate[Tx, _P], _T], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        return await self._submit(lambda tx: operation(tx, *args, **kwargs), writing=False)

    async def write(
        self, operation: Callable[Concatenate[Tx, _P], _T], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        """An operation that raises changes nothing. One that is cancelled may still land."""
        try:
            return await self._submit(lambda tx: operation(tx, *args, **kwargs), writing=True)
        finally:
            if self._written is not None:
                self._written.set()

    def next_write(self) -> trio.Event:
        """An event that this process's next write sets. Only the newest such event is kept."""
        self._written = trio.Event()
        return self._written

    @trio.lowlevel.enable_ki_protection
    async def _submit(self, operation: Callable[[Tx], _T], *, writing: bool) -> _T:
        await trio.lowlevel.checkpoint_if_cancelled()
        order = _Order(operation, writing)
        if self._inline:
            self._transact([order])
            await trio.lowlevel.cancel_shielded_checkpoint()
        else:
            self._orders.put(order)
            try:
                with trio.move_on_after(self._timeout) as wait:
                    await order.done.wait()
            finally:
                order.awaited = False
            if wait.cancelled_caught:
                self.failed_at = trio.current_time()
                raise StoreError(
                    "store_unavailable",
                    f"the store did not answer in {self._timeout:g} s: check that it is "
                    "reachable and not locked",
                    retryable=True,
                )
        if order.error is not None:
            if isinstance(order.error, StoreError) and order.error.retryable:
                self.failed_at = trio.current_time()
            raise order.error
        value: _T = order.value
        return value

    def _serve(self, token: trio.lowlevel.TrioToken) -> None:
        def report(events: list[trio.Event]) -> None:
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(_set_all, events)

        closing = False
        while not closing:
            batch = [self._orders.get()]
            while len(batch) < _MOST_PER_COMMIT and not self._orders.empty():
                batch.append(self._orders.get())
            closing = None in batch
            for writing in (True, False):
                if orders := [o for o in batch if o and o.writing is writing and o.awaited]:
                    self._transact(orders)
                    report([order.done for order in orders])
        with contextlib.suppress(*self._database.errors):
            self._database.close()
        report([self._stopped])

    def _transact(self, orders: Sequence[_Order]) -> None:
        try:
            with self._database.transaction(writing=orders[0].writing) as tx:
                for order in orders:
                    self._apply(tx, order, shared=order.writing and len(orders) > 1)
                if len(orders) == 1 and orders[0].error is not None:
                    raise _RollBack
        except _RollBack:
            pass
        except self._database.errors as error:
            # What the database will never take from one order is no reason to fail the others.
            apart = len(orders) > 1 and not self._database.explain(error).retryable
            for order in orders:
                order.error = None if apart else self._database.explain(error)
                if apart:
                    self._transact([order])

    def _apply(self, tx: Tx, order: _Order, *, shared: bool) -> None:
        if shared:
            tx.run("SAVEPOINT one")
        try:
            order.value = order.operation(tx)
        except self._database.errors:
            raise
        except msgspec.DecodeError as error:
            order.error = StoreError(
                "store_corrupt", f"a stored record is damaged ({error}): restore it from a backup"
            )
        except Exception as error:  # noqa: BLE001 - raised again in the task that asked
            order.error = error
        if shared:
            if order.error is not None:
                tx.run("ROLLBACK TO SAVEPOINT one")
            tx.run("RELEASE SAVEPOINT one")


def _set_all(events: list[trio.Event]) -> None:
    for event in events:
        event.set()
