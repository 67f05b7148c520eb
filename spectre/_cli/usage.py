"""`spectre usage`."""

import click

from spectre import Period, Runtime, Spending
from spectre._cli import figures, labels, tables, terminal
from spectre._cli.store import store_option, visit
from spectre._cli.tables import Table, json_option
from spectre._values.labels import Label

_PERIODS = {Period.DAY: "today (UTC)", Period.MONTH: "this month (UTC)", Period.FOREVER: "all time"}


@click.command()
@store_option
@click.option("--key", metavar="KEY", help="Only this key's. By default, the whole store's.")
@labels.label_option
@click.option(
    "--per",
    type=click.Choice([period.value for period in Period]),
    help="By default the shortest period that has an allowance, or else forever.",
)
@json_option
def usage(
    *, store: str | None, key: str | None, label: Label | None, per: str | None, as_json: bool
) -> None:
    """Show what is spent, held and remaining.

    Held is what is reserved for calls in flight, and for those whose bill is unknown: spectre runs
    list --held shows the latter. Remaining is what the allowance for the period still permits.
    """
    whose = labels.whose(key, label)

    async def work(runtime: Runtime) -> Spending:
        return await labels.handle(runtime, whose).spending(per)

    spending = visit(store, work)
    amounts = {"spent": spending.spent, "held": spending.held, "remaining": spending.remaining}
    unpriced = spending.unpriced_attempts
    if as_json:
        exact = {
            name: {"cost": figures.exact(amount.cost), "total_tokens": amount.total_tokens}
            for name, amount in amounts.items()
        }
        named = {"key": key} | ({"label": label._asdict()} if label else {})
        tables.show_json({**named, "per": spending.per, **exact, "unpriced_attempts": unpriced})
        return
    rows = [
        (
            name,
            "no limit" if amount.total_tokens is None else str(amount.total_tokens),
            "no limit" if amount.cost is None else figures.dollars(amount.cost),
        )
        for name, amount in amounts.items()
    ]
    tables.show(Table(rows, ("", "tokens", "cost")))
    scope = labels.title(whose, "The whole store")
    terminal.aside(f"{scope}, {_PERIODS[spending.per]}.")
    if unpriced:
        terminal.say(figures.left_out(unpriced))
