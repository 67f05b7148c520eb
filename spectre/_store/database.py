"""What the store's SQL needs from a database."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from spectre._values.errors import SpectreError

Row = tuple[Any, ...]
Hear = Callable[[list[str]], None]


class Tx(Protocol):
    """An open transaction. Parameters are written `?`."""

    now: float
    """The store's clock, in seconds since 1970, when the transaction began."""

    def run(self, sql: str, *parameters: object) -> None:
        """A database may put this off until something is read, or until the commit."""

    def many(self, sql: str, rows: Iterable[Sequence[object]]) -> None: ...

    def one(self, sql: str, *parameters: object) -> Row | None: ...

    def all(self, sql: str, *parameters: object) -> list[Row]: ...

    def notify(self, uid: str) -> None:
        """Hint to other processes, once this commits, that a Run is worth a look."""


class Database(Protocol):
    """One connection, used from one thread. Writing transactions are serializable."""

    durable: bool
    errors: tuple[type[Exception], ...]

    def open(self, hear: Hear) -> None:
        """`hear` is called from another thread, if this database carries notices."""

    def transaction(self, *, writing: bool) -> AbstractContextManager[Tx]: ...

    def explain(self, error: Exception) -> SpectreError:
        """Turn one of `errors` into a sentence that names the cure."""

    def close(self) -> None: ...


class StoreError(SpectreError):
    """The store failed. This says nothing of any Run, and the write may yet have landed."""
