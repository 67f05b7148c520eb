"""Cancel and steer, committed by compare-and-set from any process. One is pending at a time."""

from spectre._store import format, rows
from spectre._store.database import Tx
from spectre._store.records import Cancel, Command, Steer, Verdict
from spectre._store.rows import RunRow
from spectre._values.errors import SpectreError
from spectre._values.states import COMMANDABLE

_CANCEL = "cancel"
FOR_OWNER = "!"
"""Follows the uid of a Run in a notice that it has a new command."""


def _decode(command_id: str, stored: bytes) -> Command:
    return format.decode(Cancel, stored) if command_id == _CANCEL else format.decode(Steer, stored)


def pending(tx: Tx, uid: str) -> Command | None:
    row = tx.one("SELECT id, command FROM commands WHERE uid = ? AND pending = 1", uid)
    return None if row is None else _decode(*row)


def pending_for(tx: Tx, owner: str) -> dict[str, Command]:
    # The subquery starts the search from the few commands, not from the owner's many Runs.
    found = tx.all(
        """SELECT uid, id, command FROM commands
        WHERE pending = 1 AND (SELECT owner FROM runs WHERE runs.uid = commands.uid) = ?""",
        owner,
    )
    return {uid: _decode(command_id, stored) for uid, command_id, stored in found}


def cancel(tx: Tx, uid: str, epoch: int | None, command: Cancel) -> Cancel | None:
    """Return the cancel that now stands, or `None` if it came too late."""
    run = rows.by_uid(tx, uid)
    if run is None or run.phase not in COMMANDABLE or epoch not in (None, run.epoch):
        return None
    if isinstance(standing := pending(tx, uid), Cancel):
        return standing
    close(tx, uid)
    _insert(tx, uid, _CANCEL, command)
    return command


def steer(tx: Tx, uid: str, epoch: int | None, command: Steer) -> None:
    """Safe to repeat."""
    if tx.one("SELECT 1 FROM commands WHERE uid = ? AND id = ?", uid, command.id):
        return
    run = rows.by_uid(tx, uid)
    standing = pending(tx, uid)
    if run is not None and epoch not in (None, run.epoch):
        raise SpectreError(
            "stale_epoch", f"the Run is in epoch {run.epoch}, not {epoch}: steer the newest one"
        )
    if run is None or run.phase not in COMMANDABLE or isinstance(standing, Cancel):
        raise _too_late()
    if standing is not None:
        raise SpectreError(
            "stale_epoch", "another steer of this epoch came first: steer the epoch that it begins"
        )
    _insert(tx, uid, command.id, command)


def _insert(tx: Tx, uid: str, command_id: str, command: Command) -> None:
    tx.run(
        "INSERT INTO commands VALUES (?, ?, 1, ?, NULL)", uid, command_id, format.encode(command)
    )
    tx.notify(uid + FOR_OWNER)


def _too_late() -> SpectreError:
    return SpectreError("run_finished", "the answer has already ended: ask a follow-up instead")


def decide(tx: Tx, uid: str, command_id: str, decision: Verdict) -> Verdict | None:
    """Give a steer its verdict, unless it has one. Returns the one that stands."""
    tx.run(
        "UPDATE commands SET pending = 0, verdict = ? WHERE uid = ? AND id = ? AND pending = 1",
        *(format.encode(decision), uid, command_id),
    )
    tx.notify(uid)
    return verdict(tx, uid, command_id)


def verdict(tx: Tx, uid: str, command_id: str) -> Verdict | None:
    row = tx.one("SELECT verdict FROM commands WHERE uid = ? AND id = ?", uid, command_id)
    if row is None:
        return Verdict(refusal=_too_late())
    return format.decode(Verdict, row[0]) if row[0] else None


def close(tx: Tx, uid: str) -> None:
    """Refuse whatever is pending, because the Run is ending."""
    refusal = format.encode(Verdict(refusal=_too_late()))
    tx.run(
        "UPDATE commands SET pending = 0, verdict = ? WHERE uid = ? AND pending = 1", refusal, uid
    )


def is_cancelling(tx: Tx, run: RunRow) -> bool:
    return run.commanded and run.phase in COMMANDABLE and isinstance(pending(tx, run.uid), Cancel)
