"""What the store's SQL needs from a database."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from spectre._values.errors import SpectreError

Row = tuple[Any, ...]


class Tx(Protocol):
    """An open transaction. Parameters are written `?`."""

    now: float
    """The store's clock, in seconds since 1970, when the transaction began."""

    def run(self, sql: str, *parameters: object) -> int:
        """Return how many rows changed."""

    def many(self, sql: str, rows: Iterable[Sequence[object]]) -> None: ...

    def one(self, sql: str, *parameters: object) -> Row | None: ...

    def all(self, sql: str, *parameters: object) -> list[Row]: ...


class Database(Protocol):
    """One connection, used from one thread. Writing transactions are serializable."""

    durable: bool
    errors: tuple[type[Exception], ...]

    def open(self) -> None: ...

    def transaction(self, *, writing: bool) -> AbstractContextManager[Tx]: ...

    def explain(self, error: Exception) -> SpectreError:
        """Turn one of `errors` into a sentence that names the cure."""

    def close(self) -> None: ...


class StoreError(SpectreError):
    """The store failed. This says nothing of any Run, and the write may yet have landed."""
