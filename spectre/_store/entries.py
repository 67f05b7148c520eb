"""The committed entries of a Run's turn: its finished steps, its tool calls and its steers."""

from collections.abc import Iterable

from spectre._store import format
from spectre._store.database import Tx
from spectre._store.rows import RunRow
from spectre._values.turn import Item, Logged, Turn

_KIND_OF = {kind: name for name, kind in format.ENTRY_KINDS.items()}


def read(tx: Tx, uid: str, after: int = 0) -> tuple[Logged, ...]:
    return tuple(
        Logged(position, epoch, step, format.decode(format.ENTRY_KINDS[kind], body))
        for position, epoch, step, kind, body in tx.all(
            """SELECT position, epoch, step, kind, body FROM entries
            WHERE uid = ? AND position > ? ORDER BY position""",
            *(uid, after),
        )
    )


def may_have_any(run: RunRow) -> bool:
    return run.tools is not None or run.epoch > 1


def turn_of(tx: Tx, run: RunRow) -> Turn:
    return Turn(read(tx, run.uid) if may_have_any(run) else ())


def append(tx: Tx, run: RunRow, items: Iterable[Item]) -> None:
    ((last,),) = tx.all("SELECT MAX(position) FROM entries WHERE uid = ?", run.uid)
    tx.many(
        "INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)",
        [
            (run.uid, position, run.epoch, run.step, _KIND_OF[type(item)], format.encode(item))
            for position, item in enumerate(items, (last or 0) + 1)
        ],
    )
    tx.notify(run.uid)
