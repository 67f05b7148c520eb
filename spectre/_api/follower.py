"""Reading a Run from a cursor, across its epochs. A follower never slows or cancels it."""

import re
from collections import deque
from enum import IntEnum
from typing import Self

import attrs
import trio

from spectre._node.reading import Reading, RunWatch
from spectre._values.errors import SpectreError
from spectre._values.events import Event, EventKind
from spectre._values.output import EndEntry, Entry, Excerpt, Place, TextEntry, UsageEntry
from spectre._values.text import is_boundary

_CURSOR = re.compile(r"([0-9a-f]+)\.([1-9][0-9]{0,8})\.([0-9]{1,15})\.([012])")


class _Milestone(IntEnum):
    NONE = 0
    ANSWERED = 1
    ENDED = 2


@attrs.frozen
class _Cursor:
    """A place in a Run's log. `offset` counts bytes of the epoch's visible text.

    Cursors sit in browsers as event ids, so one that was given out keeps its meaning for good.
    """

    epoch: int | None
    offset: int = 0
    milestone: _Milestone = _Milestone.NONE

    def after(self, entry: Entry, epoch: int) -> "_Cursor | None":
        """`None` if the entry is already behind this place."""
        match entry:
            case TextEntry(size=size):
                return _Cursor(epoch, self.offset + size, self.milestone)
            case UsageEntry() if self.milestone is _Milestone.NONE:
                return _Cursor(epoch, self.offset, _Milestone.ANSWERED)
            case EndEntry(ending=ending) if ending.kind is EventKind.SUPERSEDED:
                return _Cursor(epoch + 1)
            case EndEntry():
                return _Cursor(epoch, self.offset, _Milestone.ENDED)
        return None


def _invalid_cursor() -> SpectreError:
    return SpectreError(
        "invalid_cursor",
        "that cursor is not from this Run: pass an event's `cursor` as it came, or None",
    )


class Follower:
    """An async iterator of events. Use it in `async with`, so that its place is freed promptly."""

    def __init__(
        self, reading: Reading, key: str, run_id: str, after: str | None, epoch: int | None = None
    ) -> None:
        self._reading = reading
        self._key = key
        self._run_id = run_id
        self._after = after
        self._cursor = _Cursor(epoch)
        self._ready: deque[Event] = deque()
        self._sequence = 0
        self._run: RunWatch | None = None
        self._over = False

    async def __aenter__(self) -> Self:
        await self._open()
        return self

    async def __aexit__(self, *_exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        self._ready.clear()
        self._close()

    def _close(self) -> None:
        self._over = True
        if self._run is not None:
            self._run.watch.close()

    def __del__(self) -> None:
        if self._run is not None and not self._run.watch.closed:
            self._reading.lifecycle.call_soon(self._run.watch.close)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        await trio.lowlevel.checkpoint()
        if not (self._ready or self._over):
            run = await self._open()
            try:
                await run.watch.until(lambda: self._read(run), self._reading.limits.commit_timeout)
            except SpectreError:
                if not self._over:  # Another task may have closed it meanwhile.
                    self._close()
                    raise
        if not self._ready:
            self._close()
            raise StopAsyncIteration
        return self._ready.popleft()

    async def _open(self) -> RunWatch:
        if self._run is None:
            uid = await self._reading.locate(self._key, self._run_id)
            if self._after is not None:
                self._cursor = await self._parse(uid, self._after)
            self._over |= self._cursor.milestone is _Milestone.ENDED
            most = self._reading.limits.max_waiters
            self._run = self._reading.watch(uid, self._run_id, most=most, text=True)
        return self._run

    async def _parse(self, uid: str, text: str) -> _Cursor:
        found = _CURSOR.fullmatch(text) if isinstance(text, str) else None
        # Text may be ahead of the store, but an epoch is committed before anyone sees it.
        if not (found and found[1] == uid and await self._reading.has_epoch(uid, int(found[2]))):
            raise _invalid_cursor()
        return _Cursor(int(found[2]), int(found[3]), _Milestone(int(found[4])))

    async def _read(self, run: RunWatch) -> bool | None:
        if not self._over:
            excerpt = await run.look(self._cursor.epoch, self._cursor.offset)
            if not self._over:
                self._absorb(run.watch.uid, excerpt)
        return bool(self._ready) or self._over or None

    def _absorb(self, uid: str, excerpt: Excerpt) -> None:
        if not is_boundary(excerpt.text, 0):
            raise _invalid_cursor()
        self._cursor = attrs.evolve(self._cursor, epoch=excerpt.epoch)
        for entry in excerpt.entries(self._reading.limits.max_delta_bytes):
            if (at := self._cursor.after(entry, excerpt.epoch)) is not None:
                self._cursor, self._sequence = at, self._sequence + 1
                cursor = f"{uid}.{at.epoch}.{at.offset}.{at.milestone:d}"
                place = Place(self._run_id, excerpt.epoch, self._sequence, cursor)
                self._ready.append(entry.event(place))
        if self._cursor.milestone is _Milestone.ENDED:
            self._close()
