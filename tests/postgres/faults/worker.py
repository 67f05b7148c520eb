"""A worker process: `python -m tests.postgres.faults.worker STORE PROVIDER_URL`.

It prints its port and its lease's name. Each connection brings one order as a line of JSON, and
gets lines of JSON back. It stays until its input closes.
"""

import contextlib
import json
import logging
import sys

import trio

import spectre

LIMITS = spectre.Limits(lease=1.5, checkpoint_interval=0.1)
CAP = 40
# A thousandth of a dollar for each token of output.
MODELS = [spectre.Model("m", prices=spectre.Prices(input=0, output=1_000))]


async def obey(runtime, order, say):
    user = runtime.instance(order["key"])
    run = user.run(order["run"])
    match order["verb"]:
        case "start":
            await user.start(run.id, model=order["model"], run_id=run.id, max_output_tokens=CAP)
        case "cancel":
            await run.cancel()
        case "steer":
            await run.steer("Again")
        case "follow":
            async with run.follow(order["after"]) as events:
                async for event in events:
                    text = event.text if event.kind == "delta" else ""
                    await say(kind=event.kind, epoch=event.epoch, text=text, cursor=event.cursor)


async def main(store, url):
    common = {"base_url": url, "models": MODELS}
    providers = [
        spectre.Provider("resumable", api="openai-responses", background=True, **common),
        spectre.Provider("plain", api="openai-chat", **common),
    ]

    async def answer(stream):
        async def say(**fields):
            await stream.send_all(json.dumps(fields).encode() + b"\n")

        with contextlib.suppress(trio.BrokenResourceError):
            order = json.loads(b"".join([data async for data in stream]))
            try:
                await obey(runtime, order, say)
            except spectre.SpectreError as error:
                await say(verdict=error.code)
            else:
                await say(verdict="done")

    async with (
        spectre.open_runtime(providers=providers, store=store, limits=LIMITS) as runtime,
        trio.open_nursery() as nursery,
    ):
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        nursery.start_soon(trio.serve_listeners, answer, [listener])
        print(listener.socket.getsockname()[1], runtime._engine.keeper.lease.owner, flush=True)
        await trio.to_thread.run_sync(sys.stdin.read)
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    logging.basicConfig(level=logging.ERROR)
    trio.run(main, *sys.argv[1:])
