"""Spend reports. The database adds the ledger up, so their size does not depend on its length.

It cannot look inside a Run's labels. So it groups by all of them together, and a `Report` then
merges the groups that agree on the labels that were asked for.
"""

import operator
from collections.abc import Sequence
from datetime import date

import attrs

from spectre._store import format, ledger
from spectre._store.balances import Sum
from spectre._store.database import Query, Row
from spectre._values.labels import Whose
from spectre._values.money import SpendRow

GROUPS = {"key": "instance", "model": "model", "day": "day"}
"""What a report can be grouped by besides labels, with its column."""

_SETTLED, _TOKENS = "standing = 'settled'", "input_tokens + output_tokens"
_FIGURES = "input_tokens, output_tokens, cost, estimated, unpriced"
# Attempts that were refused or never sent are left out, once they are settled.
_BILLS = f"""(
    SELECT instance, labels, model, day, standing, 1 AS attempts, {_FIGURES} FROM attempts
    WHERE NOT ({_SETTLED} AND dispatch IN ('not_sent', 'refused')) AND standing <> 'queued'
    UNION ALL
    SELECT instance, labels, model, day, 'settled', attempts, {_FIGURES} FROM past_attempts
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


def query(by: Sequence[str], whose: Whose, since: date | None, until: date | None) -> Query:
    theirs, names = ledger.belongs_to(whose)
    conditions, parameters = [theirs], [*names]
    for test, day in (("day >= ?", since), ("day <= ?", until)):
        if day is not None:
            conditions.append(test)
            parameters.append(str(day))
    grouped = dict.fromkeys(GROUPS.get(name, "labels") for name in by)
    columns = [name if name in grouped else "NULL" for name in (*GROUPS.values(), "labels")]
    sums = [f"SUM(CASE WHEN {which} THEN {figure} ELSE 0 END)" for which, figure in _SUMS]
    groups = ", ".join(grouped)
    return Query(
        f"""SELECT {", ".join([*columns, *sums])} FROM {_BILLS} WHERE {" AND ".join(conditions)}
        {groups and f"GROUP BY {groups} ORDER BY {groups}"}""",
        tuple(parameters),
    )


@attrs.define
class Report:
    """Turns the rows of `query` into those of a report. One by labels has to be whole first."""

    _by: Sequence[str]
    _merged: dict[tuple[str, ...], list[int]] = attrs.Factory(dict)

    def add(self, found: Sequence[Row]) -> list[SpendRow]:
        """Returns the rows of the report that are complete."""
        groups = [(self._group_of(row), [int(sum or 0) for sum in row[4:]]) for row in found]
        if all(name in GROUPS for name in self._by):
            return [self._row(*group) for group in groups]
        for group, sums in groups:
            before = self._merged.get(group)
            self._merged[group] = list(map(operator.add, before, sums)) if before else sums
        return []

    def rest(self) -> list[SpendRow]:
        return [self._row(*group) for group in sorted(self._merged.items())]

    def _group_of(self, row: Row) -> tuple[str, ...]:
        values = dict(zip(GROUPS, row, strict=False)) | dict(format.decode_labels(row[3] or ""))
        return tuple(values.get(name, "") for name in self._by)

    def _row(self, group: tuple[str, ...], figures: list[int]) -> SpendRow:
        named = {name: value or None for name, value in zip(self._by, group, strict=True)}
        attempts, input_tokens, output_tokens, unpriced, *sums = figures
        day = named.pop("day", None)
        return SpendRow(
            key=named.pop("key", None),
            model=named.pop("model", None),
            day=None if day is None else date.fromisoformat(day),
            attempts=attempts,
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            exact=Sum(*sums[0:2]).amount(),
            estimated=Sum(*sums[2:4]).amount(),
            held=Sum(*sums[4:6]).amount(),
            unpriced_attempts=unpriced,
            labels=named,
        )
