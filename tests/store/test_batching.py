import threading

import trio
import trio.testing

import spectre


async def test_waiting_writes_share_a_commit_though_reads_come_between_them(store_url):
    entered, leave = threading.Event(), threading.Event()
    transactions, counts = [], []

    def block(tx):
        entered.set()
        leave.wait()

    def insert(tx, name):
        transactions.append(tx)
        tx.run("INSERT INTO owners VALUES (?, 0, 0)", name)

    async def count(asked_before):
        [(found,)] = await store.read(lambda tx: tx.all("SELECT COUNT(*) FROM owners"))
        counts.append(found >= asked_before)

    async with spectre.open_runtime(store=store_url) as runtime, trio.open_nursery() as nursery:
        store = runtime._engine.store
        nursery.start_soon(store.read, block)
        await trio.to_thread.run_sync(entered.wait)
        for number in range(1, 4):
            for call in ((store.write, insert, str(number)), (count, number)):
                nursery.start_soon(*call)
                await trio.testing.wait_all_tasks_blocked()
        leave.set()
    assert (len(transactions), len(set(transactions)), counts) == (3, 1, [True] * 3)
