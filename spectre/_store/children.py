"""Runs that a tool has made: their place under their parent, and what they add to its usage."""

from collections.abc import Sequence

from spectre._errors.error import Dispatch, SpectreError
from spectre._store import budgets, commands, format, rows, statements
from spectre._store.database import Query, among
from spectre._store.records import Cancel, Claim, Lineage
from spectre._store.rows import StoredRun
from spectre._store.tx import Tx
from spectre._values.money import Budget
from spectre._values.states import RunState
from spectre._values.usage import Usage, total

PARENT_ENDED = Cancel("the Run whose tool made it has ended")


def too_late() -> SpectreError:
    return SpectreError(
        "parent_ended",
        "this call was made under a tool whose Run has stopped: await it inside the tool, or use "
        "start for a Run that is to go on by itself",
        dispatch=Dispatch.NOT_SENT,
    )


async def open_family(tx: Tx, claim: Claim, budget: Budget) -> Lineage:
    """Ready a Run for its first child. Safe to repeat."""
    run = await tx.claimed(claim)
    if not run.has_children:
        run.has_children = True
        budgets.begin_sharing(tx, run, budget)
        tx.save(run)
    shared = " ".join(budgets.uids_over(run))
    return Lineage(claim, _path(run), shared, bool(run.background))


def _path(run: StoredRun) -> str:
    return (run.ancestors or "") + run.uid


async def place_under(tx: Tx, run: StoredRun, lineage: Lineage) -> None:
    """Make a new Run a child. That lands only while its parent is uncancelled and still ours."""
    claim = lineage.parent
    if tx.is_trusting:
        tx.assumed = True
    else:
        parent = await tx.run(rows.by_uid(claim.uid))
        if parent is None or not parent.honours(claim) or parent.state is RunState.CANCELLED:
            raise too_late()
    values: dict[str, object] = {"uid": claim.uid, "owner": claim.owner, "fence": claim.fence}
    tx.change.append(statements.STILL_OWNED, claim.uid, values)
    run.parent, run.ancestors, run.budgets = claim.uid, lineage.ancestors, lineage.budgets
    run.background = run.background or lineage.background


async def live(tx: Tx, uid: str) -> list[str]:
    found = await tx.all("SELECT uid FROM runs WHERE parent = ? AND owner IS NOT NULL", uid)
    return [child for (child,) in found]


async def cancel_all(tx: Tx, run: StoredRun) -> None:
    """In the write that cancels a Run, or ends it."""
    found = await tx.all("SELECT uid, owner FROM runs WHERE parent = ?", run.uid)
    tx.change.add(statements.HAS_THESE_CHILDREN, run.uid, uid=run.uid, children=len(found))
    for uid, owner in found:
        if (
            owner is not None
            and not tx.has_saved(uid)
            and (child := await tx.run(rows.by_uid(uid))) is not None
        ):
            commands.cancel(tx, child, None, PARENT_ENDED)
            if child.has_children:
                await cancel_all(tx, child)


async def add_up(tx: Tx, runs: Sequence[StoredRun]) -> None:
    """Read the usage of the descendants of each of these that has any."""
    parents = [run for run in runs if run.has_children]
    sql = "SELECT usage FROM attempts WHERE ancestors >= ? AND ancestors < ?"
    # Uids are hexadecimal, so "g" sorts after all of them.
    queries = [Query(sql, (_path(run), _path(run) + "g")) for run in parents]
    for run, found in zip(parents, await tx.read(*queries) if queries else (), strict=True):
        run.descendants = total(format.decode(Usage, usage) for (usage,) in found)


async def relatives(tx: Tx, runs: Sequence[StoredRun]) -> list[tuple[str, str | None, str]]:
    """The uid, the parent and the id of these Runs' parents and children, oldest first."""
    above = tuple({run.parent for run in runs if run.parent is not None})
    below = tuple(run.uid for run in runs if run.has_children)
    queries = [
        Query(f"SELECT uid, parent, run_id FROM runs WHERE {column} IN {among(uids)}", uids)
        for column, uids in (("uid", above), ("parent", below))
        if uids
    ]
    return sorted({row for found in await tx.read(*queries) for row in found}) if queries else []
