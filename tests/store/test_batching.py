import threading

import trio
import trio.testing

import spectre
from spectre._store import leases, statements
from spectre._store.database import Change
from spectre._store.records import Lease


async def test_waiting_writes_share_a_commit_and_waiting_reads_a_round_trip(store_url, monkeypatch):
    entered, leave, batches = threading.Event(), threading.Event(), []
    limits = spectre.Limits(max_store_connections=1)
    async with spectre.open_runtime(store=store_url, limits=limits) as runtime:
        store = runtime._engine.store
        read, write = store._database.read, store._database.write

        def slow_write(changes):
            batches.append(("write", len(changes)))
            entered.set()
            leave.wait()
            return write(changes)

        def counted_read(queries):
            if ours := sum("WHERE owner = ?" in query.sql for query in queries):
                batches.append(("read", ours))
            return read(queries)

        monkeypatch.setattr(store._database, "write", slow_write)
        monkeypatch.setattr(store._database, "read", counted_read)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(store.write, leases.extend, Lease("first", 1))
            await trio.to_thread.run_sync(entered.wait)
            for name in "abc":
                nursery.start_soon(store.write, leases.extend, Lease(name, 1))
                nursery.start_soon(store.read, leases.fences, name)
                await trio.testing.wait_all_tasks_blocked()
            leave.set()
    assert batches == [("write", 1), ("read", 3), ("write", 3)]


async def test_a_failed_guard_undoes_its_own_change_and_no_other(store_url):
    changes = [Change() for _ in range(3)]
    for name, change in zip("abc", changes, strict=True):
        change.add(statements.EXTEND_LEASE, name, owner=name, seconds=1)
    changes[1].add(statements.LINK_EXISTS, "", link="none such")
    async with spectre.open_runtime(store=store_url) as runtime:
        store = runtime._engine.store
        assert await store.commit(changes) == [True, False, True]
        found = await store.read(lambda tx: tx.all("SELECT id FROM leases ORDER BY id"))
    assert found == [("a",), ("c",)]
