"""One measurement of one client, in a process of its own. Prints its figures as JSON.

Its argument is JSON too: the client's name, a `Place`, the name of a function here, and options.
"""

import asyncio
import bisect
import gc
import itertools
import json
import resource
import statistics
import sys
import time
from pathlib import Path

import anyio

from tests.benchmarks.clients import CLIENTS, Place
from tests.benchmarks.order import Order, reply

_TIME_TO_OPEN = 0.015  # for each stream of a paced load, before the first token is due


class WrongText(Exception):
    pass


def verify(texts, tokens):
    if "".join(texts) != "".join(reply(tokens)):
        raise WrongText("the client did not receive the text that was sent")


def resident():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


async def _read(ask, order):
    texts = []
    await ask(order.prompt(), texts.append)
    verify(texts, order.tokens)


async def _together(read, streams, order):
    """Paced streams are spread evenly over the interval, as unrelated ones would be."""
    start = time.monotonic() + 0.5 + streams * _TIME_TO_OPEN
    async with anyio.create_task_group() as tasks:
        for number in range(streams):
            at = start + order.interval * number / streams if order.interval else 0
            tasks.start_soon(read, order._replace(start=at))


async def cpu(ask, streams, **fields):
    """CPU seconds per token, with the requests. `peak` is the memory that the load added."""
    order, before, began = Order(**fields), resident(), time.process_time()
    await _together(lambda one: _read(ask, one), streams, order)
    spent = time.process_time() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    return {"cpu": spent / (streams * order.tokens), "peak": peak}


async def repeated_cpu(ask, repeats, **load):
    """The mean of several `cpu` figures, for a load that is too short to be steady by itself."""
    return {"cpu": statistics.mean([(await cpu(ask, **load))["cpu"] for _ in range(repeats)])}


async def lateness(ask, streams, **fields):
    """Seconds from when a token was due to be written until the caller had it, and the CPU."""
    order, records, began = Order(**fields), [], time.process_time()

    async def read(one):
        texts, times = [], []
        await ask(one.prompt(), lambda text: (texts.append(text), times.append(time.monotonic())))
        records.append((one.start, texts, times))

    await _together(read, streams, order)
    spent = time.process_time() - began
    late, ends = [], list(itertools.accumulate(map(len, reply(order.tokens))))
    for start, texts, times in records:
        verify(texts, order.tokens)
        had = list(itertools.accumulate(map(len, texts)))
        late += (
            times[bisect.bisect_left(had, end)] - start - n // order.per_write * order.interval
            for n, end in enumerate(ends)
        )
    return {"p99": statistics.quantiles(late, n=100)[-1], "cpu": spent / len(late)}


async def held_open(ask, streams):
    """Resident bytes for each stream that has had its first token and is waiting for more."""
    before, began, opening = resident(), time.process_time(), anyio.Semaphore(100)
    prompt, firsts = Order(2, 1, interval=3000).prompt(), []

    def got(text):
        firsts.append(text)
        opening.release()

    async with anyio.create_task_group() as tasks:
        for _ in range(streams):
            await opening.acquire()
            tasks.start_soon(ask, prompt, got)
        for _ in range(100):
            await opening.acquire()
        figures = {"cpu": (time.process_time() - began) / streams}
        figures["bytes"] = (resident() - before) / streams
        tasks.cancel_scope.cancel()
    if firsts != reply(2)[:1] * streams:
        raise WrongText("a stream did not receive its first token")
    return figures


async def first_token(ask, calls):
    """The median wait, on a warm connection where the client keeps one."""
    waits = []
    for _ in range(calls):
        times, began = [], time.perf_counter()
        await ask(Order(2, 1, 0.005).prompt(), lambda _, at=times: at.append(time.perf_counter()))
        waits.append(times[0] - began)
    return {"wait": statistics.median(waits)}


async def many_runs(ask, marks):
    """At each mark, resident memory, and the CPU of each short Run since the mark before."""
    figures, order = [], Order(3, 3)
    for done, mark in itertools.pairwise([0, *marks]):
        left, began = iter(range(mark - done)), time.process_time()

        async def work(_order, left=left):
            for _ in left:
                await _read(ask, order)

        await _together(work, 50, order)
        figures.append({"cpu": (time.process_time() - began) / (mark - done), "bytes": resident()})
    return figures


async def _measure(client, place, function, options):
    async with client.connect(place) as ask:
        await _together(lambda one: _read(ask, one), 4, Order(250, 50))
        return await function(ask, **options)


def _main(name, place, function, options):
    client = CLIENTS[name]
    arguments = (client, Place(*place), globals()[function], options)
    if client.loop == "trio":
        import trio

        return trio.run(_measure, *arguments)
    return asyncio.run(_measure(*arguments))


if __name__ == "__main__":
    print(json.dumps(_main(*json.loads(sys.argv[1]))))
