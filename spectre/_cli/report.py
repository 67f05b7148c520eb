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
from spectre._cli import figures, stdout, tables, terminal
from spectre._cli.store import store_option, visit_engine
from spectre._cli.tables import Table, json_option
from spectre._errors import checks
from spectre._values.labels import Whose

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

_Record = dict[str, str | int | None]


@click.command()
@store_option
@click.option("--key", metavar="KEY", help="Only this key's. By default, every key's.")
@click.option(
    "--by",
    metavar="NAMES",
    default="key,model,day",
    help="Some of key, model and day, with commas. By default all three.",
)
@click.option("--since", metavar="DAY", help="The first day in UTC, such as 2026-01-01.")
@click.option("--until", metavar="DAY", help="The last day in UTC, which is counted.")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def report(
    *,
    store: str | None,
    key: str | None,
    by: str,
    since: str | None,
    until: str | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Report spending by key, model and day.

    Exact is what providers counted, at known prices, and estimated is the rest of what was spent.
    Held is reserved for calls in flight, and for those whose bill is unknown.
    """
    if as_json and as_csv:
        raise click.UsageError("choose one format: --json or --csv")
    groups = list(dict.fromkeys(by.replace(",", " ").split()))
    whose = None if key is None else checks.name("--key", key)
    output = (_JsonOutput if as_json else _CsvOutput if as_csv else _TableOutput)(groups)

    def take(rows: list[SpendRow]) -> None:
        output.add([_record(row, groups) for row in rows])

    async def work(engine: Engine) -> None:
        await engine.accounts.scan_report(take, Whose(whose), groups, since, until)

    visit_engine(store, work)
    output.finish()


def _record(row: SpendRow, groups: Sequence[str]) -> _Record:
    record: _Record = {name: str(getattr(row, name)) for name in groups}
    record |= {name: getattr(row, name) for name in _COUNTS}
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

    def add(self, records: list[_Record]) -> None:
        stdout.write((",\n" if self._begun else "[") + ",\n".join(map(json.dumps, records)))
        self._begun = True

    def finish(self) -> None:
        stdout.write("]\n" if self._begun else "[]\n")


@attrs.define
class _CsvOutput:
    _groups: Sequence[str]
    _begun: bool = False

    def add(self, records: list[_Record]) -> None:
        writer = csv.DictWriter(text := io.StringIO(), [*self._groups, *_COLUMNS])
        if not self._begun:
            writer.writeheader()
        for record in records:
            names = record.keys() & {"key", "model"}
            writer.writerow(record | {name: _as_text(str(record[name])) for name in names})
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

    def add(self, records: list[_Record]) -> None:
        for record in records:
            self._unpriced += int(record["unpriced_attempts"] or 0)
            self._rows.append(
                [f"{'$' * ('cost' in name)}{record[name]}" for name in (*self._groups, *_SHOWN)]
            )
        self._any = True
        if len(self._rows) >= _MOST_IN_A_TABLE:
            self._flush()

    def _flush(self) -> None:
        headings = [*self._groups, "attempts", "in", "out", *_AMOUNTS]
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
