"""SQLite, in a file or in memory."""

import contextlib
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path

from spectre._store import schema
from spectre._store.database import ROWS_PER_SCAN, Change, Hear, Query, Row, StoreError, Take

_BUSY_SECONDS = 5.0
_JOURNAL_BYTES = 16_000_000  # what the journal shrinks back to after a large write
# Checking every page takes about a second per gigabyte. Past this, damage shows when it is read.
_CHECK_UP_TO_BYTES = 32_000_000
# Even deleting writes to the journal first, and the file never shrinks by itself.
_MAKE_ROOM = "free some space outside the store, about 20 MB, and then prune its Runs"


def create_private(path: Path) -> None:
    """The file will hold prompts. SQLite gives its side files the same mode."""
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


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
        with self._transaction("BEGIN") as script:
            current = self._version(script)
            self._check(script)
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
        with self._transaction("BEGIN IMMEDIATE") as script:
            schema.migrate(script, self._version(script))

    def _version(self, script: _Script) -> int:
        tables = [name for (name,) in script.run("SELECT name FROM sqlite_master")]
        return schema.version(script, tables, self._name)

    def _check(self, script: _Script) -> None:
        small = self._path is not None and self._path.stat().st_size <= _CHECK_UP_TO_BYTES
        if small and script.run("PRAGMA quick_check(1)") != [("ok",)]:
            raise self._corrupt()

    def _use_wal(self) -> None:
        # Changing the journal mode can fail at once, without the wait that other locks get.
        _when_unlocked(lambda: self._connection.execute("PRAGMA journal_mode = WAL"), _BUSY_SECONDS)

    @contextlib.contextmanager
    def _transaction(self, begin: str) -> Iterator[_Script]:
        connection = self._connection
        with self._in_use:
            connection.execute(begin)
            try:
                yield _Script(connection)
                connection.execute("COMMIT")
            finally:
                if connection.in_transaction:
                    connection.execute("ROLLBACK")

    def read(self, queries: Sequence[Query]) -> tuple[float, list[list[Row]]]:
        execute = self._connection.execute
        with self._transaction("BEGIN"):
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
        execute, refused = self._connection.execute, []
        with self._transaction("BEGIN IMMEDIATE"):
            now = self._clock()
            for index, change in enumerate(changes):
                execute("SAVEPOINT change")
                if not self._apply(change, now):
                    execute("ROLLBACK TO change")
                    refused.append(index)
                execute("RELEASE change")
        return refused

    def _apply(self, change: Change, now: float) -> bool:
        for statement, _, values in sorted(change.steps, key=attrgetter("lock_order")):
            values["now"] = now
            cursor = self._connection.execute(statement.sql, values)
            if statement.guard and cursor.rowcount <= 0 and not cursor.fetchall():
                return False
        return True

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
