"""`spectre report`."""

import csv
import io
import json
import re
from collections.abc import Sequence

import attrs
import click

from spectre import SpendRow
from spectre._api.engine import Engine
from spectre._cli import figures, labels, stdout, tables, terminal
from spectre._cli.store import store_option, visit_engine
from spectre._cli.tables import Table, json_option
from spectre._values.labels import Label, is_name

_COUNTS = ("attempts", "input_tokens", "output_tokens")
_AMOUNTS = ("exact", "estimated", "held")
_COLUMNS = (
    *_COUNTS,
    *(f"{name}_{unit}" for name in _AMOUNTS for unit in ("cost", "tokens")),
    "unpriced_attempts",
)
_SHOWN = (*_COUNTS, *(f"{name}_cost" for name in _AMOUNTS))
_MOST_IN_A_TABLE = 2000
# A spreadsheet would take such a cell for a formula, or for a number or a date and rewrite it.
_NOT_PLAIN_TEXT = re.compile(
    r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20']|(true|false)$"
    r"|(?=.*\d)([\d\s.,:/%$e+-]|(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]{0,6}+)++$",
    re.IGNORECASE,
)


@click.command()
@store_option
@click.option("--key", metavar="KEY", help="Only this key's. By default, every key's.")
@labels.label_option
@click.option(
    "--by",
    metavar="NAMES",
    default="key,model,day",
    help="Some of key, model, day and labels' names, with commas. By default the first three.",
)
@click.option("--since", metavar="DAY", help="The first day in UTC, such as 2026-01-01.")
@click.option("--until", metavar="DAY", help="The last day in UTC, which is counted.")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def report(
    *,
    store: str | None,
    key: str | None,
    label: Label | None,
    by: str,
    since: str | None,
    until: str | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Report spending by key, model, day and label.

    Exact is what providers counted, at known prices, and estimated is the rest of what was spent.
    Held is reserved for calls in flight, and for those whose bill is unknown.
    """
    if as_json and as_csv:
        raise click.UsageError("choose one format: --json or --csv")
    groups = list(dict.fromkeys(by.replace(",", " ").split()))
    whose = labels.whose(key, label)
    output = (_JsonOutput if as_json else _CsvOutput if as_csv else _TableOutput)(groups)
    unseen = dict.fromkeys(filter(is_name, groups))

    def take(rows: list[SpendRow]) -> None:
        for name in list(unseen):
            if any(row.labels[name] is not None for row in rows):
                del unseen[name]
        output.add(rows)

    async def work(engine: Engine) -> None:
        await engine.accounts.scan_report(take, whose, groups, since, until)

    visit_engine(store, work)
    output.finish()
    for name in unseen:  # Any word may be a label's name, so this is all that shows a slip.
        terminal.aside(f'Nothing in this report has a label named "{name}".')


def _group(row: SpendRow, name: str) -> str | None:
    """`None` for a key that was forgotten, or for the Runs without this label."""
    value = row.labels[name] if name in row.labels else getattr(row, name)
    return None if value is None else str(value)


def _figures(row: SpendRow) -> dict[str, str | int | None]:
    record: dict[str, str | int | None] = {name: getattr(row, name) for name in _COUNTS}
    for name in _AMOUNTS:
        amount = getattr(row, name)
        record |= {
            f"{name}_cost": figures.exact(amount.cost),
            f"{name}_tokens": amount.total_tokens,
        }
    return record | {"unpriced_attempts": row.unpriced_attempts}


@attrs.define
class _JsonOutput:
    _groups: Sequence[str]
    _begun: bool = False

    def add(self, rows: list[SpendRow]) -> None:
        stdout.write((",\n" if self._begun else "[") + ",\n".join(map(self._object, rows)))
        self._begun = True

    def _object(self, row: SpendRow) -> str:
        """Labels have an object of their own, since one may have the name of a figure."""
        groups = {name: _group(row, name) for name in self._groups if name not in row.labels}
        labelled = {"labels": dict(row.labels)} if row.labels else {}
        return json.dumps({**groups, **labelled, **_figures(row)})

    def finish(self) -> None:
        stdout.write("]\n" if self._begun else "[]\n")


@attrs.define
class _CsvOutput:
    _groups: Sequence[str]
    _begun: bool = False

    def add(self, rows: list[SpendRow]) -> None:
        writer = csv.writer(text := io.StringIO())
        if not self._begun:
            groups = [f"labels.{name}" if is_name(name) else name for name in self._groups]
            writer.writerow([*groups, *_COLUMNS])
        for row in rows:
            cells = [
                row.day if name == "day" else _as_text(_group(row, name) or "")
                for name in self._groups
            ]
            writer.writerow([*cells, *map(_figures(row).get, _COLUMNS)])
        stdout.write(text.getvalue())
        self._begun = True

    def finish(self) -> None:
        self.add([])


def _as_text(name: str) -> str:
    return "'" * bool(_NOT_PLAIN_TEXT.match(name)) + terminal.cell(name)


@attrs.define
class _TableOutput:
    """A long report comes as several tables, since each is laid out whole."""

    _groups: Sequence[str]
    _rows: list[list[str]] = attrs.Factory(list)
    _unpriced: int = 0
    _any: bool = False

    def add(self, rows: list[SpendRow]) -> None:
        for row in rows:
            self._unpriced += row.unpriced_attempts
            record = _figures(row)
            groups = [
                _group(row, name) or ("(forgotten)" if name == "key" else "-")
                for name in self._groups
            ]
            self._rows.append(groups + [f"{'$' * ('cost' in n)}{record[n]}" for n in _SHOWN])
        self._any = True
        if len(self._rows) >= _MOST_IN_A_TABLE:
            self._flush()

    def _flush(self) -> None:
        # In capitals, so that a label named like a spare column is not dropped in its place.
        headings = [*map(str.upper, self._groups), "attempts", "in", "out", *_AMOUNTS]
        if self._rows:
            stdout.write(
                tables.text(Table(self._rows, headings, spare=("attempts", "in", "out"))) + "\n"
            )
        self._rows = []

    def finish(self) -> None:
        self._flush()
        if not self._any:
            terminal.aside("Nothing was spent.")
        if self._unpriced:
            terminal.say(figures.left_out(self._unpriced))
