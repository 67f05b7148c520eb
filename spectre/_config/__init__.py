"""A deployment file: providers, routes, MCP servers, limits, allowances and a store, in TOML."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

import attrs

from spectre._catalog import published
from spectre._config import coherence, tables
from spectre._config.keys import Key
from spectre._config.text import read_text
from spectre._errors import checks
from spectre._mcp.server import Server
from spectre._store.opening import is_url, path_of
from spectre._values.limits import Limits, Retry
from spectre._values.money import Allowance
from spectre._values.provider import Provider
from spectre._values.route import Route

_MOST_BYTES = 4_000_000


@attrs.frozen(kw_only=True)
class Deployment:
    providers: tuple[Provider, ...] = ()
    routes: tuple[Route, ...] = ()
    limits: Limits | None = None
    retry: Retry | None = None
    prices: Literal["genai-prices"] | None = attrs.field(
        default=None, validator=checks.one_of(published.NAME)
    )
    allowances: Mapping[str, tuple[Allowance, ...]] = attrs.field(factory=dict, hash=False)
    _mcp: tuple[Server, ...] = ()
    _store: str | None = attrs.field(default=None, repr=False, validator=checks.word)
    _file: Key = attrs.field(eq=False)
    _folder: Path = attrs.field(eq=False, repr=False)

    @property
    def store(self) -> str | None:
        """A URL may hold a password, so its references are read only when it is asked for."""
        if self._store is None:
            return None
        store = (self._file / "store").expanded(self._store)
        return store if is_url(store) or store == ":memory:" else str(self._folder / path_of(store))

    @property
    def servers(self) -> tuple[Server, ...]:
        """A command runs in the file's folder, or in a `cwd` that is relative to it."""
        return tuple(
            attrs.evolve(one, cwd=self._folder / os.path.expanduser(one.cwd or ""))
            if one.command
            else one
            for one in self._mcp
        )

    def check_store(self, store: object) -> None:
        """`store` is one that is given beside the file.

        With none at all, spending would be counted from nothing in each process.
        """
        if store is None and self._store in (None, ":memory:") and any(self.allowances.values()):
            problem = 'need a store to count spending in: add one, such as store = "runs.db"'
            raise (self._file / "allowances").mistake(problem)


def load(path: str | os.PathLike[str], *, beside: Iterable[Provider] = ()) -> Deployment:
    """Raises `invalid_config`. Routes may also name the providers that are declared `beside` it."""
    if not isinstance(path, str | os.PathLike):
        raise checks.invalid("config", "the path of a TOML file", type(path))
    file, root = Path(os.path.expanduser(path)).absolute(), Key(os.fspath(path))
    try:
        deployment = tables.build(
            Deployment, _read(file, root), root, file=root, folder=file.parent
        )
    except RecursionError:
        raise root.mistake("is nested too deeply: flatten it") from None
    for provider in deployment.providers:
        coherence.check_provider(provider, root / "providers" / provider.name)
    coherence.check_routes(deployment.routes, [*deployment.providers, *beside], root / "routes")
    return deployment


def _read(file: Path, root: Key) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(file, _MOST_BYTES, root.mistake), parse_float=Decimal)
    except (ValueError, ArithmeticError) as error:
        raise root.mistake(f"is not valid TOML: {error}") from None
