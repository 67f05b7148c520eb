"""PostgreSQL's NOTIFY, for hints that a Run is worth a look. They can be lost, and hold no text.

A transaction that notifies takes a lock on the whole server as it commits. So no write does it:
notices are gathered after their commits, and sent together.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

import psycopg

from spectre._store.database import Hear, Row

_Connection = psycopg.Connection[Row]

_CHANNEL = "spectre"
_PER_PAYLOAD = 200  # a payload holds 8,000 bytes
_MOST_WAITING = 65_536
_GATHER = 0.05
_LISTEN_PAUSE = 0.25
_RECONNECT_PAUSE = 1.0


class Notices:
    """Owns a thread that sends, with the notices that wait for it, and perhaps one that listens."""

    def __init__(self, borrow: Callable[[], AbstractContextManager[_Connection]]) -> None:
        self._borrow = borrow
        self._waiting: set[str] = set()
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._sender = threading.Thread(target=self._send, name="spectre-notices", daemon=True)
        self._sender.start()

    def send(self, notices: Iterable[str]) -> None:
        with self._changed:
            if len(self._waiting) < _MOST_WAITING:
                self._waiting.update(notices)
            self._changed.notify()

    def listen(self, connect: Callable[[], _Connection], hear: Hear) -> None:
        name = "spectre-listener"
        threading.Thread(target=self._listen, args=[connect, hear], name=name, daemon=True).start()

    def close(self) -> None:
        """The last notices get a moment to leave, since they tell of Runs that are handed over."""
        self._closed.set()
        self.send(())
        self._sender.join(_RECONNECT_PAUSE)

    def _send(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed.is_set())
                notices, self._waiting = sorted(self._waiting), set()
            if not notices:
                return
            starts = range(0, len(notices), _PER_PAYLOAD)
            payloads = [" ".join(notices[start : start + _PER_PAYLOAD]) for start in starts]
            with contextlib.suppress(psycopg.Error), self._borrow() as connection:
                connection.execute("SELECT pg_notify(%s, unnest(%s::text[]))", (_CHANNEL, payloads))
            self._closed.wait(_GATHER)

    def _listen(self, connect: Callable[[], _Connection], hear: Hear) -> None:
        while not self._closed.is_set():
            with contextlib.suppress(psycopg.Error), connect() as connection:
                connection.execute(f"LISTEN {_CHANNEL}")
                while not self._closed.is_set():
                    for notice in connection.notifies(timeout=_LISTEN_PAUSE):
                        hear(notice.payload.split())
            self._closed.wait(_RECONNECT_PAUSE)
