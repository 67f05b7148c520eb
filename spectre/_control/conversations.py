"""Reading, listing and deleting conversations."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Concatenate, ParamSpec, TypeVar

import attrs
import trio

from spectre._control.commands import Commands
from spectre._errors import checks
from spectre._instance.caller import Caller
from spectre._instance.instances import Instances
from spectre._ownership.lifecycle import Lifecycle
from spectre._run.histories import Histories
from spectre._store import conversations, housekeeping, transcripts, views
from spectre._store.records import Stopping, TurnAddress
from spectre._store.store import Store
from spectre._store.tx import Tx
from spectre._values.conversation import ConversationStatus, Turn, line_of

_P = ParamSpec("_P")
_T = TypeVar("_T")

_PAGE = 64


@attrs.frozen
class Conversations:
    _store: Store
    _lifecycle: Lifecycle
    _instances: Instances
    _commands: Commands
    _histories: Histories

    async def read(
        self,
        operation: Callable[Concatenate[Tx, _P], Awaitable[_T]],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> _T:
        self._lifecycle.check_open()
        return await self._store.read(operation, *args, **kwargs)

    async def newest(self, key: str, limit: int, before: str | None) -> list[ConversationStatus]:
        if not checks.is_count(limit):
            raise checks.invalid("limit", "a whole number", limit)
        place = None if before is None else views.place_of(before)
        return await self.read(transcripts.newest, key, place, min(limit, transcripts.LAST))

    async def turns(self, key: str, name: str, limit: int | None, before: str | None) -> list[Turn]:
        if not (limit is None or checks.is_count(limit)):
            raise checks.invalid("limit", "a whole number", limit)
        while (last := await self.read(transcripts.find, key, name)) is not None:
            turns = await self._turns_up_to(key, last, limit, before)
            # They are read by pages, and an edit may have come between two.
            first, newest = min(turns, default=0), max(turns, default=0)
            if len(turns) == await self.read(transcripts.count, last.uid, first, newest):
                return list(turns.values())
        if before is not None:
            raise conversations.no_such_turn(before, "before")
        return []

    async def _turns_up_to(
        self, key: str, last: TurnAddress, limit: int | None, before: str | None
    ) -> dict[int, Turn]:
        start, stop, turns = 0, transcripts.LAST, dict[int, Turn]()
        if before is not None:
            stop = await self.read(
                transcripts.number_of, last.uid, key, checks.name("before", before)
            )
        if limit is not None and limit < last.number:
            start = await self.read(transcripts.number_before, last.uid, stop, limit)
        while True:
            page = await self.read(transcripts.page, last.uid, max(turns, default=start), stop)
            turns |= page
            if len(page) < transcripts.PAGE:
                extra = 0 if limit is None else max(len(turns) - limit, 0)
                return dict(list(turns.items())[extra:])

    async def delete(self, key: str, name: str) -> None:
        """It goes on if its caller is cancelled, as a tool of that very conversation will be."""

        async def work(caller: Caller[None]) -> None:
            await self._mark(key, name, None)
            for uid in await self.read(conversations.marked, key, name):
                await self._erase(key, name, uid)
            await self._store.scrub()
            caller.answer(None)

        self._lifecycle.check_open()
        await self._instances.ask(work)

    async def prune(self, key: str | None, older_than: float | None) -> int:
        """Delete those of which a prune would take every turn. Returns how many Runs that was."""
        rule, deleted, after = housekeeping.of_a_prune(older_than), 0, ""
        while page := await self.read(conversations.not_newer_than, key, older_than, after, _PAGE):
            for its_key, last, is_marked in page:
                if not is_marked and await self._all_may_go(last.uid, rule):
                    await self._mark(its_key, last.name, last)
                    is_marked = last.uid in await self.read(
                        conversations.marked, its_key, last.name
                    )
                if is_marked:
                    deleted += await self._erase(its_key, last.name, last.uid)
                after = last.uid
        return deleted

    async def _all_may_go(self, conversation: str, rule: housekeeping.Rule) -> bool:
        after = 0
        while page := await self.read(conversations.runs_of, conversation, after, _PAGE):
            if not await self.read(housekeeping.all_may_go, list(page.values()), rule):
                return False
            after = max(page)
        return True

    async def _mark(self, key: str, name: str, unless_past: TurnAddress | None) -> None:
        self._lifecycle.check_open()
        with trio.CancelScope(shield=True):  # Owners here must hear of the cancels.
            cancelled: Mapping[str, Stopping] = await self._store.write(
                conversations.mark_deleted, key, name, unless_past
            )
            for uid, stopping in cancelled.items():
                self._instances.pass_on(uid, stopping)

    async def _erase(self, key: str, name: str, conversation: str) -> int:
        deleted, unfinished = 0, await self.read(conversations.unfinished, conversation)
        await self._commands.await_endings(
            unfinished, "its conversation is hidden, but not erased yet: delete it again"
        )
        while page := await self.read(conversations.runs_of, conversation, 0, _PAGE):
            deleted += await housekeeping.delete(
                self._store, [*page.values()], housekeeping.if_ended
            )
        await self._store.write(conversations.erase, line_of(key, name), conversation)
        self._histories.drop(conversation)
        return deleted
