"""One row per attempt: reserved, then settled once, in the period of its reservation."""

import contextlib
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

import attrs
import msgspec

from spectre._budget.pricing import to_dollars, to_nano
from spectre._budget.progress import Progress
from spectre._budget.reservation import Ceiling, Measure, Quote, Reservation, reserve
from spectre._errors.error import UNBILLED, Dispatch, SpectreError
from spectre._store import balances, format, rows, statements
from spectre._store.database import StoreError
from spectre._store.records import Opened
from spectre._store.rows import AttemptRow, BillState, StoredRun
from spectre._store.tx import Tx
from spectre._values.attempt import Attempt, Settlement
from spectre._values.money import Budget
from spectre._values.states import Phase
from spectre._values.usage import NOTHING, UNAVAILABLE, Quality, Usage, total

_NOTHING, _UNAVAILABLE = format.encode(NOTHING), format.encode(UNAVAILABLE)
_LONGEST_NAME = 1024
_NO_BUDGET = Budget()


async def reservation_for(
    tx: Tx, run: StoredRun, quote: Quote, budget: Budget
) -> tuple[Reservation, balances.Books]:
    """Raises `budget_exhausted` if another attempt does not fit. Sets nothing aside."""
    books = await balances.books_to_reserve_in(tx, balances.scope_of(run.instance))
    return reserve(quote, [*_budget_ceilings(run, budget), *books.ceilings()]), books


async def allows_a_higher_cap(tx: Tx, run: StoredRun, budget: Budget) -> bool:
    """Whether a new Run that made this one's last call could write more than this one could."""
    then = opened(run).reservation
    if then.cap is None or then.cap_is_callers:
        return False
    fresh = msgspec.structs.replace(run, attempts=())
    try:
        now, _ = await reservation_for(tx, fresh, then.quote, budget)
    except StoreError:
        raise
    except SpectreError:
        return False
    return now.cap is None or now.cap > then.cap


async def open_attempt(
    tx: Tx,
    run: StoredRun,
    quote: Quote,
    budget: Budget,
    passed: Sequence[Attempt] = (),
    cause: str | None = None,
) -> Opened:
    """Reserve the Run's next attempt, or raise. It comes after the targets that were `passed`.

    If the Run is already `dispatched`, this same write is the intent to send the attempt.
    """
    intended = run.phase is Phase.DISPATCHED
    pass_over(tx, run, passed)
    reservation, books = await reservation_for(tx, run, quote, budget)
    quote, output_tokens = reservation.quote, reservation.cap or 0
    books.reserve(tx, balances.Sum(reservation.cost, quote.input_tokens + output_tokens))
    _insert(
        tx,
        run,
        model=quote.model,
        profile=quote.profile,
        day=books.day,
        standing=BillState.RESERVED,
        dispatch=Dispatch.UNKNOWN if intended else Dispatch.NOT_SENT,
        usage=_UNAVAILABLE if intended else _NOTHING,
        input_tokens=quote.input_tokens,
        output_tokens=output_tokens,
        cost=reservation.cost,
        reservation=format.encode(reservation),
        cause=cause,
        cap=reservation.sent_cap,
    )
    run.attempt = len(run.attempts)
    run.provider, run.model, run.profile = quote.provider, quote.model, quote.profile
    return _opened(run, reservation)


def pass_over(tx: Tx, run: StoredRun, passed: Sequence[Attempt]) -> None:
    """Record the targets that a route left out."""
    for one in passed:
        _insert(
            tx,
            run,
            model=one.model,
            profile=one.profile,
            day=balances.day_of(tx.now),
            standing=BillState.SETTLED,
            dispatch=one.dispatch,
            usage=format.encode(one.usage),
            error=one.error,
        )


def _insert(tx: Tx, run: StoredRun, **facts: Any) -> None:
    number = len(run.attempts) + 1
    row = AttemptRow(
        run.uid,
        number,
        run.instance,
        run.run_id,
        run.epoch,
        run.step,
        run_created_at=run.created_at,
        **facts,
    )
    run.attempts += (row,)
    tx.save(run)
    tx.change.append(statements.INSERT_ATTEMPT, row.uid, msgspec.structs.asdict(row))


def _update(tx: Tx, row: AttemptRow, **changes: Any) -> AttemptRow:
    new = msgspec.structs.replace(row, **changes)
    values = msgspec.structs.asdict(new)
    values["was"] = row.standing
    tx.change.append(statements.UPDATE_ATTEMPT, row.uid, values)
    return new


def _replace_current(tx: Tx, run: StoredRun, row: AttemptRow) -> None:
    run.attempts = (*run.attempts[: run.attempt - 1], row, *run.attempts[run.attempt :])
    tx.save(run)


def rename(tx: Tx, run: StoredRun, run_id: str) -> None:
    run.run_id = run_id
    run.attempts = tuple(_update(tx, row, run_id=run_id) for row in run.attempts)
    tx.save(run)


def opened(run: StoredRun) -> Opened:
    assert run.current.reservation is not None
    return _opened(run, format.decode(Reservation, run.current.reservation))


def _opened(run: StoredRun, reservation: Reservation) -> Opened:
    count, earlier = run.summed
    if more := run.attempts[count : run.attempt - 1]:
        earlier = total((earlier, *(format.decode(Usage, row.usage) for row in more)))
        run.summed = (count + len(more), earlier)
    return Opened(run.attempt, reservation, earlier, intended=run.phase is Phase.DISPATCHED)


def _budget_ceilings(run: StoredRun, budget: Budget) -> Iterator[Ceiling]:
    if budget == _NO_BUDGET:
        return
    used = dict.fromkeys(Measure, 0)
    for row in run.attempts:
        used[Measure.INPUT] += row.input_tokens
        used[Measure.OUTPUT] += row.output_tokens
        used[Measure.TOTAL] += row.input_tokens + row.output_tokens
        used[Measure.COST] += row.cost
        used[Measure.ATTEMPTS] += row.dispatch not in UNBILLED
    for measure in Measure:
        if (limit := getattr(budget, measure)) is not None:
            whole = to_nano(limit) if isinstance(limit, Decimal) else limit
            yield Ceiling(measure, whole - used[measure], "the Run's budget")


def start(tx: Tx, run: StoredRun) -> None:
    """Mark the current attempt as started, which is what its `attempt_started` receipt records."""
    _replace_current(tx, run, _update(tx, run.current, started=1))


def note(
    tx: Tx,
    run: StoredRun,
    dispatch: Dispatch = Dispatch.UNKNOWN,
    usage: Usage | None = None,
    progress: bytes | None = None,
) -> None:
    """Record how far the current attempt has got. Moves no money."""
    used = _UNAVAILABLE if usage is None else format.encode(usage)
    _replace_current(
        tx, run, _update(tx, run.current, dispatch=dispatch, usage=used, mark=progress)
    )


def note_answer(tx: Tx, run: StoredRun, bill: Settlement) -> None:
    """Keep what the settlement will need, in case another owner makes it."""
    row, used = run.current, format.encode(bill.usage)
    changes = {"dispatch": Dispatch.ANSWERED, "usage": used, "mark": None, **_names(row, bill)}
    _replace_current(tx, run, _update(tx, row, **changes))


def _names(row: AttemptRow, bill: Settlement) -> dict[str, str | None]:
    """The provider's response id and model. After a crash, they are only in the last checkpoint."""
    response_id, model = bill.response_id or row.response_id, bill.served_model or row.served_model
    if row.mark is not None and not (response_id or model):
        with contextlib.suppress(msgspec.DecodeError):  # A damaged one must not stop the ending.
            progress = format.decode(Progress, row.mark)
            response_id, model = progress.request_id, progress.served_model
    return {"response_id": _storable(response_id), "served_model": _storable(model)}


def _storable(name: object) -> str | None:
    fit = isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME
    return str(name) if fit else None


def close_attempt(tx: Tx, run: StoredRun, settlement: Settlement) -> None:
    _replace_current(tx, run, _close(tx, run.current, settlement))


def _close(tx: Tx, row: AttemptRow, settlement: Settlement) -> AttemptRow:
    assert row.standing is not BillState.SETTLED, "an attempt is settled once"
    usage, figures = settlement.usage, {}
    # The bill is also held if money was reserved and the usage gives no cost.
    held = settlement.hold or (row.cost and usage.cost is None)
    reserved = balances.Sum(row.cost, row.input_tokens + row.output_tokens)
    if held and row.standing is BillState.RESERVED:
        balances.hold(tx, row.instance, row.day, reserved)
    if not held:
        figures = {
            "input_tokens": usage.input_tokens or 0,
            "output_tokens": usage.output_tokens or 0,
            "cost": to_nano(usage.cost or Decimal(0)),
            "estimated": int(usage.quality is not Quality.PROVIDER),
            "unpriced": int(usage.cost is None),
        }
        balances.settle(
            tx,
            row.instance,
            row.day,
            released=reserved,
            spent=balances.Sum(figures["cost"], figures["input_tokens"] + figures["output_tokens"]),
            unpriced=usage.cost is None,
            was_held=row.standing is BillState.HELD,
        )
    return _update(
        tx,
        row,
        standing=BillState.HELD if held else BillState.SETTLED,
        dispatch=settlement.dispatch,
        error=settlement.error,
        usage=format.encode(usage),
        mark=None,
        **_names(row, settlement),
        **figures,
    )


async def resolve(
    tx: Tx, key: str, run_id: str, run: StoredRun | None, billed: bool | Usage
) -> int:
    """Settle a Run's held attempts, even after it was deleted. Returns how many there were."""
    found = await tx.all(
        f"{rows.SELECT_ATTEMPTS} WHERE instance = ? AND run_id = ? AND standing = 'held'",
        key,
        run_id,
    )
    of_deleted_runs = [rows.parse_attempt(row) for row in found if run is None or row[0] != run.uid]
    return settle_held(tx, [*of_deleted_runs, *(run.attempts if run else ())], billed)


def settle_held(tx: Tx, among: Sequence[AttemptRow], billed: bool | Usage) -> int:
    """A stated usage is the bill for all of them together, so it goes on the last."""
    held = [row for row in among if row.standing is BillState.HELD]
    for row in sorted(held, key=lambda row: (row.uid, row.number), reverse=True):
        assert row.reservation is not None
        usage = _bill(format.decode(Reservation, row.reservation), billed)
        _close(tx, row, Settlement(row.dispatch, usage, row.error))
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
    usage = reservation.quote.priced(billed)
    return attrs.evolve(usage, cost=reserved) if usage.cost is None else usage


def attempts(ledger: Sequence[AttemptRow]) -> tuple[Attempt, ...]:
    return tuple(
        Attempt(
            number=row.number,
            epoch=row.epoch,
            model=row.model,
            profile=row.profile,
            dispatch=row.dispatch,
            usage=format.decode(Usage, row.usage),
            error=row.error,
            held=row.standing is BillState.HELD,
            step=row.step,
            cause=row.cause,
            response_id=row.response_id,
            served_model=row.served_model,
            max_output_tokens=row.cap,
        )
        for row in ledger
    )
