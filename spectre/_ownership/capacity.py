"""How many Runs a Runtime drives at once."""

import contextlib
from collections import Counter, deque
from collections.abc import Iterator
from collections.abc import Set as AbstractSet

import trio

from spectre._errors.error import Dispatch, SpectreError
from spectre._values.limits import Limits


def no_room(code: str, problem: str) -> SpectreError:
    return SpectreError(code, problem, dispatch=Dispatch.NOT_SENT, retryable=True)


class Capacity:
    """Owns the slots. A Run holds one from before its admission or adoption until its task ends."""

    def __init__(self, limits: Limits) -> None:
        self.ever_used = False
        self._limits = limits
        self._uids: set[str] = set()
        self._by_key: Counter[str] = Counter()
        self.never_driven: deque[str] = deque(maxlen=limits.max_streams)
        """Runs whose admission, with its intent to send, may have landed though it failed here."""
        self._vacated = trio.lowlevel.ParkingLot()

    @property
    def in_use(self) -> AbstractSet[str]:
        return self._uids

    def refusal(self, key: str) -> SpectreError | None:
        limits, taken = self._limits, self._by_key[key]
        if len(self._uids) >= limits.max_streams:
            problem = f"{limits.max_streams} streams are open: wait, or raise max_streams"
        elif taken >= limits.max_streams_per_instance:
            problem = f"this key has {taken} streams open: wait, or raise max_streams_per_instance"
        else:
            return None
        return no_room("stream_capacity_exhausted", problem)

    @contextlib.contextmanager
    def slot(self, key: str, uid: str) -> Iterator[None]:
        self.ever_used = True
        self._uids.add(uid)
        self._by_key[key] += 1
        try:
            yield
        finally:
            self._uids.remove(uid)
            self._by_key[key] -= 1
            if not self._by_key[key]:
                del self._by_key[key]
            self._vacated.unpark_all()

    async def wait_until_unused(self) -> None:
        while self._uids:
            await self._vacated.park()
