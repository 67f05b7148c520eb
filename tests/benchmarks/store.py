"""What streams and Runs cost a PostgreSQL store: `python -m tests.benchmarks.store`. Linux only."""

import collections
import contextlib
import os
import time
from pathlib import Path

import trio

import spectre
from spectre._store.pipeline import Pipeline
from spectre._store.postgres import PostgreSQL
from spectre._store.store import Store
from tests.support.fake import DONE, MODEL, STARTED, Fake, usage
from tests.support.postgres import Server, query

STREAMS, WINDOW = 1_000, 10
RUNS, AT_ONCE = 3_000, 64
PROMPT = "word " * 200
# 40 tokens a second, at four bytes each.
ENDLESS = [STARTED, *["one " * 10, 0.25] * 1_000]
BRIEF = [STARTED, "one " * 250, usage(250, 250), DONE]


class Counted(PostgreSQL):
    """Adds up what its writes do while they hold the lock."""

    def __init__(self, url):
        super().__init__(url)
        self.sums = collections.Counter()

    @contextlib.contextmanager
    def transaction(self, *, writing):
        with super().transaction(writing=writing) as tx:
            began, cpu = time.perf_counter(), time.thread_time()

            def flush():
                self.sums["round trips under the lock"] += writing
                return Pipeline.flush(tx)

            tx.flush = flush
            yield tx
        if writing:
            self.sums["commits"] += 1
            self.sums["ms holding the lock"] += (time.perf_counter() - began) * 1000
            self.sums["ms of Runtime CPU under the lock"] += (time.thread_time() - cpu) * 1000


def server_cpu(server):
    """Seconds, of the postmaster and of its children, living or not."""
    pid, ticks = server.process.pid, 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = path.read_text().rpartition(")")[2].split()
            if pid in (int(path.parent.name), int(fields[1])):
                ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


@contextlib.asynccontextmanager
async def bench(server, script):
    """Gives a Runtime, and a function that reads every meter."""
    with server.empty() as url:
        database = Counted(url)

        def meters():
            [(wal, chunks, size)] = query(
                url,
                """SELECT pg_current_wal_insert_lsn() - '0/0', count(*),
                pg_database_size(current_database()) FROM spectre.chunks""",
            )
            return {
                **database.sums,
                "ms of server CPU": server_cpu(server) * 1000,
                "checkpoints": chunks,
                "bytes of WAL": int(wal),
                "bytes of tables and indexes": size,
                "seconds": time.perf_counter(),
            }

        options = {"providers": [Fake(script).provider], "store": Store(database, timeout=60)}
        async with spectre.open_runtime(**options) as runtime:
            await runtime.set_default_allowance(spectre.Allowance(total_tokens=10**9, per="day"))
            yield runtime, meters


def report(title, before, after, units):
    print(f"\n{title}")
    for name in after.keys() - {"seconds"}:
        after[name] = (after[name] - before.get(name, 0)) / units
    for name in sorted(after.keys() - {"seconds"}):
        print(f"{after[name]:12,.3f}  {name}")
    print(f"{1000 / after['ms holding the lock']:12,.0f}  would keep the lock busy all the time")


async def live_streams(server):
    async with bench(server, ENDLESS) as (runtime, meters):
        async with trio.open_nursery() as nursery:
            for number in range(STREAMS):
                user = runtime.instance(f"user-{number}")
                nursery.start_soon(lambda user=user: user.start(PROMPT, model=MODEL))
        await trio.sleep(3)
        before = await trio.to_thread.run_sync(meters)
        await trio.sleep(WINDOW)
        after = await trio.to_thread.run_sync(meters)
    seconds = after["seconds"] - before["seconds"]
    report(f"Each of {STREAMS:,} live streams, in a second", before, after, STREAMS * seconds)


async def brief_runs(server):
    async with bench(server, BRIEF) as (runtime, meters):

        async def ask(numbers):
            for number in numbers:
                await runtime.instance(f"user-{number % 500}").generate(PROMPT, model=MODEL)

        before, numbers = meters(), iter(range(RUNS))
        async with trio.open_nursery() as nursery:
            for _ in range(AT_ONCE):
                nursery.start_soon(ask, numbers)
        after = meters()
    report(f"Each of {RUNS:,} Runs, {AT_ONCE} at a time", before, after, RUNS)
    print(f"{RUNS / (after['seconds'] - before['seconds']):12,.0f}  were made in a second")


if __name__ == "__main__":
    with Server(fsync=True) as server:
        print(query(server.url(), "SELECT version()")[0][0], f"\nload {os.getloadavg()[0]:.1f}")
        trio.run(live_streams, server)
        trio.run(brief_runs, server)
