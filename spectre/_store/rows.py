"""A Run's own row: finding it, checking a claim on it, and moving it."""

from collections.abc import Sequence, Sized

import attrs

from spectre._store import format
from spectre._store.database import Row, Tx
from spectre._store.records import Claim, Fenced, ReceiptPolicy
from spectre._values.errors import SpectreError
from spectre._values.states import MOVES, Phase

# What stands in `owner` for a live Run that no Runtime has.
RELEASED = ""
WAITING = "waiting"
OPERATOR = "operator"
SELECT = """SELECT uid, instance, run_id, digest, provider, model, profile, operation, reuse_for,
    phase, epoch, attempt, owner, fence, detached, sanitized, joined, resolved, deadline,
    created_at, updated_at, adoptions, step, wanted, tools, due_at, paused_at,
    EXISTS (SELECT 1 FROM commands WHERE commands.uid = runs.uid AND pending = 1), receipts
    FROM runs"""


@attrs.define
class RunRow:
    uid: str
    key: str
    run_id: str
    digest: str
    provider: str
    model: str
    profile: str | None
    operation: str
    reuse_for: float | None
    phase: Phase
    epoch: int
    attempt: int
    owner: str | None
    fence: int
    detached: bool
    sanitized: bool
    joined: bool
    resolved: bool
    deadline: float
    created_at: float
    updated_at: float
    adoptions: int
    step: int
    wanted: bool
    tools: str | None
    due_at: float | None
    paused_at: float | None
    commanded: bool
    receipts: ReceiptPolicy | None

    def honours(self, claim: Claim) -> bool:
        return (self.owner, self.fence) == (claim.owner, claim.fence)


def parse(row: Row) -> RunRow:
    run = RunRow(*row)
    run.receipts = row[-1] and format.decode(ReceiptPolicy, row[-1])
    run.phase = Phase(run.phase)
    return run


def by_uid(tx: Tx, uid: str) -> RunRow | None:
    row = tx.one(f"{SELECT} WHERE uid = ?", uid)
    return None if row is None else parse(row)


def by_uids(tx: Tx, uids: Sequence[str]) -> dict[str, RunRow]:
    return {row[0]: parse(row) for row in tx.all(f"{SELECT} WHERE uid IN {among(uids)}", *uids)}


def among(values: Sized) -> str:
    return f"({', '.join('?' * len(values))})"


def by_address(tx: Tx, key: str, run_id: str) -> RunRow | None:
    row = tx.one(f"{SELECT} WHERE instance = ? AND run_id = ?", key, run_id)
    return None if row is None else parse(row)


def find(tx: Tx, key: str, run_id: str) -> RunRow:
    if (run := by_address(tx, key, run_id)) is None:
        raise not_found(run_id)
    return run


def not_found(run_id: str) -> SpectreError:
    return SpectreError(
        "run_not_found",
        f'this key has no Run "{run_id}": check the key and the id. It may have been deleted '
        "or, without a store, dropped after `retention`",
    )


def claimed(tx: Tx, claim: Claim) -> RunRow:
    run = by_uid(tx, claim.uid)
    if run is None or not run.honours(claim):
        raise Fenced
    return run


def move(tx: Tx, run: RunRow, phase: Phase, *, further: bool = True) -> None:
    """Write `run` back in its next phase. `further` says that this counts as progress."""
    assert phase in MOVES[run.phase], f"a Run cannot go from {run.phase} to {phase}"
    run.phase = phase
    tx.notify(run.uid)
    tx.run(
        """UPDATE runs SET phase = ?, epoch = ?, step = ?, attempt = ?, owner = ?, provider = ?,
            model = ?, profile = ?, detached = ?, updated_at = ?, adoptions = ?
        WHERE uid = ?""",
        *(phase.value, run.epoch, run.step, run.attempt, run.owner, run.provider, run.model),
        *(run.profile, int(run.detached), tx.now, 0 if further else run.adoptions, run.uid),
    )


def erase(tx: Tx, uid: str, *, ledger: bool = False) -> None:
    for table in ("chunks", "commands", "entries", "epochs", "runs"):
        tx.run(f"DELETE FROM {table} WHERE uid = ?", uid)
    if ledger:
        tx.run("DELETE FROM attempts WHERE uid = ? AND standing = 'settled'", uid)
