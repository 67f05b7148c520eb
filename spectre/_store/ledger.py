"""One row per attempt: reserved, then settled once, in the period of its reservation."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from enum import StrEnum

import attrs

from spectre._budget.pricing import cost_of, to_dollars, to_nano
from spectre._budget.reservation import Ceiling, Measure, Quote, Reservation, reserve
from spectre._store import balances, format
from spectre._store.database import Tx
from spectre._store.records import Opened
from spectre._store.rows import RunRow
from spectre._values.attempt import Attempt, Settlement
from spectre._values.errors import UNBILLED, Dispatch
from spectre._values.money import Budget
from spectre._values.states import Phase
from spectre._values.usage import NOTHING, UNAVAILABLE, Quality, Usage, total


class Standing(StrEnum):
    RESERVED = "reserved"
    HELD = "held"
    SETTLED = "settled"


def reservation_for(tx: Tx, run: RunRow, quote: Quote, budget: Budget) -> Reservation:
    """Raises `budget_exhausted` if the Run's current attempt does not fit. Sets nothing aside."""
    allowances = balances.ceilings(tx, run.key, balances.day_of(tx.now))
    return reserve(quote, [*_budget_ceilings(tx, run, budget), *allowances])


def open_attempt(
    tx: Tx, run: RunRow, quote: Quote, budget: Budget, cause: str | None = None
) -> Opened:
    """Reserve the Run's current attempt, or raise."""
    day, reservation = balances.day_of(tx.now), reservation_for(tx, run, quote, budget)
    output_tokens = reservation.cap or 0
    tx.run(
        """INSERT INTO attempts (uid, number, instance, run_id, epoch, model, profile, day,
            standing, input_tokens, output_tokens, cost, dispatch, usage, reservation, step, cause)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)""",
        *(run.uid, run.attempt, run.key, run.run_id, run.epoch, quote.model, quote.profile, day),
        *(Standing.RESERVED.value, quote.input_tokens, output_tokens, reservation.cost),
        *(Dispatch.NOT_SENT.value, format.encode(NOTHING), format.encode(reservation)),
        *(run.step, cause),
    )
    held = balances.Sum(reservation.cost, quote.input_tokens + output_tokens)
    balances.move(tx, run.key, day, held=held)
    return Opened(attempt=run.attempt, reservation=reservation, earlier=_earlier(tx, run))


def pass_over(tx: Tx, run: RunRow, passed: Sequence[Attempt]) -> None:
    """Record the targets that a route left out, just before the Run's current attempt."""
    for number, one in enumerate(passed, run.attempt - len(passed)):
        tx.run(
            """INSERT INTO attempts (uid, number, instance, run_id, epoch, model, profile, day,
                standing, input_tokens, output_tokens, cost, dispatch, error, usage, step)
            VALUES (?, ?, ?, ?, ?, ?, ?, ?, 'settled', 0, 0, 0, ?, ?, ?, ?)""",
            *(run.uid, number, run.key, run.run_id, run.epoch, one.model, one.profile),
            *(balances.day_of(tx.now), one.dispatch.value, one.error, format.encode(one.usage)),
            run.step,
        )


def opened(tx: Tx, run: RunRow) -> Opened:
    ((stored,),) = tx.all(
        "SELECT reservation FROM attempts WHERE uid = ? AND number = ?", run.uid, run.attempt
    )
    reservation = format.decode(Reservation, stored)
    return Opened(attempt=run.attempt, reservation=reservation, earlier=_earlier(tx, run))


def _earlier(tx: Tx, run: RunRow) -> Usage:
    if run.attempt == 1:
        return NOTHING
    return total(past.usage for past in attempts(tx, run.uid) if past.number < run.attempt)


def _budget_ceilings(tx: Tx, run: RunRow, budget: Budget) -> Iterator[Ceiling]:
    used = dict.fromkeys(Measure, 0)
    if run.attempt > 1:
        for input_tokens, output_tokens, cost, dispatch in tx.all(
            "SELECT input_tokens, output_tokens, cost, dispatch FROM attempts WHERE uid = ?",
            run.uid,
        ):
            used[Measure.INPUT] += input_tokens
            used[Measure.OUTPUT] += output_tokens
            used[Measure.TOTAL] += input_tokens + output_tokens
            used[Measure.COST] += cost
            used[Measure.ATTEMPTS] += dispatch not in UNBILLED
    for measure in Measure:
        if (limit := getattr(budget, measure)) is not None:
            whole = to_nano(limit) if isinstance(limit, Decimal) else limit
            yield Ceiling(measure, whole - used[measure], "the Run's budget")


def start(tx: Tx, run: RunRow) -> None:
    """The point of an attempt's `attempt_started` receipt."""
    tx.run("UPDATE attempts SET started = 1 WHERE uid = ? AND number = ?", run.uid, run.attempt)


def note(
    tx: Tx,
    run: RunRow,
    dispatch: Dispatch = Dispatch.UNKNOWN,
    usage: Usage = UNAVAILABLE,
    progress: bytes | None = None,
) -> None:
    """Record how far the current attempt has got. Moves no money."""
    tx.run(
        "UPDATE attempts SET dispatch = ?, usage = ?, mark = ? WHERE uid = ? AND number = ?",
        *(dispatch.value, format.encode(usage), progress, run.uid, run.attempt),
    )


def close_attempt(
    tx: Tx, uid: str, number: int, settlement: Settlement, *, if_open: bool = False
) -> None:
    ((key, day, standing, input_tokens, output_tokens, cost),) = tx.all(
        """SELECT instance, day, standing, input_tokens, output_tokens, cost
        FROM attempts WHERE uid = ? AND number = ?""",
        *(uid, number),
    )
    if if_open and standing != Standing.RESERVED:
        return
    assert standing != Standing.SETTLED, "an attempt is settled once"
    usage = settlement.usage
    # Money was set aside and nobody has said how much of it went.
    if settlement.hold or (cost and usage.cost is None):
        standing = Standing.HELD
    else:
        standing = Standing.SETTLED
        released = balances.Sum(-cost, -input_tokens - output_tokens)
        input_tokens, output_tokens = usage.input_tokens or 0, usage.output_tokens or 0
        cost = to_nano(usage.cost or Decimal(0))
        spent = balances.Sum(cost, input_tokens + output_tokens)
        balances.move(tx, key, day, held=released, spent=spent, unpriced=usage.cost is None)
    tx.run(
        """UPDATE attempts SET standing = ?, input_tokens = ?, output_tokens = ?, cost = ?,
            dispatch = ?, error = ?, usage = ?, mark = NULL
        WHERE uid = ? AND number = ?""",
        *(standing.value, input_tokens, output_tokens, cost, settlement.dispatch.value),
        *(settlement.error, format.encode(usage), uid, number),
    )


def resolve(tx: Tx, key: str, run_id: str, billed: bool | Usage) -> int:
    """Settle a Run's held attempts, even after it was deleted. Returns how many there were.

    A stated usage is the bill for all of them together, so it goes on the last.
    """
    held = tx.all(
        """SELECT uid, number, dispatch, error, reservation FROM attempts
        WHERE instance = ? AND run_id = ? AND standing = 'held' ORDER BY uid DESC, number DESC""",
        *(key, run_id),
    )
    for uid, number, dispatch, error, stored in held:
        usage = _bill(format.decode(Reservation, stored), billed)
        close_attempt(tx, uid, number, Settlement(Dispatch(dispatch), usage, error))
        billed = billed is True
    return len(held)


def _bill(reservation: Reservation, billed: bool | Usage) -> Usage:
    if billed is False:
        return NOTHING
    prices = reservation.quote.prices
    reserved = to_dollars(reservation.cost) if prices or reservation.cost else None
    if billed is True:
        return Usage(
            input_tokens=reservation.quote.input_tokens,
            output_tokens=reservation.cap,
            cost=reserved,
            quality=Quality.ESTIMATED,
        )
    if billed.cost is not None:
        return billed
    cost = cost_of(billed, prices) if prices else None
    return attrs.evolve(billed, cost=reserved if cost is None else cost)


def attempts(tx: Tx, uid: str) -> tuple[Attempt, ...]:
    return tuple(
        Attempt(
            number=number,
            epoch=epoch,
            model=model,
            profile=profile,
            dispatch=Dispatch(dispatch),
            usage=format.decode(Usage, usage),
            error=error,
            held=standing == Standing.HELD,
            step=step,
            cause=cause,
        )
        for number, epoch, model, profile, dispatch, usage, error, standing, step, cause in tx.all(
            """SELECT number, epoch, model, profile, dispatch, usage, error, standing, step, cause
            FROM attempts WHERE uid = ? ORDER BY number""",
            uid,
        )
    )


def tried(tx: Tx, run: RunRow) -> tuple[str, ...]:
    """The model of each call that was sent for the current step, since the last steer."""
    found = tx.all(
        """SELECT model FROM attempts WHERE uid = ? AND step = ? AND reservation IS NOT NULL
        AND number <= ? AND epoch >= (
            SELECT MAX(epoch) FROM epochs WHERE uid = ? AND (steered = 1 OR epoch = 1)
        )""",
        *(run.uid, run.step, run.attempt - (run.phase is Phase.PENDING), run.uid),
    )
    return tuple(model for (model,) in found)
