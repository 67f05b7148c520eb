"""Dropping ended Runs from the memory store, so that it stays bounded."""

import heapq
import math
import weakref
from collections import OrderedDict

import trio

from spectre._store import balances, housekeeping
from spectre._store.records import RunSummary
from spectre._store.store import Store

_IDLE_KEYS_KEPT = 10_000
# How often to look again at a Run that is due to go, but that a handle still keeps.
_SECONDS_BETWEEN_LOOKS = 10.0


class Hold:
    """Keeps a Run in the memory store for as long as anything refers to this."""

    __slots__ = ("__weakref__",)


class Retention:
    """Owns the time at which each ended Run is dropped, and the list of keys with no Run left."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._due: list[tuple[float, str, str, str]] = []
        self._holds = weakref.WeakValueDictionary[tuple[str, str], Hold]()
        self._idle_keys: OrderedDict[str, None] = OrderedDict()
        self._sooner = trio.lowlevel.ParkingLot()

    def hold(self, key: str, run_id: str) -> Hold | None:
        return None if self._store.durable else self._holds.setdefault((key, run_id), Hold())

    def keep(self, run: RunSummary, seconds: float) -> None:
        if not self._store.durable:
            heapq.heappush(self._due, (trio.current_time() + seconds, run.uid, run.key, run.run_id))
            if self._due[0][1] == run.uid:
                self._sooner.unpark_all()

    async def expire_when_due(self) -> None:
        due, idle, uids = self._due, self._idle_keys, []
        while not due or due[0][0] > trio.current_time():
            with trio.move_on_at(due[0][0] if due else math.inf):
                await self._sooner.park()
        now = trio.current_time()
        while due and due[0][0] <= now:
            _, uid, key, run_id = heapq.heappop(due)
            if (key, run_id) in self._holds:
                heapq.heappush(due, (now + _SECONDS_BETWEEN_LOOKS, uid, key, run_id))
                continue
            uids.append(uid)
            idle[key] = None
            idle.move_to_end(key)
        # Their spending stays in the balances, and in the sums that reports read.
        await housekeeping.delete(self._store, uids, housekeeping.if_expired, with_ledger=True)
        if oldest := [idle.popitem(last=False)[0] for _ in range(len(idle) - _IDLE_KEYS_KEPT)]:
            await self._store.write(balances.forget, oldest)
