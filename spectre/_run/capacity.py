"""How many Runs a Runtime drives at once, and how many more it keeps queued."""

import contextlib
import weakref
from collections import Counter, deque
from collections.abc import Iterator
from collections.abc import Set as AbstractSet

import trio

from spectre._errors.error import Dispatch, SpectreError
from spectre._values.limits import Limits


def no_room(code: str, problem: str, hint: str | None = None) -> SpectreError:
    return SpectreError(code, problem, dispatch=Dispatch.NOT_SENT, retryable=True, hint=hint)


class _Tally:
    """A count for each key, and of all together."""

    def __init__(self) -> None:
        self.total = 0
        self.of: Counter[str] = Counter()

    def add(self, key: str, change: int) -> None:
        self.total += change
        self.of[key] += change
        if not self.of[key]:
            del self.of[key]


class Capacity:
    """Owns the slots. A Run holds one from before its admission or adoption until its task ends.

    A slot is either a stream or a place in the queue, and changes from one to the other. A child's
    is neither, since its parent would otherwise wait for a slot while it holds one.
    """

    def __init__(self, limits: Limits) -> None:
        self.ever_used = False
        self._limits = limits
        self._uids: set[str] = set()
        self.unqueued: set[str] = set()
        """The Runs that have a stream, or need none. Only these can have anything to save."""
        self._streams = _Tally()
        self._undecided = _Tally()  # The streams of new Runs that may yet turn out to be queued.
        self._overflow: weakref.WeakValueDictionary[str, trio.Lock] = weakref.WeakValueDictionary()
        self.never_driven: deque[str] = deque(maxlen=limits.max_streams)
        """Runs whose admission, with its intent to send, may have landed though it failed here."""
        self._gatherers: set[Gatherer] = set()
        self._changed = trio.lowlevel.ParkingLot()

    @property
    def in_use(self) -> AbstractSet[str]:
        return self._uids

    @property
    def queued(self) -> int:
        return len(self._uids) - len(self.unqueued)

    def refusal(self, key: str, *, is_queued: bool) -> SpectreError | None:
        limits, taken = self._limits, self._streams.of[key]
        if is_queued:
            if self.queued < limits.max_queued:
                return None
            hint = "wait, or raise max_queued"
            return no_room("queue_full", f"{limits.max_queued} Runs are queued: {hint}", hint)
        if self._streams.total >= limits.max_streams:
            problem = f"{limits.max_streams} streams are open: wait, or raise max_streams"
        elif taken >= limits.max_streams_per_instance:
            problem = f"this key has {taken} streams open: wait, or raise max_streams_per_instance"
        else:
            return None
        return no_room("stream_capacity_exhausted", problem)

    async def await_decisions(self, key: str) -> None:
        """In a burst, wait for the Runs that took the last streams, since they may be queued."""
        async with self._overflow.setdefault(key, trio.Lock()):
            while self._undecided.of[key] or (self._undecided.total and self._is_full):
                if self.refusal(key, is_queued=False) is None:
                    break
                await self._changed.park()

    @property
    def _is_full(self) -> bool:
        return self._streams.total >= self._limits.max_streams

    @contextlib.contextmanager
    def slot(
        self, key: str, uid: str, *, is_queued: bool, is_new: bool, is_child: bool
    ) -> Iterator["Slot"]:
        self.ever_used = True
        self._uids.add(uid)
        if is_child or not is_queued:
            self.unqueued.add(uid)
        slot = Slot(
            self, key, uid, is_queued=is_queued or is_child, is_new=is_new, is_child=is_child
        )
        try:
            yield slot
        finally:
            slot.give_up_stream()
            self.unqueued.discard(uid)
            self._uids.remove(uid)
            self._note_change()

    @property
    def is_unused(self) -> bool:
        return not (self._uids or self._gatherers)

    async def wait_until_unused(self) -> None:
        while not self.is_unused:
            await self._changed.park()

    def _note_change(self) -> None:
        if self._changed:  # Mostly nobody waits, and every call comes here three times.
            self._changed.unpark_all()

    def stop_gatherers(self, key: str) -> None:
        for gatherer in self._gatherers:
            if gatherer.key == key:
                gatherer.scope.cancel()


class Gatherer:
    """The stream of a call that is gathering its pipes. It is held until the Run takes a slot."""

    def __init__(self, capacity: Capacity, key: str) -> None:
        self._capacity, self.key = capacity, key
        self.scope = trio.CancelScope()
        capacity._gatherers.add(self)
        capacity._streams.add(key, 1)

    def close(self) -> None:
        if self in self._capacity._gatherers:
            self._capacity._gatherers.remove(self)
            self._capacity._streams.add(self.key, -1)
            self._capacity._note_change()


class Slot:
    """One Run's share of a `Capacity`."""

    __slots__ = ("_capacity", "_has_stream", "_is_child", "_is_undecided", "_uid", "key")

    def __init__(
        self,
        capacity: Capacity,
        key: str,
        uid: str,
        *,
        is_queued: bool,
        is_new: bool,
        is_child: bool,
    ) -> None:
        self._is_child, self._uid = is_child, uid
        self._capacity, self.key = capacity, key
        self._has_stream = not is_queued
        self._is_undecided = is_new and not is_queued
        capacity._streams.add(key, self._has_stream)
        capacity._undecided.add(key, self._is_undecided)

    def take_room(self, is_queued: bool) -> None:
        """Become a place in the queue or a stream, or raise if there is none."""
        if is_queued == self._has_stream and not self._is_child:
            if (refusal := self._capacity.refusal(self.key, is_queued=is_queued)) is not None:
                raise refusal
            if is_queued:
                self.give_up_stream()
            else:
                self.take_stream()

    def decide(self) -> None:
        """The Run's admission has landed."""
        if self._is_undecided:
            self._is_undecided = False
            self._capacity._undecided.add(self.key, -1)
            self._capacity._note_change()

    def give_up_stream(self) -> None:
        """A Run that is already admitted is never refused a place in the queue."""
        self.decide()
        if self._has_stream:
            self._has_stream = False
            self._capacity.unqueued.remove(self._uid)
            self._capacity._streams.add(self.key, -1)
            self._capacity._note_change()

    @property
    def can_have_stream(self) -> bool:
        needs_none = self._has_stream or self._is_child
        return needs_none or self._capacity.refusal(self.key, is_queued=False) is None

    async def await_stream(self) -> None:
        while not self.can_have_stream:
            await self._capacity._changed.park()
        self.take_stream()

    def take_stream(self) -> None:
        """Whether or not one is free, since the Run has its reservation."""
        if not (self._has_stream or self._is_child):
            self._has_stream = True
            self._capacity.unqueued.add(self._uid)
            self._capacity._streams.add(self.key, 1)
