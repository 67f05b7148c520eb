"""Jobs in the store. A job's newest Run has the id that comes from its fingerprint."""

import attrs

from spectre._budget.reservation import USUAL_CAP
from spectre._errors.error import UNBILLED
from spectre._request.spec import Spec
from spectre._store import format, ledger, prompts, reserving, rows, views
from spectre._store.database import Query
from spectre._store.rows import StoredRun
from spectre._store.tx import Tx
from spectre._threads import by_size
from spectre._values.money import Budget
from spectre._values.result import Finish
from spectre._values.states import Phase
from spectre._values.status import RunStatus

_INCOMPLETE = "incomplete_output"


@attrs.frozen(kw_only=True)
class StoredJob:
    """`age` is the seconds since the Run last moved, by the store's clock.

    Only for an answer that was cut short: `budget` is the one that it had, and `could_say_more`
    says that a limit had lowered its output cap, and would now allow a higher one.
    """

    uid: str
    status: RunStatus
    live: bool
    in_doubt: bool
    age: float
    reuse_for: float
    budget: Budget | None = None
    could_say_more: bool = False

    @property
    def is_incomplete(self) -> bool:
        """Whether it ended with an answer that was cut short, as a Result or as an error."""
        result, error = self.status.result, self.status.error
        if result is not None:
            return result.finish is not Finish.STOP
        return error is not None and error.code == _INCOMPLETE


def in_doubt(run: StoredRun) -> bool:
    """Whether it is a job that may have been billed and has no answer. It must never expire."""
    unanswered = run.reuse_for is not None and not run.resolved and run.phase is not Phase.COMPLETED
    billed = [row for row in run.attempts if row.dispatch not in UNBILLED]
    return unanswered and bool(billed) and billed[-1].error != _INCOMPLETE


async def standing(tx: Tx, key: str, run_id: str) -> StoredJob | None:
    return await _standing(tx, rows.by_address(key, run_id))


async def standing_of(tx: Tx, uid: str) -> StoredJob:
    if (found := await _standing(tx, rows.by_uid(uid))) is None:
        raise rows.not_found(uid)
    return found


async def _standing(tx: Tx, uid: Query) -> StoredJob | None:
    for run, status in await views.statuses(tx, uid):
        found = StoredJob(
            uid=run.uid,
            status=status,
            live=run.owner is not None,
            in_doubt=in_doubt(run),
            age=max(tx.now - run.updated_at, 0),
            reuse_for=run.reuse_for or 0,
        )
        if not found.is_incomplete or (stored := await prompts.read(tx, run)) is None:
            return found
        budget = (await by_size(stored, format.decode, Spec, stored)).budget
        if status.error is not None:
            was_lowered = status.error.field == "max_output_tokens"
        else:
            # A store of format 1 or 2 can have a Result that was cut at Spectre's cap. That was at
            # most `USUAL_CAP` then, and a higher default alone is no reason to pay again.
            was_cut = status.result is not None and status.result.finish is Finish.LENGTH
            was_lowered = was_cut and (ledger.opened(run).reservation.cap or 0) < USUAL_CAP
        more = was_lowered and await reserving.allows_a_higher_cap(tx, run, budget)
        return attrs.evolve(found, budget=budget, could_say_more=more)
    return None
