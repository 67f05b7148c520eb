"""Reading a Run from a cursor, across its epochs."""

import contextlib
import functools
import re
import weakref
from collections.abc import Mapping
from enum import IntEnum

from msgspec.structs import replace

from spectre._api.follower import Follower, invalid_cursor
from spectre._control.reading import Reading, RunWatch
from spectre._errors.error import SpectreError
from spectre._store.watches import Watch
from spectre._values.events import InferenceCompleted, ReasoningDelta, Steered
from spectre._values.output import (
    AsideEntry,
    EndEntry,
    Entry,
    EventHeader,
    Excerpt,
    Position,
    ProgressEntry,
    QueuedEntry,
    Shown,
    TextEntry,
    ToolEntry,
    UsageEntry,
    content_class,
    past,
)
from spectre._values.rate import WaitsFor
from spectre._values.text import is_boundary, pieces
from spectre._values.turn import Said, StepEnded

# uid.epoch.text.milestone, and then .entries.reasoning unless both are 0
_CURSOR = re.compile(
    r"([0-9a-f]+)\.([1-9][0-9]{0,8})\.([0-9]{1,15})\.([012])(?:\.([0-9]{1,9})\.([0-9]{1,15}))?"
)


class _Milestone(IntEnum):
    NONE = 0
    ANSWERED = 1
    ENDED = 2


def uid_in(cursor: str) -> str:
    """That of the Run which gave this cursor."""
    if (found := _CURSOR.fullmatch(cursor)) is None:
        raise invalid_cursor("Run")
    return found[1]


class RunFollower(Follower):
    def __init__(
        self,
        reading: Reading,
        key: str,
        run_id: str,
        after: str | None,
        *,
        reasoning: bool = False,
        only: int | None = None,
        steers: bool = False,
    ) -> None:
        """With `only`, it begins with that epoch, and leaves out the steps of earlier ones."""
        super().__init__(reading)
        self._key = key
        self._run_id = run_id
        self._hold = reading.retention.hold(key, run_id)
        self._after = after
        self._tells_of_steers = steers
        self._first_epoch = only or 1
        # Browsers keep cursors as event ids, so the meaning of these three must never change.
        self._epoch = only
        self._position = Position(reasoning=0 if reasoning else None)
        self._milestone = _Milestone.NONE
        self._read_up_to = 0  # Unlike the position, this passes the entries that make no event.
        self._told_of_wait: object = None  # Where the Run was last seen queued, and for what.
        self._told_of_progress: Mapping[str, str] = {}
        self._run: RunWatch | None = None

    async def _subscribe(self) -> Watch:
        uid, _ = await self._reading.locate(self._key, self._run_id)
        await self._reading.check_may_await(self._key, self._run_id)
        if self._after is not None:
            await self._go_to(uid, self._after)
        self._over |= self._milestone is _Milestone.ENDED
        most = self._reading.limits.max_waiters
        self._run = self._reading.watch(uid, self._run_id, most=most, text=True)
        return self._run.watch

    async def _go_to(self, uid: str, cursor: str) -> None:
        found = _CURSOR.fullmatch(cursor) if isinstance(cursor, str) else None
        # Text may be ahead of the store, but an epoch is committed before anyone sees it.
        if not (found and found[1] == uid and await self._reading.has_epoch(uid, int(found[2]))):
            raise invalid_cursor("Run")
        self._epoch, text, milestone, entries, reasoning = map(int, found.groups("0")[1:])
        self._milestone = _Milestone(milestone)
        wanted = self._position.reasoning is not None
        self._position = Position(entries, text, reasoning if wanted else None)

    async def _read(self) -> None:
        run = self._run
        assert run is not None
        while not (self._over or self._ready):
            excerpt = await run.look(self._epoch, self._place())
            if not self._over:
                self._absorb(excerpt)
            if not excerpt.more:
                if self._ready and self._bell is not None and self._may_be_fed(run, excerpt):
                    # A weak reference, so that a follower that is dropped still frees its place.
                    run.watch.listener = functools.partial(_feed, weakref.ref(self))
                    self._is_fed = True
                break

    def _place(self) -> Position:
        at = self._position
        return Position(max(at.entries, self._read_up_to), at.text, at.reasoning)

    def _may_be_fed(self, run: RunWatch, seen: Excerpt) -> bool:
        """Whether it has caught up with a live log."""
        return not (self._over or run.log is None or seen.more or seen.ending)

    def _feed(self) -> None:
        """Pass a change in the live log to a reader that waits for it in another thread.

        This runs in the Run's own task, where it costs far less than a task for each token would.
        A busy reader, an error and whatever needs the store are left for `__anext__`.
        """
        run, bell, is_fed = self._run, self._bell, False
        assert run is not None
        assert bell is not None
        is_awaited = self._is_fed and bell.has_waiters and not self._over
        if is_awaited and run.log is not None and run.log.authoritative:
            with contextlib.suppress(SpectreError):
                self._absorb(excerpt := run.log.excerpt(self._place()))
                is_fed = self._may_be_fed(run, excerpt)
        if not is_fed:
            self._is_fed, run.watch.listener = False, None
        if self._ready or not is_fed:
            bell.ring()

    def _absorb(self, excerpt: Excerpt) -> None:
        self._epoch = epoch = excerpt.epoch
        for logged in excerpt.entries:
            item, place = logged.item, (logged.epoch, logged.step)
            wanted = logged.epoch >= self._first_epoch
            if isinstance(item, StepEnded):
                if wanted:
                    shown = past(self._position, item.text.encode(), item.reasoning.encode())
                    self._show(shown, place, sanitized=excerpt.sanitized)
                self._position = self._position.in_a_new_step(logged.position)
            elif (entry := ToolEntry.of(item)) is not None:
                self._position = replace(self._position, entries=logged.position)
                if wanted:
                    self._give(entry, place)
            elif self._tells_of_steers and isinstance(item, Said) and item.is_steer:
                self._position = replace(self._position, entries=logged.position)
                self._give(AsideEntry(Steered, item.message.text, 0), place)
            self._read_up_to = logged.position
        place = (epoch, excerpt.step)
        self._show(excerpt.shown, place, sanitized=excerpt.sanitized)
        if excerpt.progress is not None:
            for call_id, value in excerpt.progress.items():
                if self._told_of_progress.get(call_id) != value:
                    self._give(ProgressEntry(call_id, value), place)
            self._told_of_progress = excerpt.progress
        waits_for = None if excerpt.waits_for is WaitsFor.APPROVAL else excerpt.waits_for
        if waits_for is not None and (place, waits_for) != self._told_of_wait:
            self._give(QueuedEntry(waits_for), place)
        self._told_of_wait = (place, waits_for)
        if excerpt.answered is not None and self._milestone is _Milestone.NONE:
            self._milestone = _Milestone.ANSWERED
            self._give(UsageEntry(InferenceCompleted, excerpt.answered), place)
        if excerpt.outcome is not None:
            self._milestone = _Milestone.ENDED
        elif excerpt.ending is not None:
            self._epoch, self._milestone = epoch + 1, _Milestone.NONE
            self._position = self._position.in_a_new_step(self._position.entries)
        if excerpt.ending is not None:
            self._give(EndEntry(excerpt.ending), place)
        if excerpt.outcome is not None:  # Last, or another thread could miss the ending.
            self._close()

    def _show(self, shown: Shown, place: tuple[int, int], *, sanitized: bool) -> None:
        if not (is_boundary(shown.text, 0) and is_boundary(shown.reasoning, 0)):
            raise invalid_cursor("Run")
        most = self._reading.limits.max_delta_bytes
        for piece in pieces(shown.reasoning, most):
            offset = (self._position.reasoning or 0) + len(piece)
            self._position = replace(self._position, reasoning=offset)
            self._give(AsideEntry(ReasoningDelta, piece.decode(), len(piece)), place)
        for piece in pieces(shown.text, most):
            self._position = replace(self._position, text=self._position.text + len(piece))
            entry = TextEntry(piece.decode(), len(piece), content_class(sanitized=sanitized))
            self._give(entry, place)

    def _give(self, entry: Entry, place: tuple[int, int]) -> None:
        """Queue the event for an entry of this epoch and step, which has just been passed."""
        assert self._run is not None
        at = self._position
        cursor = f"{self._run.watch.uid}.{self._epoch}.{at.text}.{self._milestone:d}"
        if at.entries or at.reasoning:
            cursor += f".{at.entries}.{at.reasoning or 0}"
        self._sequence += 1
        self._ready.append(entry.event(EventHeader(self._run_id, *place, self._sequence, cursor)))


def _feed(reference: weakref.ref[RunFollower]) -> None:
    if (follower := reference()) is not None:
        follower._feed()
