"""PostgreSQL, where each batch of reads or of writes is one message and one reply.

So the server never waits for a Runtime while it holds a lock, and a Runtime that is stopped or busy
holds nobody up. Only a migration and a report have transactions of several round trips. Nothing
relies on a session, so a transaction pooler works. Importing this imports psycopg.
"""

import contextlib
import logging
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import psycopg
import psycopg_pool
from psycopg import errors
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict

from spectre._errors.error import SpectreError
from spectre._store import procedure, schema
from spectre._store.database import ROWS_PER_SCAN, Change, Hear, Query, Row, StoreError, Take
from spectre._store.notices import Notices

_Connection = psycopg.Connection[Row]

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
_POOL = "spectre"
_POOL_PAUSE = 0.1
# SQL_ASCII keeps whatever bytes it is sent, and a pooler may not report an encoding.
_ENCODINGS = ("UTF8", "SQL_ASCII", None)
# Every read has an index that gives its order. A table that has just grown, such as the queue,
# looks small to the planner, which would otherwise read all of it and sort that.
_BEGIN_READING = b"""SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY;
    SELECT extract(epoch FROM clock_timestamp())::float8,
    set_config('search_path', 'spectre', true), set_config('jit', 'off', true),
    set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
    set_config('enable_sort', 'off', true), set_config('statement_timeout', '30s', true)"""
_BEGIN_SCANNING = """SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY;
    SET LOCAL search_path = spectre; SET LOCAL jit = off; SET LOCAL cursor_tuple_fraction = 1;
    SET LOCAL statement_timeout = '10min';
    SET LOCAL idle_in_transaction_session_timeout = '10min'"""
# Workers of version 1 take this lock for every write, so a migration also waits for theirs.
_BEGIN_MIGRATING = f"""SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET LOCAL search_path = spectre; SET LOCAL statement_timeout = 0;
    SET LOCAL lock_timeout = '{schema.MIGRATION_SECONDS}s';
    SET LOCAL idle_in_transaction_session_timeout = '60s';
    SELECT pg_advisory_xact_lock({0x53504543}, 1); SET LOCAL lock_timeout = '3s'"""
_MIGRATION_TRIES = 3

# The pool warns of each try to connect that fails. Spectre reports an outage in its own words.
logging.getLogger("psycopg.pool").addFilter(lambda record: _POOL not in (record.args or ()))


class _Script:
    def __init__(self, connection: _Connection) -> None:
        self._cursor = connection.cursor()

    def run(self, sql: str, *parameters: object) -> list[Row]:
        self._cursor.execute(sql.replace("?", "%s").encode(), parameters or None)
        return self._cursor.fetchall() if self._cursor.description else []

    def many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        self._cursor.executemany(sql.replace("?", "%s").encode(), rows)


class PostgreSQL:
    """Owns a pool of up to `connections`, and the `Notices`. `clock` replaces the database's."""

    durable = True
    errors: tuple[type[Exception], ...] = (psycopg.Error,)

    def __init__(
        self,
        url: str,
        connections: int,
        clock: Callable[[], float] | None = None,
        *,
        may: schema.May = schema.May.MIGRATE,
    ):
        self._may = may
        self.connections = connections
        self._options = {**_DEFAULTS, **_parse(url), "client_encoding": "utf8"}
        self._name = f'the PostgreSQL store "{self._options.get("dbname", "")}"'
        self._clock = clock
        self._notices: Notices | None = None
        self._refusal: psycopg.Error | None = None  # of the last try to connect that failed
        self._lent: dict[_Connection, float] = {}
        self._lending = threading.Lock()
        connect = self._connect

        class Pooled(_Connection):
            @classmethod
            def connect(cls, *_args: Any, **_options: Any) -> Self:
                return connect()  # type: ignore[return-value]

        # It connects when asked to, and does not back off: Spectre's callers pace themselves.
        self._pool: psycopg_pool.ConnectionPool[_Connection] = psycopg_pool.ConnectionPool(
            connection_class=Pooled,
            name=_POOL,
            min_size=0,
            max_size=connections,
            num_workers=1,
            reconnect_timeout=0,
            open=False,
        )

    def _connect(self) -> _Connection:
        try:
            return psycopg.connect(autocommit=True, prepare_threshold=None, **self._options)
        except UnicodeError:
            refusal: psycopg.Error = psycopg.OperationalError("its host is not a valid name")
        except OSError as error:
            refusal = psycopg.OperationalError(str(error.strerror))
        except psycopg.Error as error:
            refusal = psycopg.OperationalError(self._words(error))
        self._refusal = refusal
        raise refusal

    def open(self, hear: Hear | None = None) -> None:
        with self._connect() as connection:
            if (encoding := connection.info.parameter_status("server_encoding")) not in _ENCODINGS:
                raise StoreError(
                    "store_invalid",
                    f"{self._name} has the encoding {encoding}, which cannot hold every "
                    "character: use a database that was created with ENCODING 'UTF8'",
                )
            script = _Script(connection)
            with connection.transaction():
                script.run("SET LOCAL search_path = spectre")
                current = self._version(script)
                ready = current == schema.VERSION and script.run(procedure.FIND)
            schema.check_allowed(current, self._may, self._name)
            if not ready:
                self._upgrade(connection)
            # Behind a pooler, the process that answers is not the one that the handshake named.
            direct = script.run("SELECT pg_backend_pid()") == [(connection.info.backend_pid,)]
        self._pool.open()
        if hear is not None:
            self._notices = Notices(self._borrowed)
            # Through a pooler, LISTEN would stay behind on a connection that others are then lent.
            if direct:
                self._notices.listen(self._connect, hear)

    def _version(self, script: _Script) -> int:
        found = script.run(
            "SELECT tablename FROM pg_catalog.pg_tables WHERE schemaname = 'spectre'"
        )
        tables = [name for (name,) in found]
        return schema.version(script, tables, f'schema "spectre" of {self._name}')

    def _upgrade(self, connection: _Connection) -> None:
        """A try that fails changes nothing. Old workers still read, and so can be in the way."""
        for _ in range(_MIGRATION_TRIES):
            try:
                with connection.transaction():
                    return self._migrate(_Script(connection))
            except (errors.DeadlockDetected, errors.LockNotAvailable) as error:
                cause = self._words(error)
            except psycopg.OperationalError as error:
                if not connection.broken:
                    raise
                cause = self._words(error)
                break
        raise StoreError(
            "store_unavailable",
            f"{self._name} could not be migrated, and is as it was ({cause}): stop the older "
            "workers, and any backup or open transaction that uses it, then start again",
            retryable=True,
        )

    def _migrate(self, script: _Script) -> None:
        script.run(_BEGIN_MIGRATING)
        if (current := self._version(script)) == 0:
            # Even IF NOT EXISTS takes a privilege that the owner of a ready schema may lack.
            if not script.run("SELECT 1 FROM pg_catalog.pg_namespace WHERE nspname = 'spectre'"):
                script.run("CREATE SCHEMA spectre")
            script.run("CREATE DOMAIN spectre.blob AS bytea")
        schema.migrate(script, current)
        if not script.run(procedure.FIND):
            script.run(procedure.CREATE)

    def read(self, queries: Sequence[Query]) -> tuple[float, list[list[Row]]]:
        distinct = list(dict.fromkeys(queries))
        with self._borrowed() as connection:
            # Only statements with no bound values can share a message, so psycopg quotes them.
            quote = Transformer(connection).as_literal
            message = b";".join([_BEGIN_READING, *(_filled(query, quote) for query in distinct)])
            cursor = connection.execute(message)
            results = [cursor.fetchall() for _ in iter(cursor.nextset, None)]
        found = dict(zip(distinct, results[1:], strict=True))
        now = self._clock() if self._clock else results[0][0][0]
        return now, [found[query] for query in queries]

    def scan(self, query: Query, take: Take) -> None:
        with self._connect() as connection, connection.transaction():
            connection.execute(_BEGIN_SCANNING)
            with connection.cursor("scan") as cursor:
                cursor.execute(_filled(query, Transformer(connection).as_literal))
                while found := cursor.fetchmany(ROWS_PER_SCAN):
                    take(found)

    def write(self, changes: Sequence[Change]) -> set[int]:
        steps = procedure.argument(changes)
        with self._borrowed() as connection:
            now = self._clock() if self._clock else None
            refused = set(connection.execute(procedure.CALL, (steps, now)).fetchall()[0][0])
        if self._notices is not None:
            landed = (change for index, change in enumerate(changes) if index not in refused)
            self._notices.send(notice for change in landed for notice in change.notices)
        return refused

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[_Connection]:
        connection = self._working_connection()
        self._lent[connection] = time.monotonic()
        try:
            yield connection
        except errors.ReadOnlySqlTransaction:
            self._pool.drain()  # After a failover, the same URL may lead to the new primary.
            raise
        finally:
            with self._lending:
                del self._lent[connection]
            self._pool.putconn(connection)

    def _working_connection(self) -> _Connection:
        old_refusal = self._refusal
        while True:
            try:
                connection = self._pool.getconn(_POOL_PAUSE)
            except psycopg_pool.PoolTimeout:
                if self._refusal is not old_refusal and not self._lent:
                    raise psycopg.OperationalError(str(self._refusal)) from None
                continue
            try:
                # Without a round trip, this detects a connection that the server closed while it
                # was idle. It also discards other clients' notices, which a pooler can pass on and
                # libpq would keep.
                for _ in range(2):
                    connection.pgconn.consume_input()
                while connection.pgconn.notifies():
                    pass
                return connection
            except psycopg.OperationalError:
                self._pool.putconn(connection)

    def scrub(self) -> None:
        """Nothing to do: the server's own vacuum reclaims deleted rows."""

    def hang_up(self, after: float) -> None:
        with self._lending:
            for connection, since in list(self._lent.items()):
                if time.monotonic() - since >= after:
                    with (
                        contextlib.suppress(OSError, psycopg.Error),
                        socket.socket(fileno=socket.dup(connection.fileno())) as duplicate,
                    ):
                        duplicate.shutdown(socket.SHUT_RDWR)

    def _words(self, error: Exception) -> str:
        # The server's further lines can quote a row.
        words = str(error).strip().partition("\n")[0]
        password = self._options.get("password")
        return words.replace(password, "***") if password else words

    def explain(self, error: Exception) -> StoreError:
        words = self._words(error)
        lasting = isinstance(
            error, psycopg.DataError | psycopg.IntegrityError | errors.ProgramLimitExceeded
        )
        if lasting:
            cause = (
                f"cannot keep a value ({words}): shorten the key, the run_id or the model's name"
            )
        elif isinstance(error, errors.InsufficientPrivilege | errors.UndefinedTable):
            # A schema that a role may not use is, to that role, not there.
            cause = f'refused this role ({words}): let it own a schema named "spectre"'
        else:
            cause = f"cannot be used ({words}): check the URL, and that the server is up"
        return StoreError("store_unavailable", f"{self._name} {cause}", retryable=not lasting)

    def close(self) -> None:
        if self._notices is not None:
            self._notices.close()
        self._pool.close()


def _filled(query: Query, quote: Callable[[Any], bytes]) -> bytes:
    first, *rest = query.sql.encode().split(b"?")
    pairs = zip(query.parameters, rest, strict=True)
    return first + b"".join([quote(value) + text for value, text in pairs])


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
