"""Allowances, and the running sums of the ledger that they are checked against.

A reservation is decided from the balance as it was read. Its guard is only that it still fits, so
calls of one busy key do not make each other try again.
"""

import secrets
import time
from collections.abc import Iterator, Mapping, Sequence

import attrs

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


@attrs.frozen
class Sum:
    cost: int = 0
    tokens: int = 0

    def __add__(self, other: "Sum") -> "Sum":
        return Sum(self.cost + other.cost, self.tokens + other.tokens)

    def amount(self) -> Amount:
        return Amount(cost=to_dollars(self.cost), total_tokens=self.tokens)


_ZERO = Sum()


@attrs.frozen
class _Limit:
    cost: int | None = None
    tokens: int | None = None


@attrs.define
class _Balance:
    spent: Sum = _ZERO
    held: Sum = _ZERO
    unpriced: int = 0

    def left(self, limit: _Limit) -> _Limit:
        used = self.spent + self.held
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
                left, held = balance.left(limit), balance.held
                name = f"{owner} allowance" + ("" if per is Period.FOREVER else f" for the {per}")
                if left.cost is not None:
                    yield Ceiling(Measure.COST, left.cost, name, shared=True, held=held.cost)
                if left.tokens is not None:
                    yield Ceiling(Measure.TOTAL, left.tokens, name, shared=True, held=held.tokens)

    def hold(self, tx: Tx, amount: Sum) -> None:
        """Set an amount aside, if the allowances are still these and it still fits them."""
        add, exact = tx.change.add, bool(self._limits[WHOLE_STORE])
        add(statements.LIMITS_ARE_THE_SAME, "", scope=self.scope, stamp=self.stamp)
        _add(tx, self.scope, self.day, _Balance(held=amount), exact=exact)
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
            held=balance.held.amount(),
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


_SUMS = "spent_cost, spent_tokens, held_cost, held_tokens, unpriced"
_SCOPES_OF_STORE = (WHOLE_STORE, *STRIPES)


def queries(scope: str, day: str) -> list[Query]:
    """The last is the same for every key, so the admissions in one batch share it."""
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


async def books(tx: Tx, scope: str) -> Books:
    """They count what this Tx has settled so far. A key's own allowances replace the default."""
    day = None
    while day != day_of(tx.now):
        day = day_of(tx.now)
        limits, of_key, of_store = await tx.read(*queries(scope, day))
    found: dict[str, dict[Period, _Limit]] = {scope: {}, EVERY_KEY: {}, WHOLE_STORE: {}}
    for whose, per, cost, tokens, _ in limits:
        if cost is not None or tokens is not None:
            found[whose][Period(per)] = _Limit(cost, tokens)
    unwritten = [
        (step.row, period, *(step.values[name] for name in _SUMS.split(", ")))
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
        balance.held += Sum(*figures[2:4])
        balance.unpriced += figures[4]
    limits_now = {scope: found[scope] or found[EVERY_KEY], WHOLE_STORE: found[WHOLE_STORE]}
    return Books(scope, day, sum(row[4] for row in limits), limits_now, balances)


def settle(tx: Tx, key: str, day: str, *, released: Sum, spent: Sum, unpriced: bool) -> None:
    moved = _Balance(spent, Sum(-released.cost, -released.tokens), int(unpriced))
    _add(tx, scope_of(key), day, moved, exact=False)


def _add(tx: Tx, scope: str, day: str, moved: _Balance, *, exact: bool) -> None:
    """Reservations under the store's allowance take turns at one row, so that it stays `exact`."""
    shared = (
        (statements.ADD_TO_STORE, WHOLE_STORE) if exact else (statements.ADD_TO_STRIPE, tx.stripe)
    )
    for statement, whose in ((statements.ADD_TO_KEY, scope), shared):
        tx.change.add(
            statement,
            whose,
            scope=whose,
            day=day,
            month=day[:7],
            spent_cost=moved.spent.cost,
            spent_tokens=moved.spent.tokens,
            held_cost=moved.held.cost,
            held_tokens=moved.held.tokens,
            unpriced=moved.unpriced,
        )


def lock_key(tx: Tx, key: str) -> None:
    tx.change.add(statements.LOCK_KEY, scope_of(key), scope=scope_of(key))


async def forget(tx: Tx, keys: Sequence[str]) -> None:
    """For the memory store: drop the sums of keys that have no allowance and nothing held."""
    for key in keys:
        tx.change.add(statements.FORGET_BALANCE, scope_of(key), scope=scope_of(key), instance=key)


async def set_allowances(tx: Tx, scope: str, allowances: Sequence[Allowance]) -> None:
    """Every period's row is written, so that of two settings at once one stands whole."""
    given = {allowance.per: allowance for allowance in allowances}
    for per in Period:
        await set_allowance(tx, scope, per, given.get(per))


async def declare_allowances(tx: Tx, scope: str, allowances: Sequence[Allowance]) -> None:
    """A deployment file's leave other periods alone, unless it declares that there are none."""
    if not allowances:
        await set_allowances(tx, scope, ())
    for allowance in allowances:
        await set_allowance(tx, scope, allowance.per, allowance)


async def set_allowance(tx: Tx, scope: str, per: Period, allowance: Allowance | None) -> None:
    cost, tokens = (allowance.cost, allowance.total_tokens) if allowance else (None, None)
    nano = None if cost is None else to_nano(cost)
    values = {"scope": scope, "per": per, "cost": nano, "tokens": tokens}
    tx.change.add(statements.SET_LIMIT, scope, **values, stamp=secrets.randbits(48))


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
