"""What an operator does to Runs that nobody is driving: resolving and deleting them."""

from collections.abc import Iterable

from spectre._store import jobs, leases, ledger, rows, runs
from spectre._store.database import Tx
from spectre._store.rows import RunRow
from spectre._values.errors import SpectreError
from spectre._values.states import is_live
from spectre._values.usage import Usage


def resolve(tx: Tx, key: str, run_id: str, billed: bool | Usage) -> None:
    run = rows.by_address(tx, key, run_id)
    if run is not None:
        if is_live(run.phase):
            if leases.as_orphan(tx, run) is None:
                raise _active(run)
            runs.finish_as_stored(tx, leases.seize(tx, run, rows.OPERATOR))
        tx.run("UPDATE runs SET resolved = 1 WHERE uid = ?", run.uid)
    if not ledger.resolve(tx, key, run_id, billed) and run is None:
        raise rows.not_found(run_id)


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
        conditions.append("NOT (tools IS NOT NULL AND phase = 'ambiguous' AND resolved = 0)")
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
