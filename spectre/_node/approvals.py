"""Deciding tool calls, and ending the Runs whose calls nobody decides."""

import math
from collections.abc import Callable

import attrs
import trio

from spectre._node.adoption import Adoption
from spectre._node.lifecycle import Lifecycle
from spectre._store import waiting
from spectre._store.records import Sighting
from spectre._store.store import Store
from spectre._store.watches import Watches
from spectre._values import checks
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
    _report: Callable[[Sighting], None]
    _another_waits: trio.Event = attrs.Factory(trio.Event)

    async def decide(self, key: str, run_id: str, call_id: str, *, denied_for: str | None) -> None:
        if not isinstance(call_id, str):
            raise checks.invalid("call_id", "the `id` of a ToolCall", call_id)
        reason = denied_for and valid(denied_for)[:_LONGEST_REASON]
        self._lifecycle.check_open()
        try:
            uid, orphan = await self._store.write(waiting.decide, key, run_id, call_id, reason)
        finally:  # A write that is cancelled may still land.
            self._adoption.sweep_soon()
        self._watches.wake(uid)
        if orphan is not None:  # A sweep would miss it if its provider is a preset not yet in use.
            self._adoption.consider(orphan)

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
