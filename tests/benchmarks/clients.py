"""The clients, each with its default settings and each importing only its own library.

A client is an async context manager over a `Place`. It gives `ask(prompt, got)`, which calls `got`
with each delta of one reply.
"""

import contextlib
import functools
import itertools
import json
import os
import socket
import ssl
from collections.abc import Callable
from typing import NamedTuple


class Place(NamedTuple):
    port: int
    tls_port: int
    folder: str
    tls: bool = False

    def url(self, path="/v1"):
        if self.tls:
            return f"https://127.0.0.1:{self.tls_port}{path}"
        return f"http://127.0.0.1:{self.port}{path}"


class Client(NamedTuple):
    connect: Callable
    loop: str  # "trio" or "asyncio"


def _request(prompt, model="m"):
    return {
        "model": model,
        "messages": [{"role": "user", "content": prompt}],
        "stream": True,
        "stream_options": {"include_usage": True},
    }


async def look_up(order: int) -> str:
    """Look an order up."""
    return f"Order {order} has been shipped."


def _options(place, api="openai-chat", *, stored=False):
    import spectre

    url = place.url("/v1" if api.startswith("openai") else "")
    return {
        "providers": [spectre.Provider("bench", api=api, base_url=url, api_key="k")],
        "store": f"{place.folder}/{os.getpid()}.db" if stored else None,
    }


@contextlib.asynccontextmanager
async def _spectre(place, *, aio=False, tools=(), **settings):
    import spectre.aio

    async def ask(prompt, got):
        user = runtime.instance(f"user-{next(users)}")
        async with await user.stream(prompt, model="bench/m", **with_tools) as stream:
            async for text in stream.text():
                got(text)

    users, with_tools = itertools.count(), {"tools": tools} if tools else {}
    face = spectre.aio if aio else spectre
    async with face.open_runtime(**_options(place, **settings), **with_tools) as runtime:
        yield ask


def _in_threads(read):
    """A blocking client has a thread for each stream."""
    import anyio

    return functools.partial(anyio.to_thread.run_sync, read, limiter=anyio.CapacityLimiter(1000))


@contextlib.asynccontextmanager
async def _spectre_sync(place, **settings):
    import spectre.sync

    def read(prompt, got):
        with runtime.instance(f"user-{next(users)}").stream(prompt, model="bench/m") as stream:
            for text in stream.text():
                got(text)

    users = itertools.count()
    with spectre.sync.open_runtime(**_options(place, **settings)) as runtime:
        yield _in_threads(read)


async def _read_chunks(stream, got):
    async for chunk in stream:
        for choice in chunk.choices:
            if choice.delta.content:
                got(choice.delta.content)


def _through(sdk, model="m"):
    async def ask(prompt, got):
        async with await sdk.chat.completions.create(**_request(prompt, model)) as stream:
            await _read_chunks(stream, got)

    return ask


def _through_threads(sdk, model="m"):
    def read(prompt, got):
        with sdk.chat.completions.create(**_request(prompt, model)) as stream:
            for chunk in stream:
                for choice in chunk.choices:
                    if choice.delta.content:
                        got(choice.delta.content)

    return _in_threads(read)


@contextlib.asynccontextmanager
async def _openai(place, *, aiohttp=False):
    import openai

    http = openai.DefaultAioHttpClient() if aiohttp else None
    async with openai.AsyncOpenAI(base_url=place.url(), api_key="k", http_client=http) as sdk:
        yield _through(sdk)


@contextlib.asynccontextmanager
async def _openai_blocking(place):
    import openai

    with openai.OpenAI(base_url=place.url(), api_key="k") as sdk:
        yield _through_threads(sdk)


@contextlib.asynccontextmanager
async def _bridge(place, *, blocking=False):
    import spectre.aio
    import spectre.sync
    from spectre.compat import openai_client

    providers = [spectre.Provider("bench", api="openai-chat", base_url=place.url(), api_key="k")]
    if blocking:
        with spectre.sync.open_runtime(providers=providers) as runtime:
            yield _through_threads(openai_client(runtime.instance()), "bench/m")
    else:
        async with spectre.aio.open_runtime(providers=providers) as runtime:
            yield _through(openai_client(runtime.instance()), "bench/m")


@contextlib.asynccontextmanager
async def _openai_lines(place):
    """The SDK as a bare HTTP client, with none of its parsing or its errors."""
    import openai

    async def ask(prompt, got):
        async with sdk.chat.completions.with_streaming_response.create(**_request(prompt)) as reply:
            async for line in reply.iter_lines():
                for choice in json.loads(line[6:])["choices"] if line[6:7] == "{" else ():
                    if text := choice["delta"].get("content"):
                        got(text)

    http = openai.DefaultAioHttpClient()
    async with openai.AsyncOpenAI(base_url=place.url(), api_key="k", http_client=http) as sdk:
        yield ask


@contextlib.asynccontextmanager
async def _pydantic_ai(place, *, tools=()):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def ask(prompt, got):
        async with agent.run_stream(prompt) as run:
            async for text in run.stream_text(delta=True, debounce_by=None):
                got(text)

    provider = OpenAIProvider(base_url=place.url(), api_key="k")
    agent = Agent(OpenAIChatModel("m", provider=provider), tools=tools)
    yield ask


@contextlib.asynccontextmanager
async def _litellm(place):
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    import litellm

    async def ask(prompt, got):
        request = _request(prompt, "openai/m")
        await _read_chunks(
            await litellm.acompletion(api_base=place.url(), api_key="k", **request), got
        )

    yield ask


@contextlib.asynccontextmanager
async def _floor(place):
    """Parses and checks nothing that it can do without: no client could ship like this."""
    import httptools
    import msgspec
    import trio

    delta = msgspec.defstruct("Delta", [("content", str, "")])
    choice = msgspec.defstruct("Choice", [("delta", delta)])
    decode = msgspec.json.Decoder(msgspec.defstruct("Chunk", [("choices", list[choice])])).decode

    context = ssl.create_default_context()

    async def connect():
        stream = await trio.open_tcp_stream(
            "127.0.0.1", place.tls_port if place.tls else place.port
        )
        connection = socket.socket(fileno=stream.socket.detach())
        connection.setblocking(False)
        if not place.tls:
            return connection
        connection = context.wrap_socket(
            connection, server_hostname="127.0.0.1", do_handshake_on_connect=False
        )
        while True:
            with contextlib.suppress(ssl.SSLWantReadError):
                connection.do_handshake()
                return connection
            await trio.lowlevel.wait_readable(connection)

    class Response:
        def __init__(self):
            self.body, self.complete = [], False
            self.on_body = self.body.append

        def on_message_complete(self):
            self.complete = True

    async def ask(prompt, got):
        body = json.dumps(_request(prompt)).encode()
        head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: bench\r\ncontent-length: %d\r\n\r\n"
        response = Response()
        parser = httptools.HttpResponseParser(response)
        with await connect() as connection:
            connection.sendall(head % len(body) + body)
            while not response.complete:
                await trio.lowlevel.wait_readable(connection)
                with contextlib.suppress(ssl.SSLWantReadError):
                    parser.feed_data(connection.recv(65_536))
                *events, rest = b"".join(response.body).split(b"\n\n")
                response.body[:] = [rest]
                for event in events:
                    choices = () if event == b"data: [DONE]" else decode(event[6:]).choices
                    if choices and choices[0].delta.content:
                        got(choices[0].delta.content)

    yield ask


def _variant(**options):
    return Client(functools.partial(_spectre, **options), "asyncio" if "aio" in options else "trio")


OURS = {"spectre": _variant(), "spectre.aio": _variant(aio=True)}
PEERS = {
    "openai": Client(_openai, "asyncio"),
    "openai, aiohttp": Client(functools.partial(_openai, aiohttp=True), "asyncio"),
    "pydantic-ai": Client(_pydantic_ai, "asyncio"),
    "litellm": Client(_litellm, "asyncio"),
}
DIALECTS = {
    f"spectre, {api}": _variant(api=api)
    for api in ("openai-responses", "anthropic", "gemini", "ollama")
}
BRIDGED = {
    "openai_client": Client(_bridge, "asyncio"),
    "openai_client, blocking": Client(functools.partial(_bridge, blocking=True), "asyncio"),
    "openai, blocking": Client(_openai_blocking, "asyncio"),
}
CLIENTS = {
    **BRIDGED,
    **OURS,
    **PEERS,
    **DIALECTS,
    "spectre, SQLite": _variant(stored=True),
    "spectre.aio, SQLite": _variant(aio=True, stored=True),
    "spectre.sync, SQLite": Client(functools.partial(_spectre_sync, stored=True), "asyncio"),
    "spectre.aio, SQLite, tools": _variant(aio=True, stored=True, tools=[look_up]),
    "openai, raw lines": Client(_openai_lines, "asyncio"),
    "pydantic-ai, tools": Client(functools.partial(_pydantic_ai, tools=[look_up]), "asyncio"),
    "floor": Client(_floor, "trio"),
}
