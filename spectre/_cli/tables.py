"""What a command found: tables on a terminal, tab-separated lines in a pipe, or JSON."""

import io
import json
import shutil
import sys
from collections.abc import Sequence

import attrs
import click

from spectre._cli import stdout, terminal

_GAP = 2

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@attrs.frozen
class Table:
    """Rows of text. The `headings` are shown only on a terminal. If that is too narrow, the columns
    named in `spare` are dropped, in that order.
    """

    rows: Sequence[Sequence[str]]
    headings: Sequence[str] = ()
    spare: Sequence[str] = ()


def text(table: Table) -> str:
    return _drawn(table) if sys.stdout is not None and sys.stdout.isatty() else _plain(table)


def show(*parts: Table | str) -> None:
    texts = (text(part) if isinstance(part, Table) else part for part in parts)
    if shown := terminal.printable("\n\n".join(filter(None, texts))):
        stdout.write(shown.removesuffix("\n") + "\n")


def show_json(document: object) -> None:
    show(json.dumps(document))


def _plain(table: Table) -> str:
    return "\n".join("\t".join(map(terminal.cell, row)) for row in table.rows)


def _drawn(table: Table) -> str:
    # Imported here, since the other commands should not wait for it.
    import rich.console
    import rich.table
    import rich.text

    if not table.rows:
        return ""
    width, height = shutil.get_terminal_size()
    headings = table.headings or [""] * len(table.rows[0])
    rows = [[rich.text.Text(terminal.cell(cell)) for cell in row] for row in table.rows]
    widths = {
        column: max(len(heading), *(row[column].cell_len for row in rows))
        for column, heading in enumerate(headings)
    }
    for heading in table.spare:
        if sum(widths.values()) + _GAP * (len(widths) - 1) > width:
            del widths[headings.index(heading)]

    grid = rich.table.Table(box=None, pad_edge=False, show_header=bool(table.headings))
    for column in widths:
        grid.add_column(headings[column].upper(), overflow="fold")
    # The first column names its row, so it is kept whole for copying.
    grid.columns[0].no_wrap = widths[0] <= width // 2
    for row in rows:
        grid.add_row(*(row[column] for column in widths))
    screen = io.StringIO()
    rich.console.Console(file=screen, width=width, height=height, color_system=None).print(grid)
    return "\n".join(line.rstrip() for line in screen.getvalue().splitlines())
