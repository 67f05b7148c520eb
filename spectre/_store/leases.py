"""Who owns which Run. A Runtime holds one lease, judged by the store's clock."""

from collections.abc import Collection
from collections.abc import Set as AbstractSet

from spectre._store import commands, epochs, format, ledger, rows
from spectre._store.database import Tx
from spectre._store.records import Channel, Claim, Lease, Orphan, Saved
from spectre._store.rows import RELEASED, RunRow
from spectre._values.usage import Usage


def extend(tx: Tx, lease: Lease) -> None:
    """Take or extend the lease. Admissions that share a transaction rewrite its row once."""
    tx.run(
        """INSERT INTO owners VALUES (?, ?, 1) ON CONFLICT (id) DO UPDATE
        SET expires_at = excluded.expires_at WHERE owners.expires_at <> excluded.expires_at""",
        *(lease.owner, tx.now + lease.seconds),
    )


def hold(tx: Tx, lease: Lease) -> bool:
    """Extend the lease. `True` if a Run may have been taken since the last `audit`."""
    extend(tx, lease)
    return tx.one("SELECT doubted FROM owners WHERE id = ?", lease.owner) != (0,)


def audit(tx: Tx, lease: Lease, tended: AbstractSet[str]) -> set[str]:
    """Release the Runs that their owner no longer tends, and return the rest."""
    tx.run("UPDATE owners SET doubted = 0 WHERE id = ?", lease.owner)
    owned = {uid for (uid,) in tx.all("SELECT uid FROM runs WHERE owner = ?", lease.owner)}
    tx.many("UPDATE runs SET owner = ? WHERE uid = ?", [(RELEASED, uid) for uid in owned - tended])
    return owned & tended


def resign(tx: Tx, owner: str) -> None:
    tx.run("UPDATE runs SET owner = ? WHERE owner = ?", RELEASED, owner)
    tx.run("DELETE FROM owners WHERE id = ?", owner)


def as_orphan(tx: Tx, run: RunRow) -> Orphan | None:
    if run.owner is None:
        return None
    if tx.one("SELECT 1 FROM owners WHERE id = ? AND expires_at >= ?", run.owner, tx.now):
        return None
    facts = (run.uid, run.key, run.provider, run.model, run.profile, run.operation)
    return Orphan(*facts, None if run.owner == RELEASED else tx.now)


def orphans(tx: Tx, me: str, providers: Collection[str], most: int) -> list[Orphan]:
    found = tx.all(
        f"""SELECT uid, instance, provider, model, profile, operation, owner FROM runs
        WHERE owner IN (SELECT ? UNION SELECT id FROM owners WHERE expires_at < ? AND id <> ?)
        AND provider IN {rows.among(providers)} LIMIT ?""",
        *(RELEASED, tx.now, me, *providers, most),
    )
    return [
        Orphan(uid, key, provider, model, profile, operation, None if owner == RELEASED else tx.now)
        for uid, key, provider, model, profile, operation, owner in found
    ]


def adopt(tx: Tx, lease: Lease, orphan: Orphan) -> Saved | None:
    """Take a Run from an owner that is gone. `None` if someone else was quicker."""
    run = rows.by_uid(tx, uid := orphan.uid)
    if run is None or as_orphan(tx, run) is None:
        return None
    # Whatever held this write up may be holding up the owner's renewal too.
    if orphan.lapsed_at is not None and tx.now - orphan.lapsed_at > max(lease.seconds / 5, 1):
        return None
    extend(tx, lease)
    claim = seize(tx, run, lease.owner)
    ((spec, answer),) = tx.all(
        "SELECT spec, answer FROM epochs WHERE uid = ? AND epoch = ?", uid, run.epoch
    )
    ((usage, progress),) = tx.all(
        "SELECT usage, mark FROM attempts WHERE uid = ? AND number = ?", uid, run.attempt
    )
    return Saved(
        claim=claim,
        key=run.key,
        run_id=run.run_id,
        receipts=run.receipts,
        phase=run.phase,
        epoch=run.epoch,
        detached=bool(run.detached),
        seconds_left=run.deadline - tx.now,
        spec=spec,
        opened=ledger.opened(tx, run),
        usage=format.decode(Usage, usage),
        progress=progress,
        channels={channel: epochs.read(tx, uid, channel) for channel in Channel},
        answer=answer,
        command=commands.pending(tx, uid),
        adoptions=run.adoptions + 1,
    )


def seize(tx: Tx, run: RunRow, owner: str) -> Claim:
    claim = Claim(run.uid, owner, run.fence + 1)
    tx.run("UPDATE owners SET doubted = 1 WHERE id = ?", run.owner)
    tx.run(
        "UPDATE runs SET owner = ?, fence = ?, adoptions = adoptions + 1 WHERE uid = ?",
        *(owner, claim.fence, run.uid),
    )
    return claim


def forget_idle(tx: Tx, before: float) -> None:
    """Drop the leases of long-dead owners that have no Run left."""
    tx.run(
        """DELETE FROM owners WHERE expires_at < ?
        AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.owner = owners.id)""",
        before,
    )
