"""PostgreSQL, as the same one-writer store that SQLite is.

Writers take turns at one advisory lock, which is what makes their transactions serializable.
Behind a transaction pooler nothing is kept in a session. Importing this imports psycopg.
"""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from spectre._store import schema
from spectre._store.database import Hear, Row, StoreError
from spectre._store.pipeline import Pipeline
from spectre._values.errors import SpectreError

_LOCK = (0x53504543, 1)  # "SPEC"
_CHANNEL = "spectre"
_UIDS_PER_NOTICE = 200  # a payload holds 8,000 bytes
_LISTEN_PAUSE = 0.25
_RECONNECT_PAUSE = 1.0
_PORTS = re.compile(r"[0-9]{0,5}(,[0-9]{0,5})*")
# So that a host that has vanished is an error within seconds. The URL may set others.
_DEFAULTS = {
    "application_name": "spectre",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
}
# Plans are kept, and one made while a table was empty must still use its index. An intent
# to dispatch must be on disk before the request leaves, whatever the database's default is.
_SETTINGS = """SELECT set_config('search_path', 'spectre', true),
    set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true),
    set_config('lock_timeout', '2s', true), set_config('statement_timeout', '30s', true),
    set_config('idle_in_transaction_session_timeout', '10s', true),
    CASE current_setting('synchronous_commit')
        WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"""
_NOW = "SELECT extract(epoch FROM clock_timestamp())::float8"
# Quicker than the idle timeout above, which also does not run in the middle of a pipeline.
_END_FROZEN_WRITER = """SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity
    USING (pid) WHERE locktype = 'advisory' AND classid::int8 = %s AND objid::int8 = %s AND granted
    AND datname = current_database() AND wait_event_type = 'Client'
    AND query_start < clock_timestamp() - interval '1.5 seconds'"""


class PostgreSQL:
    """One connection for transactions, and one that listens. `clock` replaces the database's."""

    durable = True
    errors: tuple[type[Exception], ...] = (psycopg.Error,)

    def __init__(self, url: str, clock: Callable[[], float] | None = None) -> None:
        self._options = {**_DEFAULTS, **_parse(url), "client_encoding": "utf8"}
        self._name = f'the PostgreSQL store "{self._options.get("dbname", "")}"'
        self._clock = clock
        self._connection: psycopg.Connection[Row] | None = None
        self._prepared: set[str] | None = None
        self._closed = threading.Event()

    def _connect(self) -> psycopg.Connection[Row]:
        try:
            return psycopg.connect(autocommit=True, prepare_threshold=None, **self._options)
        except UnicodeError:
            raise psycopg.OperationalError("its host is not a valid name") from None
        except OSError as error:
            raise psycopg.OperationalError(str(error.strerror)) from None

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
        # Through a pooler, LISTEN would stay behind on a connection that others are then lent.
        if hear is not None and self._prepared is not None:
            name = "spectre-listener"
            threading.Thread(target=self._listen, args=[hear], name=name, daemon=True).start()

    def _version(self, tx: Pipeline) -> int:
        found = tx.all("SELECT tablename FROM pg_catalog.pg_tables WHERE schemaname = 'spectre'")
        return schema.version(tx, [name for (name,) in found], f'schema "spectre" of {self._name}')

    def _migrate(self, tx: Pipeline) -> None:
        if (current := self._version(tx)) == 0:
            # Even IF NOT EXISTS takes a privilege that the owner of a ready schema may lack.
            if not tx.one("SELECT 1 FROM pg_catalog.pg_namespace WHERE nspname = 'spectre'"):
                tx.run("CREATE SCHEMA spectre")
            tx.run("CREATE DOMAIN spectre.blob AS bytea")
        schema.migrate(tx, current)

    @contextlib.contextmanager
    def transaction(self, *, writing: bool) -> Iterator[Pipeline]:
        try:
            tx = self._begin(writing=writing)
            yield tx
            uids = sorted(tx.notices)
            for start in range(0, len(uids), _UIDS_PER_NOTICE):
                payload = " ".join(uids[start : start + _UIDS_PER_NOTICE])
                tx.run("SELECT pg_notify(?, ?)", _CHANNEL, payload)
            tx.run("COMMIT")
            tx.flush()
        except errors.ReadOnlySqlTransaction:
            self._disconnect()  # After a failover, the same URL may lead to the new primary.
            raise
        except BaseException:
            self._roll_back()
            raise

    def _begin(self, *, writing: bool) -> Pipeline:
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

    def _try_to_begin(self, *, writing: bool) -> Pipeline:
        tx = Pipeline(self._connected(), self._prepared)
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
            self._connection = connection = self._connect()
            # Behind a pooler, the process that answers is not the one that the handshake named.
            answering = connection.execute("SELECT pg_backend_pid()").fetchone()
            self._prepared = set() if answering == (connection.info.backend_pid,) else None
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
        elif isinstance(error, errors.InsufficientPrivilege | errors.UndefinedTable):
            # A schema that a role may not use is, to that role, not there.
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
    if not ("\0" in url or (at and ("/" in user or "@" in rest))):
        with contextlib.suppress(psycopg.Error, UnicodeError):
            options = conninfo_to_dict(url)
            shown = " ".join(str(value) for name, value in options.items() if name != "password")
            if _PORTS.fullmatch(str(options.get("port", ""))) and "password=" not in shown.lower():
                return options
    raise SpectreError(
        "invalid_request",
        "the store's URL cannot be read: write postgresql://user:password@host:port/database, "
        "with known parameters, and percent-encode any @, / or % in a value",
    )
