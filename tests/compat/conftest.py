"""Runs each test on every face, with the same code for the blocking client and the async one."""

import asyncio
import contextlib
import functools
import inspect

import pytest
import trio

import spectre.aio
import spectre.sync
from spectre.compat import openai_client

ASK = {"model": "test/m", "messages": [{"role": "user", "content": "Hi"}]}
FACES = {"sync": spectre.sync, "aio": spectre.aio, "trio": spectre}


async def done(call):
    return await call if inspect.isawaitable(call) else call


@contextlib.asynccontextmanager
async def entered(manager):
    async with contextlib.AsyncExitStack() as stack:
        is_async = hasattr(manager, "__aenter__")
        yield await done((stack.enter_async_context if is_async else stack.enter_context)(manager))


async def take(stream):
    """The next chunk, or `None`."""
    return await anext(stream, None) if hasattr(stream, "__anext__") else next(stream, None)


async def read(stream, into=None):
    chunks = [] if into is None else into
    while (chunk := await take(stream)) is not None:
        chunks.append(chunk)
    return chunks


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


class Bridge:
    def __init__(self, user):
        self.user = user

    def client(self, **options):
        return openai_client(self.user, **options)

    async def create(self, client=None, **parameters):
        return await done((client or self.client()).chat.completions.create(**ASK | parameters))

    async def whole(self, client=None, *, stream, **parameters):
        """The text of an answer, streamed or not."""
        reply = await self.create(client, stream=stream, **parameters)
        return text_of(await read(reply)) if stream else reply.choices[0].message.content

    async def states(self):
        return [run.state for run in await done(self.user.runs())]


def on_every_face(test, faces=FACES):
    """The test's first argument opens a Runtime on some providers, and gives a `Bridge`."""

    @pytest.mark.parametrize("face", faces)
    @functools.wraps(test)
    def run(face, **arguments):
        @contextlib.asynccontextmanager
        async def opened(*providers, **options):
            async with entered(FACES[face].open_runtime(providers=providers, **options)) as runtime:
                yield Bridge(runtime.instance("ada"))

        work = functools.partial(test, opened, **arguments)
        return trio.run(work) if face == "trio" else asyncio.run(work())

    first, *rest = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature([first.replace(name="face"), *rest])
    del run.__wrapped__
    return run


on_async_faces = functools.partial(on_every_face, faces=["aio", "trio"])
