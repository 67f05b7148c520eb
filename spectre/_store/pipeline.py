"""A PostgreSQL transaction whose writes wait for the next read, and share its round trip.

This drives libpq's pipeline through `psycopg.pq`, because psycopg's own sends each statement by
itself, and every node waits while one of them writes.
"""

import functools
import hashlib
import itertools
import re
import selectors
from collections.abc import Iterable, Sequence

import psycopg
from psycopg import errors, pq
from psycopg.adapt import Transformer

from spectre._store.database import Row

_SILENCE = 45.0  # longer than `statement_timeout`, so the server is gone and not slow
_MOST_PREPARED_PARAMETERS = 24  # which bounds the variants of a statement with a list in it
_Dumped = tuple[bytes | None, pq.Format]
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


@functools.lru_cache(maxsize=256)
def _numbered(sql: str) -> tuple[bytes, bytes]:
    """A name for a statement, and its text with PostgreSQL's placeholders."""
    numbers = itertools.count(1)
    text = re.sub(r"\?", lambda _: f"${next(numbers)}", sql).encode()
    return hashlib.sha256(text).hexdigest()[:32].encode(), text


def _dumped(value: object) -> _Dumped:
    """The server infers each type. Text goes as binary, where a NUL is an error and not an end."""
    if isinstance(value, str):
        return value.encode(), pq.Format.BINARY
    if value is None or isinstance(value, bytes):
        return value, pq.Format.BINARY
    if isinstance(value, float):
        return float.__repr__(value).encode(), pq.Format.TEXT
    if isinstance(value, int):
        return b"%d" % value, pq.Format.TEXT
    raise TypeError(f"a {type(value).__name__} is not a parameter")


class Pipeline:
    """`prepared` holds the statements that the session knows, or is `None` if it may keep none."""

    def __init__(self, connection: psycopg.Connection[Row], prepared: set[str] | None) -> None:
        self._prepared = prepared
        self.now = 0.0
        self.notices: set[str] = set()
        self._libpq = connection.pgconn
        self._values = Transformer(connection)
        self._waiting: list[tuple[str, list[_Dumped]]] = []

    def run(self, sql: str, *parameters: object) -> None:
        # Dumped now, so that a bad value fails the operation that gave it.
        self._waiting.append((sql, [*map(_dumped, parameters)]))

    def many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        for row in rows:
            self.run(sql, *row)

    def one(self, sql: str, *parameters: object) -> Row | None:
        rows = self.all(sql, *parameters)
        return rows[0] if rows else None

    def all(self, sql: str, *parameters: object) -> list[Row]:
        self.run(sql, *parameters)
        result = self.flush()
        self._values.set_pgresult(result)
        return self._values.load_rows(0, result.ntuples, tuple)

    def notify(self, uid: str) -> None:
        self.notices.add(uid)

    def flush(self) -> pq.abc.PGresult:
        """Returns the last statement's result, or raises the first error."""
        waiting, self._waiting = self._waiting, []
        libpq = self._libpq
        try:
            libpq.enter_pipeline_mode()
            preparing = [new for statement in waiting for new in self._send(*statement)]
            libpq.pipeline_sync()
            results = self._results()
            libpq.exit_pipeline_mode()
        except BaseException:
            libpq.finish()  # Nobody knows what it has half said or half heard.
            raise
        failures = [one for one in results if one.status == pq.ExecStatus.FATAL_ERROR]
        if not failures:
            return results[-1]
        for sql, result in zip(preparing, results, strict=False):
            if sql and self._prepared and result.status != pq.ExecStatus.COMMAND_OK:
                self._prepared.discard(sql)
        raise errors.error_from_result(failures[0])

    def _send(self, sql: str, pairs: Sequence[_Dumped]) -> list[str | None]:
        """Returns an entry for each result to come: the statement, if it is that of preparing."""
        values, formats = [value for value, _ in pairs], [form for _, form in pairs]
        name, text = _numbered(sql)
        if self._prepared is None or len(pairs) > _MOST_PREPARED_PARAMETERS:
            self._libpq.send_query_params(text, values, None, formats)
            return [None]
        if is_new := sql not in self._prepared:
            self._libpq.send_prepare(name, text)
            self._prepared.add(sql)
        self._libpq.send_query_prepared(name, values, formats)
        return [sql, None] if is_new else [None]

    def _results(self) -> list[pq.abc.PGresult]:
        libpq, results = self._libpq, []
        while True:
            while (unsent := libpq.flush()) or libpq.is_busy():
                with _Selector() as selector:
                    events = selectors.EVENT_READ | (selectors.EVENT_WRITE if unsent else 0)
                    selector.register(libpq.socket, events)
                    if not selector.select(_SILENCE):
                        raise psycopg.OperationalError("the server went silent")
                libpq.consume_input()
            if (result := libpq.get_result()) is not None:
                if result.status == pq.ExecStatus.PIPELINE_SYNC:
                    break
                results.append(result)
            elif libpq.status == pq.ConnStatus.BAD:
                raise psycopg.OperationalError("the connection was lost")
        # A pooler can pass on another client's notices, which libpq would hoard.
        while libpq.notifies():
            pass
        return results
