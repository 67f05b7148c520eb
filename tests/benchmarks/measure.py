"""One client's round, in a process of its own. Prints its CPU seconds per token.

Arguments: the client's name, the server's port, and a scenario's `streams` and `tokens`.
"""

import asyncio
import sys
import time

from tests.benchmarks.clients import CLIENTS
from tests.benchmarks.scenarios import reply

_WARM_UP_SHARE = 10


class WrongText(Exception):
    pass


async def cpu_per_token(ask, loop, streams, tokens):
    texts = []

    async def read():
        texts.append(await ask(str(tokens)))

    start = time.process_time()
    if loop == "trio":
        import trio

        async with trio.open_nursery() as nursery:
            for _ in range(streams):
                nursery.start_soon(read)
    else:
        await asyncio.gather(*(read() for _ in range(streams)))
    spent = time.process_time() - start
    if texts != ["".join(reply(tokens))] * streams:
        raise WrongText("the client did not receive the text that was sent")
    return spent / (streams * tokens)


async def _round(client, port, streams, tokens):
    async with client.connect(port) as ask:
        await cpu_per_token(ask, client.loop, streams, max(1, tokens // _WARM_UP_SHARE))
        return await cpu_per_token(ask, client.loop, streams, tokens)


def _main(name, *numbers):
    client = CLIENTS[name]
    if client.loop == "trio":
        import trio

        return trio.run(_round, client, *map(int, numbers))
    return asyncio.run(_round(client, *map(int, numbers)))


if __name__ == "__main__":
    print(_main(*sys.argv[1:]))
