"""Several Runtimes on one durable store, on a mock clock, with faults to inject."""

import contextlib
import time
from pathlib import Path

import trio

import spectre
from spectre._store.database import Query
from spectre._store.postgres import PostgreSQL
from spectre._store.sqlite import SQLite
from spectre._store.store import Store
from tests.support.fake import Lab

MIDNIGHT = 1_798_761_600  # the start of a UTC day, month and year


def new_database(clock):
    """A test that is run on PostgreSQL gets this replaced."""
    return SQLite(None, clock)


def database_at(store, clock=time.time):
    return PostgreSQL(store, 1, clock) if "://" in store else SQLite(Path(store), clock)


class Link:
    """One Runtime's connection. `down` fails every call; `lose_replies`, only a write's reply.

    `after_write` is called after each commit.
    """

    durable = True
    connections = 1

    def __init__(self, database):
        self._database = database
        self.errors = (*database.errors, ConnectionError)
        self.explain, self.scan = database.explain, database.scan
        self.down = False
        self.lose_replies = 0
        self.after_write = lambda: None

    def open(self, hear):
        pass

    def close(self):
        pass

    def read(self, queries):
        if self.down:
            raise ConnectionError(None, "down")
        return self._database.read(queries)

    def write(self, changes):
        if self.down:
            raise ConnectionError(None, "down")
        refused = self._database.write(changes)
        if len(refused) < len(changes):
            self.after_write()
            if self.lose_replies:
                self.lose_replies -= 1
                raise ConnectionError(None, "the reply was lost")
        return refused


class Worker(Lab):
    __slots__ = ("closed", "link", "stop")

    async def close(self):
        self.stop.set()
        await self.closed.wait()

    async def crash(self):
        """Nothing that it does from here on reaches the store."""
        self.link.down = True
        await self.close()


class Cluster:
    def __init__(self, nursery, fake, database, options):
        self.fake = fake
        self.workers = []
        self.database = database
        self._nursery = nursery
        self._options = options

    async def worker(self, **options):
        worker = await self._nursery.start(self._serve, {**self._options, **options})
        self.workers.append(worker)
        return worker

    async def _serve(self, options, task_status):
        link = Link(self.database)
        options = {"providers": [self.fake.provider], **options}
        async with spectre.open_runtime(
            store=Store(link, timeout=60, inline=True), **options
        ) as runtime:
            worker = Worker(runtime, self.fake)
            worker.link, worker.stop, worker.closed = link, trio.Event(), trio.Event()
            task_status.started(worker)
            await worker.stop.wait()
        worker.closed.set()

    def query(self, sql, *parameters):
        return self.database.read([Query(sql, parameters)])[1][0]

    def tamper(self, sql, *parameters):
        """Change the store as no Runtime would."""
        if isinstance(self.database, SQLite):
            self.database._connection.execute(sql, parameters)
            return
        with self.database._borrowed() as connection, connection.transaction():
            connection.execute("SET LOCAL search_path = spectre")
            connection.execute(sql.replace("?", "%s"), parameters)


@contextlib.asynccontextmanager
async def open_cluster(fake, *, store=None, **options):
    def clock():
        return MIDNIGHT + trio.current_time()

    database = database_at(store, clock) if store else new_database(clock)
    async with trio.open_nursery() as nursery:
        cluster = Cluster(nursery, fake, database, options)
        cluster.database.open()
        try:
            yield cluster
            for worker in cluster.workers:
                await worker.close()
        finally:
            cluster.database.close()
    assert [worker.slots for worker in cluster.workers] == [0] * len(cluster.workers)
    assert fake.connections == 0
