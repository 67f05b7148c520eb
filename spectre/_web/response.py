"""ASGI responses for asyncio or Trio. One follows its source while the client listens."""

import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, TypeAlias

import anyio

import spectre
from spectre import aio
from spectre._errors import checks
from spectre._errors.error import SpectreError
from spectre._values.events import Event
from spectre._values.status import has_outcome
from spectre._web import history
from spectre._web.disclosure import Disclosure
from spectre._web.formats import Format, Json, dumps
from spectre._web.history import AnyChat

# FastAPI passes on only instances of Starlette's class, and serializes anything else.
if TYPE_CHECKING:
    from starlette.responses import Response as Response
else:
    try:
        from starlette.responses import Response
    except ImportError:
        Response = object

AnyRun: TypeAlias = spectre.Run | aio.Run
Scope: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Mapping[str, Any]]]
Send: TypeAlias = Callable[[MutableMapping[str, Any]], Awaitable[None]]

_PRIVATE = (
    # `no-transform` keeps compressing proxies from holding events back.
    (b"cache-control", b"no-store, no-transform"),
    (b"x-content-type-options", b"nosniff"),
)
_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"x-accel-buffering", b"no"),  # nginx needs a header of its own for that.
    *_PRIVATE,
)
_JSON = {b"content-type": b"application/json"}
# The errors that a page can meet in an application that has no mistake.
STATUSES = {
    "invalid_cursor": 400,
    "request_rejected": 400,
    "run_not_found": 404,
    "conversation_busy": 409,
    "key_forgotten": 409,
    "run_exists": 409,
    "turn_replaced": 409,
    "context_length_exceeded": 413,
    "request_too_large": 413,
    "budget_exhausted": 429,
    "queue_full": 429,
    "stream_capacity_exhausted": 429,
    "too_many_waiters": 429,
    "circuit_open": 503,
    "receipt_outbox_full": 503,
    "tool_server_unavailable": 503,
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


class WholeResponse(Response):
    """JSON, or no body at all."""

    media_type = "application/json"

    def __init__(self, status: int, value: Json | list[Json] | None = None) -> None:
        self.status_code = status
        self.background = None
        self.body = b"" if value is None else dumps(value)
        self.raw_headers = [*_PRIVATE]
        if value is not None:
            self.raw_headers += [*_JSON.items(), (b"content-length", b"%d" % len(self.body))]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client = _Client(send, self.raw_headers)
        with contextlib.suppress(_Gone):
            await client.start(self.status_code)
            await client.write(bytes(self.body), more=False)
        if self.background is not None:
            await self.background()


def check_heartbeat(heartbeat: float) -> float:
    if not (isinstance(heartbeat, int | float) and 0 < heartbeat < math.inf):
        raise checks.invalid("heartbeat", "a positive number of seconds", heartbeat)
    return heartbeat


class FollowingResponse(Response):
    """Keeps no state for a request, so one instance can serve any number of them."""

    media_type = "text/event-stream"

    def __init__(self, source: AnyRun | AnyChat, heartbeat: float, disclosure: Disclosure) -> None:
        self._source = source
        self._heartbeat = check_heartbeat(heartbeat)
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
            last = body.closing() if await self._follow(scope, client, body) else b""
        except SpectreError as error:
            if client.started.is_set():
                last = body.broken(error)
            else:
                status = STATUSES.get(error.code, 500)
                last = dumps({"error": self._disclosure.error(error)})
                again = {b"retry-after": b"1"} if status in (429, 503) else {}
                await client.start(status, _JSON | again)
        await client.write(last, more=False)

    async def _follow(self, scope: Scope, client: _Client, body: Format) -> bool:
        """Write all but the closing. Returns whether there is a body to close."""
        source, cursor = self._source, self._cursor(scope)
        async with contextlib.AsyncExitStack() as stack:
            if isinstance(source, AnyRun):
                events, first = await self._open(stack, cursor), b""
                if cursor is not None and has_outcome(await source.status()):
                    if (more := await self._next(events, body)) is None:
                        # 204 is the only successful status after which an EventSource does not
                        # reconnect.
                        await client.start(204)
                        return False
                    first = more
            else:
                events, first = await self._open_conversation(stack, source, cursor)
            await client.start(self.status_code)
            if scope["method"] == "HEAD":
                return False
            await client.write(body.opening() + first)
            while (more := await self._next(events, body)) is not None:
                await client.write(more)
        return True

    async def _open(
        self, stack: contextlib.AsyncExitStack, cursor: str | None
    ) -> AsyncIterator[Event]:
        follower = self._source.follow(cursor, reasoning=self._disclosure.reasoning)
        await stack.enter_async_context(follower)
        return follower

    async def _open_conversation(
        self, stack: contextlib.AsyncExitStack, chat: AnyChat, cursor: str | None
    ) -> tuple[AsyncIterator[Event], bytes]:
        """A follower, and the history before it for a page that has no cursor to go on from.

        Following from the start would take several round trips for each turn.
        """
        if cursor is not None:
            try:
                return await self._open(stack, cursor), b""
            except SpectreError as error:
                # It may have been deleted meanwhile, and an EventSource gives up on a refusal.
                if error.code != "invalid_cursor":
                    raise
        turns = history.finished(await history.read(chat))
        events = await self._open(stack, turns[-1].cursor if turns else None)
        return events, history.as_one_event(turns, self._disclosure)

    async def _next(self, events: AsyncIterator[Event], body: Format) -> bytes | None:
        """More of the body, or `None` once only its closing is left."""
        with anyio.move_on_after(_CAUGHT_UP if body.may_pause else self._heartbeat):
            async for event in events:
                if (written := body.event(event)) or body.may_pause:
                    return written
            return None
        if body.may_pause:
            assert isinstance(self._source, AnyRun)
            status = await self._source.status()
            if body.pause((*status.calls_to_approve, *status.calls_to_answer)):
                return None
        return _HEARTBEAT
