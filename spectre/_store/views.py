"""Looking at Runs. Nothing here writes."""

import hmac
from datetime import UTC, datetime

from spectre._store import commands, epochs, format, leases, ledger, rows
from spectre._store.database import Tx
from spectre._store.records import Channel, Orphan
from spectre._store.rows import RunRow
from spectre._values.ending import Ending
from spectre._values.output import Excerpt
from spectre._values.states import RunState, state_of
from spectre._values.status import RunStatus
from spectre._values.usage import Usage, total


def locate(tx: Tx, key: str, run_id: str) -> str:
    return rows.find(tx, key, run_id).uid


def excerpt(
    tx: Tx, uid: str, epoch: int | None, offset: int | None
) -> tuple[Excerpt, Orphan | None] | None:
    """An epoch (by default the newest), with its text from `offset` if that is given."""
    run = rows.by_uid(tx, uid)
    if run is None:
        return None
    epoch = epoch or run.epoch
    row = tx.one(
        "SELECT answered, ending, text FROM epochs WHERE uid = ? AND epoch = ?", uid, epoch
    )
    if row is None:
        return None
    answered, ending, whole = row
    if offset is None:
        text = b""
    else:
        text = whole[offset:] if ending else epochs.read(tx, uid, Channel.TEXT, offset)
    seen = Excerpt(
        epoch=epoch,
        sanitized=bool(run.sanitized),
        text=text,
        answered=answered and format.decode(Usage, answered),
        ending=ending and epochs.with_text(format.decode(Ending, ending), whole),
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
    """Whether an epoch continues an earlier provider call. A steer makes a call of its own."""
    return tx.one("SELECT 1 FROM attempts WHERE uid = ? AND epoch = ?", uid, epoch) is None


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
                THEN 'cancelled' WHEN phase IN ('dispatched', 'answered') THEN 'running'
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
    return RunStatus(
        key=run.key,
        id=run.run_id,
        state=RunState.CANCELLED if commands.is_cancelling(tx, run) else state_of(run.phase),
        epoch=run.epoch,
        model=run.model,
        usage=total(attempt.usage for attempt in attempts),
        attempts=attempts,
        created_at=datetime.fromtimestamp(run.created_at, UTC),
        updated_at=datetime.fromtimestamp(run.updated_at, UTC),
        result=ending.result if ending else None,
        error=stopped.failure(run.run_id) if stopped else None,
        remote_status=stopped.remote_status if stopped else None,
    )
