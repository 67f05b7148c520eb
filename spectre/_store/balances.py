"""Allowances, and the running sums of the ledger that they are checked against.

A reservation is decided from the balance as it was read. Its guard is only that it still fits, so
calls of one busy key do not make each other try again.
"""

import secrets
import time
from collections.abc import Iterator, Mapping, Sequence

import attrs
import msgspec

from spectre._budget.pricing import to_dollars, to_nano
from spectre._budget.reservation import Ceiling, Measure
from spectre._store import statements
from spectre._store.database import Query, among
from spectre._store.statements import STRIPES, WHOLE_STORE
from spectre._store.tx import Tx
from spectre._values.money import Allowance, Amount, Period, Spending

EVERY_KEY = "default"


def scope_of(key: str) -> str:
    return f"key:{key}"


class Sum(msgspec.Struct, frozen=True, gc=False):
    cost: int = 0
    tokens: int = 0

    def __add__(self, other: "Sum") -> "Sum":
        return Sum(self.cost + other.cost, self.tokens + other.tokens)

    def __neg__(self) -> "Sum":
        return Sum(-self.cost, -self.tokens)

    def amount(self) -> Amount:
        return Amount(cost=to_dollars(self.cost), total_tokens=self.tokens)


_ZERO = Sum()


@attrs.frozen
class _Limit:
    cost: int | None = None
    tokens: int | None = None


@attrs.define
class _Balance:
    """A scope's sums. `unknown` is the part of `reserved` that belongs to held bills."""

    spent: Sum = _ZERO
    reserved: Sum = _ZERO
    unknown: Sum = _ZERO
    unpriced: int = 0

    def left(self, limit: _Limit) -> _Limit:
        used = self.spent + self.reserved
        return _Limit(
            None if limit.cost is None else max(limit.cost - used.cost, 0),
            None if limit.tokens is None else max(limit.tokens - used.tokens, 0),
        )


@attrs.frozen
class Books:
    """The allowances and balances of one scope and of the whole store, on one day."""

    scope: str
    day: str
    stamp: int
    _limits: Mapping[str, Mapping[Period, _Limit]]
    _balances: Mapping[tuple[str, str], _Balance]

    def ceilings(self) -> Iterator[Ceiling]:
        for scope, limits in self._limits.items():
            owner = "the store's" if scope == WHOLE_STORE else "this key's"
            for per, limit in limits.items():
                balance = self._balance(scope, per)
                name = f"{owner} allowance" + ("" if per is Period.FOREVER else f" for the {per}")
                for measure, unit in ((Measure.COST, "cost"), (Measure.TOTAL, "tokens")):
                    if (most := getattr(limit, unit)) is not None:
                        held = getattr(balance.unknown, unit)
                        left = max(most - getattr(balance.spent, unit) - held, 0)
                        in_flight = min(getattr(balance.reserved, unit) - held, left)
                        yield Ceiling(measure, left, name, True, held, in_flight)

    def reserve(self, tx: Tx, amount: Sum) -> None:
        """Set an amount aside, if it still fits."""
        add, exact = tx.change.add, bool(self._limits[WHOLE_STORE])
        _add(tx, self.scope, self.day, _Balance(reserved=amount), exact=exact)
        for scope, limits in self._limits.items():
            fits = statements.STORE_FITS if scope == WHOLE_STORE else statements.KEY_FITS
            for per, limit in limits.items():
                # What is already over a limit does not stop a call that adds nothing to it.
                cost = limit.cost if amount.cost else None
                tokens = limit.tokens if amount.tokens else None
                period = _periods(self.day)[per]
                add(fits, scope, scope=scope, period=period, cost=cost, tokens=tokens)

    def spending(self, per: Period | None) -> Spending:
        limits = self._limits[self.scope]
        per = per or next((shortest for shortest in Period if shortest in limits), Period.FOREVER)
        balance = self._balance(self.scope, per)
        left = balance.left(limits.get(per, _Limit()))
        return Spending(
            per=per,
            spent=balance.spent.amount(),
            held=balance.reserved.amount(),
            remaining=Amount(
                cost=None if left.cost is None else to_dollars(left.cost), total_tokens=left.tokens
            ),
            unpriced_attempts=balance.unpriced,
        )

    def _balance(self, scope: str, per: Period) -> _Balance:
        return self._balances.get((scope, _periods(self.day)[per])) or _Balance()


def day_of(now: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(now))


def _periods(day: str) -> dict[Period, str]:
    return {Period.DAY: day, Period.MONTH: day[:7], Period.FOREVER: ""}


_SUMS = ", ".join(statements.SUMS)
_SCOPES_OF_STORE = (WHOLE_STORE, *STRIPES)


def queries(scope: str, day: str) -> list[Query]:
    """The reads that `books` needs. The last is alike for every key, so a batch makes it once."""
    periods = tuple(_periods(day).values())
    sums = f"SELECT scope, period, {_SUMS} FROM balances WHERE period IN (?, ?, ?) AND scope"
    return [
        Query(
            "SELECT scope, per, cost, tokens, stamp FROM spending_limits WHERE scope IN (?, ?, ?)",
            (scope, EVERY_KEY, WHOLE_STORE),
        ),
        Query(f"{sums} = ? AND scope <> ?", (*periods, scope, WHOLE_STORE)),
        Query(f"{sums} IN {among(_SCOPES_OF_STORE)}", (*periods, *_SCOPES_OF_STORE)),
    ]


async def books_to_reserve_in(tx: Tx, scope: str) -> Books:
    """The write lands only if the allowances are still these. With none, nothing need be read."""
    if tx.expects_allowances:
        found = await books(tx, scope)
    else:
        found, tx.assumed = Books(scope, day_of(tx.now), 0, {scope: {}, WHOLE_STORE: {}}, {}), True
    tx.change.add(statements.LIMITS_ARE_THE_SAME, "", scope=scope, stamp=found.stamp)
    return found


async def books(tx: Tx, scope: str) -> Books:
    """They count what this Tx has settled so far. A key's own allowances replace the default."""
    day = None
    while day != day_of(tx.now):
        day = day_of(tx.now)
        limits, of_key, of_store = await tx.read(*queries(scope, day))
    tx.known.has_allowances |= bool(limits)
    found: dict[str, dict[Period, _Limit]] = {scope: {}, EVERY_KEY: {}, WHOLE_STORE: {}}
    for whose, per, cost, tokens, _ in limits:
        if cost is not None or tokens is not None:
            found[whose][Period(per)] = _Limit(cost, tokens)
    unwritten = [
        (step.row, period, *(step.values[name] for name in statements.SUMS))
        for step in tx.change.steps
        if step.statement in (statements.ADD_TO_KEY, statements.ADD_TO_STRIPE)
        for period in ("", step.values["month"], step.values["day"])
    ]
    balances: dict[tuple[str, str], _Balance] = {}
    for whose, period, *figures in (*of_key, *of_store, *unwritten):
        balance = balances.setdefault(
            (scope if whose == scope else WHOLE_STORE, period), _Balance()
        )
        balance.spent += Sum(*figures[:2])
        balance.reserved += Sum(*figures[2:4])
        balance.unknown += Sum(*figures[4:6])
        balance.unpriced += figures[6]
    limits_now = {scope: found[scope] or found[EVERY_KEY], WHOLE_STORE: found[WHOLE_STORE]}
    return Books(scope, day, sum(row[4] for row in limits), limits_now, balances)


def settle(
    tx: Tx, key: str, day: str, *, released: Sum, spent: Sum, unpriced: bool, was_held: bool
) -> None:
    moved = _Balance(spent, -released, -released if was_held else _ZERO, int(unpriced))
    _add(tx, scope_of(key), day, moved, exact=False)


def hold(tx: Tx, key: str, day: str, reserved: Sum) -> None:
    """A call has ended with an unknown bill, so its reservation is no longer in flight."""
    _add(tx, scope_of(key), day, _Balance(unknown=reserved), exact=False)


def _add(tx: Tx, scope: str, day: str, moved: _Balance, *, exact: bool) -> None:
    """Add to the key's balance and the store's. With `exact`, use the store's one shared row.

    That is for reservations under the store's allowance, which must see each other.
    """
    shared = (
        (statements.ADD_TO_STORE, WHOLE_STORE) if exact else (statements.ADD_TO_STRIPE, tx.stripe)
    )
    spent, reserved, unknown = moved.spent, moved.reserved, moved.unknown
    values = {
        "day": day,
        "month": day[:7],
        "spent_cost": spent.cost,
        "spent_tokens": spent.tokens,
        "reserved_cost": reserved.cost,
        "reserved_tokens": reserved.tokens,
        "unknown_cost": unknown.cost,
        "unknown_tokens": unknown.tokens,
        "unpriced": moved.unpriced,
    }
    for statement, whose in ((statements.ADD_TO_KEY, scope), shared):
        tx.change.append(statement, whose, {**values, "scope": whose})


def lock_key(tx: Tx, key: str) -> None:
    tx.change.add(statements.LOCK_KEY, scope_of(key), scope=scope_of(key))


async def forget(tx: Tx, keys: Sequence[str]) -> None:
    """For the memory store: drop the sums of keys that have no allowance and nothing held.

    What they spent stays in the reports, under no name.
    """
    for key in keys:
        for statement in (statements.FORGET_BALANCE, *statements.FORGET_NAME):
            tx.change.add(statement, scope_of(key), scope=scope_of(key), instance=key)


async def set_allowances(tx: Tx, scope: str, allowances: Sequence[Allowance]) -> None:
    """Write every period's row, so that two settings at once cannot be mixed."""
    given = {allowance.per: allowance for allowance in allowances}
    for per in Period:
        await set_allowance(tx, scope, per, given.get(per))


async def declare_allowances(tx: Tx, scope: str, allowances: Sequence[Allowance]) -> None:
    """Store a deployment file's allowances. Other periods stay, unless the file's list is empty.

    Each is set only if the file says something else than before. So a restart does not undo what an
    operator has changed since.
    """
    given = {allowance.per: allowance for allowance in allowances}
    for per in given or Period:
        values = _limit_row(scope, per, given.get(per))
        declared = f"{values['cost']} {values['tokens']}"
        tx.change.add(statements.DECLARE_LIMIT, scope, **values, declared=declared)


async def set_allowance(tx: Tx, scope: str, per: Period, allowance: Allowance | None) -> None:
    tx.known.has_allowances = True
    tx.change.add(statements.SET_LIMIT, scope, **_limit_row(scope, per, allowance))


def _limit_row(scope: str, per: Period, allowance: Allowance | None) -> dict[str, object]:
    cost, tokens = (allowance.cost, allowance.total_tokens) if allowance else (None, None)
    nano = None if cost is None else to_nano(cost)
    return {
        "scope": scope,
        "per": per,
        "cost": nano,
        "tokens": tokens,
        "stamp": secrets.randbits(48),
    }


async def allowances(tx: Tx, scope: str) -> list[Allowance]:
    found = await tx.all(
        """SELECT per, cost, tokens FROM spending_limits WHERE scope = ?
        AND (cost IS NOT NULL OR tokens IS NOT NULL)""",
        scope,
    )
    by_period = {
        per: Allowance(
            cost=None if cost is None else to_dollars(cost), total_tokens=tokens, per=per
        )
        for per, cost, tokens in found
    }
    return [by_period[per] for per in Period if per in by_period]


async def spending(tx: Tx, scope: str, per: Period | None) -> Spending:
    """With no `per`: the shortest period that has an allowance, or else all time."""
    return (await books(tx, scope)).spending(per)
