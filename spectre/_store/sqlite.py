"""SQLite, in a file or in memory."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from spectre._store import schema
from spectre._store.database import Hear, Row, StoreError

_BUSY_SECONDS = 5.0
# Checking every page takes about a second per gigabyte. Past this, damage shows when it is read.
_CHECK_UP_TO_BYTES = 32_000_000


def create_private(path: Path) -> None:
    """The file will hold prompts. SQLite gives its side files the same mode."""
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


class _Tx:
    def __init__(self, connection: sqlite3.Connection, now: float) -> None:
        self._connection = connection
        self.now = now

    def run(self, sql: str, *parameters: object) -> None:
        self._connection.execute(sql, parameters)

    def many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        self._connection.executemany(sql, rows)

    def one(self, sql: str, *parameters: object) -> Row | None:
        rows = self.all(sql, *parameters)
        return rows[0] if rows else None

    def all(self, sql: str, *parameters: object) -> list[Row]:
        return self._connection.execute(sql, parameters).fetchall()

    def notify(self, uid: str) -> None:
        """Other processes poll."""


class SQLite:
    errors: tuple[type[Exception], ...] = (sqlite3.Error, OSError)
    _connection: sqlite3.Connection

    def __init__(self, path: Path | None, clock: Callable[[], float] = time.time) -> None:
        self.durable = path is not None
        self._path = path
        self._name = f'the store "{path}"' if path else "the memory store"
        self._clock = clock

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
        with self.transaction(writing=False) as tx:
            current = self._version(tx)
            self._check(tx)
        if self.durable:
            self._use_wal()
            self._connection.execute("PRAGMA synchronous = FULL")
            self._connection.execute("PRAGMA secure_delete = ON")
        if current < schema.VERSION:
            with self.transaction(writing=True) as tx:
                schema.migrate(tx, self._version(tx))

    def _version(self, tx: _Tx) -> int:
        tables = [name for (name,) in tx.all("SELECT name FROM sqlite_master")]
        return schema.version(tx, tables, self._name)

    def _check(self, tx: _Tx) -> None:
        small = self._path is not None and self._path.stat().st_size <= _CHECK_UP_TO_BYTES
        if small and tx.one("PRAGMA quick_check(1)") != ("ok",):
            raise self._corrupt()

    def _use_wal(self) -> None:
        # Changing the journal mode can fail at once, without the wait that other locks get.
        give_up = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                self._connection.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if _primary_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                    raise
                time.sleep(0.01)

    @contextlib.contextmanager
    def transaction(self, *, writing: bool) -> Iterator[_Tx]:
        connection = self._connection
        connection.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
        try:
            yield _Tx(connection, self._clock())
            connection.execute("COMMIT")
        finally:
            if connection.in_transaction:
                connection.execute("ROLLBACK")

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
                cause = "cannot grow because the disk is full: free some space"
            case sqlite3.SQLITE_IOERR:
                cause = "met a disk I/O error: check the disk, its free space and any quota"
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
