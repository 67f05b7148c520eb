"""A provider on a loopback socket, which can also hold back, flood and fail."""

import contextlib
import itertools
import socket
from collections.abc import Iterable

import attrs
import httptools
import httpx
import trio

from spectre_conformance._check import Breach
from spectre_conformance._subject import Script, Subject

_MAX_REQUEST_BYTES = 1_000_000
_MAX_REQUESTS = 1_000
_SEND_BUFFER = 65_536


@attrs.define
class Plan:
    """How to answer the first request, and what came of it.

    A `status` of `None` sends nothing at all. With `hold`, the body is never ended.
    """

    body: Iterable[bytes] = ()
    status: int | None = 200
    hold: bool = False
    sent: int = 0
    asked: trio.Event = attrs.Factory(trio.Event)
    hung_up: trio.Event = attrs.Factory(trio.Event)


class Server:
    def __init__(self, subject: Subject, listener: trio.SocketListener) -> None:
        self.url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
        self.requests: list[httpx.Request] = []
        self._subject = subject
        self._plan: Plan | None = None

    def expect(self, plan: Plan) -> Plan:
        """Begin a call. Requests after its first go to the subject's `follow_up`."""
        self._plan, self.requests = plan, []
        return plan

    async def serve(self, stream: trio.SocketStream) -> None:
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        plan = Plan()
        with contextlib.suppress(trio.BrokenResourceError):
            if (request := await self._receive(stream)) is None:
                return
            self.requests.append(request)
            if len(self.requests) > _MAX_REQUESTS:
                raise Breach(f"more than {_MAX_REQUESTS} requests for one call")
            plan, self._plan = self._plan or self._follow_up(request), None
            plan.asked.set()
            await _send(stream, plan, self._subject.content_type)
            if not plan.hold:
                return
            async for _ in stream:
                pass
        plan.hung_up.set()

    def _follow_up(self, request: httpx.Request) -> Plan:
        follow_up = self._subject.follow_up
        return Plan(status=404) if follow_up is None else Plan(follow_up(request, Script()))

    async def _receive(self, stream: trio.SocketStream) -> httpx.Request | None:
        parts = _Parts()
        parser = httptools.HttpRequestParser(parts)
        size = 0
        while not parts.whole:
            if not (data := await stream.receive_some()):
                return None
            if (size := size + len(data)) > _MAX_REQUEST_BYTES:
                raise Breach(f"a request of more than {_MAX_REQUEST_BYTES} bytes")
            parser.feed_data(data)
        method, url = parser.get_method().decode(), self.url + parts.target.decode()
        return httpx.Request(method, url, headers=parts.headers, content=parts.body)


async def _send(stream: trio.SocketStream, plan: Plan, content_type: str | None) -> None:
    if plan.status is None:
        return
    pieces = filter(None, plan.body)
    first = list(itertools.islice(pieces, 1))
    is_json = b"".join(first).startswith((b"{", b"["))
    guess = "application/json" if is_json else "text/event-stream"
    await stream.send_all(
        b"HTTP/1.1 %d \r\ncontent-type: %b\r\n"
        b"transfer-encoding: chunked\r\nconnection: close\r\n\r\n"
        % (plan.status, (content_type or guess).encode())
    )
    for piece in itertools.chain(first, pieces):
        await stream.send_all(b"%x\r\n%b\r\n" % (len(piece), piece))
        plan.sent += len(piece)
    if not plan.hold:
        await stream.send_all(b"0\r\n\r\n")


@attrs.define
class _Parts:
    """The `on_` names are httptools' callbacks."""

    target: bytes = b""
    headers: list[tuple[bytes, bytes]] = attrs.Factory(list)
    body: bytes = b""
    whole: bool = False

    def on_url(self, piece: bytes) -> None:
        self.target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value))

    def on_body(self, piece: bytes) -> None:
        self.body += piece

    def on_message_complete(self) -> None:
        self.whole = True
