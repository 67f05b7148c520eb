"""A loopback Chat Completions server. The prompt is the number of tokens to send back.

Arguments: a scenario's `per_write` and `interval`. It prints its port, then serves until killed.
"""

import asyncio
import contextlib
import functools
import json
import re
import sys

from tests.benchmarks.scenarios import reply

_HEAD = (
    b"HTTP/1.1 200 OK\r\n"
    b"content-type: text/event-stream; charset=utf-8\r\n"
    b"transfer-encoding: chunked\r\n"
    b"x-request-id: req_5f0c1d7e9b3a4c62\r\n\r\n"
)
_ENVELOPE = {
    "id": "chatcmpl-B7q2LmXw4TzR9cVn1KpYd6HsJ0aEf",
    "object": "chat.completion.chunk",
    "created": 1_750_000_000,
    "model": "bench-2025-06-15",
    "service_tier": "default",
    "system_fingerprint": "fp_3c9e1a70b4",
}


def _chunk(data):
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


def _frame(choices, usage=None, padding=""):
    frame = {**_ENVELOPE, "choices": choices, "usage": usage, "obfuscation": padding}
    return _chunk(json.dumps(frame, separators=(",", ":"), ensure_ascii=False))


def _delta(delta, finish=None):
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
    return _frame([choice], padding="x7Kq2mPz9Lw4"[len(delta.get("content", "")) :])


@functools.lru_cache(maxsize=4)
def _writes(tokens, per_write):
    """Encoded once, so that the server takes little of the machine from the client."""
    chunks = [_delta({"content": token}) for token in reply(tokens)]
    writes = [b"".join(chunks[at : at + per_write]) for at in range(0, tokens, per_write)]
    usage = {"prompt_tokens": 9, "completion_tokens": tokens, "total_tokens": tokens + 9}
    writes[0] = _HEAD + _delta({"role": "assistant", "content": "", "refusal": None}) + writes[0]
    writes[-1] += _delta({}, "stop") + _frame([], usage) + _chunk("[DONE]") + b"0\r\n\r\n"
    return writes


async def _answer(per_write, interval, reader, writer):
    with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
            for write in _writes(int(json.loads(body)["messages"][-1]["content"]), per_write):
                await asyncio.sleep(interval)
                writer.write(write)
                await writer.drain()


async def _serve(per_write, interval):
    answer = functools.partial(_answer, per_write, interval)
    server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1]), float(sys.argv[2])))
