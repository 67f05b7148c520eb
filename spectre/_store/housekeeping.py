"""What an operator does to Runs that nobody is driving: resolving and deleting them."""

from collections.abc import Iterable

from spectre._store import epochs, jobs, leases, ledger, rows, runs
from spectre._store.database import Tx
from spectre._store.records import Closing, Lane
from spectre._store.rows import RunRow
from spectre._values import ending as endings
from spectre._values.errors import Dispatch, SpectreError
from spectre._values.events import RemoteStatus
from spectre._values.states import COMMANDABLE, is_live
from spectre._values.usage import Usage


def resolve(tx: Tx, key: str, run_id: str, billed: bool | Usage) -> None:
    run = rows.by_address(tx, key, run_id)
    if run is not None:
        if is_live(run.phase):
            _end_orphan(tx, run)
        tx.run("UPDATE runs SET resolved = 1 WHERE uid = ?", run.uid)
    if not ledger.resolve(tx, key, run_id, billed) and run is None:
        raise rows.not_found(run_id)


def _end_orphan(tx: Tx, run: RunRow) -> None:
    """End a Run that no Runtime came to adopt, holding its bill for the operator to state."""
    if run.phase not in COMMANDABLE or leases.as_orphan(tx, run) is None:
        raise _active(run)
    last = ledger.attempts(tx, run.uid)[-1]
    sent = last.dispatch is not Dispatch.NOT_SENT
    ending = endings.orphaned(
        "the Run's owner went away",
        silent=last.dispatch is Dispatch.UNKNOWN,
        remote_status=RemoteStatus.AMBIGUOUS if sent else RemoteStatus.NOT_STARTED,
    )
    claim = leases.seize(tx, run, "operator")
    text = epochs.read(tx, run.uid, Lane.TEXT)
    runs.finish(tx, claim, ending, text, Closing(last.dispatch, last.usage, hold=sent))


def _active(run: RunRow) -> SpectreError:
    return SpectreError(
        "run_active", f'Run "{run.run_id}" has not ended: cancel it or wait for its result first'
    )


def delete(tx: Tx, key: str, run_id: str) -> None:
    run = rows.find(tx, key, run_id)
    if is_live(run.phase):
        raise _active(run)
    rows.erase(tx, run.uid)


def prune(tx: Tx, key: str | None, older_than: float | None, most: int) -> int:
    """Delete up to `most` ended Runs. Age alone never deletes one that awaits `resolve`."""
    conditions = ["owner IS NULL"]
    parameters: list[object] = []
    if key is not None:
        conditions.append("instance = ?")
        parameters.append(key)
    if older_than is not None:
        # The first test is implied by the second, and is the one that has an index.
        conditions.append("created_at <= ? AND updated_at <= ?")
        parameters += [tx.now - older_than] * 2
        conditions.append("uid NOT IN (SELECT uid FROM attempts WHERE standing = 'held')")
        conditions.append(f"NOT {jobs.IN_DOUBT}")
        leases.forget_idle(tx, tx.now - older_than)
    found = tx.all(
        f"SELECT uid FROM runs WHERE {' AND '.join(conditions)} LIMIT ?", *parameters, most
    )
    for (uid,) in found:
        rows.erase(tx, uid)
    return len(found)


def expire(tx: Tx, uids: Iterable[str]) -> None:
    """Drop ended Runs from the memory store. Their spending stays in the balances."""
    for uid in uids:
        kept = f"SELECT 1 FROM runs WHERE uid = ? AND (owner IS NOT NULL OR {jobs.IN_DOUBT})"
        if tx.one(kept, uid) is None:
            rows.erase(tx, uid, ledger=True)
