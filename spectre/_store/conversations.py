"""Adding a turn to a conversation, and marking a conversation as deleted.

A conversation holds no messages. Its turns are Runs, numbered in the order in which they were
accepted, and its history is read from those. Each new turn is guarded by the count of turns, so two
messages can never get one number, and nothing can be put before a turn that is already there. A
turn may therefore begin as soon as it has once seen that all those before it have ended.

An edit marks a turn and all later ones with its own number, as `replaced_by`. Their Runs stay, and
`edits.py` puts them back if nothing comes of the edit.

A conversation that is marked as deleted is hidden, and its name is free. Its Runs then go one by
one, and its row goes last, so a deletion that is cut off can be finished.
"""

from collections.abc import Mapping, Sequence

import attrs

from spectre._errors.error import Dispatch, SpectreError
from spectre._store import rows, statements, turns, waiting
from spectre._store.database import Query
from spectre._store.records import NEWER_MESSAGE, Cancel, NewTurn, Stopping, TurnAddress
from spectre._store.rows import StoredRun
from spectre._store.turns import TurnStanding
from spectre._store.tx import Tx
from spectre._values.conversation import IfBusy, line_of
from spectre._values.states import CANCELLABLE, RunState

_MOST_UNFINISHED = 1024
_REPLACED = Cancel("its message was replaced")
_DELETED = Cancel("its conversation was deleted")
BY_NAME = "SELECT uid FROM conversations WHERE instance = ? AND name = ? AND is_deleted = 0"


@attrs.frozen
class Tip:
    """A conversation as a new message finds it.

    The message's history is the turns before `number`. `unfinished` has the uid of each turn that
    has not ended, by its number and in order.
    """

    uid: str
    title: bytes
    count: int
    updated_at: float
    number: int
    is_first: bool
    unfinished: Mapping[int, str]


def queries(key: str, name: str, replacing: str | None) -> list[Query]:
    return [
        Query(
            """SELECT uid, title, turns, updated_at FROM conversations
            WHERE instance = ? AND name = ? AND is_deleted = 0""",
            (key, name),
        ),
        Query(
            f"""SELECT number, uid FROM turns WHERE conversation = ({BY_NAME})
            AND standing = 'unfinished' ORDER BY number""",
            (key, name),
        ),
        Query(
            f"""SELECT number, replaced_by, NOT EXISTS (
                SELECT 1 FROM turns AS earlier WHERE earlier.conversation = turns.conversation
                AND earlier.number < turns.number AND earlier.replaced_by IS NULL
                AND earlier.standing <> 'left_out'
            ) FROM turns WHERE conversation = ({BY_NAME})
            AND uid = (SELECT uid FROM runs WHERE instance = ? AND run_id = ?)""",
            (key, name, key, replacing),
        ),
    ][: 2 if replacing is None else 3]


async def tip(tx: Tx, key: str, name: str, replacing: str | None) -> Tip | None:
    """`None` if there is no such conversation yet. Raises if there is no such turn to replace."""
    found, live, *replaced = await tx.read(*queries(key, name, replacing))
    if replaced and not replaced[0]:
        raise no_such_turn(replacing, "replacing")
    if not found:
        return None
    uid, title, count, updated_at = found[0]
    number, replaced_by, is_first = replaced[0][0] if replaced else (count + 1, None, False)
    if replaced_by is not None:
        raise SpectreError(
            "turn_replaced",
            f'turn "{replacing}" has been replaced already: read the conversation again',
            dispatch=Dispatch.NOT_SENT,
            field="replacing",
        )
    return Tip(uid, title, count, updated_at, number, bool(is_first), dict(live))


def no_such_turn(run_id: object, field: str) -> SpectreError:
    problem = f'this conversation has no turn "{run_id}": pass the run_id of one of its turns'
    return SpectreError("run_not_found", problem, dispatch=Dispatch.NOT_SENT, field=field)


def busy(problem: str, *, retryable: bool) -> SpectreError:
    return SpectreError(
        "conversation_busy", problem, dispatch=Dispatch.NOT_SENT, retryable=retryable
    )


async def add_turn(tx: Tx, run: StoredRun, new: NewTurn) -> tuple[TurnAddress, dict[str, Stopping]]:
    """Give a new Run the next number, and cancel the turns that have to give way to it.

    A new conversation takes the uid of its first turn.
    """
    found, line = await tip(tx, run.instance, new.name, new.replacing), turns.line(run)
    cancelled: dict[str, Stopping] = {}
    if found is None:
        address = TurnAddress(new.name, run.uid, 1)
        tx.change.add(
            statements.INSERT_CONVERSATION,
            line,
            uid=run.uid,
            instance=run.instance,
            name=new.name,
            title=new.title.encode(),
            turns=1,
            is_deleted=0,
            created_at=tx.now,
            updated_at=tx.now,
        )
    else:
        address = TurnAddress(new.name, found.uid, found.count + 1)
        title = new.title.encode() if found.is_first else found.title
        _update(tx, line, found, title=title, turns=address.number)
        cancelled = await _make_way(tx, found, new.if_busy)
        if new.replacing is not None:
            place = {"conversation": found.uid, "number": found.number}
            tx.change.add(statements.REPLACE_TURNS, line, **place, replaced_by=address.number)
    tx.change.add(
        statements.INSERT_TURN,
        line,
        conversation=address.uid,
        number=address.number,
        uid=run.uid,
        standing=TurnStanding.UNFINISHED.value,
    )
    tx.notify_line(line)
    return address, cancelled


def _update(tx: Tx, line: str, found: Tip, **changes: object) -> None:
    values = {"uid": found.uid, "title": found.title, "turns": found.count, "is_deleted": 0}
    values |= {"turns_before": found.count, "updated_at": max(tx.now, found.updated_at)}
    tx.change.append(statements.UPDATE_CONVERSATION, line, values | changes)


async def _make_way(tx: Tx, found: Tip, if_busy: IfBusy) -> dict[str, Stopping]:
    replaced = [uid for number, uid in found.unfinished.items() if number >= found.number]
    earlier = [uid for number, uid in found.unfinished.items() if number < found.number]
    if len(earlier) >= _MOST_UNFINISHED:
        problem = f"this conversation has {len(earlier)} unfinished turns: wait for some to end"
        raise SpectreError("queue_full", problem, dispatch=Dispatch.NOT_SENT, retryable=True)
    cancelled = await _cancel(tx, replaced, _REPLACED)
    if (live := await _live_one(tx, earlier)) is None:
        return cancelled
    if if_busy is IfBusy.REJECT:
        problem = f'turn "{live.run_id}" has not ended: wait for it, or pass if_busy="queue"'
        raise busy(problem, retryable=True)
    if live.phase in CANCELLABLE and (if_busy is IfBusy.CANCEL or live.calls.undecided):
        cancelled[live.uid] = await waiting.cancel_run(tx, live, None, NEWER_MESSAGE)
    return cancelled


async def _live_one(tx: Tx, uids: Sequence[str]) -> StoredRun | None:
    """The first of these that goes on. One that is cancelled only has its ending left to commit."""
    for uid in uids:
        run = await tx.run(rows.by_uid(uid))
        if run is not None and run.owner is not None and run.state is not RunState.CANCELLED:
            return run
    return None


async def _cancel(tx: Tx, uids: Sequence[str], command: Cancel) -> dict[str, Stopping]:
    found = await tx.runs(rows.by_uids(uids)) if uids else []
    return {run.uid: await waiting.cancel_run(tx, run, None, command) for run in found}


async def mark_deleted(
    tx: Tx, key: str, name: str, unless_past: TurnAddress | None = None
) -> dict[str, Stopping]:
    """Hide a conversation and cancel its turns, unless it has one that is newer than this."""
    if (found := await tip(tx, key, name, None)) is None:
        return {}
    if unless_past not in (None, TurnAddress(name, found.uid, found.count)):
        return {}
    _update(tx, line := line_of(key, name), found, title=b"", is_deleted=1)
    tx.notify_line(line)
    return await _cancel(tx, list(found.unfinished.values()), _DELETED)


async def is_being_deleted(tx: Tx, run: StoredRun) -> bool:
    sql = """SELECT 1 FROM conversations WHERE is_deleted = 1
        AND uid = (SELECT conversation FROM turns WHERE uid = ?)"""
    return bool(await tx.all(sql, run.uid))


async def marked(tx: Tx, key: str, name: str) -> list[str]:
    """The uids of the conversations of this name that are marked, and not gone yet."""
    sql = "SELECT uid FROM conversations WHERE instance = ? AND name = ? AND is_deleted = 1"
    return [uid for (uid,) in await tx.all(sql, key, name)]


async def unfinished(tx: Tx, conversation: str) -> list[str]:
    sql = "SELECT uid FROM turns WHERE conversation = ? AND standing = 'unfinished' ORDER BY number"
    return [uid for (uid,) in await tx.all(sql, conversation)]


async def runs_of(tx: Tx, conversation: str, after: int, most: int) -> dict[int, str]:
    """A page of the uids of all its turns, by their numbers."""
    sql = "SELECT number, uid FROM turns WHERE conversation = ? AND number > ? ORDER BY number"
    return dict(await tx.all(f"{sql} LIMIT ?", conversation, after, most))


async def erase(tx: Tx, line: str, conversation: str) -> None:
    tx.change.add(statements.DELETE_CONVERSATION, line, uid=conversation)


async def not_newer_than(
    tx: Tx, key: str | None, seconds: float | None, after: str, most: int
) -> list[tuple[str, TurnAddress, bool]]:
    """A page of those that a prune should look at: the key, the last turn, and if it is marked."""
    await tx.read()  # for the clock
    tests, values = ["uid > ?"], list[object]([after])
    if key is not None:
        tests, values = ["uid || '' > ?", "instance = ?"], [after, key]
    if seconds is not None:
        tests, values = [*tests, "(updated_at <= ? OR is_deleted = 1)"], [*values, tx.now - seconds]
    found = await tx.all(
        f"""SELECT instance, is_deleted, name, uid, turns FROM conversations
        WHERE {" AND ".join(tests)} ORDER BY uid LIMIT ?""",
        *(*values, most),
    )
    return [(key, TurnAddress(*last), bool(is_marked)) for key, is_marked, *last in found]
