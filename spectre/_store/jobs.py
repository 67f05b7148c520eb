"""Jobs in the store. A job's newest Run has the id that comes from its fingerprint."""

import attrs

from spectre._request.spec import Spec
from spectre._store import format, ledger, prompts, rows, views
from spectre._store.database import Query
from spectre._store.rows import StoredRun
from spectre._store.tx import Tx
from spectre._threads import by_size
from spectre._values.errors import UNBILLED
from spectre._values.money import Budget
from spectre._values.result import Finish
from spectre._values.states import Phase
from spectre._values.status import RunStatus


@attrs.frozen(kw_only=True)
class Standing:
    """`age` is the seconds since the Run last moved, by the store's clock.

    Only for an incomplete answer: `budget` is the one that it had, and `could_say_more` says that
    a limit had lowered its output cap, and would now allow a higher one.
    """

    uid: str
    status: RunStatus
    live: bool
    in_doubt: bool
    age: float
    reuse_for: float
    budget: Budget | None = None
    could_say_more: bool = False


def in_doubt(run: StoredRun) -> bool:
    """Whether it is a job that may have been billed and has no answer. It must never expire."""
    unanswered = run.reuse_for is not None and not run.resolved and run.phase is not Phase.COMPLETED
    return unanswered and any(row.dispatch not in UNBILLED for row in run.attempts)


async def standing(tx: Tx, key: str, run_id: str) -> Standing | None:
    return await _standing(tx, rows.by_address(key, run_id))


async def standing_of(tx: Tx, uid: str) -> Standing:
    if (found := await _standing(tx, rows.by_uid(uid))) is None:
        raise rows.not_found(uid)
    return found


async def _standing(tx: Tx, uid: Query) -> Standing | None:
    for run, status in await views.statuses(tx, uid):
        found = Standing(
            uid=run.uid,
            status=status,
            live=run.owner is not None,
            in_doubt=in_doubt(run),
            age=tx.now - run.updated_at,
            reuse_for=run.reuse_for or 0,
        )
        if status.result is None or status.result.finish is Finish.STOP:
            return found
        if (stored := await prompts.read(tx, run)) is None:
            return found
        budget = (await by_size(stored, format.decode, Spec, stored)).budget
        was_cut = status.result.finish is Finish.LENGTH
        more = was_cut and await ledger.allows_a_higher_cap(tx, run, budget)
        return attrs.evolve(found, budget=budget, could_say_more=more)
    return None


def set_aside(tx: Tx, run: StoredRun) -> None:
    """Free a job's id. The old Run is kept under a new one."""
    ledger.rename(tx, run, f"{run.run_id}.{run.uid}")
