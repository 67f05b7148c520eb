"""Who owns which Run. A Runtime holds one lease, judged by the store's clock."""

from collections.abc import Collection
from collections.abc import Set as AbstractSet

from spectre._store import commands, entries, epochs, format, ledger, rows
from spectre._store.database import Tx
from spectre._store.records import Channel, Claim, Lease, Orphan, Saved
from spectre._store.rows import RELEASED, RunRow
from spectre._values.errors import Dispatch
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
    if run.owner in (None, rows.WAITING):
        return None
    if tx.one("SELECT 1 FROM owners WHERE id = ? AND expires_at >= ?", run.owner, tx.now):
        return None
    return _orphan(tx, run)


def _orphan(tx: Tx, run: RunRow) -> Orphan:
    facts = (run.uid, run.key, run.provider, run.model, run.profile, run.operation)
    tools = frozenset((run.tools or "").split())
    return Orphan(*facts, tools, None if run.owner == RELEASED else tx.now)


def orphans(
    tx: Tx, me: str, providers: Collection[str], tools: AbstractSet[str], most: int
) -> list[Orphan]:
    """Those that a Runtime with these providers and tools could drive."""
    where = f"""owner IN (SELECT ? UNION SELECT id FROM owners WHERE expires_at < ? AND id <> ?)
        AND provider IN {rows.among(providers)}"""
    parameters = (RELEASED, tx.now, me, *providers)
    needs = tx.all(f"SELECT DISTINCT COALESCE(tools, '') FROM runs WHERE {where}", *parameters)
    if not (met := [names for (names,) in needs if set(names.split()) <= tools]):
        return []
    found = tx.all(
        f"{rows.SELECT} WHERE {where} AND COALESCE(tools, '') IN {rows.among(met)} LIMIT ?",
        *(*parameters, *met, most),
    )
    return [_orphan(tx, rows.parse(row)) for row in found]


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
    if run.paused_at is not None:
        run.deadline += tx.now - run.paused_at
        tx.run("UPDATE runs SET deadline = ?, paused_at = NULL WHERE uid = ?", run.deadline, uid)
    ((spec, answer),) = tx.all(
        "SELECT spec, answer FROM epochs WHERE uid = ? AND epoch = ?", uid, run.epoch
    )
    ((dispatch, usage, progress),) = tx.all(
        "SELECT dispatch, usage, mark FROM attempts WHERE uid = ? AND number = ?", uid, run.attempt
    )
    opened = ledger.opened(tx, run)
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
        opened=opened,
        usage=format.decode(Usage, usage),
        progress=progress,
        channels={channel: epochs.read(tx, uid, channel) for channel in Channel},
        answer=answer,
        command=commands.pending(tx, uid),
        adoptions=run.adoptions + 1,
        step=run.step,
        wanted=bool(run.wanted),
        handed_over=run.owner == RELEASED,
        dispatch=Dispatch(dispatch),
        entries=tuple(entries.turn_of(tx, run).entries),
        prefix=epochs.last_text(tx, uid, opened.reservation.quote.prefix_bytes),
        tried=ledger.tried(tx, run),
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
