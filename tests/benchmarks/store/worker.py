"""One worker of a fleet. Each line of input names a method and its options, and gets one back."""

import asyncio
import contextlib
import json
import os
import random
import secrets
import sys
import threading
import time

from tests.benchmarks.order import Order

BRIEF = Order(tokens=250, per_write=250).prompt()  # about 1 kB
# 40 tokens a second, in four writes, for two minutes.
LONG = Order(tokens=4_800, per_write=10, interval=0.25).prompt()


@contextlib.asynccontextmanager
async def spectre_calls(store, provider, rate=None, labels=None, allowances=("key", "store")):
    """`labels` go on every Run. `allowances` may also name "labels"."""
    import spectre
    import spectre.aio

    model = spectre.Model("m", prices=spectre.Prices(input="2.50", output="10"))
    terms = {"rate": spectre.Rate(**rate)} if rate else {}
    lab = spectre.Provider("lab", api="openai-chat", base_url=provider, models=[model], **terms)
    common = {"model": "lab/m", "max_output_tokens": 5_000} | ({"labels": labels} if labels else {})
    async with spectre.aio.open_runtime(providers=[lab], store=store) as runtime:
        allowance = spectre.Allowance(cost=1_000_000, per="day")
        if "key" in allowances:
            await runtime.set_default_allowance(allowance)
        if "store" in allowances:
            await runtime.set_allowance(allowance)
        if "labels" in allowances:
            await runtime.labelled(**labels).set_allowance(allowance)

        async def call(key, prompt, verb="generate", **options):
            answer = await getattr(runtime.instance(key), verb)(prompt, **common | options)
            return answer.text if verb == "generate" else answer

        yield call


@contextlib.asynccontextmanager
async def dbos_calls(store, provider):
    """A workflow of one step, which reads the stream with aiohttp: the cheapest client there is."""
    import aiohttp
    from dbos import DBOS

    config = {"name": "bench", "system_database_url": store, "log_level": "ERROR"}
    DBOS(config={**config, "enable_otlp": False, "executor_id": secrets.token_hex(4)})

    @DBOS.step()
    async def ask(prompt):
        body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": prompt}]}
        async with session.post(f"{provider}/chat/completions", json=body) as response:
            lines = [line async for line in response.content if line.startswith(b"data: {")]
        choices = (choice for line in lines for choice in json.loads(line[6:])["choices"])
        return "".join(choice["delta"].get("content") or "" for choice in choices)

    @DBOS.workflow()
    async def workflow(key, prompt):
        return await ask(prompt)

    DBOS.launch()
    async with aiohttp.ClientSession() as session:
        yield workflow


class Worker:
    def __init__(self, call):
        self._call = call

    async def load(self, seconds, at_once=32, key=None, hogs=0):
        """Gives the seconds that each call took, of those that ended in time."""
        stop, took = time.monotonic() + seconds, []

        def hog():
            while time.monotonic() < stop:
                pass

        async def one_after_another():
            while (began := time.monotonic()) < stop:
                text = await self._call(key or secrets.token_hex(8), secrets.token_hex(500) + BRIEF)
                assert text.endswith(" End")
                took.append((time.monotonic() - began, time.monotonic() <= stop))

        for _ in range(hogs):
            threading.Thread(target=hog).start()
        cpu = time.process_time()
        await asyncio.gather(*(one_after_another() for _ in range(at_once)))
        return {
            "rate": sum(in_time for _, in_time in took) / seconds,
            "took": sorted(seconds for seconds, _ in took),
            "cpu": (time.process_time() - cpu) / len(took),
        }

    async def send_large(self, size):
        began = time.monotonic()
        await self._call(secrets.token_hex(8), BRIEF + secrets.token_hex(size // 2))
        return time.monotonic() - began

    async def start(self, count):
        for first in range(0, count, 50):
            keys = [secrets.token_hex(8) for _ in range(min(50, count - first))]
            await asyncio.gather(*(self._call(key, LONG, "start") for key in keys))

    async def offer(self, seconds, each_second, keys, journal, light_every=None):
        """Start Runs at a steady pace, for a `Quota`. Each that is acknowledged is noted at once.

        Light keys go on coming for three times as long, while the others' Runs are still queued.
        """
        import spectre

        began, draw = time.monotonic(), random.Random(1)
        terms = {"max_output_tokens": 100, "retry": spectre.Retry(interrupted=True)}

        async def start(key):
            run_id, output = secrets.token_hex(8), draw.randint(20, 100)
            prompt = f"{key} {run_id} {output} " + "and so on " * draw.randint(20, 60)
            asked = time.monotonic()
            await self._call(key, prompt, "start", run_id=run_id, **terms)
            with open(journal, "a") as file:  # noqa: ASYNC230
                print(key, run_id, asked, time.monotonic(), file=file)

        async def now_and_then():
            while time.monotonic() < began + 3 * seconds:
                await asyncio.sleep(light_every * draw.uniform(1, 1.5))
                await start(f"light-{secrets.token_hex(4)}")

        async with asyncio.TaskGroup() as group:
            if light_every:
                group.create_task(now_and_then())
            for number in range(round(seconds * each_second)):
                await asyncio.sleep(began + number / each_second - time.monotonic())
                group.create_task(start(keys[number % len(keys)]))

    async def idle(self, seconds):
        """Gives the share of a core that this process took."""
        cpu = time.process_time()
        await asyncio.sleep(seconds)
        return (time.process_time() - cpu) / seconds


async def main(system, store, provider, options):
    async with globals()[f"{system}_calls"](store, provider, **options) as call:
        print("null", flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            name, options = json.loads(line)
            print(json.dumps(await getattr(Worker(call), name)(**options)), flush=True)
        os._exit(0)


if __name__ == "__main__":
    asyncio.run(main(*json.loads(sys.argv[1])))
