"""Cancel and steer, committed from any process. A Run has one pending at a time."""

from spectre._errors.error import SpectreError
from spectre._store import format, rows, statements
from spectre._store.records import Cancel, Command, Steer, Verdict
from spectre._store.rows import StoredRun
from spectre._store.tx import Tx
from spectre._values.states import CANCELLABLE, STEERABLE

FOR_OWNER = "!"
"""A notice that a Run has a new command is the Run's uid followed by this."""


async def pending_for(tx: Tx, owner: str) -> dict[str, Command]:
    # The subquery starts the search from the few commands, not from the owner's many Runs.
    found = await tx.all(
        """SELECT uid, id, command FROM run_commands
        WHERE pending = 1 AND (SELECT owner FROM runs WHERE runs.uid = run_commands.uid) = ?""",
        owner,
    )
    return {uid: rows.parse_command(command_id, stored) for uid, command_id, stored in found}


def cancel(tx: Tx, run: StoredRun, epoch: int | None, command: Cancel) -> Cancel | None:
    """Return the cancel that now stands, or `None` if it came too late."""
    if run.phase not in CANCELLABLE or epoch not in (None, run.epoch):
        return None
    if isinstance(run.pending, Cancel):
        return run.pending
    close(tx, run)
    _insert(tx, run, command)
    return command


def steer(tx: Tx, run: StoredRun, epoch: int | None, command: Steer) -> None:
    """Safe to repeat."""
    if command.id in run.verdicts or run.pending == command:
        return
    if epoch not in (None, run.epoch):
        raise SpectreError(
            "stale_epoch", f"the Run is in epoch {run.epoch}, not {epoch}: steer the newest one"
        )
    if run.phase not in STEERABLE or isinstance(run.pending, Cancel):
        raise too_late()
    if run.pending is not None:
        raise SpectreError(
            "stale_epoch", "another steer of this epoch came first: steer the epoch that it begins"
        )
    _insert(tx, run, command)


def _id_of(command: Command) -> str:
    return command.id if isinstance(command, Steer) else rows.CANCEL


def _insert(tx: Tx, run: StoredRun, command: Command) -> None:
    run.pending, stored = command, format.encode(command)
    tx.add_to(run, statements.INSERT_COMMAND, id=_id_of(command), pending=1, command=stored)
    tx.notify(run.uid + FOR_OWNER)


def too_late() -> SpectreError:
    return SpectreError("run_finished", "the answer has already ended: ask a follow-up instead")


def decide(tx: Tx, run: StoredRun, command_id: str, decision: Verdict) -> Verdict:
    """Give a command its verdict, unless it has one. Returns the one that stands."""
    if run.pending is not None and _id_of(run.pending) == command_id:
        run.pending, run.verdicts = None, {**run.verdicts, command_id: decision}
        tx.add_to(run, statements.DECIDE_COMMAND, id=command_id, verdict=format.encode(decision))
        tx.notify(run.uid)
    return run.verdicts.get(command_id) or Verdict(refusal=too_late())


async def withdraw(tx: Tx, uid: str, command_id: str, refusal: Verdict) -> Verdict:
    run = await tx.run(rows.by_uid(uid))
    return Verdict(refusal=too_late()) if run is None else decide(tx, run, command_id, refusal)


async def verdict(tx: Tx, uid: str, command_id: str) -> Verdict | None:
    query = "SELECT verdict FROM run_commands WHERE uid = ? AND id = ?"
    if not (found := await tx.all(query, uid, command_id)):
        return Verdict(refusal=too_late())
    return format.decode(Verdict, found[0][0]) if found[0][0] else None


def close(tx: Tx, run: StoredRun) -> None:
    """Refuse whatever is pending, because the Run is ending."""
    if run.pending is not None:
        decide(tx, run, _id_of(run.pending), Verdict(refusal=too_late()))
