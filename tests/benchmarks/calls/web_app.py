"""A Starlette application under uvicorn that streams answers, with Spectre or with the SDK.

It prints its port, then serves until killed.
"""

import asyncio
import contextlib
import json
import socket
import sys
import time

import uvicorn
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Route

from tests.benchmarks.calls import callers
from tests.benchmarks.clients import Place


@contextlib.asynccontextmanager
async def _spectre(place, store):
    from spectre.web import EventStream

    async def respond(user, prompt):
        return EventStream(await runtime.instance(user).start(prompt, model="bench/m"))

    opening = callers.open_runtime(place.url(""), place.folder, "aio", store, "openai-chat")
    async with opening as runtime:
        yield respond


@contextlib.asynccontextmanager
async def _sdk(place, _store):
    async def relay(stream):
        async with stream:
            async for chunk in stream:
                if chunk.choices and (text := chunk.choices[0].delta.content):
                    yield f"event: delta\ndata: {json.dumps({'text': text})}\n\n"

    async def respond(_user, prompt):
        stream = await sdk.chat.completions.create(
            model="m",
            messages=[{"role": "user", "content": prompt}],
            stream=True,
            stream_options={"include_usage": True},
        )
        return StreamingResponse(relay(stream), media_type="text/event-stream")

    async with callers.open_sdk(place.url(""), "aio", "openai-chat") as sdk:
        yield respond


async def _serve(client, place, store):
    async def ask(request):
        return await respond(request.path_params["user"], (await request.body()).decode())

    async def cpu(_request):
        return PlainTextResponse(str(time.process_time()))

    routes = [Route("/ask/{user}", ask, methods=["POST"]), Route("/cpu", cpu, methods=["POST"])]
    server = uvicorn.Server(uvicorn.Config(Starlette(routes=routes), log_level="warning"))
    async with {"spectre": _spectre, "sdk": _sdk}[client](Place(*place), store) as respond:
        # asyncio turns Nagle's algorithm off only for a socket that names its protocol.
        with socket.socket(proto=socket.IPPROTO_TCP) as listener:
            listener.bind(("127.0.0.1", 0))
            listener.listen()
            print(listener.getsockname()[1], flush=True)
            await server.serve([listener])


if __name__ == "__main__":
    asyncio.run(_serve(*json.loads(sys.argv[1])))
