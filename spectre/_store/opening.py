"""From `store=` to a store."""

import os
import re
import time
from collections.abc import Callable
from pathlib import Path

import trio

from spectre._errors.error import SpectreError
from spectre._store.schema import May
from spectre._store.sqlite import SQLite
from spectre._store.store import Store
from spectre._values.limits import Limits

_CONNECTION_STRING = re.compile(
    r"""(?ix) ://
    | ^\W{0,2} (postgres|pgsql|jdbc|odbc|mysql|sqlite|file) [\w+]* :
    | (^\W{0,2}|[\s;]) (host|hostaddr|port|dbname|user|password|service|sslmode
        |server|database|driver|dsn|uid|pwd|data[ ]source) \s* =
    | ^[^/\\:]+ : [^/\\]* @
    | ^\$\{"""
)


def is_url(place: object) -> bool:
    return isinstance(place, str) and place.strip().startswith(("postgresql://", "postgres://"))


def path_of(place: object, option: str = "store") -> Path:
    """The path of a SQLite file. Raises for what looks like a way to connect to a database."""
    text = os.fspath(place) if isinstance(place, str | os.PathLike) else None
    if not (text and isinstance(text, str)) or _CONNECTION_STRING.search(text):
        # It is not shown, since it may hold a password.
        other = ", or a URL as in postgresql://user@host/database" if option == "store" else ""
        problem = f"{option} must be the path of a SQLite file{other}"
        raise SpectreError("invalid_request", problem, field=option)
    return Path(os.path.expanduser(text))


_MOST_BEHIND = 60.0


def store_at(place: object, limits: Limits, may: May = May.MIGRATE) -> Store:
    if isinstance(place, Store):
        return place
    timeout = limits.commit_timeout
    if place is None or place == ":memory:":
        return Store(SQLite(None, _clock()), timeout=timeout)
    if not is_url(place):
        return Store(SQLite(path_of(place), may=may), timeout=timeout)
    try:
        from spectre._store.postgres import PostgreSQL
    except ImportError:
        raise SpectreError(
            "missing_extra",
            'a PostgreSQL store needs: pip install ".[postgres]" in a clone of Spectre',
        ) from None
    database = PostgreSQL(str(place).strip(), limits.max_store_connections, may=may)
    return Store(database, timeout=timeout)


def _clock() -> Callable[[], float]:
    """The time of day, as Trio's clock advances it, so that a test's clock moves the store too."""
    offset = time.time() - trio.current_time()

    def now() -> float:
        nonlocal offset
        # Trio's clock stands still while the machine sleeps.
        if (true_offset := time.time() - trio.current_time()) > offset + _MOST_BEHIND:
            offset = true_offset
        return offset + trio.current_time()

    return now
