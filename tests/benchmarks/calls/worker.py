"""One measurement of one kind of call, in a process of its own. Prints its figures as JSON.

Its argument is JSON too: "spectre" or "sdk", a `Place`, the name of a load, and options.
"""

import array
import asyncio
import concurrent.futures
import contextlib
import json
import sys
import time

import anyio

from tests.benchmarks.calls import callers
from tests.benchmarks.calls.loads import AT_A_TIME, LOADS
from tests.benchmarks.calls.profiles import Profiles
from tests.benchmarks.clients import Place

_WARM_UP = 1_000_000  # the number of the warm-up's first call, so that none is repeated later


class WrongAnswer(Exception):
    pass


def verify(call, got, *, every_number=True):
    """To compare every number of the vectors costs as much as the call, so the timed calls are
    checked by each vector's length and its two ends."""
    expected = call.expected
    if call.how == "embed":
        if every_number:
            got = [array.array("f", vector) for vector in got]
        else:
            got, expected = (
                array.array("f", [part for one in vectors for part in (len(one), one[0], one[-1])])
                for vectors in (got, expected)
            )
    if got != expected:
        raise WrongAnswer(f"expected {expected!r:.200}, and got {got!r:.200}")


async def _make_calls(caller, calls, threads, **checks):
    async def work(share):
        for call in share:
            verify(call, await getattr(caller, call.how)(call), **checks)

    def work_in_a_thread(share):
        with contextlib.suppress(StopIteration):
            work(share).send(None)
            raise AssertionError("a blocking client waited for an event loop")

    shares = [calls[place::AT_A_TIME] for place in range(AT_A_TIME)]
    if threads:
        list(threads.map(work_in_a_thread, shares))
        return
    async with anyio.create_task_group() as tasks:
        for share in shares:
            tasks.start_soon(work, share)


def _in_own_format(call):
    """Anthropic's SDK takes a picture as a block of its own kind."""
    if call.how != "generate" or isinstance(parts := call.prompt[0]["content"], str):
        return call
    data = parts[1]["image_url"]["url"].partition(",")[2]
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    return call._replace(prompt=[{"role": "user", "content": [parts[0], image]}])


def url_of(place, name, size):
    return place.url(f"/calls/{name}/{'x'.join(map(str, size))}")


async def _measure(client, place, name, *, size, calls, profile=None, **how):
    def made(numbers):
        made = [LOADS[name].make(number, *size) for number in numbers]
        own_format = client == "sdk" and how["api"] == "anthropic"
        return list(map(_in_own_format, made)) if own_format else made

    profiles = profile and Profiles()
    url = url_of(place, name, size)
    with concurrent.futures.ThreadPoolExecutor(AT_A_TIME, "caller") as pool:
        threads = pool if how["face"] == "sync" else None
        async with callers.connect(url, place.folder, size, client=client, **how) as caller:
            warm_up = range(_WARM_UP, _WARM_UP + min(calls, max(calls // 8, AT_A_TIME)))
            await _make_calls(caller, made(warm_up), threads)
            timed = made(range(calls))
            if profiles:
                profiles.clear()
            began = time.process_time()
            await _make_calls(caller, timed, threads, every_number=False)
            figures = {"cpu": (time.process_time() - began) / calls}
            if profiles:
                figures["functions"] = profiles.write(profile) / calls
    return figures


def _main(client, place, name, options):
    def measure():
        return _measure(client, Place(*place), name, **options)

    if client == "spectre" and options["face"] == "trio":
        import trio

        return trio.run(measure)
    return asyncio.run(measure())


if __name__ == "__main__":
    print(json.dumps(_main(*json.loads(sys.argv[1]))))
