"""A scriptable HTTP/1.1 server on loopback, for tests in which the socket is the point."""

import contextlib
import json
import socket
import struct
from http import HTTPStatus

import attrs
import h11
import trio

_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class _HungUp(BaseException):
    """Ends a handler whose client has gone, whatever the handler catches."""


@attrs.frozen
class Request:
    method: str
    path: str
    headers: dict[str, str]
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def _bytes(data):
    return data.encode() if isinstance(data, str) else data


class Reply:
    """The answer to one request. `sent` counts the body bytes handed to the socket."""

    def __init__(self, stream):
        self.sent = 0
        self._stream = stream
        self._started = False
        self._ended = False
        self._keep_alive = True

    async def start(self, status=200, headers=None):
        """Send the head of a chunked body."""
        defaults = {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
        await self._write(self._head(status, defaults, headers))

    async def send(self, data):
        """Send one HTTP chunk, waiting while the client does not read."""
        if not self._started:
            await self.start()
        if data := _bytes(data):
            await self._write(b"%x\r\n%b\r\n" % (len(data), data))
            self.sent += len(data)

    async def end(self):
        if not self._ended:
            if not self._started:
                await self.start()
            self._ended = True
            await self._write(b"0\r\n\r\n")

    async def whole(self, status, body=b"", headers=None):
        """Send a complete response. A body that is not bytes or text goes as JSON."""
        is_json = not isinstance(body, bytes | str)
        body = _bytes(json.dumps(body) if is_json else body)
        defaults = {
            "content-type": "application/json" if is_json else "text/plain",
            "content-length": len(body),
        }
        self._ended = True
        await self._write(self._head(status, defaults, headers) + body)
        self.sent += len(body)

    async def raw(self, data):
        """Send bytes with no framing. The handler then answers for the whole response."""
        self._started = self._ended = True
        await self._write(_bytes(data))

    async def cut(self):
        """Close the connection with no last chunk."""
        self._ended, self._keep_alive = True, False
        await trio.aclose_forcefully(self._stream)

    async def reset(self):
        """Close the connection with a TCP reset."""
        tcp = getattr(self._stream, "transport_stream", self._stream)
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        await self.cut()

    async def hung_up(self):
        """Return when the client has closed the connection."""
        self._ended, self._keep_alive = True, False
        with contextlib.suppress(trio.BrokenResourceError):
            while await self._stream.receive_some():
                pass

    def _head(self, status, defaults, headers):
        self._started = True
        fields = defaults | {name.lower(): value for name, value in (headers or {}).items()}
        self._keep_alive = fields.get("connection") != "close"
        lines = [f"HTTP/1.1 {status} {_PHRASES.get(status, 'Unknown')}"]
        lines += [f"{name}: {value}" for name, value in fields.items()]
        return "\r\n".join([*lines, "", ""]).encode()

    async def _write(self, data):
        try:
            await self._stream.send_all(data)
        except trio.BrokenResourceError:
            raise _HungUp from None


class Server:
    """`connections` counts those accepted, and `open_connections` those not yet closed."""

    def __init__(self, handler, ssl_context, port):
        self.port = port
        self.url = f"{'https' if ssl_context else 'http'}://127.0.0.1:{port}"
        self.requests = []
        self.connections = 0
        self.open_connections = 0
        self._handler = handler
        self._ssl_context = ssl_context
        self._closed_one = trio.Event()

    async def all_closed(self):
        """Return when no connection is open. A handler that waits must use `reply.hung_up()`."""
        while self.open_connections:
            await self._closed_one.wait()

    async def _serve(self, stream):
        self.connections += 1
        self.open_connections += 1
        if self._ssl_context:
            stream = trio.SSLStream(
                stream, self._ssl_context, server_side=True, https_compatible=True
            )
        try:
            while request := await _read_request(stream):
                self.requests.append(request)
                reply = Reply(stream)
                await self._handler(request, reply)
                await reply.end()
                if not reply._keep_alive:
                    break
        except* _HungUp:
            pass
        finally:
            await trio.aclose_forcefully(stream)
            self.open_connections -= 1
            self._closed_one.set()
            self._closed_one = trio.Event()


async def _read_request(stream):
    """The next request, or `None` if the client closed the connection first."""
    parser = h11.Connection(h11.SERVER)
    head, body = None, []
    while not isinstance(event := parser.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            try:
                data = await stream.receive_some()
            except trio.BrokenResourceError:
                return None
            if not data:
                return None
            parser.receive_data(data)
        elif isinstance(event, h11.Request):
            head = event
        else:
            body.append(event.data)
    headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
    return Request(head.method.decode(), head.target.decode(), headers, b"".join(body))


@contextlib.asynccontextmanager
async def serve(handler, ssl_context=None):
    """Run `await handler(request, reply)` for each request, until the block ends."""
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    server = Server(handler, ssl_context, listener.socket.getsockname()[1])
    try:
        async with listener, trio.open_nursery() as nursery:
            await nursery.start(trio.serve_listeners, server._serve, [listener])
            yield server
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        # A lone failure comes out as itself, so that `pytest.raises` can surround the block.
        error = group
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        raise error from error.__cause__
