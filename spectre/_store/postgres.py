"""PostgreSQL, as the same one-writer store that SQLite is.

Writers take turns at one advisory lock, which is what makes their transactions serializable.
Nothing is kept in a session, so a transaction pooler works. Importing this imports psycopg.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from spectre._store import schema
from spectre._store.database import Hear, Row, StoreError
from spectre._values.errors import SpectreError

_LOCK = (0x53504543, 1)  # "SPEC"
_CHANNEL = "spectre"
_UIDS_PER_NOTICE = 200  # a payload holds 8,000 bytes
_LISTEN_PAUSE = 0.25
_RECONNECT_PAUSE = 1.0
# So that a host that has vanished is an error within seconds. The URL may set others.
_DEFAULTS = {
    "application_name": "spectre",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
}
_SETTINGS = """SELECT set_config('search_path', 'spectre', true),
    set_config('lock_timeout', '2s', true), set_config('statement_timeout', '30s', true),
    set_config('idle_in_transaction_session_timeout', '10s', true)"""
_NOW = "SELECT extract(epoch FROM clock_timestamp())::float8"
# The idle timeout above does not run while a client is in the middle of a pipeline.
_END_FROZEN_WRITER = """SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity
    USING (pid) WHERE locktype = 'advisory' AND classid::int8 = %s AND objid::int8 = %s AND granted
    AND datname = current_database() AND wait_event_type = 'Client'
    AND query_start < clock_timestamp() - interval '1.5 seconds'"""


@functools.lru_cache(maxsize=256)
def _dialect(sql: str) -> bytes:
    return sql.replace("?", "%s").encode()


class _Tx:
    """Writes wait for the next read, and travel with it in one round trip."""

    def __init__(self, connection: psycopg.Connection[Row]) -> None:
        self.now = 0.0
        self.announced: set[str] = set()
        self._connection = connection
        self._waiting: list[tuple[str, list[Sequence[object]]]] = []

    def run(self, sql: str, *parameters: object) -> None:
        if self._waiting and self._waiting[-1][0] == sql:
            self._waiting[-1][1].append(parameters)
        else:
            self._waiting.append((sql, [parameters]))

    def many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        for row in rows:
            self.run(sql, *row)

    def one(self, sql: str, *parameters: object) -> Row | None:
        rows = self.all(sql, *parameters)
        return rows[0] if rows else None

    def all(self, sql: str, *parameters: object) -> list[Row]:
        self._waiting.append((sql, [parameters]))
        return self.flush().fetchall()

    def announce(self, uid: str) -> None:
        self.announced.add(uid)

    def flush(self) -> psycopg.Cursor[Row]:
        waiting, self._waiting = self._waiting, []
        connection = self._connection
        with connection.pipeline() if len(waiting) > 1 else contextlib.nullcontext():
            for sql, rows in waiting:
                cursor = connection.cursor()
                if len(rows) == 1:
                    cursor.execute(_dialect(sql), rows[0])
                else:
                    cursor.executemany(_dialect(sql), rows)
        return cursor


class PostgreSQL:
    """One connection for transactions, and one that listens. `clock` replaces the database's."""

    durable = True
    errors: tuple[type[Exception], ...] = (psycopg.Error,)

    def __init__(self, url: str, clock: Callable[[], float] | None = None) -> None:
        self._options = {**_DEFAULTS, **_parse(url), "client_encoding": "utf8"}
        self._name = f'the PostgreSQL store "{self._options.get("dbname", "")}"'
        self._clock = clock
        self._connection: psycopg.Connection[Row] | None = None
        self._closed = threading.Event()

    def _connect(self) -> psycopg.Connection[Row]:
        # A prepared statement would be kept in the session.
        return psycopg.connect(autocommit=True, prepare_threshold=None, **self._options)

    def open(self, hear: Hear | None = None) -> None:
        try:
            with self.transaction(writing=False) as tx:
                current = self._version(tx)
            if current < schema.VERSION:
                with self.transaction(writing=True) as tx:
                    self._migrate(tx)
        except BaseException:
            self.close()
            raise
        if hear is not None:
            name = "spectre-listener"
            threading.Thread(target=self._listen, args=[hear], name=name, daemon=True).start()

    def _version(self, tx: _Tx) -> int:
        found = tx.all("SELECT tablename FROM pg_catalog.pg_tables WHERE schemaname = 'spectre'")
        return schema.version(tx, [name for (name,) in found], f'schema "spectre" of {self._name}')

    def _migrate(self, tx: _Tx) -> None:
        if (current := self._version(tx)) == 0:
            # Even IF NOT EXISTS takes a privilege that the owner of a ready schema may lack.
            if not tx.one("SELECT 1 FROM pg_catalog.pg_namespace WHERE nspname = 'spectre'"):
                tx.run("CREATE SCHEMA spectre")
            tx.run("CREATE DOMAIN spectre.blob AS bytea")
        schema.migrate(tx, current)

    @contextlib.contextmanager
    def transaction(self, *, writing: bool) -> Iterator[_Tx]:
        try:
            tx = self._begin(writing=writing)
            yield tx
            uids = sorted(tx.announced)
            for start in range(0, len(uids), _UIDS_PER_NOTICE):
                payload = " ".join(uids[start : start + _UIDS_PER_NOTICE])
                tx.run("SELECT pg_notify(?, ?)", _CHANNEL, payload)
            tx.run("COMMIT")
            tx.flush()
        except BaseException:
            self._roll_back()
            raise

    def _begin(self, *, writing: bool) -> _Tx:
        """Nothing has been written yet, so a second try is safe."""
        was_connected = self._connection is not None
        try:
            return self._try_to_begin(writing=writing)
        except errors.LockNotAvailable:
            # A writer that was stopped, or whose host has vanished, would hold up every node.
            self._roll_back()
            with contextlib.suppress(errors.InsufficientPrivilege):
                self._connected().execute(_END_FROZEN_WRITER, _LOCK)
        except psycopg.OperationalError:
            if not was_connected:
                raise
            self._disconnect()
        return self._try_to_begin(writing=writing)

    def _try_to_begin(self, *, writing: bool) -> _Tx:
        tx = _Tx(self._connected())
        # A writer must see what was committed while it waited for the lock.
        level = "READ COMMITTED" if writing else "REPEATABLE READ READ ONLY"
        tx.run(f"BEGIN ISOLATION LEVEL {level}")
        tx.run(_SETTINGS)
        if writing:
            tx.run("SELECT pg_advisory_xact_lock(?::int4, ?::int4)", *_LOCK)
        ((now,),) = tx.all(_NOW)
        tx.now = self._clock() if self._clock else now
        return tx

    def _connected(self) -> psycopg.Connection[Row]:
        if self._connection is None:
            self._connection = self._connect()
            # Behind a pooler it can be sent the listener's notices, which psycopg would hoard.
            self._connection.add_notify_handler(lambda _notice: None)
        return self._connection

    def _roll_back(self) -> None:
        if self._connection is not None:
            try:
                self._connection.rollback()
            except psycopg.Error:
                self._disconnect()

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _listen(self, hear: Hear) -> None:
        while not self._closed.is_set():
            with contextlib.suppress(psycopg.Error), self._connect() as connection:
                connection.execute(f"LISTEN {_CHANNEL}")
                while not self._closed.is_set():
                    for notice in connection.notifies(timeout=_LISTEN_PAUSE):
                        hear(notice.payload.split())
            self._closed.wait(_RECONNECT_PAUSE)

    def explain(self, error: Exception) -> StoreError:
        # The server's further lines can quote a row.
        words = str(error).strip().partition("\n")[0]
        if password := self._options.get("password"):
            words = words.replace(password, "***")
        lasting = isinstance(
            error, psycopg.DataError | psycopg.IntegrityError | errors.ProgramLimitExceeded
        )
        if lasting:
            cause = (
                f"cannot keep a value ({words}): shorten the key, the run_id or the model's name"
            )
        elif isinstance(error, errors.LockNotAvailable):
            cause = "is locked by another writer: look for a long transaction, or lighten the load"
        elif isinstance(error, errors.InsufficientPrivilege):
            cause = f'refused this role ({words}): let it own a schema named "spectre"'
        else:
            cause = f"cannot be used ({words}): check the URL, and that the server is up"
        return StoreError("store_unavailable", f"{self._name} {cause}", retryable=not lasting)

    def close(self) -> None:
        self._closed.set()
        self._disconnect()


def _parse(url: str) -> dict[str, Any]:
    """libpq quotes what it cannot read, and takes part of a badly written password for the host."""
    user, at, rest = url.partition("://")[2].partition("@")
    if not (at and ("/" in user or "@" in rest)):
        with contextlib.suppress(psycopg.Error, UnicodeError):
            return conninfo_to_dict(url)
    raise SpectreError(
        "invalid_request",
        "the store's URL cannot be read: write postgresql://user:password@host:port/database, "
        "with known parameters, and percent-encode any @, / or % in a value",
    )
