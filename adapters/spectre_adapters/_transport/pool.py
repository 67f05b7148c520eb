"""The open connections of one transport. Every operation takes amortized constant time."""

from collections import OrderedDict, deque

import trio

from spectre_adapters._transport.connection import Connection

Origin = tuple[str, bytes, int]

MAX_IDLE = 256
# Many servers hang up after five idle seconds. A request that is sent just then cannot be retried,
# because nothing shows that it was not read. So we close idle connections sooner.
IDLE_SECONDS = 4.0


class Pool:
    """Has no task of its own: expired connections are closed when it is next used."""

    def __init__(self) -> None:
        self._active: set[Connection] = set()
        self._by_origin: dict[Origin, deque[Connection]] = {}
        self._by_age: OrderedDict[Connection, tuple[Origin, float]] = OrderedDict()

    def add(self, connection: Connection) -> None:
        self._active.add(connection)

    def take(self, origin: Origin) -> Connection | None:
        """The most recently used connection to `origin` that is still sound."""
        self._trim()
        while idle := self._by_origin.get(origin):
            connection = idle.pop()
            self._forget(connection)
            if connection.is_quiet():
                self.add(connection)
                return connection
            connection.close()
        return None

    def keep(self, origin: Origin, connection: Connection) -> None:
        if connection in self._active:
            self._active.remove(connection)
            self._by_origin.setdefault(origin, deque()).append(connection)
            self._by_age[connection] = origin, trio.current_time() + IDLE_SECONDS
            self._trim()

    def discard(self, connection: Connection) -> None:
        self._active.discard(connection)
        connection.close()

    def close(self) -> None:
        for connection in (*self._active, *self._by_age):
            connection.close()
        self._active.clear()
        self._by_origin.clear()
        self._by_age.clear()

    def _trim(self) -> None:
        now = trio.current_time()
        while self._by_age:
            connection, (origin, expiry) = next(iter(self._by_age.items()))
            if expiry > now and len(self._by_age) <= MAX_IDLE:
                return
            self._by_origin[origin].popleft()
            self._forget(connection)
            connection.close()

    def _forget(self, connection: Connection) -> None:
        origin, _ = self._by_age.pop(connection)
        if not self._by_origin[origin]:
            del self._by_origin[origin]
