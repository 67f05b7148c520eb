"""From `store=` to a store."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import trio
from trio.testing import MockClock

from spectre._store.sqlite import SQLite
from spectre._store.store import Store
from spectre._values.errors import SpectreError
from spectre._values.limits import Limits


def store_at(place: object, limits: Limits) -> Store:
    if isinstance(place, Store):
        return place
    timeout = limits.commit_timeout
    if place is None or place == ":memory:":
        return Store(SQLite(None, _clock()), timeout=timeout)
    if isinstance(place, str) and place.strip().startswith(("postgresql://", "postgres://")):
        try:
            from spectre._store.postgres import PostgreSQL
        except ImportError:
            raise SpectreError(
                "missing_extra",
                'a PostgreSQL store needs: pip install ".[postgres]" in a clone of Spectre',
            ) from None
        return Store(PostgreSQL(place.strip(), limits.max_store_connections), timeout=timeout)
    if not isinstance(place, str | os.PathLike) or not str(place) or "://" in str(place):
        # Not shown, since a URL may hold a password.
        raise SpectreError(
            "invalid_request", "store must be the path of a SQLite file, or a postgresql:// URL"
        )
    return Store(SQLite(Path(os.path.expanduser(place))), timeout=timeout)


def _clock() -> Callable[[], float]:
    """Under a test's clock the memory store keeps that time, so that its timeouts can be tested."""
    if not isinstance(trio.lowlevel.current_clock(), MockClock):
        return time.time
    offset = time.time() - trio.current_time()
    return lambda: offset + trio.current_time()
