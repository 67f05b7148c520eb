"""Dropping ended Runs from the memory store, so that it stays bounded."""

import heapq
import math
from collections import OrderedDict

import trio

from spectre._store import balances, housekeeping
from spectre._store.store import Store

_IDLE_KEYS_KEPT = 10_000


class Retention:
    """Owns the time at which each ended Run is dropped, and the list of keys with no Run left."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._due: list[tuple[float, str, str]] = []
        self._idle_keys: OrderedDict[str, None] = OrderedDict()
        self._sooner = trio.lowlevel.ParkingLot()

    def keep(self, key: str, uid: str, seconds: float) -> None:
        if not self._store.durable:
            heapq.heappush(self._due, (trio.current_time() + seconds, uid, key))
            if self._due[0][1] == uid:
                self._sooner.unpark_all()

    async def expire_when_due(self) -> None:
        due, idle, uids = self._due, self._idle_keys, []
        while not due or due[0][0] > trio.current_time():
            with trio.move_on_at(due[0][0] if due else math.inf):
                await self._sooner.park()
        while due and due[0][0] <= trio.current_time():
            _, uid, key = heapq.heappop(due)
            uids.append(uid)
            idle[key] = None
            idle.move_to_end(key)
        # Their spending stays in the balances.
        await housekeeping.delete(self._store, uids, housekeeping.if_expired, with_ledger=True)
        if oldest := [idle.popitem(last=False)[0] for _ in range(len(idle) - _IDLE_KEYS_KEPT)]:
            await self._store.write(balances.forget, oldest)
