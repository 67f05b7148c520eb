"""The process that gets killed: `python -m tests.crash.owner STORE PLAN URL URL`.

It begins one Run on each provider, named after it, and stays until its input closes.
"""

import sys

import trio

import spectre

NAMES = ("resumable", "plain")
PRICES = spectre.Prices(input=1_000, output=2_000)
LIMITS = spectre.Limits(lease=0.3, checkpoint_interval=0.02)
OPTIONS = {"max_output_tokens": 100, "guard": "gate", "sanitizer": spectre.Markup()}


def providers(resumable, plain):
    models = [spectre.Model("m", prices=PRICES)]
    return [
        spectre.Provider(
            "resumable", api="openai-responses", base_url=resumable, models=models, background=True
        ),
        spectre.Provider("plain", api="openai-chat", base_url=plain, models=models),
    ]


async def main(store, plan, *urls):
    async def gate(result):
        if plan == "block":
            await trio.sleep_forever()

    async with spectre.open_runtime(
        providers=providers(*urls), store=store, limits=LIMITS, guards={"gate": gate}
    ) as runtime:
        handles = []
        for name in NAMES:
            user = runtime.instance(name)
            begin = user.stream if plan == "unread" else user.start
            handles.append(await begin("Greet me", model=f"{name}/m", run_id=name, **OPTIONS))
        print("begun", flush=True)
        await trio.to_thread.run_sync(sys.stdin.read)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
