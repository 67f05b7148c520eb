"""A Runtime on a loopback server that speaks Chat Completions."""

import contextlib
import json

import spectre
from tests.support.fake import Lab
from tests.support.server import serve

END = b"data: [DONE]\n\n"


def frame(text=None, *, finish=None, usage=None):
    choice = {
        "index": 0,
        "delta": {} if text is None else {"content": text},
        "finish_reason": finish,
    }
    chunk = {"id": "chat-1", "choices": [choice]}
    if usage:
        chunk["usage"] = {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    return f"data: {json.dumps(chunk)}\n\n".encode()


def answer(*texts, usage=(5, 2)):
    """A handler that gives every request the same complete answer."""

    async def handler(request, reply):
        for text in texts:
            await reply.send(frame(text))
        await reply.send(frame(finish="stop", usage=usage) + END)

    return handler


@contextlib.asynccontextmanager
async def open_chat(handler, *, api="openai-chat", models=(), **options):
    async with serve(handler) as server:
        provider = spectre.Provider("lab", api=api, base_url=f"{server.url}/v1", models=models)
        async with spectre.open_runtime(providers=[provider], **options) as runtime:
            yield Lab(runtime, None), server
