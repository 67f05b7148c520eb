"""What anyone may do to a Run that waits for approval.

Such a Run has no owner to pass a command to, so whoever decides, cancels or steers it makes the
change here. It costs nothing meanwhile: only an index of due times knows that it is there.
"""

import attrs

from spectre._store import commands, entries, leases, rows, runs, steps
from spectre._store.database import Tx
from spectre._store.records import Cancel, Orphan, Sighting, Steer
from spectre._store.rows import RunRow
from spectre._values import ending as endings
from spectre._values.ending import Ending
from spectre._values.errors import SpectreError
from spectre._values.events import EventKind, RemoteStatus
from spectre._values.states import Phase, is_live
from spectre._values.turn import Approved, denial

FOR_ANYONE = "?"
"""Follows the uid of a Run in a notice that it can be adopted."""


def decide(
    tx: Tx, key: str, run_id: str, call_id: str, denied_for: str | None
) -> tuple[str, Orphan | None]:
    """Approve or deny a call, unless that was done before.

    Returns the Run's uid, and its need of an owner.
    """
    run = rows.find(tx, key, run_id)
    turn = entries.turn_of(tx, run)
    if not turn.was_asked(call_id):
        raise SpectreError(
            "unknown_call",
            "no call of this Run has that id and needs approval: pass the `call.id` of an "
            "`approval_needed` event",
        )
    undecided = [call.id for call in turn.undecided]
    if call_id not in undecided:
        return run.uid, None
    overdue = run.due_at is not None and run.due_at <= tx.now
    if overdue or not is_live(run.phase) or commands.is_cancelling(tx, run):
        raise SpectreError("run_finished", "the Run ended before this call was decided: ask again")
    entries.append(
        tx, run, [Approved(call_id) if denied_for is None else denial(call_id, denied_for)]
    )
    if run.phase is Phase.WAITING and undecided == [call_id]:
        _wake(tx, run)
    return run.uid, leases.as_orphan(tx, run)


def _wake(tx: Tx, run: RunRow) -> None:
    tx.run("UPDATE runs SET due_at = NULL WHERE uid = ?", run.uid)
    run.owner = rows.RELEASED
    rows.move(tx, run, Phase.TOOLS)
    tx.notify(run.uid + FOR_ANYONE)


def cancel(tx: Tx, uid: str, epoch: int | None, command: Cancel) -> Cancel | Sighting | None:
    """Returns the cancel that an owner is to obey, the Run if this ended it, or `None` if late."""
    standing = commands.cancel(tx, uid, epoch, command)
    run = rows.by_uid(tx, uid)
    if standing is None or run is None or run.phase is not Phase.WAITING:
        return standing
    return _end(tx, run, endings.cancelled(standing.reason, RemoteStatus.CONFIRMED))


def steer(tx: Tx, uid: str, epoch: int | None, command: Steer) -> bool:
    """Returns whether that woke the Run. Safe to repeat."""
    commands.steer(tx, uid, epoch, command)
    run = rows.by_uid(tx, uid)
    if run is None or run.phase is not Phase.WAITING or commands.verdict(tx, uid, command.id):
        return False
    steps.apply_steer(tx, run, attrs.evolve(command, detached=True))
    _wake(tx, run)
    return True


def seconds_to_next_timeout(tx: Tx) -> float | None:
    ((due_at,),) = tx.all("SELECT MIN(due_at) FROM runs WHERE due_at IS NOT NULL")
    return None if due_at is None else due_at - tx.now


def time_out(tx: Tx, most: int) -> list[Sighting]:
    ended = []
    for row in tx.all(f"{rows.SELECT} WHERE due_at <= ? LIMIT ?", tx.now, most):
        error = SpectreError(
            "approval_timeout",
            "nobody approved or denied a tool call in time: ask again, or raise approval_timeout",
        )
        ended.append(_end(tx, rows.parse(row), Ending(EventKind.FAILED, error)))
    return ended


def _end(tx: Tx, run: RunRow, ending: Ending) -> Sighting:
    tx.run("UPDATE runs SET due_at = NULL WHERE uid = ?", run.uid)
    return runs.finish_as_stored(tx, leases.seize(tx, run, rows.OPERATOR), ending)
