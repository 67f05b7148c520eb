"""Reading all the turns of a conversation by one cursor.

It reads one turn at a time, through that Run's own follower. Whenever it has caught up with that
turn, it announces the messages that have come since, so a page shows a queued one at once.
"""

import functools
import math
import weakref

import attrs
import trio

from spectre._api.follower import Follower, invalid_cursor
from spectre._api.run_follower import RunFollower, uid_in
from spectre._control.conversations import Conversations
from spectre._control.reading import Reading
from spectre._errors.error import SpectreError
from spectre._store import transcripts
from spectre._store.transcripts import Cursor, Heading
from spectre._store.watches import Watch
from spectre._values.conversation import line_of
from spectre._values.events import TurnAdded

_SECONDS_BETWEEN_LOOKS = 0.15  # for a message from another worker, while tokens keep waking us


class ConversationFollower(Follower):
    def __init__(
        self,
        reading: Reading,
        conversations: Conversations,
        key: str,
        name: str,
        after: str | None,
        *,
        reasoning: bool,
    ) -> None:
        super().__init__(reading)
        self._conversations = conversations
        self._key, self._name, self._after, self._reasoning = key, name, after, reasoning
        self._at: Cursor | None = None  # until the conversation exists
        self._turn: RunFollower | None = None
        self._number = 0  # of that turn. The cursor has it only from the turn's first event on.
        self._headings: list[Heading] = []
        self._looked_at = -math.inf

    async def _subscribe(self) -> Watch:
        if self._after is not None:
            at = Cursor.parse(self._after)
            last = await self._conversations.read(transcripts.find, self._key, self._name)
            if not (at and last and at.conversation == last.uid):
                raise invalid_cursor("conversation")
            if not at.reading <= at.announced <= last.number:
                raise invalid_cursor("conversation")
            if at.within is not None:
                uid = uid_in(at.within)  # Its number has changed if it has been put back.
                run_id = await self._conversations.read(transcripts.run_id_of, last.uid, uid)
                if run_id is None:
                    raise invalid_cursor("conversation")
                await self._begin_turn(at.reading, run_id, at.within)
            self._at = at
        watch = self._reading.watch_line(line_of(self._key, self._name))
        # These references are weak, so that a follower that is dropped still frees its place.
        watch.listener = functools.partial(_note_change, weakref.ref(self))
        return watch

    def _close(self) -> None:
        super()._close()
        if self._turn is not None:
            self._turn._close()

    async def _read(self) -> None:
        try:
            while not (self._ready or self._over) and await self._advance():
                pass
        except SpectreError as error:
            if error.code != "run_not_found":
                raise
            self._close()  # A turn goes only with its conversation.
        assert self._watch is not None
        is_waiting = any(heading.is_being_stored for heading in self._headings)
        turn = self._turn and self._turn._watch
        self._watch.polls = self._reading.durable or is_waiting or bool(turn and turn.polls)

    async def _advance(self) -> bool:
        """Returns whether there may be more to do without waiting."""
        if self._turn is not None and await self._read_turn(self._turn):
            return True
        await self._refresh()
        if (at := self._at) is None or self._over:
            return False
        unread = next((one for one in self._headings if one.number > at.reading), None)
        if self._turn is None and unread is not None and unread.number <= at.announced:
            await self._begin_turn(unread.number, unread.run_id, None)
            return True
        new = next((one for one in self._headings if one.number > at.announced), None)
        if new is not None and not new.is_being_stored:
            await self._announce(at, new)
        return False

    async def _refresh(self) -> None:
        at, now, read = self._at, trio.current_time(), self._conversations.read
        may_be_unheard = self._reading.durable or any(one.is_being_stored for one in self._headings)
        is_due = may_be_unheard and now >= self._looked_at + _SECONDS_BETWEEN_LOOKS
        if not (is_due or self._looked_at == -math.inf):
            return
        self._looked_at = now
        try:
            if at is None and (last := await read(transcripts.find, self._key, self._name)):
                at = self._at = Cursor(last.uid, 0, 0)
            if at is not None:
                found = await read(transcripts.headings, at.conversation, at.reading, at.announced)
                self._headings = found or []
                if found is None:
                    self._close()
        except BaseException:
            self._looked_at = -math.inf
            raise

    async def _announce(self, at: Cursor, turn: Heading) -> None:
        terms = (at.conversation, at.announced, turn)
        prompt, replaces = await self._conversations.read(transcripts.announcement, *terms)
        if self._turn is not None and self._turn._run_id == turn.run_id:  # It has been put back.
            at = self._end_turn(at, self._turn)
        self._at = attrs.evolve(at, announced=turn.number)
        self._looked_at, self._sequence = -math.inf, self._sequence + 1
        self._ready.append(
            TurnAdded(
                run_id=turn.run_id,
                epoch=1,
                sequence=self._sequence,
                cursor=str(self._at),
                prompt=prompt,
                replaces=replaces,
            )
        )

    async def _begin_turn(self, number: int, run_id: str, after: str | None) -> None:
        turn = RunFollower(
            self._reading, self._key, run_id, after, reasoning=self._reasoning, steers=True
        )
        (await turn._open()).listener = functools.partial(_nudge, weakref.ref(self))
        self._number, self._turn = number, turn
        if self._over:
            turn._close()

    async def _read_turn(self, turn: RunFollower) -> bool:
        """Returns whether it had events, or has ended."""
        await turn._read()
        at = self._at
        assert at is not None
        had_events = bool(turn._ready)
        while turn._ready:
            event, self._sequence = turn._ready.popleft(), self._sequence + 1
            at = self._at = Cursor(at.conversation, at.announced, self._number, event.cursor)
            self._ready.append(attrs.evolve(event, sequence=self._sequence, cursor=str(at)))
        if turn._over:
            self._at = self._end_turn(at, turn)
        return had_events or turn._over

    def _end_turn(self, at: Cursor, turn: RunFollower) -> Cursor:
        turn._close()
        self._turn, self._looked_at = None, -math.inf
        return Cursor(at.conversation, at.announced, self._number)


def _note_change(reference: weakref.ref[ConversationFollower]) -> None:
    if (follower := reference()) is not None:
        follower._looked_at = -math.inf


def _nudge(reference: weakref.ref[ConversationFollower]) -> None:
    if (follower := reference()) is not None and follower._watch is not None:
        follower._watch.nudge()
