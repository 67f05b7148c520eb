"""`spectre forget`."""

import json

import click

from spectre import Runtime
from spectre._cli import tables, terminal
from spectre._cli.store import store_option, visit
from spectre._cli.tables import json_option
from spectre._errors import checks


@click.command()
@store_option
@click.option("--key", metavar="KEY", help="The key to forget. There is no default.")
@json_option
def forget(*, store: str | None, key: str | None, as_json: bool) -> None:
    """Erase all that is stored under a key.

    Its live Runs are cancelled, whichever process drives them, and its held bills are settled as
    billed. Its spending stays in the totals under no key. This cannot be undone.
    """
    if key is None:
        raise click.UsageError("say whom to forget: pass --key")
    checks.name("--key", key)

    async def work(runtime: Runtime) -> bool:
        user = runtime.instance(key)
        had_runs = bool(await user.runs(limit=1))
        try:
            await user.forget()
        except BaseException:
            terminal.say("the key's new Runs may be refused until you run this command again")
            raise
        return had_runs

    had_runs = visit(store, work)
    sentence = f'Forgot the key "{terminal.cell(key)}".'
    tables.show(json.dumps({"forgotten": key, "had_runs": had_runs}) if as_json else sentence)
    if not (had_runs or as_json):
        terminal.aside("It had no Runs. If you expected some, check --key and the store.")
