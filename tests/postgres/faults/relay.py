"""A TCP relay to PostgreSQL that can lose the reply to a commit."""

import contextlib
import re

import trio

# The server's CommandComplete messages.
_WROTE = re.compile(rb"C\0\0\0.(INSERT 0|UPDATE) [1-9]", re.S)
_COMMITTED = b"C\0\0\0\x0bCOMMIT\0"


class Relay:
    """Set `to_cut` to the number of commits, of those that wrote something, to cut off."""

    def __init__(self, port):
        self.to_cut = 0
        self.cut = 0
        self._server_port = port

    async def serve(self, task_status):
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        self.port = listener.socket.getsockname()[1]
        await trio.serve_listeners(self._relay, [listener], task_status=task_status)

    async def _relay(self, client):
        try:
            server = await trio.open_tcp_stream("127.0.0.1", self._server_port)
        except OSError:
            return
        async with server, trio.open_nursery() as nursery:
            nursery.start_soon(self._carry, client, server, nursery.cancel_scope)
            nursery.start_soon(self._carry, server, client, nursery.cancel_scope)

    async def _carry(self, source, sink, both_ways):
        wrote = False
        with contextlib.suppress(trio.BrokenResourceError):
            async for data in source:
                wrote = wrote or _WROTE.search(data)
                if _COMMITTED in data:
                    if wrote and self.to_cut:
                        self.to_cut -= 1
                        self.cut += 1
                        break
                    wrote = False
                await sink.send_all(data)
        both_ways.cancel()
