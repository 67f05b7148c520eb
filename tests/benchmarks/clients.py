"""The clients, each with its default settings and each importing only its own library.

A client is an async context manager over a port. It gives `ask(prompt)`, which enumerates the
deltas of one reply and returns their text.
"""

import contextlib
import json
from collections.abc import Callable

import attrs


@attrs.frozen
class Client:
    connect: Callable
    loop: str  # "trio" or "asyncio"
    peer: bool = False


def _base_url(port):
    return f"http://127.0.0.1:{port}/v1"


def _request(prompt):
    return {
        "model": "m",
        "messages": [{"role": "user", "content": prompt}],
        "stream": True,
        "stream_options": {"include_usage": True},
    }


@contextlib.asynccontextmanager
async def _spectre(port):
    import spectre

    async def ask(prompt):
        async with await runtime.instance().stream(prompt, model="bench/m") as stream:
            return "".join([text async for text in stream.text()])

    provider = spectre.Provider("bench", api="openai-chat", base_url=_base_url(port), api_key="k")
    async with spectre.open_runtime(providers=[provider]) as runtime:
        yield ask


@contextlib.asynccontextmanager
async def _openai_aiohttp(port):
    import openai

    async def ask(prompt):
        async with await sdk.chat.completions.create(**_request(prompt)) as stream:
            return "".join(
                [choice.delta.content or "" async for chunk in stream for choice in chunk.choices]
            )

    http = openai.DefaultAioHttpClient()
    async with openai.AsyncOpenAI(base_url=_base_url(port), api_key="k", http_client=http) as sdk:
        yield ask


@contextlib.asynccontextmanager
async def _floor(port):
    """Parses and checks nothing that it can do without: no client could ship like this."""
    import httptools
    import msgspec
    import trio

    delta = msgspec.defstruct("Delta", [("content", str, "")])
    choice = msgspec.defstruct("Choice", [("delta", delta)])
    decode = msgspec.json.Decoder(msgspec.defstruct("Chunk", [("choices", list[choice])])).decode

    class Response:
        def __init__(self):
            self.body, self.complete = [], False
            self.on_body = self.body.append

        def on_message_complete(self):
            self.complete = True

    async def ask(prompt):
        body = json.dumps(_request(prompt)).encode()
        head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: bench\r\ncontent-length: %d\r\n\r\n"
        response, texts = Response(), []
        parser = httptools.HttpResponseParser(response)
        async with await trio.open_tcp_stream("127.0.0.1", port) as socket:
            await socket.send_all(head % len(body) + body)
            while not response.complete and (data := await socket.receive_some()):
                parser.feed_data(data)
                *events, rest = b"".join(response.body).split(b"\n\n")
                response.body[:] = [rest]
                for event in events:
                    if event != b"data: [DONE]" and (choices := decode(event[6:]).choices):
                        texts.append(choices[0].delta.content)
        return "".join(texts)

    yield ask


CLIENTS = {
    "spectre": Client(_spectre, "trio"),
    "openai-aiohttp": Client(_openai_aiohttp, "asyncio", peer=True),
    "floor": Client(_floor, "trio"),
}
