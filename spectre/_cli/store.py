"""Working on a store that exists, with no chance of calling a provider."""

import functools
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

import click
import trio

from spectre import Runtime, SpectreError
from spectre._api.engine import Engine
from spectre._cli.deployment import config_option, store_of, store_over_file
from spectre._cli.exits import Exit
from spectre._config import load

_T = TypeVar("_T")


def store_option(command: Callable[..., Exit]) -> Callable[..., Exit]:
    """Add `--store` and `--config` to a command, which receives `store`."""

    @click.option(
        "--store",
        metavar="FILE|URL",
        help="A SQLite file or a postgresql:// URL. By default --config's, or $SPECTRE_STORE.",
    )
    @config_option
    @functools.wraps(command)
    def with_store(*, store: str | None, config: str | None, **others: Any) -> Exit:
        store = store_over_file(store) or store_of(load(config) if config else None)
        if store is None and config:
            raise click.UsageError(f"{config} names no store: add one to it, or pass --store")
        return command(store=store, **others)

    return with_store


def visit(store: str | None, work: Callable[[Runtime], Awaitable[_T]]) -> _T:
    return visit_engine(store, lambda engine: work(Runtime(engine)))


def visit_engine(
    store: str | None, work: Callable[[Engine], Awaitable[_T]], *, may_create: bool = False
) -> _T:
    path = store if store and may_create and "://" not in store else _existing(store)
    if path == ":memory:":
        raise click.UsageError("the memory store ends with this command: pass --store FILE")

    async def run() -> _T:
        async with Engine(store=path, adopts=False).running() as engine:
            return await work(engine)

    return trio.run(run)


def _existing(store: str | None) -> Path | str:
    """`open_runtime` would make a store of a missing or empty file."""
    if not store:
        raise click.UsageError("there is no store to look in: pass --store, or set SPECTRE_STORE")
    if store.startswith(("postgresql://", "postgres://")):
        return store
    if "://" in store:
        # Not shown, since a URL may hold a password.
        raise click.UsageError("a store is the path of a SQLite file, or a postgresql:// URL")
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
