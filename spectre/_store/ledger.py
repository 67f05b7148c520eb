"""One row per attempt: reserved, then settled once, in the period of its reservation.

An attempt that has to wait for a rate or an allowance is queued first. Its row sets nothing aside,
and is replaced when its turn comes.
"""

import contextlib
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

import attrs
import msgspec

from spectre._budget.pricing import to_dollars, to_nano
from spectre._budget.progress import Progress
from spectre._budget.reservation import Ceiling, Quote, Reservation, reserve
from spectre._errors.error import Dispatch, SpectreError
from spectre._store import balances, budgets, children, format, queue, rates, rows, statements
from spectre._store.database import StoreError
from spectre._store.records import Line, Opened
from spectre._store.rows import AttemptRow, BillState, StoredRun
from spectre._store.tx import Tx
from spectre._values.attempt import Attempt, Settlement
from spectre._values.labels import Whose
from spectre._values.money import Budget
from spectre._values.rate import WaitsFor
from spectre._values.states import Phase
from spectre._values.usage import NOTHING, UNAVAILABLE, Quality, Usage, total

_NOTHING, _UNAVAILABLE = format.encode(NOTHING), format.encode(UNAVAILABLE)
_LONGEST_NAME = 1024
_NO_BUDGET = Budget()

UNREAD_STREAMS = "unread_streams"
SECONDS_TO_BEGIN_READING = 0.5
"""A new Stream is not called unread before this, since most are read a moment after they begin."""
_UNREAD = """SELECT runs.instance, runs.labels, SUM(cost), SUM(input_tokens + output_tokens),
    MAX(created_at) FROM runs JOIN attempts ON attempts.uid = runs.uid AND number = attempt
    WHERE state = 'pending' AND awaits_reader = 1 GROUP BY runs.instance, runs.labels"""


@attrs.frozen
class _Offer:
    """What an attempt would set aside, and all that it would draw on."""

    reservation: Reservation
    books: balances.Books
    shared: Sequence[budgets.Shared]

    @property
    def amount(self) -> balances.Sum:
        return balances.Sum(self.reservation.cost, self.reservation.tokens)

    @property
    def use(self) -> budgets.Use:
        reservation = self.reservation
        tokens = (reservation.quote.input_tokens, reservation.cap or 0)
        return budgets.Use(*tokens, reservation.cost, 1)

    def scopes(self) -> Iterator[tuple[str, bool]]:
        """Each one that has a limit, and whether that has room beside the calls in flight."""
        for one in self.shared:
            yield budgets.SCOPE + one.uid, one.fits(self.use)
        for scope in self.books.limits:
            yield scope, self.books.room(scope).fits(self.amount)


async def offer_for(tx: Tx, run: StoredRun, quote: Quote, budget: Budget) -> _Offer:
    """Raises `budget_exhausted` if another attempt does not fit. Sets nothing aside."""
    books = await balances.books_to_reserve_in(tx, balances.scopes_of(run.instance, run.labels))
    shared = await budgets.above(tx, run) if run.budgets or run.has_budget else ()
    ceilings = [
        *(() if run.has_budget else _budget_ceilings(run, budget)),
        *(ceiling for one in shared for ceiling in one.ceilings(is_own=one.uid == run.uid)),
        *books.ceilings(),
    ]
    return _Offer(reserve(quote, ceilings), books, shared)


async def is_limited(tx: Tx, run: StoredRun, budget: Budget) -> bool:
    """Whether any budget or allowance may apply. If not, the write lands only while none does."""
    if budget != _NO_BUDGET or run.budgets or tx.expects_allowances:
        return True
    await balances.books_to_reserve_in(tx, balances.scopes_of(run.instance, run.labels))
    return False


async def allows_a_higher_cap(tx: Tx, run: StoredRun, budget: Budget) -> bool:
    """Whether a new Run that made this one's last call could write more than this one could."""
    then = opened(run).reservation
    if then.cap is None or then.cap_is_callers:
        return False
    fresh = msgspec.structs.replace(run, attempts=(), has_budget=False)
    try:
        now = (await offer_for(tx, fresh, then.quote, budget)).reservation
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
    *,
    sends_at_once: bool = False,
) -> Opened:
    """Reserve the Run's next attempt, or queue it, or raise.

    It comes after the targets that were `passed`. With `sends_at_once`, a reservation is also the
    intent to send.
    """
    pass_over(tx, run, passed)
    if run.has_children:
        await children.add_up(tx, [run])
    offer = await offer_for(tx, run, quote, budget)
    reservation, books = offer.reservation, offer.books
    if run.before is None and books.is_being_forgotten:
        raise SpectreError(
            "key_forgotten",
            "this key is being forgotten: wait for `forget` to return, or call it again if it was "
            "cut off",
            dispatch=Dispatch.NOT_SENT,
        )
    if (wait := await _obstacle(tx, run, offer, None)) is None:
        return _reserve(tx, run, offer, cause, None, sends_at_once)
    if run.before is None and wait.line.scope in books.limits:
        await _refuse_if_kept_out_by_unread_streams(tx, books, wait)
    balances.open_key(tx, run.instance)
    _begin(tx, run, reservation, cause, day=books.day, standing=BillState.QUEUED)
    queue.join(tx, run, [wait])
    return _opened(run, reservation, [wait])


async def take_turn(
    tx: Tx,
    run: StoredRun,
    quotes: Sequence[tuple[Quote, bool]],
    budget: Budget,
    turn: Line | None,
) -> Opened:
    """Reserve a queued attempt for the first target that has room, or leave it queued.

    Each quote comes with whether its attempt could be sent at once. `turn` is the line that has
    called the Run. Raises if no target could ever take the attempt.
    """
    waits: list[queue.Wait] = []
    refusals: list[SpectreError] = []
    passed: list[Attempt] = []
    for quote, sends_at_once in quotes:
        try:
            offer = await offer_for(tx, run, quote, budget)
        except StoreError:
            raise
        except SpectreError as refusal:
            refusals.append(refusal)
            passed.append(_passed(quote, refusal.code))
            continue
        if (wait := await _obstacle(tx, run, offer, turn)) is not None:
            waits.append(wait)
            passed.append(_passed(quote, "queued"))
            continue
        cause, run.attempts = run.current.cause, run.attempts[:-1]
        tx.add_to(run, statements.DELETE_QUEUED_ATTEMPT)
        queue.leave(tx, run)
        tx.move(run, Phase.PENDING)
        pass_over(tx, run, passed)
        return _reserve(tx, run, offer, cause, turn, sends_at_once)
    if not waits:
        raise refusals[0]
    queue.join(tx, run, waits)
    return _opened(run, opened(run).reservation, waits)


def queue_again(tx: Tx, run: StoredRun) -> None:
    """Give up an unsent attempt that a rate has counted. With no owner, it lost its place."""
    row, reservation = run.current, opened(run).reservation
    close_attempt(tx, run, Settlement(Dispatch.NOT_SENT, NOTHING, "queued"))
    _begin(tx, run, reservation, None, day=row.day, standing=BillState.QUEUED)
    run.waits_for, run.queued_at = WaitsFor.RATE, tx.now


def _passed(quote: Quote, error: str) -> Attempt:
    place: dict[str, Any] = {"model": quote.model, "profile": quote.profile, "error": error}
    return Attempt(number=0, epoch=0, dispatch=Dispatch.NOT_SENT, usage=NOTHING, **place)


async def _obstacle(tx: Tx, run: StoredRun, offer: _Offer, turn: Line | None) -> queue.Wait | None:
    """What keeps an attempt out for now. A line is taken to be empty, unless we know better.

    A Run that any line has called does not queue behind others for an allowance again. Otherwise
    two busy lines could pass all their Runs to and fro, and serve none.
    """
    reservation, quote = offer.reservation, offer.reservation.quote
    for scope, fits in offer.scopes():
        name = balances.line_of(scope)
        if not fits or (turn is None and await _is_behind(tx, run, name)):
            line = Line(name, WaitsFor.ALLOWANCE, scope=scope)
            return queue.Wait(line, reservation.cost, reservation.tokens)
    if not tx.expects_a_queue(quote.line):
        tx.assumed = True
        return None
    ahead, *found = await tx.read(
        queue.anyone_ahead(run, quote.line, tx.now),
        *rates.queries(quote.line, run.owner, tx.now, but_for=run.uid),
    )
    tokens, has_turn = reservation.expected_tokens, turn is not None and turn.name == quote.line
    if (ahead and not has_turn) or rates.room(quote.rate, tx.now, found).seconds_until(tokens):
        return queue.Wait(Line(quote.line, WaitsFor.RATE, quote.rate), 0, tokens)
    return None


async def _is_behind(tx: Tx, run: StoredRun, line: str) -> bool:
    if tx.expects_a_queue(line):
        return bool((await tx.read(queue.anyone_ahead(run, line, tx.now)))[0])
    tx.assumed = True
    return False


async def _refuse_if_kept_out_by_unread_streams(
    tx: Tx, books: balances.Books, wait: queue.Wait
) -> None:
    """Their reader may be the very caller that would wait here."""
    scope, unread, newest = wait.line.scope, balances.Sum(), 0.0
    room, amount = books.room(scope), balances.Sum(wait.cost, wait.tokens)
    if room.fits(amount):
        return
    for key, labels, cost, tokens, created_at in await tx.all(_UNREAD):
        if scope in balances.scopes_of(key, labels):
            unread, newest = unread + balances.Sum(int(cost), int(tokens)), max(newest, created_at)
    # It must not fit even once every other call has ended.
    if not room.with_only(unread).fits(amount):
        raise SpectreError(
            "budget_exhausted",
            f"{balances.name_of(scope)} is taken up by Streams that nobody is reading: read or "
            "close those first, or set a lower max_output_tokens",
            dispatch=Dispatch.NOT_SENT,
            retryable=True,
            reason=UNREAD_STREAMS,
            retry_after=max(newest + SECONDS_TO_BEGIN_READING - tx.now, 0),
        )


def _reserve(
    tx: Tx,
    run: StoredRun,
    offer: _Offer,
    cause: str | None,
    turn: Line | None,
    sends_at_once: bool,
) -> Opened:
    """The guards stop the write if `_obstacle` would have found something by now."""
    reservation, books, quote = offer.reservation, offer.books, offer.reservation.quote
    queue.guard(tx, run, quote.line, has_turn=turn is not None and turn.name == quote.line)
    for scope, _ in offer.scopes() if turn is None else ():
        queue.guard(tx, run, balances.line_of(scope))
    books.reserve(tx, offer.amount)
    if offer.shared:
        budgets.reserve(tx, offer.shared, offer.use)
    if sends_at_once:
        run.phase, run.awaits_reader = Phase.DISPATCHED, False
    _begin(
        tx,
        run,
        reservation,
        cause,
        day=books.day,
        standing=BillState.RESERVED,
        input_tokens=quote.input_tokens,
        output_tokens=reservation.cap or 0,
        cost=reservation.cost,
        cap=reservation.sent_cap,
        counted=rates.count(tx, run, reservation, is_sent=sends_at_once),
    )
    return _opened(run, reservation)


def _begin(
    tx: Tx, run: StoredRun, reservation: Reservation, cause: str | None, **facts: Any
) -> None:
    quote, intended = reservation.quote, run.phase is Phase.DISPATCHED
    _insert(
        tx,
        run,
        model=quote.model,
        profile=quote.profile,
        dispatch=Dispatch.UNKNOWN if intended else Dispatch.NOT_SENT,
        usage=_UNAVAILABLE if intended else _NOTHING,
        reservation=format.encode(reservation),
        cause=cause,
        **facts,
    )
    run.attempt = len(run.attempts)
    run.provider, run.model, run.profile = quote.provider, quote.model, quote.profile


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
        labels=run.labels,
        ancestors=run.ancestors,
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


def _opened(run: StoredRun, reservation: Reservation, waits: Sequence[queue.Wait] = ()) -> Opened:
    count, earlier = run.summed
    if more := run.attempts[count : run.attempt - 1]:
        earlier = total((earlier, *(_usage(row, run.last_bill) for row in more)))
        run.summed = (count + len(more), earlier)
    if run.has_children:
        earlier = total((earlier, run.descendants))
    intended, lines = run.phase is Phase.DISPATCHED, tuple(wait.line for wait in waits)
    return Opened(
        run.attempt, reservation, earlier, intended, run.waits_for, lines, run.descendants
    )


def _budget_ceilings(run: StoredRun, budget: Budget) -> Iterator[Ceiling]:
    if budget != _NO_BUDGET:
        used = budgets.use_of([row for row in run.attempts if row.standing is not BillState.QUEUED])
        for measure, most in budgets.limits_of(budget).items():
            yield Ceiling(measure, most - used.of(measure), "the Run's budget")


def start(tx: Tx, run: StoredRun) -> None:
    """Mark the current attempt as started, which is what its `attempt_started` receipt records."""
    _replace_current(tx, run, _update(tx, run.current, started=1))


def note(
    tx: Tx, run: StoredRun, dispatch: Dispatch, usage: Usage, progress: bytes | None = None
) -> None:
    """Record how far the current attempt has got. Moves no money."""
    used = format.encode(usage)
    _replace_current(
        tx, run, _update(tx, run.current, dispatch=dispatch, usage=used, mark=progress)
    )


def note_intent(tx: Tx, run: StoredRun) -> None:
    row, run.awaits_reader = run.current, False
    changes = {"dispatch": Dispatch.UNKNOWN, "usage": _UNAVAILABLE, "mark": None}
    _replace_current(tx, run, _update(tx, row, **changes, counted=rates.note_sent(tx, row)))


def note_answer(tx: Tx, run: StoredRun, bill: Settlement) -> None:
    """Keep what the settlement will need, in case another owner makes it."""
    row, used = run.current, format.encode(bill.usage)
    changes = {"dispatch": Dispatch.ANSWERED, "usage": used, "mark": None, **_names(row, bill)}
    rates.settle(tx, row, bill)
    _replace_current(tx, run, _update(tx, row, **changes, counted=None))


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
    if run.waits_for is not None:
        queue.leave(tx, run)
    reserved, closed = run.current, _close(tx, run.current, settlement)
    if run.budgets or run.has_budget:
        budgets.settle(tx, run, reserved, closed)
    run.last_bill = (closed.usage, settlement.usage)
    _replace_current(tx, run, closed)


def _close(tx: Tx, row: AttemptRow, settlement: Settlement) -> AttemptRow:
    assert row.standing is not BillState.SETTLED, "an attempt is settled once"
    usage, figures, scopes = settlement.usage, {}, balances.scopes_of(row.instance, row.labels)
    rates.settle(tx, row, settlement)
    # The bill is also held if money was reserved and the usage gives no cost.
    held = settlement.hold or (row.cost and usage.cost is None)
    reserved = balances.Sum(row.cost, row.input_tokens + row.output_tokens)
    if held and row.standing is BillState.RESERVED:
        balances.hold(tx, scopes, row.day, reserved)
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
            scopes,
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
        counted=None,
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


def usage_of(run: StoredRun, own: Sequence[Attempt]) -> Usage:
    below = [run.descendants] if run.has_children else []
    return total([*(attempt.usage for attempt in own), *below])


def belongs_to(whose: Whose) -> tuple[str, tuple[str, ...]]:
    """A test of a Run's row or of a row of the ledger, in SQL, with its parameters."""
    if whose.label is not None:
        test, pair = format.has_label("labels", whose.label)
        return test, (pair,)
    return ("1 = 1", ()) if whose.key is None else ("instance = ?", (whose.key,))


def _usage(row: AttemptRow, known: tuple[bytes, Usage] | None) -> Usage:
    return known[1] if known and known[0] is row.usage else format.decode(Usage, row.usage)


def attempts(
    ledger: Sequence[AttemptRow], known: tuple[bytes, Usage] | None = None
) -> tuple[Attempt, ...]:
    return tuple(
        Attempt(
            number=row.number,
            epoch=row.epoch,
            model=row.model,
            profile=row.profile,
            dispatch=row.dispatch,
            usage=_usage(row, known),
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
