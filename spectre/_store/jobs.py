"""Jobs in the store. A job's newest Run has the id that comes from its fingerprint."""

import attrs

from spectre._store import rows, views
from spectre._store.database import Tx
from spectre._values.status import RunStatus

IN_DOUBT = """(reuse_for IS NOT NULL AND resolved = 0 AND phase <> 'completed' AND EXISTS (
    SELECT 1 FROM attempts WHERE attempts.uid = runs.uid
    AND dispatch IN ('unknown', 'answered')))"""
"""True of a row of `runs` that may have been billed and has no answer. It must never expire."""


@attrs.frozen(kw_only=True)
class Standing:
    """`age` is the seconds since the Run last moved, by the store's clock."""

    uid: str
    status: RunStatus
    live: bool
    in_doubt: bool
    age: float
    reuse_for: float


def standing(tx: Tx, key: str, run_id: str) -> Standing | None:
    run = rows.by_address(tx, key, run_id)
    return None if run is None else _standing(tx, run)


def standing_of(tx: Tx, uid: str) -> Standing:
    if (run := rows.by_uid(tx, uid)) is None:
        raise rows.not_found(uid)
    return _standing(tx, run)


def _standing(tx: Tx, run: rows.RunRow) -> Standing:
    return Standing(
        uid=run.uid,
        status=views.status_of(tx, run),
        live=run.owner is not None,
        in_doubt=tx.one(f"SELECT 1 FROM runs WHERE uid = ? AND {IN_DOUBT}", run.uid) is not None,
        age=tx.now - run.updated_at,
        reuse_for=run.reuse_for or 0,
    )


def set_aside(tx: Tx, uid: str, run_id: str) -> None:
    """Free a job's id, unless another worker was quicker. The old Run is kept under a new one."""
    for table in ("runs", "attempts"):
        tx.run(
            f"UPDATE {table} SET run_id = ? WHERE uid = ? AND run_id = ?",
            *(f"{run_id}.{uid}", uid, run_id),
        )
