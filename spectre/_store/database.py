"""What the store needs from a database."""

from collections.abc import Callable, Collection, Iterable, Sequence, Sized
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import attrs
import msgspec

from spectre._errors.error import SpectreError
from spectre._store.statements import Statement

Row = tuple[Any, ...]
Hear = Callable[[list[str]], None]
Take = Callable[[list[Row]], None]

ROWS_PER_SCAN = 1000


class Query(NamedTuple):
    """A SELECT, in which each parameter is written `?`."""

    sql: str
    parameters: tuple[object, ...] = ()


def among(values: Sized) -> str:
    return f"({', '.join('?' * len(values))})"


class Step(msgspec.Struct, frozen=True, gc=False):
    """A statement with its values. `row` orders it among the steps that lock the same table."""

    statement: Statement
    row: str
    values: dict[str, object]


lock_order = attrgetter("statement.rank", "row")


@attrs.define(eq=False)
class Change:
    """One write, which lands whole or not at all.

    `size` is about how many bytes it adds or deletes. `notices` are hints to other processes, to
    be sent once it has landed, that some Runs are worth a look.
    """

    steps: list[Step] = attrs.Factory(list)
    size: int = 0
    notices: list[str] = attrs.Factory(list)

    def add(self, statement: Statement, row: str, /, **values: object) -> None:
        self.append(statement, row, values)

    def append(self, statement: Statement, row: str, values: dict[str, object]) -> None:
        """Values that the statement does not name are ignored."""
        self.steps.append(Step(statement, row, values))
        for name in statement.blobs:
            if isinstance(blob := values[name], bytes):
                self.size += len(blob)


class Database(Protocol):
    """Its methods block. Up to `connections` threads may be in `read` and `write` at once."""

    durable: bool
    connections: int
    errors: tuple[type[Exception], ...]

    def open(self, hear: Hear) -> None:
        """`hear` is called from another thread, if this database carries notices."""

    def read(self, queries: Sequence[Query]) -> tuple[float, list[list[Row]]]:
        """The database's clock in seconds since 1970, and each query's rows, all at one moment."""

    def scan(self, query: Query, take: Take) -> None:
        """Run a long query on a connection of its own, and pass its rows on in batches."""

    def write(self, changes: Sequence[Change]) -> Collection[int]:
        """Commit the changes together, but for those whose guard fails. Returns their indexes."""

    def scrub(self) -> None:
        """Overwrite the copies of deleted rows that the database keeps, as far as it can."""

    def hang_up(self, after: float) -> None:
        """Break off the calls that have waited for this many seconds. It does not block."""

    def explain(self, error: Exception) -> SpectreError:
        """Turn one of `errors` into a sentence that names the cure."""

    def close(self) -> None: ...


class Script(Protocol):
    """A transaction that has the whole store to itself, to migrate it."""

    def run(self, sql: str, *parameters: object) -> list[Row]: ...

    def many(self, sql: str, rows: Iterable[Sequence[object]]) -> None: ...


class StoreError(SpectreError):
    """The store failed. This says nothing of any Run, and the write may yet have landed."""
