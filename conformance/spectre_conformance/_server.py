"""A provider on a loopback socket, which can also hold back, flood and fail."""

import contextlib
import itertools
import socket
import struct
from collections.abc import Iterable, Mapping
from typing import Literal

import attrs
import httptools
import httpx
import trio

from spectre_conformance._check import Breach, SubjectFault, calling, show
from spectre_conformance._subject import Script, Subject

# Well past what the kernel's buffers hold for a connection that nobody reads.
FLOOD_BYTES = 32_000_000

_MAX_REQUEST_BYTES = 1_000_000
_MAX_REQUESTS = 1_000
_SEND_BUFFER = 65_536
_SET_HERE = ("content-length", "transfer-encoding", "connection")


@attrs.define
class ServerPlan:
    """How to answer a call's first request, and what came of it.

    With a `status` of `None`, the body is sent with no status line or headers. The server pauses at
    each `trio.Event` in the body until it is set. `then` says what follows the body: its proper
    end, silence, or a closed or reset connection. With `cut_at`, the connection is reset once that
    many bytes of the request have come. `failure` describes a plan that fails the call, after which
    a second request breaks the rules.

    `failure` describes a plan that fails the call, after which a second request is a breach.
    """

    body: Iterable[bytes | trio.Event] = ()
    status: int | None = 200
    headers: Mapping[str, str] = attrs.Factory(dict)
    then: Literal["end", "hold", "close", "reset"] = "end"
    keep_alive: bool = False
    cut_at: int | None = None
    failure: str = ""
    sent: int = 0
    asked: trio.Event = attrs.Factory(trio.Event)
    hung_up: trio.Event = attrs.Factory(trio.Event)


def refusal(status: int, headers: Mapping[str, str] | None = None) -> ServerPlan:
    """An error status, with its words in both of the places that providers usually have them."""
    body = b'{"error": {"message": "It did not work."}, "message": "It did not work."}'
    headers = {"content-type": "application/json", **(headers or {})}
    return ServerPlan([body], status, headers, failure=f"answers {status}")


class FakeProvider:
    """`requests` are those of the current call, and `intercepted` those that the Subject took."""

    def __init__(self, subject: Subject, listener: trio.SocketListener) -> None:
        self.url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
        self.requests: list[httpx.Request] = []
        self.intercepted: list[httpx.Request] = []
        self._subject = subject
        self._listener = listener
        self._accepting = trio.CancelScope()
        self._plan = ServerPlan(status=404)

    def expect(self, plan: ServerPlan) -> ServerPlan:
        """Begin a call. Requests after its first go to the subject's `follow_up`."""
        self._plan, self.requests, self.intercepted = plan, [], []
        return plan

    async def run(self, nursery: trio.Nursery) -> None:
        async with self._listener:
            with self._accepting:
                while True:
                    nursery.start_soon(self._serve, await self._listener.accept())

    async def stop(self) -> None:
        """From now on, a connection is refused."""
        self._accepting.cancel()
        await self._listener.aclose()

    async def _serve(self, stream: trio.SocketStream) -> None:
        plans: list[ServerPlan] = []
        with stream.socket, contextlib.suppress(trio.BrokenResourceError):
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
            while (request := await self._receive(stream)) is not None:
                plans.append(plan := self._answer(request))
                plan.asked.set()
                await _send(stream, plan, request, self._subject.content_type)
                if plan.then == "reset":
                    stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                if plan.then in ("close", "reset"):
                    return
        for plan in plans:
            plan.hung_up.set()

    def _answer(self, request: httpx.Request) -> ServerPlan:
        if len(self.requests) + len(self.intercepted) >= _MAX_REQUESTS:
            raise Breach(f"more than {_MAX_REQUESTS} requests for one call")
        if request.extensions["whole"] and (answer := self._intercept(request)):
            self.intercepted.append(request)
            return answer
        self.requests.append(request)
        if len(self.requests) == 1 or self._has_new_credentials():
            return self._plan
        if self._plan.failure:
            raise Breach(f"{len(self.requests)} requests, when the server {self._plan.failure}")
        return self._follow_up(request)

    def _has_new_credentials(self) -> bool:
        """Whether this is the one repeat that a 401 allows, with a newly fetched token."""
        if self._plan.status != 401 or len(self.requests) != 2:
            return False
        first, second = (request.headers.get("authorization") for request in self.requests)
        return bool(self.intercepted) or first != second

    def _intercept(self, request: httpx.Request) -> ServerPlan | None:
        with calling("intercept"):
            response = self._subject.intercept and self._subject.intercept(request)
        if response is None:
            return None
        if not isinstance(response, httpx.Response):
            raise SubjectFault(f"the Subject's intercept gave {show(response)}, not a response")
        headers = {name: value for name, value in response.headers.items() if name not in _SET_HERE}
        return ServerPlan([response.read()], response.status_code, headers)

    def _follow_up(self, request: httpx.Request) -> ServerPlan:
        if self._subject.follow_up is None:
            return ServerPlan(status=404)
        with calling("follow_up"):
            pieces = list(self._subject.follow_up(request, Script()))
        if not all(isinstance(piece, bytes) for piece in pieces):
            raise SubjectFault(f"the Subject's follow_up gave {show(pieces)}, not pieces of bytes")
        with calling("encode"):
            is_stream = not pieces or pieces[0] in list(self._subject.encode(Script()))
        return ServerPlan(pieces, headers={} if is_stream else {"content-type": type_of(pieces[0])})

    async def _receive(self, stream: trio.SocketStream) -> httpx.Request | None:
        parts = _Parts()
        parser = httptools.HttpRequestParser(parts)
        size = 0
        while not parts.whole and size < (self._plan.cut_at or _MAX_REQUEST_BYTES):
            if not (data := await stream.receive_some()):
                return None
            size += len(data)
            parser.feed_data(data)
        if not parts.whole and self._plan.cut_at is None:
            raise Breach(f"a request of more than {_MAX_REQUEST_BYTES} bytes")
        return httpx.Request(
            parser.get_method().decode(),
            self.url + parts.target.decode(),
            headers=parts.headers,
            content=parts.body,
            extensions={"whole": parts.whole},
        )


def type_of(start: bytes, accepted: str = "") -> str:
    """The content type of a body that starts like this, where the Subject names none."""
    if start.startswith((b"data:", b"event:", b"id:", b":")):
        return "text/event-stream"
    if accepted and not {"*", ","} & set(accepted):
        return accepted
    return "application/json" if start.startswith((b"{", b"[")) else "text/event-stream"


async def _send(
    stream: trio.SocketStream, plan: ServerPlan, request: httpx.Request, content_type: str | None
) -> None:
    pieces = (piece for piece in plan.body if piece != b"")
    first = list(itertools.islice(pieces, 1))
    if plan.status is not None:
        start = b"".join(piece for piece in first if isinstance(piece, bytes))
        headers = {
            "content-type": content_type or type_of(start, request.headers.get("accept", "")),
            "transfer-encoding": "chunked",
            "connection": "keep-alive" if plan.keep_alive else "close",
            **plan.headers,
        }
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        await stream.send_all(f"HTTP/1.1 {plan.status} \r\n{lines}\r\n".encode())
    for piece in itertools.chain(first, pieces):
        if isinstance(piece, trio.Event):
            await piece.wait()
        else:
            await stream.send_all(b"%x\r\n%b\r\n" % (len(piece), piece) if plan.status else piece)
            plan.sent += len(piece)
    if plan.then == "end":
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
