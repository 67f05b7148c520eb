"""Following a Run for as long as an ASGI client listens, under asyncio or Trio."""

import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, TypeAlias

import anyio

from spectre import aio
from spectre._api.run import Run
from spectre._errors import checks
from spectre._errors.error import SpectreError
from spectre._values.events import Event
from spectre._values.states import RunState
from spectre._web.formats import Disclosure, Format, dumps

# FastAPI passes on only instances of Starlette's class, and serializes anything else.
if TYPE_CHECKING:
    from starlette.responses import Response
else:
    try:
        from starlette.responses import Response
    except ImportError:
        Response = object

Scope: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Mapping[str, Any]]]
Send: TypeAlias = Callable[[MutableMapping[str, Any]], Awaitable[None]]

_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    # `no-transform` keeps compressing proxies from holding events back; nginx needs its own header.
    (b"cache-control", b"no-store, no-transform"),
    (b"x-accel-buffering", b"no"),
    (b"x-content-type-options", b"nosniff"),
)
_STATUSES = {
    "invalid_cursor": 400,
    "run_not_found": 404,
    "too_many_waiters": 429,
    "runtime_closed": 503,
    "store_unavailable": 503,
}
_HEARTBEAT = b":\n\n"
_SEND_TIMEOUT = 120
# A follower that has been silent for this many seconds is taken to have caught up with its Run.
_CAUGHT_UP = 0.05


class _Gone(Exception):
    """The client has hung up, or no longer reads."""


class _Client:
    def __init__(self, send: Send, headers: list[tuple[bytes, bytes]]) -> None:
        self.started = anyio.Event()
        self._send = send
        self._headers = headers

    async def start(self, status: int, headers: Mapping[bytes, bytes] = {}) -> None:
        kept = [field for field in self._headers if field[0] not in headers]
        fields = [*kept, *headers.items()]
        await self._tell({"type": "http.response.start", "status": status, "headers": fields})
        self.started.set()

    async def write(self, body: bytes, *, more: bool = True) -> None:
        if body or not more:
            await self._tell({"type": "http.response.body", "body": body, "more_body": more})

    async def _tell(self, message: dict[str, Any]) -> None:
        with anyio.move_on_after(_SEND_TIMEOUT), contextlib.suppress(OSError):
            await self._send(message)
            return
        raise _Gone


class RunResponse(Response):
    """Keeps no state for a request, so one instance can serve any number of them."""

    media_type = "text/event-stream"

    def __init__(self, run: Run | aio.Run, heartbeat: float, disclosure: Disclosure) -> None:
        if not isinstance(run, Run | aio.Run):
            wanted = "a Run of spectre or spectre.aio, as from `await instance.start(...)`"
            raise checks.invalid("run", wanted, run)
        if not (isinstance(heartbeat, int | float) and 0 < heartbeat < math.inf):
            raise checks.invalid("heartbeat", "a positive number of seconds", heartbeat)
        if not (disclosure.error_message is None or callable(disclosure.error_message)):
            raise checks.invalid("error_message", "a function", disclosure.error_message)
        self._run = run
        self._heartbeat = heartbeat
        self._disclosure = disclosure
        # Starlette's constructor would declare an empty body. Its methods need only these.
        self.status_code = 200
        self.background = None
        self.raw_headers = list(_HEADERS)

    def _format(self) -> Format:
        raise NotImplementedError

    def _cursor(self, scope: Scope) -> str | None:
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            raise checks.invalid("the ASGI scope's type", '"http"', scope["type"])

        client = _Client(send, self.raw_headers)

        async def until_disconnected() -> None:
            # Middleware takes a return with no status for a crash, even if the client has gone.
            await client.started.wait()
            while (await receive())["type"] != "http.disconnect":
                await anyio.lowlevel.checkpoint()
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(until_disconnected)
            with contextlib.suppress(_Gone):
                await self._respond(scope, client)
            tasks.cancel_scope.cancel()
        if self.background is not None:
            await self.background()

    async def _respond(self, scope: Scope, client: _Client) -> None:
        body = self._format()
        try:
            await self._follow(scope, client, body)
            last = body.closing()
        except SpectreError as error:
            if client.started.is_set():
                last = body.broken(error)
            else:
                status = _STATUSES.get(error.code, 500)
                last = dumps({"error": self._disclosure.error(error)})
                again = {b"retry-after": b"1"} if status in (429, 503) else {}
                await client.start(status, {b"content-type": b"application/json", **again})
        await client.write(last, more=False)

    async def _follow(self, scope: Scope, client: _Client, body: Format) -> None:
        cursor, first = self._cursor(scope), b""
        async with self._run.follow(cursor, reasoning=self._disclosure.reasoning) as events:
            if cursor is not None and await self._has_ended():
                if (more := await self._next(events, body)) is None:
                    # 204 is the only successful status after which an EventSource does not
                    # reconnect.
                    await client.start(204)
                    return
                first = more
            await client.start(self.status_code)
            if scope["method"] != "HEAD":
                await client.write(body.opening() + first)
                while (more := await self._next(events, body)) is not None:
                    await client.write(more)

    async def _has_ended(self) -> bool:
        return (await self._run.status()).state not in (
            RunState.QUEUED,
            RunState.PENDING,
            RunState.RUNNING,
            RunState.WAITING,
        )

    async def _next(self, events: AsyncIterator[Event], body: Format) -> bytes | None:
        """More of the body, or `None` once only its closing is left."""
        with anyio.move_on_after(_CAUGHT_UP if body.may_pause else self._heartbeat):
            async for event in events:
                if (written := body.event(event)) or body.may_pause:
                    return written
            return None
        if body.may_pause:
            status = await self._run.status()
            if body.pause((*status.calls_to_approve, *status.calls_to_answer)):
                return None
        return _HEARTBEAT
