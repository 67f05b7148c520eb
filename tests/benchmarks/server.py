"""A loopback server for every dialect. Each token is one HTTP chunk.

Its argument is a file to write its certificate authority to. It prints its plain port and its TLS
port, then serves until killed.
"""

import asyncio
import contextlib
import functools
import itertools
import re
import ssl
import sys
import time

import trustme

from tests.benchmarks import frames
from tests.benchmarks.calls import answers
from tests.benchmarks.order import Order, reply

_CALLS_IN_A_TURN = 2  # so that a turn has three steps


@functools.lru_cache(maxsize=16)
def _writes(dialect, tokens, per_write):
    """Encoded once, so that the server takes little of the machine from the client."""
    before, each, after = dialect(reply(tokens))
    writes = [frames.chunks(each[at : at + per_write]) for at in range(0, tokens, per_write)]
    writes[-1] += frames.chunks(after) + frames.LAST_CHUNK
    return frames.HEAD + frames.chunks(before), writes


@functools.cache
def _tool_call(number):
    events = itertools.chain(*frames.chat(['{"', "order", '":', str(number), "}"], call=number))
    return frames.HEAD + frames.chunks(events) + frames.LAST_CHUNK


async def _answer(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(EOFError, OSError):
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
            if head.startswith(b"POST /calls/"):
                writer.write(answers.respond(head, body))
                continue
            if b"look_up" in body and (results := body.count(b'"tool_call_id"')) < _CALLS_IN_A_TURN:
                writer.write(_tool_call(results))
                continue
            order = Order.within(body)
            (dialect,) = (dialect for path, dialect in frames.BY_PATH.items() if path in head)
            opening, writes = _writes(dialect, order.tokens, order.per_write)
            start = order.start or time.monotonic()
            writer.write(opening)
            for number, write in enumerate(writes):
                # Behind a slow client the schedule stands, so its lateness is the client's.
                if (wait := start + number * order.interval - time.monotonic()) > 1:
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(reader.readexactly(1), wait)
                elif wait > 0:
                    await asyncio.sleep(wait)
                writer.write(write)
                await writer.drain()


async def _serve(authority_file):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(authority_file)
    servers = [
        await asyncio.start_server(_answer, "127.0.0.1", 0, backlog=4096, ssl=tls)
        for tls in (None, context)
    ]
    print(*(server.sockets[0].getsockname()[1] for server in servers), flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1]))
