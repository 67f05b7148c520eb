"""A worker process: `racer.py STORE URL NAME JOBS`. It starts when it is given a line."""

import json
import random
import sys

import trio

import spectre

store, url, name, count = sys.argv[1:]
prices = spectre.Prices(input=1000, output=10_000)
lab = spectre.Provider(
    "lab",
    api="openai-chat",
    base_url=url,
    headers={"x-worker": name},
    models=[spectre.Model("m", prices=prices, input_token_bound=20)],
)


async def work(runtime, numbers):
    for n in numbers:
        job = spectre.Job(task="t", model="lab/m", input=str(n), max_output_tokens=8, reuse_for=600)
        try:
            done = await runtime.run_job(job, wait=True)
            outcome = done.result.text
        except spectre.SpectreError as error:
            outcome = error.code
        print(json.dumps([n, outcome]), flush=True)


async def main():
    # Workers go in pairs that share an order, so that the very same job is contested at once.
    order = random.Random(int(name) // 2).sample(range(int(count)), int(count))
    limits = spectre.Limits(lease=2)
    async with spectre.open_runtime(providers=[lab], store=store, limits=limits) as runtime:
        print("ready", flush=True)
        await trio.to_thread.run_sync(sys.stdin.readline)
        async with trio.open_nursery() as nursery:
            numbers = iter(order)
            for _ in range(8):
                nursery.start_soon(work, runtime, numbers)
        await runtime.drain()


trio.run(main)
