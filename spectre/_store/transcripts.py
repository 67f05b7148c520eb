"""Reading conversations. Nothing here writes."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime

import attrs

from spectre._store import conversations, entries, epochs, prompts, rows, views
from spectre._store.database import Query, among
from spectre._store.records import TurnAddress
from spectre._store.turns import TurnStanding
from spectre._store.tx import Tx
from spectre._values.conversation import ConversationStatus, Turn
from spectre._values.ending import Ending
from spectre._values.messages import Message, Role
from spectre._values.status import RunStatus, has_outcome

PAGE = 32
LAST = 2**62
"""Higher than the number of any turn."""

_CURSOR = re.compile(r"c\.([0-9a-f]+)\.([0-9]{1,15})\.([0-9]{1,15})(?:\.(.+))?")
_CURRENT = "FROM turns WHERE conversation = ? AND replaced_by IS NULL"


@attrs.frozen
class Cursor:
    """A reader's place in a conversation. Browsers keep it, so its meaning must never change.

    The reader has been told of the turns up to `announced`. It is at the cursor `within` the turn
    that it is `reading`, or else past that turn's end.
    """

    conversation: str
    announced: int
    reading: int
    within: str | None = None

    def __str__(self) -> str:
        place = f"c.{self.conversation}.{self.announced}.{self.reading}"
        return place if self.within is None else f"{place}.{self.within}"

    @classmethod
    def parse(cls, text: object) -> "Cursor | None":
        found = _CURSOR.fullmatch(text) if isinstance(text, str) else None
        return cls(found[1], int(found[2]), int(found[3]), found[4]) if found else None


@attrs.frozen
class Heading:
    """What a follower needs to know of a turn before it reads it."""

    number: int
    uid: str
    run_id: str
    is_being_stored: bool
    is_restored: bool


async def find(tx: Tx, key: str, name: str) -> TurnAddress | None:
    """The address of a conversation's newest turn."""
    found = await tx.all(
        "SELECT uid, turns FROM conversations WHERE instance = ? AND name = ? AND is_deleted = 0",
        *(key, name),
    )
    return TurnAddress(name, *found[0]) if found else None


async def newest(
    tx: Tx, key: str, before: views.ListPosition | None, most: int
) -> list[ConversationStatus]:
    found = await tx.all(
        f"""SELECT uid, name, title, created_at, updated_at FROM conversations
        WHERE instance = ? AND is_deleted = 0 {"AND (updated_at, uid) < (?, ?)" * bool(before)}
        ORDER BY updated_at DESC, uid DESC LIMIT ?""",
        *(key, *(before or ()), most),
    )
    return [
        ConversationStatus(
            id=name,
            title=title.decode(),
            created_at=datetime.fromtimestamp(created_at, UTC),
            updated_at=datetime.fromtimestamp(updated_at, UTC),
            position=views.position_at((updated_at, uid)),
        )
        for uid, name, title, created_at, updated_at in found
    ]


async def number_of(tx: Tx, conversation: str, key: str, run_id: str) -> int:
    address = rows.by_address(key, run_id)
    sql = f"SELECT number FROM turns WHERE conversation = ? AND uid = ({address.sql})"
    if not (found := await tx.all(sql, conversation, *address.parameters)):
        raise conversations.no_such_turn(run_id, "before")
    return int(found[0][0])


async def number_before(tx: Tx, conversation: str, before: int, skipping: int = 0) -> int:
    """That of the last turn before this one that is not replaced, or 0 if there is none."""
    sql = f"SELECT number {_CURRENT} AND number < ? ORDER BY number DESC LIMIT 1 OFFSET ?"
    found = await tx.all(sql, conversation, before, skipping)
    return int(found[0][0]) if found else 0


async def count(tx: Tx, conversation: str, first: int, last: int) -> int:
    """How many turns from one number to another are not replaced."""
    sql = f"SELECT count(*) {_CURRENT} AND number >= ? AND number <= ?"
    return int((await tx.all(sql, conversation, first, last))[0][0])


async def page(tx: Tx, conversation: str, after: int, before: int) -> dict[int, Turn]:
    """The first few turns between two numbers that are not replaced, by their numbers."""
    between = f"{_CURRENT} AND number > ? AND number < ? ORDER BY number LIMIT {PAGE}"
    bounds = (conversation, after, before)
    places = Query(f"SELECT uid, number, standing {between}", bounds)
    uids = Query(f"SELECT uid {between}", bounds)
    await tx.prefetch(places, *views.status_queries(uids))  # so that all are of one moment
    (found,) = await tx.read(places)
    statuses = {run.uid: (run, status) for run, status in await views.statuses(tx, uids)}
    # `statuses` has just prefetched the first page of each, and most turns have no more.
    logs = {
        uid: await entries.read(tx, uid, 0, run.entry_count)
        for uid, (run, status) in statuses.items()
        if has_outcome(status)
    }
    specs = await prompts.read_each(tx, [run for run, _ in statuses.values()])
    turns = {}
    for uid, number, standing in found:
        if uid in statuses:  # Otherwise the conversation is being deleted.
            prompt, has_guards = await prompts.messages_in(specs[uid])
            turns[number] = Turn(
                prompt=prompt,
                messages=(*prompt, *_added(statuses[uid][1], has_guards=has_guards)),
                in_history=standing != TurnStanding.LEFT_OUT,
                status=statuses[uid][1],
                cursor=str(Cursor(conversation, number, number)),
                _entries=tuple(logs.get(uid, ())),
            )
    return turns


def _added(status: RunStatus, *, has_guards: bool) -> tuple[Message, ...]:
    """No guard has seen text that was cut off, so it is kept only if there are none."""
    if status.result is not None:
        return status.result.messages
    if (error := status.error) is None:
        return ()
    is_included = error.code == "incomplete_output"
    if is_included or has_guards or not error.partial_text.strip():
        return error.messages
    return (*error.messages, Message(Role.ASSISTANT, error.partial_text))


# For followers.


async def headings(tx: Tx, conversation: str, reading: int, announced: int) -> list[Heading] | None:
    """The next few turns to read, and the next few to announce. `None` if it has been deleted."""
    sql = f"""SELECT number, uid, run_id, has_whole_prompt = 0 AND owner IS NOT NULL, is_restored
        FROM turns JOIN runs USING (uid) WHERE turns.conversation = ? AND replaced_by IS NULL
        AND number > ? ORDER BY number LIMIT {PAGE}"""
    exists, *found = await tx.read(
        Query("SELECT 1 FROM conversations WHERE uid = ? AND is_deleted = 0", (conversation,)),
        *(Query(sql, (conversation, after)) for after in {reading, announced}),
    )
    return [Heading(*row) for row in sorted({*found[0], *found[-1]})] if exists else None


async def run_id_of(tx: Tx, conversation: str, uid: str) -> str | None:
    sql = "SELECT run_id FROM turns JOIN runs USING (uid) WHERE turns.conversation = ? AND uid = ?"
    found = await tx.all(sql, conversation, uid)
    return str(found[0][0]) if found else None


async def announcement(
    tx: Tx, conversation: str, announced: int, turn: Heading
) -> tuple[tuple[Message, ...], tuple[str, ...]]:
    """A turn's prompt, and the ids of the turns that were replaced since the last announcement.

    One that was put back replaces itself, since its reader may have missed its going.
    """
    replaced = await tx.all(
        """SELECT run_id FROM turns JOIN runs USING (uid) WHERE turns.conversation = ?
        AND replaced_by > ? AND replaced_by <= ? ORDER BY number""",
        *(conversation, announced, turn.number),
    )
    prompt, _ = await prompts.messages_in(await prompts.request_of(tx, turn.uid))
    itself = [turn.run_id] if turn.is_restored else []
    return prompt, (*(run_id for (run_id,) in replaced), *itself)


# For windows.


async def endings_of(tx: Tx, key: str, run_ids: Sequence[str]) -> dict[str, Ending]:
    """The outcome of each of these Runs that has one, by its id."""
    found = await tx.all(
        f"""SELECT run_id, ending FROM runs JOIN epochs USING (uid, epoch)
        WHERE instance = ? AND run_id IN {among(run_ids)} AND owner IS NULL""",
        *(key, *run_ids),
    )
    return {run_id: epochs.parse_ending(ending, None) for run_id, ending in found}
