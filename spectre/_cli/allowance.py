"""`spectre allowance`."""

import click

from spectre import Allowance, Period
from spectre._api.engine import Engine
from spectre._cli import figures, labels, tables, terminal
from spectre._cli.store import store_option, visit_engine
from spectre._cli.tables import Table, json_option
from spectre._store import balances
from spectre._store.schema import May
from spectre._store.statements import WHOLE_STORE
from spectre._values.labels import Label


@click.command()
@store_option
@click.option("--key", metavar="KEY", help="This key's. By default, the one that all keys share.")
@labels.label_option
@click.option("--each-key", is_flag=True, help="The one that a key has until it is given its own.")
@click.option("--cost", metavar="USD", help="The most that may be spent.")
@click.option(
    "--total-tokens", type=click.IntRange(0, 10**15), metavar="N", help="The most that may be used."
)
@click.option(
    "--per",
    type=click.Choice([period.value for period in Period]),
    default=Period.FOREVER.value,
    help="The period, in UTC. By default forever.",
)
@click.option("--remove", is_flag=True, help="Remove the allowance for the period.")
@json_option
def allowance(
    *,
    store: str | None,
    key: str | None,
    label: Label | None,
    each_key: bool,
    cost: str | None,
    total_tokens: int | None,
    per: str,
    remove: bool,
    as_json: bool,
) -> None:
    """Show, set or remove a limit on spending.

    It binds every program that uses the store. Setting one leaves those for other periods as they
    are, and creates the store if there is none yet.
    """
    sets = (cost, total_tokens) != (None, None)
    if (key is not None) + (label is not None) + each_key > 1:
        raise click.UsageError("choose one of --key, --each-key and --label")
    if sets and remove:
        raise click.UsageError("--remove takes no amount: leave out --cost and --total-tokens")
    new = Allowance(cost=cost, total_tokens=total_tokens, per=per) if sets else None
    scope, whose = WHOLE_STORE, labels.title(labels.whose(key, label), "All keys together")
    if each_key:
        scope, whose = balances.EVERY_KEY, "Each key that has none of its own"
    elif key is not None:
        scope = balances.scope_of(key)
    elif label is not None:
        scope = balances.scope_of_label(label)

    async def work(engine: Engine) -> list[Allowance]:
        if sets or remove:
            await engine.store.write(balances.set_allowance, scope, Period(per), new)
        return await engine.store.read(balances.allowances, scope)

    found = visit_engine(store, work, May.CREATE if sets else May.ONLY_OPEN)
    if as_json:
        tables.show_json(
            [
                {"per": one.per, "cost": figures.exact(one.cost), "total_tokens": one.total_tokens}
                for one in found
            ]
        )
        return
    rows = [
        (
            one.per,
            figures.dollars(one.cost),
            "-" if one.total_tokens is None else str(one.total_tokens),
        )
        for one in found
    ]
    tables.show(Table(rows, ("per", "cost", "tokens")))
    terminal.aside(f"{whose}." if found else f"{whose}: no allowance is set.")
