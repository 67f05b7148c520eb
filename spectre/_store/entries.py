"""The committed entries of a Run's turn: its finished steps, its tool calls and its steers."""

from collections.abc import Iterable

from spectre._store import format, statements
from spectre._store.rows import StoredRun
from spectre._store.tx import Tx
from spectre._values.turn import Item, Logged

_KIND_OF = {kind: name for name, kind in format.ENTRY_KINDS.items()}


def append(tx: Tx, run: StoredRun, items: Iterable[Item]) -> None:
    for item in items:
        position = len(run.entries) + 1
        run.entries += (Logged(position, run.epoch, run.step, item),)
        tx.add_to(
            run,
            statements.INSERT_ENTRY,
            position=position,
            epoch=run.epoch,
            step=run.step,
            kind=_KIND_OF[type(item)],
            body=format.encode(item),
        )
    tx.notify(run.uid)


def withhold_answer(tx: Tx, run: StoredRun) -> None:
    turn = run.turn
    for logged in turn.withhold_answer():
        body = format.encode(logged.item)
        tx.add_to(run, statements.REPLACE_ENTRY, position=logged.position, body=body)
    run.entries = tuple(turn.entries)
