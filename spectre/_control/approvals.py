"""Deciding tool calls, and ending the Runs whose calls nobody decides."""

import math
import weakref
from collections.abc import Callable

import attrs
import trio

from spectre._errors import checks
from spectre._ownership.adoption import Adoption
from spectre._ownership.lifecycle import Lifecycle
from spectre._store import waiting
from spectre._store.database import StoreError
from spectre._store.records import RunSummary
from spectre._store.store import Store
from spectre._store.watches import Watches
from spectre._values.text import valid

_LONGEST_REASON = 4000
_TIMEOUTS_AT_ONCE = 64
_POLL = 1.0  # for Runs that began to wait in another process


@attrs.define(eq=False)
class Approvals:
    """Owns one timer, for the next timeout of all. It keeps nothing for any waiting Run."""

    _store: Store
    _lifecycle: Lifecycle
    _watches: Watches
    _adoption: Adoption
    _report: Callable[[RunSummary], None]
    _another_waits: trio.Event = attrs.Factory(trio.Event)
    _deciding: weakref.WeakValueDictionary[tuple[str, str], trio.Lock] = attrs.Factory(
        weakref.WeakValueDictionary
    )

    async def decide(self, key: str, run_id: str, call_id: str, *, denied_for: str | None) -> None:
        if not isinstance(call_id, str):
            raise checks.invalid("call_id", "the `id` of a ToolCall", call_id)
        reason = denied_for and valid(denied_for)[:_LONGEST_REASON]
        self._lifecycle.check_open()
        # Decisions on one Run would spoil each other's writes, so they go one at a time.
        async with self._deciding.setdefault((key, run_id), trio.Lock()):
            try:
                uid, orphan = await self._store.write(waiting.decide, key, run_id, call_id, reason)
            except (StoreError, trio.Cancelled):  # The write may have landed all the same.
                self._adoption.sweep_soon()
                raise
        self._watches.wake(uid)
        if orphan is not None:
            self._adoption.take_decided(orphan)

    def note_waiting(self) -> None:
        self._another_waits.set()

    async def time_out_when_due(self) -> None:
        self._another_waits = trio.Event()
        found = await self._store.read(waiting.next_timeouts, _TIMEOUTS_AT_ONCE)
        seconds = found[0][1] if found else math.inf
        if due := [uid for uid, left in found if left <= 0]:
            for ended in filter(None, await self._store.write_each(waiting.time_out, due)):
                self._report(ended)
            return
        poll = _POLL if self._store.durable else math.inf
        with trio.move_on_after(min(max(seconds, 0.001), poll)):
            await self._another_waits.wait()
