"""Spend reports. The database adds the ledger up, so their size does not depend on its length."""

from collections.abc import Collection
from datetime import date

from spectre._store.balances import Sum
from spectre._store.database import Query, Row
from spectre._values.money import SpendRow

GROUPS = {"key": "instance", "model": "model", "day": "day"}
"""What a report can be grouped by, with its column."""

_SETTLED, _TOKENS = "standing = 'settled'", "input_tokens + output_tokens"
_FIGURES = "input_tokens, output_tokens, cost, estimated, unpriced"
# Attempts that were refused or never sent are left out, once they are settled.
_BILLS = f"""(
    SELECT instance, model, day, standing, 1 AS attempts, {_FIGURES} FROM attempts
    WHERE NOT ({_SETTLED} AND dispatch IN ('not_sent', 'refused'))
    UNION ALL SELECT instance, model, day, 'settled', attempts, {_FIGURES} FROM past_attempts
) AS bills"""
_SUMS = [
    ("1 = 1", "attempts"),
    (_SETTLED, "input_tokens"),
    (_SETTLED, "output_tokens"),
    (_SETTLED, "unpriced"),
    *(
        (which, figure)
        for which in (f"{_SETTLED} AND estimated = 0", "estimated = 1", f"NOT {_SETTLED}")
        for figure in ("cost", _TOKENS)
    ),
]


def query(by: Collection[str], key: str | None, since: date | None, until: date | None) -> Query:
    conditions, parameters = ["1 = 1"], []
    for test, value in (("instance = ?", key), ("day >= ?", since), ("day <= ?", until)):
        if value is not None:
            conditions.append(test)
            parameters.append(str(value))
    columns = [column if name in by else "NULL" for name, column in GROUPS.items()]
    sums = [f"SUM(CASE WHEN {which} THEN {figure} ELSE 0 END)" for which, figure in _SUMS]
    groups = ", ".join(GROUPS[name] for name in by)
    return Query(
        f"""SELECT {", ".join([*columns, *sums])} FROM {_BILLS} WHERE {" AND ".join(conditions)}
        {groups and f"GROUP BY {groups} ORDER BY {groups}"}""",
        tuple(parameters),
    )


def parse(row: Row) -> SpendRow:
    key, model, day = row[:3]
    attempts, input_tokens, output_tokens, unpriced, *sums = (int(n or 0) for n in row[3:])
    return SpendRow(
        key=key or None,
        model=model,
        day=day and date.fromisoformat(day),
        attempts=attempts,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        exact=Sum(*sums[0:2]).amount(),
        estimated=Sum(*sums[2:4]).amount(),
        held=Sum(*sums[4:6]).amount(),
        unpriced_attempts=unpriced,
    )
