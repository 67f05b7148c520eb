"""Allowances, and the running sums of the ledger that they are checked against."""

import time
from collections.abc import Iterator, Sequence
from decimal import Decimal

import attrs

from spectre._budget.pricing import to_dollars, to_nano
from spectre._budget.reservation import Ceiling, Measure
from spectre._store.database import Tx
from spectre._values.money import Allowance, Amount, Period, Spending

WHOLE_STORE = "store"
EVERY_KEY = "default"


def scope_of(key: str) -> str:
    return f"key:{key}"


@attrs.frozen
class Sum:
    cost: int = 0
    tokens: int = 0

    def amount(self) -> Amount:
        return Amount(cost=to_dollars(self.cost), total_tokens=self.tokens)


@attrs.frozen
class _Limit:
    cost: int | None = None
    tokens: int | None = None


_ZERO = Sum()


def day_of(now: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(now))


def _periods(day: str) -> dict[Period, str]:
    return {Period.DAY: day, Period.MONTH: day[:7], Period.FOREVER: ""}


def move(
    tx: Tx, key: str, day: str, *, held: Sum, spent: Sum = _ZERO, unpriced: bool = False
) -> None:
    # SQLite needs the WHERE to tell this ON from a join's.
    tx.run(
        """INSERT INTO balances SELECT scopes.column1, periods.column1, ?, ?, ?, ?, ?
        FROM (VALUES (?), (?)) AS scopes, (VALUES (?), (?), (?)) AS periods WHERE true
        ON CONFLICT (scope, period) DO UPDATE SET
            spent_cost = balances.spent_cost + excluded.spent_cost,
            spent_tokens = balances.spent_tokens + excluded.spent_tokens,
            held_cost = balances.held_cost + excluded.held_cost,
            held_tokens = balances.held_tokens + excluded.held_tokens,
            unpriced = balances.unpriced + excluded.unpriced""",
        *(spent.cost, spent.tokens, held.cost, held.tokens, int(unpriced)),
        *(scope_of(key), WHOLE_STORE, *_periods(day).values()),
    )


def forget(tx: Tx, keys: Sequence[str]) -> None:
    """For the memory store: drop the sums of keys that have no allowance and nothing held."""
    tx.many(
        """DELETE FROM balances WHERE scope = ?
        AND NOT EXISTS (SELECT 1 FROM allowances WHERE scope IN (?, ?))
        AND NOT EXISTS (SELECT 1 FROM runs WHERE instance = ?)
        AND NOT EXISTS (SELECT 1 FROM attempts WHERE instance = ? AND standing = 'held')""",
        [(scope_of(key), scope_of(key), EVERY_KEY, key, key) for key in keys],
    )


def set_allowances(tx: Tx, scope: str, allowances: Sequence[Allowance]) -> None:
    tx.run("DELETE FROM allowances WHERE scope = ?", scope)
    for allowance in allowances:
        cost = allowance.cost
        tx.run(
            "INSERT INTO allowances VALUES (?, ?, ?, ?)",
            scope,
            allowance.per.value,
            to_nano(cost) if isinstance(cost, Decimal) else None,
            allowance.total_tokens,
        )


def _limits(tx: Tx, scope: str) -> dict[str, dict[Period, _Limit]]:
    """Those of `scope` and of the whole store. A key's own replace the default ones."""
    found: dict[str, dict[Period, _Limit]] = {scope: {}, EVERY_KEY: {}, WHOLE_STORE: {}}
    for whose, per, cost, tokens in tx.all(
        "SELECT scope, per, cost, tokens FROM allowances WHERE scope IN (?, ?, ?)",
        *(scope, EVERY_KEY, WHOLE_STORE),
    ):
        found[whose][Period(per)] = _Limit(cost, tokens)
    return {scope: found[scope] or found[EVERY_KEY], WHOLE_STORE: found[WHOLE_STORE]}


def _balance(tx: Tx, scope: str, period: str) -> tuple[Sum, Sum, int]:
    row = tx.one(
        """SELECT spent_cost, spent_tokens, held_cost, held_tokens, unpriced
        FROM balances WHERE scope = ? AND period = ?""",
        *(scope, period),
    )
    return (Sum(*row[:2]), Sum(*row[2:4]), row[4]) if row else (_ZERO, _ZERO, 0)


def _left(limit: _Limit, spent: Sum, held: Sum) -> _Limit:
    return _Limit(
        None if limit.cost is None else max(limit.cost - spent.cost - held.cost, 0),
        None if limit.tokens is None else max(limit.tokens - spent.tokens - held.tokens, 0),
    )


def ceilings(tx: Tx, key: str, day: str) -> Iterator[Ceiling]:
    for scope, limits in _limits(tx, scope_of(key)).items():
        owner = "the store's" if scope == WHOLE_STORE else "this key's"
        for per, limit in limits.items():
            spent, held, _ = _balance(tx, scope, _periods(day)[per])
            left = _left(limit, spent, held)
            name = f"{owner} allowance" + ("" if per is Period.FOREVER else f" for the {per}")
            if left.cost is not None:
                yield Ceiling(Measure.COST, left.cost, name, shared=True, held=held.cost)
            if left.tokens is not None:
                yield Ceiling(Measure.TOTAL, left.tokens, name, shared=True, held=held.tokens)


def spending(tx: Tx, scope: str, per: Period | None) -> Spending:
    """With no `per`: the shortest period that has an allowance, or else all time."""
    limits = _limits(tx, scope)[scope]
    per = per or next((shortest for shortest in Period if shortest in limits), Period.FOREVER)
    spent, held, unpriced = _balance(tx, scope, _periods(day_of(tx.now))[per])
    left = _left(limits.get(per, _Limit()), spent, held)
    return Spending(
        per=per,
        spent=spent.amount(),
        held=held.amount(),
        remaining=Amount(
            cost=None if left.cost is None else to_dollars(left.cost), total_tokens=left.tokens
        ),
        unpriced_attempts=unpriced,
    )
