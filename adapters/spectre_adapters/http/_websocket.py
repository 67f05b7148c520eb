"""A WebSocket client with no task of its own: it reads only when asked.

The upgrade is an ordinary request, so it has the proxies, the trust and the errors of every other.
wsproto does the framing.
"""

import contextlib
from collections.abc import Awaitable, Callable

import httpcore
import httpx
import trio
from wsproto.connection import Connection, ConnectionState, ConnectionType
from wsproto.events import CloseConnection, Event, Message, Ping, Pong, TextMessage
from wsproto.utilities import generate_accept_token, generate_nonce

from spectre import SpectreError
from spectre.adapter import Bounds, Endpoint
from spectre_adapters._json import one_line
from spectre_adapters._transport import ProxyTransport
from spectre_adapters._transport.tls import default_context
from spectre_adapters.http._body import Body
from spectre_adapters.http._client import Client
from spectre_adapters.http._errors import protocol_error
from spectre_adapters.http._failures import truncated

_READ_BYTES = 65_536
_PING_SECONDS = 20.0
_ERROR_SECONDS = 2.0
_GOODBYE_SECONDS = 0.1
_NORMAL_CLOSURE = 1000
_BROKEN = (httpcore.NetworkError, OSError)


class _Unproxied(ProxyTransport):
    """The stock transport, since the direct one cannot hand over its socket."""

    def __init__(self) -> None:
        self._stock = None

    async def _make_stock(self) -> httpx.AsyncHTTPTransport:
        self._stock = httpx.AsyncHTTPTransport(verify=await default_context())
        return self._stock


async def connect(
    endpoint: Endpoint,
    send: Callable[[Client, dict[str, str]], Awaitable[httpx.Response]],
    bounds: Bounds,
) -> "WebSocket":
    """`send` makes the request with these further headers, and raises any refusal."""
    nonce = generate_nonce()
    upgrade = {
        "connection": "Upgrade",
        "upgrade": "websocket",
        "sec-websocket-version": "13",
        "sec-websocket-key": nonce.decode(),
    }
    client = Client(endpoint, _Unproxied())
    resources = contextlib.AsyncExitStack()
    resources.push_async_callback(client.aclose)
    try:
        response = await send(client, upgrade)
        if response.status_code != httpx.codes.SWITCHING_PROTOCOLS:
            await Body(response, _READ_BYTES, endpoint.name).aclose()
            raise protocol_error("an ordinary reply instead of opening a WebSocket")
        resources.push_async_callback(response.aclose)
        stream = response.extensions.get("network_stream")
        proof = generate_accept_token(nonce).decode()
        if stream is None or response.headers.get("sec-websocket-accept") != proof:
            raise protocol_error("an upgrade that is not to a WebSocket")
    except BaseException:
        await _release(resources)
        raise
    return WebSocket(stream, resources, endpoint.name, bounds.max_parser_residual_bytes)


async def _release(resources: contextlib.AsyncExitStack) -> None:
    with trio.move_on_after(_ERROR_SECONDS, shield=True):
        await resources.aclose()


class WebSocket:
    """One task may send while another receives. Any end of the connection is an error."""

    def __init__(
        self,
        stream: httpcore.AsyncNetworkStream,
        resources: contextlib.AsyncExitStack,
        provider: str,
        max_message_bytes: int,
    ) -> None:
        self._stream = stream
        self._resources = resources
        self._provider = provider
        self._most = max_message_bytes
        self._frames = Connection(ConnectionType.CLIENT)
        self._writing = trio.Lock()
        self._control: Ping | Pong | None = None
        self._torn = False  # a frame was left half written

    async def send(self, text: str) -> None:
        await self._write(TextMessage(text))

    async def receive(self) -> bytearray:
        message = bytearray()
        await trio.lowlevel.checkpoint()
        while True:
            match next(self._frames.events(), None):
                case None:
                    await self._read()
                case Ping() as ping:
                    await self._signal(ping.response())
                case CloseConnection(code=code, reason=reason):
                    why = f"WebSocket close code {int(code)} {one_line(reason or '')}"
                    raise truncated(self._provider, why.strip())
                case Message(data=data, message_finished=finished):
                    message += data.encode() if isinstance(data, str) else data
                    if len(message) > self._most:
                        raise SpectreError(
                            "provider_stream_overflow",
                            f"the provider sent a message of more than {self._most:,} bytes: "
                            "raise max_parser_residual_bytes",
                        )
                    if finished:
                        return message

    async def aclose(self) -> None:
        try:
            with trio.move_on_after(_GOODBYE_SECONDS), contextlib.suppress(SpectreError):
                await self._write(CloseConnection(_NORMAL_CLOSURE))
        finally:
            await _release(self._resources)

    async def _read(self) -> None:
        try:
            data = await self._stream.read(_READ_BYTES, timeout=_PING_SECONDS)
        except httpcore.ReadTimeout:
            # Proxies drop a connection that is quiet, as this one is while nobody speaks.
            await self._signal(self._control or Ping())
            return
        except _BROKEN as error:
            raise truncated(self._provider, error) from error
        if not data:
            raise truncated(self._provider, "the connection was closed")
        self._frames.receive_data(data)

    async def _signal(self, control: Ping | Pong) -> None:
        """Send a control frame.

        If another task is writing, it sends the frame, so reading goes on.
        """
        self._control = control
        if not self._writing.locked():
            with contextlib.suppress(SpectreError):  # The next read tells what happened.
                await self._write(None)

    async def _write(self, event: Event | None) -> None:
        async with self._writing:
            if event is not None:
                await self._write_frame(event)
            while (control := self._control) is not None:
                self._control = None
                await self._write_frame(control)

    async def _write_frame(self, event: Event) -> None:
        state = self._frames.state
        answers = state is ConnectionState.REMOTE_CLOSING and isinstance(event, CloseConnection)
        if self._torn or not (state is ConnectionState.OPEN or answers):
            raise truncated(self._provider, "the connection was closed")
        self._torn = True
        try:
            await self._stream.write(self._frames.send(event))
        except _BROKEN as error:
            raise truncated(self._provider, error) from error
        self._torn = False
