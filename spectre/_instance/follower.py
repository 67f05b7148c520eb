"""Reading a Run from a cursor, across its epochs. A follower never slows or cancels it."""

import contextlib
import re
from collections import deque
from collections.abc import Callable
from enum import IntEnum
from typing import Self

import attrs
import trio

from spectre._instance.lookout import Lookout
from spectre._instance.node import Node
from spectre._session.transcript import content_class
from spectre._session.watches import Watch
from spectre._store import views
from spectre._store.records import View
from spectre._values.errors import SpectreError
from spectre._values.events import Delta, Event, EventKind, InferenceCompleted
from spectre._values.text import is_boundary, pieces

_CURSOR = re.compile(r"([0-9a-f]+)\.([1-9][0-9]{0,8})\.([0-9]{1,15})\.([012])")


class _Milestone(IntEnum):
    NONE = 0
    ANSWERED = 1
    ENDED = 2


@attrs.define
class _Place:
    """`offset` counts bytes of the epoch's visible text."""

    epoch: int | None
    offset: int = 0
    milestone: _Milestone = _Milestone.NONE


def _invalid_cursor() -> SpectreError:
    return SpectreError(
        "invalid_cursor",
        "that cursor is not from this Run: pass an event's `cursor` as it came, or None",
    )


class Follower:
    """An async iterator of events. Use it in `async with`, so that its seat is freed promptly."""

    def __init__(
        self, node: Node, key: str, run_id: str, after: str | None, *, epoch: int | None = None
    ) -> None:
        self._node = node
        self._key = key
        self._run_id = run_id
        self._after = after
        self._place = _Place(epoch)
        self._ready: deque[Event] = deque()
        self._sequence = 0
        self._watch: Watch | None = None
        self._lookout: Lookout | None = None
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
        if self._watch is not None:
            self._watch.wake()
            self._watch.close()
            self._watch = None

    def __del__(self) -> None:
        if self._watch is not None:
            call_soon(self._node, self._watch.close)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        await trio.lowlevel.checkpoint()
        while not self._ready:
            lookout = None if self._over else await self._open()
            if lookout is None or self._over:
                self._close()
                raise StopAsyncIteration
            try:
                view = await lookout.look(self._place.epoch, self._place.offset)
                if not self._over:  # Another task may have closed it meanwhile.
                    self._absorb(view)
            except SpectreError:
                if self._over:
                    continue
                self._close()
                raise
            if not (self._ready or self._over):
                await lookout.wait()
        return self._ready.popleft()

    async def _open(self) -> Lookout:
        if self._lookout is None:
            node = self._node
            node.check_open()
            uid = await node.store.read(views.locate, self._key, self._run_id)
            if self._after is not None:
                self._place = await self._parse(uid, self._after)
            self._over = self._place.milestone is _Milestone.ENDED
            self._uid = uid
            self._watch = node.watches.add(uid, seats=node.limits.max_waiters, text=True)
            self._lookout = Lookout(node, self._run_id, self._watch)
        return self._lookout

    async def _parse(self, uid: str, cursor: str) -> _Place:
        found = _CURSOR.fullmatch(cursor) if isinstance(cursor, str) else None
        if found is None or found[1] != uid:
            raise _invalid_cursor()
        place = _Place(int(found[2]), int(found[3]), _Milestone(int(found[4])))
        # Text may be ahead of the store, but an epoch is committed before anyone sees it.
        if await self._node.store.read(views.view, uid, place.epoch, None) is None:
            raise _invalid_cursor()
        return place

    def _absorb(self, view: View) -> None:
        place, epoch = self._place, view.epoch
        place.epoch = epoch
        if not is_boundary(view.text, 0):
            raise _invalid_cursor()
        for piece in pieces(view.text, self._node.limits.max_delta_bytes):
            place.offset += len(piece)
            self._ready.append(
                Delta(
                    run_id=self._run_id,
                    epoch=epoch,
                    sequence=self._count(),
                    cursor=self._cursor(),
                    text=piece.decode(),
                    content_class=content_class(sanitized=view.sanitized),
                )
            )
        if view.answered is not None and place.milestone is _Milestone.NONE:
            place.milestone = _Milestone.ANSWERED
            self._ready.append(
                InferenceCompleted(
                    run_id=self._run_id,
                    epoch=epoch,
                    sequence=self._count(),
                    cursor=self._cursor(),
                    usage=view.answered,
                )
            )
        if (ending := view.ending) is not None:
            if ending.kind is EventKind.SUPERSEDED:
                self._place = _Place(epoch + 1)
            else:
                place.milestone = _Milestone.ENDED
                self._close()
            self._ready.append(ending.event(self._run_id, epoch, self._count(), self._cursor()))

    def _count(self) -> int:
        self._sequence += 1
        return self._sequence

    def _cursor(self) -> str:
        place = self._place
        return f"{self._uid}.{place.epoch}.{place.offset}.{place.milestone:d}"


def call_soon(node: Node, function: Callable[[], None]) -> None:
    """From a finalizer, which may run at any point of any thread."""
    with contextlib.suppress(trio.RunFinishedError):
        node.token.run_sync_soon(function)
