"""A loopback relay to PostgreSQL that delays each direction, and can lose the reply to a write."""

import asyncio
import collections
import selectors
import threading

_WRITTEN = b"C\0\0\0\x09CALL\0"  # the server's word that a call of a procedure is complete


class _End(asyncio.Protocol):
    """Passes on what it receives to its `peer`, in order."""

    def __init__(self, relay, peer=None):
        self._relay, self.peer, self._on_its_way = relay, peer, collections.deque()

    def connection_made(self, transport):
        self.transport = transport
        self._relay.transports.add(transport)
        if self.peer is None:
            transport.pause_reading()
            self._connecting = asyncio.create_task(self._connect())

    async def _connect(self):
        try:
            _, self.peer = await asyncio.get_running_loop().create_connection(
                lambda: _End(self._relay, self), "127.0.0.1", self._relay.server_port
            )
        except OSError:
            self.transport.close()
        else:
            self.transport.resume_reading()

    def data_received(self, data):
        if self._relay.to_cut and _WRITTEN in data:
            self._relay.to_cut -= 1
            self._relay.cut += 1
            self.transport.abort()
        else:
            self._send_later(data)

    def connection_lost(self, error):
        self._relay.transports.discard(self.transport)
        if self.peer is not None:
            self._send_later(None)

    def _send_later(self, data):
        self._on_its_way.append(data)
        asyncio.get_running_loop().call_later(self._relay.round_trip / 2, self._send)

    def _send(self):
        data, transport = self._on_its_way.popleft(), self.peer.transport
        if data is None:
            transport.close()
        elif not transport.is_closing():
            transport.write(data)


class Relay:
    """Runs in a thread for the length of a `with` block.

    `round_trip` is in seconds. Set `to_cut` to the number of writes whose reply is to be lost.
    """

    def __init__(self, server_port, round_trip=0, *, precise=False):
        self.server_port, self.round_trip, self._precise = server_port, round_trip, precise
        self.to_cut = self.cut = 0
        self.transports = set()

    def __enter__(self):
        # Only select can wait for less than a millisecond, but it takes only low descriptors.
        selector = selectors.SelectSelector() if self._precise else None
        self._loop = loop = asyncio.SelectorEventLoop(selector)
        self._server = loop.run_until_complete(
            loop.create_server(lambda: _End(self), "127.0.0.1", 0)
        )
        self.port = self._server.sockets[0].getsockname()[1]
        self._thread = threading.Thread(target=loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_exception):
        async def close():
            self._server.close()
            for transport in list(self.transports):
                transport.abort()
            await asyncio.sleep(0.01)

        asyncio.run_coroutine_threadsafe(close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
