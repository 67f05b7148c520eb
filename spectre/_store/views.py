"""Looking at Runs. Nothing here writes."""

import hmac
from datetime import UTC, datetime

from spectre._store import commands, entries, epochs, format, leases, ledger, rows
from spectre._store.database import Tx
from spectre._store.records import Orphan
from spectre._store.rows import RunRow
from spectre._values.ending import Ending
from spectre._values.output import Excerpt, Position, Shown, in_current_step
from spectre._values.states import Phase, RunState, state_of
from spectre._values.status import RunStatus
from spectre._values.turn import Logged, Turn
from spectre._values.usage import Usage, total


def locate(tx: Tx, key: str, run_id: str) -> str:
    return rows.find(tx, key, run_id).uid


def excerpt(
    tx: Tx, uid: str, epoch: int | None, position: Position | None
) -> tuple[Excerpt, Orphan | None] | None:
    """An epoch (by default the newest), with its output past `position` if that is given."""
    run = rows.by_uid(tx, uid)
    if run is None:
        return None
    epoch = epoch or run.epoch
    row = tx.one(
        "SELECT answered, ending, text, reasoning FROM epochs WHERE uid = ? AND epoch = ?",
        *(uid, epoch),
    )
    if row is None:
        return None
    answered, stored, text, reasoning = row
    ending = stored and epochs.with_text(format.decode(Ending, stored), text)
    logged, shown = tuple[Logged, ...](), Shown()
    if position is not None:
        if run.tools is not None:
            later = entries.read(tx, uid, position.entries)
            logged = tuple(one for one in later if one.epoch <= epoch)
        position = in_current_step(position, logged)
        if ending:
            shown = epochs.shown_at_end(ending, text, reasoning, position)
        else:
            shown = epochs.shown(tx, uid, position)
    seen = Excerpt(
        epoch=epoch,
        step=ending.step if ending else run.step,
        sanitized=bool(run.sanitized),
        entries=logged,
        shown=shown,
        answered=answered and format.decode(Usage, answered),
        ending=ending,
        waiting=run.phase is Phase.WAITING,
    )
    return seen, None if ending else leases.as_orphan(tx, run)


def vouches(tx: Tx, key: str, uid: str, epoch: int, token_digest: str) -> bool:
    """Whether this key's Run gave out a Stream with this token for this epoch."""
    row = tx.one(
        """SELECT token_digest FROM epochs JOIN runs ON runs.uid = epochs.uid
        WHERE epochs.uid = ? AND epochs.epoch = ? AND instance = ?""",
        *(uid, epoch, key),
    )
    return bool(row and row[0] and hmac.compare_digest(row[0], token_digest))


def is_recovery(tx: Tx, uid: str, epoch: int) -> bool:
    """Whether a recovery began this epoch, and not a steer."""
    return tx.one("SELECT steered FROM epochs WHERE uid = ? AND epoch = ?", uid, epoch) == (0,)


def status(tx: Tx, key: str, run_id: str) -> tuple[str, RunStatus]:
    run = rows.find(tx, key, run_id)
    return run.uid, status_of(tx, run)


def newest(tx: Tx, key: str | None, state: RunState | None, most: int) -> list[RunStatus]:
    conditions, parameters = ["1 = 1"], []
    if key is not None:
        conditions.append("instance = ?")
        parameters.append(key)
    if state is not None:
        conditions.append(
            """CASE WHEN uid IN (SELECT uid FROM commands WHERE pending = 1 AND id = 'cancel')
                THEN 'cancelled' WHEN phase IN ('dispatched', 'tools', 'answered')
                THEN 'running'
                ELSE phase END = ?"""
        )
        parameters.append(state.value)
    found = tx.all(
        f"{rows.SELECT} WHERE {' AND '.join(conditions)} ORDER BY created_at DESC LIMIT ?",
        *(*parameters, most),
    )
    return [status_of(tx, rows.parse(row)) for row in found]


def status_of(tx: Tx, run: RunRow) -> RunStatus:
    attempts = ledger.attempts(tx, run.uid)
    ending = epochs.ending_of(tx, run.uid, run.epoch)
    stopped = ending if ending and ending.error else None
    state = RunState.CANCELLED if commands.is_cancelling(tx, run) else state_of(run.phase)
    turn = entries.turn_of(tx, run) if run.tools and run.phase is not Phase.COMPLETED else Turn()
    driven = not ending and bool(turn.cut_off) and leases.as_orphan(tx, run) is None
    return RunStatus(
        key=run.key,
        id=run.run_id,
        state=state,
        epoch=run.epoch,
        model=run.model,
        usage=total(attempt.usage for attempt in attempts),
        attempts=attempts,
        created_at=datetime.fromtimestamp(run.created_at, UTC),
        updated_at=datetime.fromtimestamp(run.updated_at, UTC),
        result=ending.result if ending else None,
        error=stopped.failure(run.run_id) if stopped else None,
        remote_status=stopped.remote_status if stopped else None,
        step=run.step,
        calls_to_approve=turn.undecided if state in (RunState.RUNNING, RunState.WAITING) else (),
        calls_in_doubt=() if driven else turn.cut_off,
    )
