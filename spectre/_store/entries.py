"""The committed entries of a Run's turn: its finished steps, its tool calls and its steers.

Together they can be far larger than any one value may be, so they are read a page at a time.
"""

from collections.abc import Iterable
from typing import Any

from spectre._store import format, statements
from spectre._store.database import Query, Row
from spectre._store.rows import StoredRun
from spectre._store.tx import Tx
from spectre._values.turn import Item, Logged, Started, StepCalls, StepEnded, call_id_of

_KIND_OF = {kind: name for name, kind in format.ENTRY_KINDS.items()}
_ENTRIES_IN_A_PAGE, _BYTES_IN_A_PAGE = 256, 256_000
_PAGE = """SELECT position, epoch, step, kind, body FROM entries
    WHERE uid = ? AND position > ? AND position <= (SELECT MAX(position) FROM (
        SELECT position, SUM(length(body)) OVER (ORDER BY position) - length(body) AS bytes_before
        FROM entries WHERE uid = ? AND position > ? AND position <= ?
    ) AS sized WHERE bytes_before < ?) ORDER BY position"""


def append(tx: Tx, run: StoredRun, items: Iterable[Item]) -> None:
    run.calls = run.calls.copy()
    for item in items:
        run.entry_count += 1
        run.new_entries += (Logged(run.entry_count, run.epoch, run.step, item),)
        if isinstance(item, StepEnded):
            run.calls = StepCalls()
        run.calls.add(item)
        call_id = call_id_of(item)
        tx.add_to(
            run,
            statements.INSERT_ENTRY,
            position=run.entry_count,
            epoch=run.epoch,
            step=run.step,
            kind=_KIND_OF[type(item)],
            call_id=None if call_id is None else call_id.encode(),
            body=format.encode(item),
        )
    tx.notify(run.uid)


def replace(tx: Tx, run: StoredRun, entries: Iterable[Logged]) -> None:
    for logged in entries:
        body = format.encode(logged.item)
        tx.add_to(run, statements.REPLACE_ENTRY, position=logged.position, body=body)


def page(uid: str, after: int, most: int = _ENTRIES_IN_A_PAGE) -> Query:
    """The query for the next page of entries. A page has at least one, however large it is."""
    last = after + min(most, _ENTRIES_IN_A_PAGE)
    return Query(_PAGE, (uid, after, uid, after, last, _BYTES_IN_A_PAGE))


def parse(row: Row) -> Logged:
    position, epoch, step, kind, body = row
    return Logged(position, epoch, step, format.decode(format.ENTRY_KINDS[kind], body))


async def read(tx: Tx, uid: str, after: int, last: int) -> list[Logged]:
    """Entries `after` + 1 to `last`. There are fewer only if the Run is deleted meanwhile."""
    found: list[Logged] = []
    while (left := last - after - len(found)) > 0:
        if not (rows := (await tx.read(page(uid, after + len(found), left)))[0]):
            break
        found += map(parse, rows)
    return found


async def since(tx: Tx, run: StoredRun, known: int) -> tuple[Logged, ...]:
    """The entries after the first `known`, with those that this write adds."""
    stored = run.entry_count - len(run.new_entries)
    return (*await read(tx, run.uid, known, stored), *run.new_entries)


async def about(tx: Tx, run: StoredRun, call_id: str) -> dict[type[Item], Any]:
    """What has happened to a call of any step, with the last entry of each kind."""
    query = "SELECT position, epoch, step, kind, body FROM entries WHERE uid = ? AND call_id = ?"
    found = await tx.all(query, run.uid, call_id.encode(errors="replace"))
    return {type(logged.item): logged.item for logged in map(parse, found)}


async def has_had_effects(tx: Tx, run: StoredRun) -> bool:
    """Whether it has started any call of a tool that is not idempotent."""
    found = await tx.all("SELECT body FROM entries WHERE uid = ? AND kind = 'started'", run.uid)
    return not all(format.decode(Started, body).idempotent for (body,) in found)


def progress(uid: str) -> Query:
    """The query for the newest progress of the calls that have no result yet."""
    return Query(
        """SELECT call_id, data FROM tool_progress AS told WHERE uid = ? AND NOT EXISTS (
        SELECT 1 FROM entries WHERE uid = told.uid AND call_id = told.call_id AND kind = 'returned')
        """,
        (uid,),
    )
