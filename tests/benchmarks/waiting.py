"""What Runs that wait for approval cost an idle Runtime, in a process of its own.

`python -m tests.benchmarks.waiting '[STORE, RUNS]'` leaves that many waiting in a SQLite store.
With `'[STORE, null]'` it opens the store, stays idle, and prints its figures as JSON.
"""

import json
import sys
import time

import trio

import spectre
from tests.benchmarks.measure import resident
from tests.support.fake import MODEL, Fake, asks, usage

_AT_ONCE = 100
_WARM_UP, _WINDOW = 3, 30


@spectre.tool(approval=True)
def refund() -> None:
    raise AssertionError("nobody approved this")


def _open(store):
    provider = Fake([usage(5, 2), asks("refund")]).provider
    return spectre.open_runtime(providers=[provider], store=store, tools=[refund])


async def fill(store, runs):
    async with _open(store) as runtime:
        for number in range(0, runs, _AT_ONCE):
            async with trio.open_nursery() as nursery:
                for one in range(number, min(number + _AT_ONCE, runs)):
                    nursery.start_soon(_start, runtime.instance(f"user-{one}"))
        assert await runtime.drain(60)


async def _start(user):
    run = await user.start("Refund me", model=MODEL, tools=[refund])
    async with run.follow() as events:
        async for event in events:
            if event.kind == "approval_needed":
                return


async def idle(store):
    async with _open(store) as runtime:
        await trio.sleep(_WARM_UP)
        began = time.process_time()
        await trio.sleep(_WINDOW)
        figures = {"cpu": (time.process_time() - began) / _WINDOW, "bytes": resident()}
        return figures | {"runs": len(await runtime.runs(state="waiting", limit=1_000_000))}


if __name__ == "__main__":
    store, runs = json.loads(sys.argv[1])
    print(json.dumps(trio.run(idle, store) if runs is None else trio.run(fill, store, runs)))
