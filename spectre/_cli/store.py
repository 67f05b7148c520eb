"""Working on a store that exists, with no chance of calling a provider."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import click
import trio

from spectre import Runtime, SpectreError, open_runtime

_T = TypeVar("_T")

store_option = click.option(
    "--store", metavar="FILE", envvar="SPECTRE_STORE", help="By default $SPECTRE_STORE."
)


def visit(store: str | None, work: Callable[[Runtime], Awaitable[_T]]) -> _T:
    path = _existing(store)

    async def run() -> _T:
        async with open_runtime(store=path) as runtime:
            # A draining Runtime adopts nothing, so it cannot send what was never sent.
            await runtime.drain()
            return await work(runtime)

    return trio.run(run)


def _existing(store: str | None) -> Path:
    """`open_runtime` would make a store of a missing or empty file."""
    if not store:
        raise click.UsageError("there is no store to look in: pass --store, or set SPECTRE_STORE")
    if "://" in store:
        # Not shown, since a URL may hold a password.
        raise click.UsageError("--store takes the path of a SQLite file, not a URL")
    try:
        path = Path(store).expanduser()
        if path.stat().st_size and path.is_file():
            return path
        why = "it is not a file" if path.is_dir() else "it is empty"
    except OSError as error:
        why = str(error.strerror).lower()
    except RuntimeError:
        why = "no such home folder"
    raise SpectreError(
        "store_unavailable", f'there is no store at "{store}" ({why}): check --store'
    )
