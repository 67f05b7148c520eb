"""One way to write a test for all three faces: `await face(x)` awaits whatever can be awaited."""

import asyncio
import contextlib
import inspect

import anyio
import pytest
import trio

import spectre
import spectre.aio
import spectre.sync


class Face:
    def __init__(self, module):
        self.module = module

    def run(self, test):
        # The blocking face runs inside a live event loop, as it does in a notebook.
        return trio.run(test) if self.module is spectre else asyncio.run(test())

    async def __call__(self, value):
        return await value if inspect.isawaitable(value) else value

    @contextlib.asynccontextmanager
    async def block(self, manager):
        manager = await self(manager)
        if self.module is spectre.sync:
            with manager as value:
                yield value
        else:
            async with manager as value:
                yield value

    def open(self, *providers, **options):
        return self.block(self.module.open_runtime(providers=providers, **options))

    def iterate(self, items):
        return iter(items) if self.module is spectre.sync else aiter(items)

    async def next(self, iterator):
        return next(iterator, None) if self.module is spectre.sync else await anext(iterator, None)

    async def all(self, items):
        return list(items) if self.module is spectre.sync else [item async for item in items]

    async def eventually(self, holds):
        with anyio.fail_after(10):
            while not await self(holds()):  # noqa: ASYNC110
                await anyio.sleep(0.005)


@pytest.fixture(params=[spectre, spectre.aio, spectre.sync], ids=["trio", "aio", "sync"])
def face(request):
    return Face(request.param)
