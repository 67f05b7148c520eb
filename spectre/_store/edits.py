"""Putting back the turns that an edit took, once it and all that came after it are left out.

They get new numbers, so to followers and to caches they are like any other new turns.
"""

from collections.abc import Sequence
from typing import NamedTuple

from spectre._store import prompts, statements
from spectre._store.database import Query
from spectre._store.rows import StoredRun
from spectre._store.tx import Tx
from spectre._values.conversation import title_of

_ITS = "(SELECT conversation FROM turns WHERE uid = ?)"
_NEWEST_KEPT = f"""(SELECT COALESCE(max(number), 0) FROM turns
    WHERE conversation = {_ITS} AND standing = 'kept')"""
_ROWS = f"""SELECT number, uid, replaced_by, standing = 'left_out',
    standing = 'unfinished' AND state = 'cancelled'
    FROM turns JOIN runs USING (uid) WHERE turns.conversation = {_ITS}"""


class _Row(NamedTuple):
    number: int
    uid: str
    replaced_by: int | None
    is_left_out: bool
    is_stopping: bool


async def undo_failed(tx: Tx, ending: StoredRun, line: str, *, is_left_out: bool) -> None:
    """Part of the write that ends a turn, if that was cancelled or is left out."""
    uid = ending.uid
    found, newest, replaced = await tx.read(
        Query(
            f"""SELECT uid, title, turns, updated_at FROM conversations
            WHERE uid = {_ITS} AND is_deleted = 0""",
            (uid,),
        ),
        Query(f"{_ROWS} AND number >= {_NEWEST_KEPT}", (uid, uid)),
        Query(f"{_ROWS} AND replaced_by > {_NEWEST_KEPT}", (uid, uid)),
    )
    if not (found and replaced):
        return
    [(conversation, title, count, updated_at)] = found
    taken = _due(
        [
            row._replace(is_left_out=is_left_out, is_stopping=False) if row.uid == uid else row
            for row in sorted(map(_Row._make, {*newest, *replaced}))
        ]
    )
    if taken and not await _has_any_history(tx, conversation, uid if is_left_out else None):
        prompt, _ = await prompts.messages_in(await prompts.request_of(tx, taken[0]))
        title = title_of(prompt).encode()
    # The count goes up even if none is due yet, or two endings could each leave this to the other.
    tx.change.add(
        statements.UPDATE_CONVERSATION,
        line,
        uid=conversation,
        title=title,
        turns=count + max(len(taken), 1),
        turns_before=count,
        is_deleted=0,
        updated_at=updated_at,
    )
    for number, one in enumerate(taken, count + 1):
        tx.change.add(statements.RESTORE_TURN, line, uid=one, number=number)


def _due(turns: Sequence[_Row]) -> list[str]:
    """The uids of the turns to put back now, in order. The edits that failed stay as they are."""
    if any(turn.is_stopping for turn in turns):
        return []  # Its own ending will tell whether it is left out, and come here again.
    last = max((turn.number for turn in turns if not turn.is_left_out), default=0)
    failed = {turn.replaced_by for turn in turns if (turn.replaced_by or 0) > last}
    taken = [turn for turn in turns if turn.replaced_by in failed and turn.number not in failed]
    return [] if all(turn.is_left_out for turn in taken) else [turn.uid for turn in taken]


async def _has_any_history(tx: Tx, conversation: str, but: str | None) -> bool:
    sql = """SELECT 1 FROM turns WHERE conversation = ? AND replaced_by IS NULL
        AND standing <> 'left_out' AND uid <> ? LIMIT 1"""
    return bool(await tx.all(sql, conversation, but or ""))
