"""An HTTP/1.1 transport for many long streams at once."""

import functools
import math
import ssl
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Self

import httpx
import trio

from spectre_adapters._transport.connection import Connection
from spectre_adapters._transport.pool import Origin, Pool
from spectre_adapters._transport.protocol import ResponseParser, request_head
from spectre_adapters._transport.tls import default_context

_SHORT_BODY = 64_000
_PORTS = {"http": 80, "https": 443}

CANCELLED_UNSENT = ContextVar("CANCELLED_UNSENT", default=False)
"""Set in a task that was cancelled before it had a connection, and so had sent nothing."""


class DirectTransport(httpx.AsyncBaseTransport):
    """Sends each request once, never waits for a free connection, and reads only when asked."""

    def __init__(self, verify: ssl.SSLContext | None = None) -> None:
        self._verify = verify
        self._pool = Pool()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        if url.scheme not in _PORTS or not url.raw_host:
            raise httpx.UnsupportedProtocol("the URL must start with http:// or https://")
        origin = url.scheme, url.raw_host, _PORTS[url.scheme] if url.port is None else url.port
        timeouts = request.extensions.get("timeout", {})
        body = await request.aread()
        head = request_head(request, len(body))
        # A short request leaves as one packet, and a long one is not copied.
        pieces = [head + body] if len(body) < _SHORT_BODY else [head, body]

        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            connection = self._pool.take(origin)
            connection = connection or await self._connect(origin, timeouts.get("connect"))
        except BaseException as error:
            CANCELLED_UNSENT.set(not isinstance(error, Exception))
            raise
        exchange = Exchange(self._pool, origin, connection, request.method, timeouts.get("read"))
        try:
            await exchange.send(pieces, timeouts.get("write"))
            return await exchange.response()
        except BaseException:
            exchange.close()
            raise

    async def aclose(self) -> None:
        self._pool.close()

    async def _connect(self, origin: Origin, timeout: float | None) -> Connection:
        scheme, host, port = origin
        context = (self._verify or await default_context()) if scheme == "https" else None
        with _within(timeout):
            try:
                connection = await Connection.open(host, port, context)
            except (OSError, UnicodeError) as error:
                raise httpx.ConnectError(str(error)) from error
            self._pool.add(connection)
            return connection
        raise httpx.ConnectTimeout(f"no connection within {timeout} s")


class Exchange(httpx.AsyncByteStream):
    """One request's use of a connection, and its response's body: one item per socket read.

    The connection is given up as soon as the response ends or fails, even with bytes still to be
    delivered. This is its own iterator because a generator left halfway needs finalizing.
    """

    def __init__(
        self, pool: Pool, origin: Origin, connection: Connection, method: str, timeout: float | None
    ) -> None:
        self._pool = pool
        self._origin = origin
        self._connection = connection
        self._timeout = timeout
        self._parser = ResponseParser(method)
        self._sent = False
        self.is_closed = False
        self._broken: OSError | None = None

    async def send(self, pieces: list[bytes], timeout: float | None) -> None:
        """Write the request, unless the server refuses it first."""
        parser, rest = self._parser, memoryview(b"")
        while rest or pieces:
            rest = rest or memoryview(pieces.pop(0))
            try:
                taken = self._connection.write(rest)
            except OSError:
                return  # The server may have said why before it hung up.
            rest = rest[taken:]
            if taken:
                continue
            with _within(timeout) as scope:
                await self._connection.writable(or_readable=not parser.status)
            if scope.cancelled_caught:
                raise httpx.WriteTimeout(f"the server took nothing for {timeout} s")
            if not parser.status:
                self._read()
            if self.is_closed or parser.status >= 300:
                return
        self._sent = True

    async def response(self) -> httpx.Response:
        parser = self._parser
        while not parser.status:
            self._raise_fault()
            await self._wait()
            self._read()
        if self._sent and not self.is_closed:
            self._connection.free_write_buffer()
        headers, parser.headers = parser.headers, []
        return httpx.Response(parser.status, headers=headers, stream=self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        body = self._parser.body
        while not body:
            if self.is_closed:
                self._raise_fault()
                raise StopAsyncIteration
            await self._wait()
            self._read()
        item = b"".join(body)
        body.clear()
        return item

    def relay_to(self, take: Callable[[bytes], bool], limit: int) -> Awaitable[None]:
        """Pass items to `take`, like `Transport._relay_to`.

        The last item, and any that is over `limit`, is left for `anext`.
        """
        if self._parser.body or self.is_closed or self._timeout is not None:
            return trio.lowlevel.checkpoint()  # noqa: ASYNC105
        return self._connection.while_readable(functools.partial(self._pass_on, take, limit))

    def _pass_on(self, take: Callable[[bytes], bool], limit: int) -> bool:
        self._read()
        item = b"".join(body := self._parser.body)
        if self.is_closed or len(item) > limit:
            return False
        body.clear()
        return (not item or take(item)) and not self._connection.ended

    async def aclose(self) -> None:
        self.close()

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        parser = self._parser
        parser.close()
        if self._sent and parser.complete and parser.keep_alive:
            self._pool.keep(self._origin, self._connection)
        else:
            self._pool.discard(self._connection)

    async def _wait(self) -> None:
        try:
            if self._timeout is None:
                await self._connection.readable()
            else:
                with trio.fail_after(self._timeout):
                    await self._connection.readable()
        except trio.TooSlowError:
            self.close()
            raise httpx.ReadTimeout(f"the server sent nothing for {self._timeout} s") from None
        except (trio.ClosedResourceError, OSError, ValueError) as error:
            self.close()
            raise httpx.ReadError("the connection was closed on our side") from error

    def _read(self) -> None:
        try:
            data = self._connection.read()
        except OSError as error:
            self._broken = error
            self.close()
            return
        if data is not None:
            parser = self._parser
            parser.feed(data)
            if parser.complete or parser.error:
                self.close()

    def _raise_fault(self) -> None:
        if self._broken:
            raise httpx.ReadError(str(self._broken)) from self._broken
        if self._parser.error:
            raise httpx.RemoteProtocolError(self._parser.error)
        if self.is_closed and not self._parser.complete:
            raise httpx.ReadError("the connection is closed")


def _within(timeout: float | None) -> trio.CancelScope:
    return trio.move_on_after(math.inf if timeout is None else timeout)
