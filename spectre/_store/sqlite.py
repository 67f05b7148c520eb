"""SQLite, in a file or in memory."""

import contextlib
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

from spectre._store import schema, statements
from spectre._store.database import (
    ROWS_PER_SCAN,
    Change,
    Hear,
    Query,
    Row,
    StoreError,
    Take,
    lock_order,
)
from spectre._store.statements import Statement

_T = TypeVar("_T")

_BUSY_SECONDS = 5.0
_JOURNAL_BYTES = 16_000_000  # what the journal shrinks back to after a large write
# Checking every page takes about a second per gigabyte. Past this, damage shows when it is read.
_CHECK_UP_TO_BYTES = 32_000_000
# Even deleting writes to the journal first, and the file never shrinks by itself.
_MAKE_ROOM = "free some space outside the store, about 20 MB, and then prune its Runs"


def _by_position(statement: Statement) -> tuple[str, Callable[[dict[str, object]], Any]]:
    """Binding values by their names takes as long as running the statement does."""
    names = statement.names
    sql = statements.VALUE.sub(lambda found: f"?{names.index(found[1]) + 1}", statement.sql)
    return sql, itemgetter(*names) if len(names) > 1 else lambda values: (values[names[0]],)


_BY_POSITION = [_by_position(statement) for statement in statements.ALL]


def create_private(path: Path) -> None:
    """The file will hold prompts. SQLite gives its side files the same mode."""
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


class _GuardFailed(Exception):
    """Undoes the whole transaction."""


class _Script:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def run(self, sql: str, *parameters: object) -> list[Row]:
        return self._connection.execute(sql, parameters).fetchall()

    def many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        self._connection.executemany(sql, rows)


class SQLite:
    """One connection. The database has one writer at a time, who never waits for Python."""

    connections = 1
    errors: tuple[type[Exception], ...] = (sqlite3.Error, OSError)
    _connection: sqlite3.Connection

    def __init__(
        self,
        path: Path | None,
        clock: Callable[[], float] = time.time,
        *,
        may: schema.May = schema.May.MIGRATE,
    ) -> None:
        self._may = may
        self.durable = path is not None
        self._path = path
        self._name = f'the store "{path}"' if path else "the memory store"
        self._clock = clock
        self._in_use = threading.Lock()

    def open(self, hear: Hear | None = None) -> None:
        if self._path is not None:
            create_private(self._path)
        self._connection = sqlite3.connect(
            self._path.absolute() if self._path else ":memory:",
            timeout=_BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            self._prepare()
        except BaseException:
            self.close()
            raise

    def _prepare(self) -> None:
        # Nothing is written until the file is known to be ours, sound and not too new.
        current = self._transaction("BEGIN", self._checked_version, _Script(self._connection))
        schema.check_allowed(current, self._may, self._name)
        if self.durable:
            self._use_wal()
            self._connection.execute("PRAGMA synchronous = FULL")
            self._connection.execute("PRAGMA secure_delete = ON")
            self._connection.execute(f"PRAGMA journal_size_limit = {_JOURNAL_BYTES}")
        if current < schema.VERSION:
            # Another Runtime may be at it already, and a large store takes it a while.
            _when_unlocked(self._migrate, schema.MIGRATION_SECONDS if current else _BUSY_SECONDS)

    def _migrate(self) -> None:
        script = _Script(self._connection)
        self._transaction("BEGIN IMMEDIATE", lambda: schema.migrate(script, self._version(script)))

    def _version(self, script: _Script) -> int:
        tables = [name for (name,) in script.run("SELECT name FROM sqlite_master")]
        return schema.version(script, tables, self._name)

    def _checked_version(self, script: _Script) -> int:
        version = self._version(script)
        small = self._path is not None and self._path.stat().st_size <= _CHECK_UP_TO_BYTES
        if small and script.run("PRAGMA quick_check(1)") != [("ok",)]:
            raise self._corrupt()
        return version

    def _use_wal(self) -> None:
        # Changing the journal mode can fail at once, without the wait that other locks get.
        _when_unlocked(lambda: self._connection.execute("PRAGMA journal_mode = WAL"), _BUSY_SECONDS)

    def _transaction(self, begin: str, work: Callable[..., _T], *arguments: object) -> _T:
        connection = self._connection
        with self._in_use:
            connection.execute(begin)
            try:
                value = work(*arguments)
                connection.execute("COMMIT")
                return value
            finally:
                if connection.in_transaction:
                    connection.execute("ROLLBACK")

    def read(self, queries: Sequence[Query]) -> tuple[float, list[list[Row]]]:
        return self._transaction("BEGIN", self._select, queries)

    def _select(self, queries: Sequence[Query]) -> tuple[float, list[list[Row]]]:
        execute = self._connection.execute
        return self._clock(), [execute(*query).fetchall() for query in queries]

    def scan(self, query: Query, take: Take) -> None:
        with contextlib.ExitStack() as stack:
            connection = self._connection
            if self._path is not None:
                address = f"{self._path.absolute().as_uri()}?mode=rw"
                connection = sqlite3.connect(address, timeout=_BUSY_SECONDS, uri=True)
                stack.callback(connection.close)
            cursor = connection.execute(*query)
            while found := cursor.fetchmany(ROWS_PER_SCAN):
                take(found)

    def write(self, changes: Sequence[Change]) -> list[int]:
        refused: list[int] = []
        while True:
            try:
                self._transaction("BEGIN IMMEDIATE", self._apply, changes, refused)
            except _GuardFailed:
                if len(refused) < len(changes):
                    continue
            return refused

    def _apply(self, changes: Sequence[Change], refused: list[int]) -> None:
        """A savepoint copies each page that changes, so they are used only once a guard fails."""
        cursor, now, is_careful = self._connection.cursor(), self._clock(), bool(refused)
        for index, change in enumerate(changes):
            if not is_careful:
                if not _applied(cursor, change, now):
                    refused.append(index)
                    raise _GuardFailed
            elif index not in refused:
                cursor.execute("SAVEPOINT change")
                if not _applied(cursor, change, now):
                    cursor.execute("ROLLBACK TO change")
                    refused.append(index)
                cursor.execute("RELEASE change")

    def scrub(self) -> None:
        """Deleted rows are overwritten in the file, but their pages may still be in the journal."""
        with self._in_use:
            self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def hang_up(self, after: float) -> None:
        """Nothing to do: each call waits for a lock only so long, and then ends by itself."""

    def explain(self, error: Exception) -> StoreError:
        match _primary_code(error):
            case sqlite3.SQLITE_CORRUPT:
                return self._corrupt()
            case sqlite3.SQLITE_NOTADB:
                return StoreError(
                    "store_invalid", f"{self._name} is not a SQLite database: choose another path"
                )
            case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED:
                cause = "is locked by another program: end that program's transaction"
            case sqlite3.SQLITE_FULL:
                cause = f"cannot grow because the disk is full: {_MAKE_ROOM}"
            case sqlite3.SQLITE_IOERR:
                cause = f"met a disk I/O error: check the disk and its quota. If full, {_MAKE_ROOM}"
            case _:
                detail = error.strerror if isinstance(error, OSError) else error
                cause = f"cannot be used ({detail}): check that its folder exists and is writable"
        return StoreError("store_unavailable", f"{self._name} {cause}", retryable=True)

    def _corrupt(self) -> StoreError:
        return StoreError("store_corrupt", f"{self._name} is corrupt: restore it from a backup")

    def close(self) -> None:
        self._connection.close()


def _applied(cursor: sqlite3.Cursor, change: Change, now: float) -> bool:
    for step in sorted(change.steps, key=lock_order):
        statement, values = step.statement, step.values
        values["now"] = now
        sql, in_order = _BY_POSITION[statement.number]
        cursor.execute(sql, in_order(values))
        if statement.guard and cursor.rowcount <= 0 and not cursor.fetchall():
            return False
    return True


def _primary_code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _when_unlocked(action: Callable[[], object], seconds: float) -> None:
    give_up = time.monotonic() + seconds
    while True:
        try:
            action()
            return
        except sqlite3.OperationalError as error:
            if _primary_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                raise
            time.sleep(0.01)
