import subprocess
import sys

import trio

import spectre
from tests.support.chat import answer
from tests.support.server import serve

CHILD = """
import sys, spectre, trio

async def main(url, store):
    model = spectre.Model("m", prices=spectre.Prices(input=0, output=1000))
    lab = spectre.Provider("lab", api="openai-chat", base_url=url, models=[model])
    async with spectre.open_runtime(providers=[lab], store=store) as runtime:

        async def call():
            try:
                await runtime.instance("u").generate("hi", model="lab/m", max_output_tokens=100)
                print("ok")
            except spectre.SpectreError as error:
                print(error.code)

        print("ready", flush=True)
        await trio.to_thread.run_sync(sys.stdin.read)
        async with trio.open_nursery() as nursery:
            for _ in range(15):
                nursery.start_soon(call)

trio.run(main, *sys.argv[1:])
"""


async def test_thirty_calls_from_two_processes_dispatch_the_five_that_fit(store_url):
    async with (
        spectre.open_runtime(store=store_url) as runtime,
        serve(answer("a", usage=(5, 100))) as server,
    ):
        await runtime.instance("u").set_allowance(spectre.Allowance(cost="0.59"))
        command = [sys.executable, "-c", CHILD, server.url, store_url]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        children = [await trio.lowlevel.open_process(command, **pipes) for _ in range(2)]
        for child in children:
            await child.stdout.receive_some()
        for child in children:
            await child.stdin.aclose()
        said = b""
        for child in children:
            async with child.stdout:
                said += b"".join([data async for data in child.stdout])
            assert await child.wait() == 0
        spending = await runtime.instance("u").spending()
    assert sorted(said.split()) == [b"budget_exhausted"] * 25 + [b"ok"] * 5
    assert (len(server.requests), spending.spent.cost, spending.held.cost) == (5, 0.5, 0)
