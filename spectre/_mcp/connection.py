"""One session with a server, on the SDK's client.

The client's block ends when its transport fails, so it has a task of its own, `run`. Calls are made
from their tools' tasks.
"""

import contextlib
import logging
import math
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, Self, cast

import mcp_types as types
import trio
from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.shared.message import SessionMessage
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from spectre import _threads
from spectre._errors.error import SpectreError
from spectre._mcp import results
from spectre._mcp.declaration import Declaration, Down
from spectre._mcp.delivery import DELIVERY, Delivery, NotSent
from spectre._mcp.http import Http
from spectre._mcp.listing import Offered
from spectre._mcp.stdio import Stdio
from spectre._request.tool_context import CallLost, ToolContext
from spectre._values.messages import Part, Text, ToolResult

_MOST_PAGES, _MOST_TOOLS, _MOST_LISTING_BYTES = 100, 1000, 4_000_000
_MOST_ROUNDS, _BETWEEN_ROUNDS = 10, 0.25
_SECONDS_TO_PASS_A_CANCEL = 0.5
_SECONDS_TO_SUBSCRIBE = 2
_LONGEST_REMARK = 1000
_IDEMPOTENCY_KEY = "spectre/idempotencyKey"
_ELICITATION = "a question for the user (elicitation)"
_SAMPLING = "a question for a model (sampling)"
_QUESTIONS = {"elicitation/create": _ELICITATION, "sampling/createMessage": _SAMPLING}
_CAPABILITIES = {"elicitation": _ELICITATION, "sampling": _SAMPLING}
# The SDK reports these as if the server had, under a code that servers also use for any error.
_CUT_OFF = ("Connection closed", "SSE stream")

_log = logging.getLogger("spectre")


class Connection:
    """Owns a transport. `on_news` is called when its listing changes, and when it is retired.

    Only a connection that has `on_news` asks to be told of changes.
    """

    def __init__(
        self,
        server: Declaration,
        headers: Mapping[str, str],
        on_news: Callable[[], None] | None = None,
    ) -> None:
        self.is_retired = False
        self.ended = trio.Event()
        self._server = server
        self._on_news = on_news
        self._transport = (
            Http(server.url, headers, server.start_timeout) if server.url else Stdio(server)
        )
        self._client: Client | None = None
        self._opened = trio.Event()
        self._failure: Exception | None = None
        self._calls: set[Delivery] = set()
        self._scope = trio.CancelScope()
        self._linger_until = -math.inf

    @property
    def is_busy(self) -> bool:
        return bool(self._calls)

    @property
    def trouble(self) -> str:
        return self._explained(self._failure)

    async def run(self) -> None:
        """Hold the session until it fails, or is retired and has no calls left."""
        us = types.Implementation(name="spectre", version="1")
        client = Client(self._tapped(), client_info=us, cache=None, validate_tool_results=False)
        try:
            with self._scope:
                async with client, contextlib.AsyncExitStack() as stack:
                    await self._subscribe(client, stack)
                    self._client = client
                    self._opened.set()
                    await trio.sleep_forever()
        except Exception as error:  # noqa: BLE001 - whatever a server can make the SDK raise
            self._failure = error
        finally:
            self.retire()
            self._opened.set()
            self.ended.set()

    async def wait_until_open(self) -> None:
        """Raises `Down`."""
        await self._opened.wait()
        if self._client is None:
            raise Down(self.trouble)

    def retire(self) -> None:
        """Take no more calls, and close once those under way have ended."""
        was_retired, self.is_retired = self.is_retired, True
        if not self._calls:
            self._scope.deadline = self._linger_until
        if self._on_news and not was_retired:
            self._on_news()

    async def tools(self) -> list[Offered]:
        """Raises `Down`, or `SpectreError` for a listing that is too large."""
        assert self._client is not None
        offered: list[Offered] = []
        cursor, size = None, 0
        for _ in range(_MOST_PAGES):
            try:
                page = await self._client.list_tools(cursor=cursor)
            except Exception as error:  # noqa: BLE001 - as in `run`
                raise Down(self._explained(error)) from None
            if len(offered) + len(page.tools) > _MOST_TOOLS:
                break
            offered += (new := [_offered(tool) for tool in page.tools])
            if (size := size + _threads.size_of(new)) > _MOST_LISTING_BYTES:
                break
            if not (cursor := page.next_cursor):
                return offered
        raise SpectreError(
            "tool_server_unavailable",
            f'MCP server "{self._server.name}" lists over {_MOST_TOOLS:,} tools, {_MOST_PAGES} '
            f"pages or {_MOST_LISTING_BYTES:,} bytes: have it offer fewer tools",
        )

    async def call(self, name: str, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Raises `NotSent` or `CallLost`. If it is cancelled, the server is told."""
        self._calls.add(delivery := Delivery())
        token = DELIVERY.set(delivery)
        try:
            parts, is_error = await self._outcome(name, arguments, context, delivery)
        except BaseException:
            self._linger_until = trio.current_time() + _SECONDS_TO_PASS_A_CANCEL
            raise
        finally:
            DELIVERY.reset(token)
            self._calls.remove(delivery)
            if self.is_retired:
                self.retire()
        parts += (
            Text(f"[The server had {question}, which was refused: Spectre passes none on.]")
            for question in sorted(delivery.questions)
        )
        return ToolResult(context.call_id, parts or "", is_error=is_error)

    async def _outcome(
        self, name: str, arguments: dict[str, Any], context: ToolContext, delivery: Delivery
    ) -> tuple[list[Part], bool]:
        seconds = self._server.timeout or math.inf
        try:
            with trio.move_on_after(seconds):
                result = await self._ask(name, arguments, context, delivery)
                if result is None:
                    return [Text("The tool did not finish, since it needs more input.")], True
                return results.parts_of(result), result.is_error
        except ValidationError:
            if delivery.left:
                return [Text("The tool ran, but its answer was malformed.")], True
            return [Text("This call was not run, since its arguments cannot be sent.")], True
        except MCPError as error:
            return [Text(self._refusal(error, delivery))], True
        except Exception as error:  # noqa: BLE001 - as in `run`
            raise self._unanswered(delivery, self._explained(error)) from None
        raise self._unanswered(delivery, f"gave no result in {seconds:g} s")

    async def _ask(
        self, name: str, arguments: dict[str, Any], context: ToolContext, delivery: Delivery
    ) -> types.CallToolResult | None:
        """None if the server wants something that it cannot have."""
        assert self._client is not None

        async def tell(progress: float, total: float | None, message: str | None) -> None:
            remark = message and message[:_LONGEST_REMARK]
            with contextlib.suppress(SpectreError):  # It is not JSON, such as an infinite total.
                context.progress({"progress": progress, "total": total, "message": remark})

        meta: Any = {_IDEMPOTENCY_KEY: context.idempotency_key}
        state = None
        for number in range(_MOST_ROUNDS):
            try:
                result = await self._client.session.call_tool(
                    name,
                    arguments,
                    progress_callback=tell,
                    request_state=state,
                    meta=meta,
                    allow_input_required=True,
                )
            except MCPError as error:
                if number or error.code != types.HEADER_MISMATCH or delivery.status != 400:
                    raise
                # The call was refused. The listing tells the SDK which arguments go in headers too.
                delivery.bounced = True
                await self.tools()
                continue
            if isinstance(result, types.CallToolResult):
                return result
            if result.input_requests:
                for request in result.input_requests.values():
                    self._note(_QUESTIONS.get(request.method), {delivery})
                break
            state = result.request_state  # The server only wants to be asked again.
            await trio.sleep(_BETWEEN_ROUNDS)
        return None

    def _refusal(self, error: MCPError, delivery: Delivery) -> str:
        """What the model is told of a server's error. It raises if the server gave none."""
        status = delivery.status or 200
        if delivery.had_session and status in (400, 404):  # It has forgotten the session.
            self.retire()
            raise NotSent(f"answered with HTTP status {status}")
        is_cut_off = error.code == types.CONNECTION_CLOSED and error.message.startswith(_CUT_OFF)
        is_refused = 300 <= status < 500
        if isinstance(error, ConnectionClosedError) and not is_refused:
            self.retire()
            raise self._unanswered(delivery, self._explained(error))
        # A gateway answers with a 5xx when it has lost the server, which may be at work still.
        if not is_refused and (is_cut_off or status >= 500 or error.code == types.PARSE_ERROR):
            raise self._unanswered(delivery, self._explained(error))
        if error.code == types.URL_ELICITATION_REQUIRED:
            self._note(_ELICITATION, {delivery})
        match error.data:
            case {"requiredCapabilities": dict(needed)}:
                for capability in needed:
                    self._note(_CAPABILITIES.get(capability), {delivery})
        if status == 401:
            self.retire()  # The next connection reads its headers' variables again.
        how = f"HTTP status {status}" if is_refused else f"error {error.code}"
        return f"The server answered with {how}: {error.message}"

    def _unanswered(self, delivery: Delivery, why: str) -> Exception:
        if not delivery.may_have_arrived:
            return NotSent(why)
        _log.warning('a call is unanswered, since MCP server "%s" %s', self._server.name, why)
        return CallLost()

    def _explained(self, error: BaseException | None) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, Down):
            return str(error)
        if trouble := self._transport.trouble:
            return trouble
        if error is None or isinstance(error, ConnectionClosedError):
            return "closed the connection"
        if isinstance(error, MCPError):
            return f"failed with error {error.code}: {error.message[:200]!r}"
        return f"does not follow the protocol ({type(error).__name__})"

    def _note(self, question: str | None, calls: set[Delivery]) -> None:
        if question is None:
            return
        if any(question not in call.questions for call in calls):
            _log.warning(
                'MCP server "%s" had %s, which was refused: Spectre passes none on',
                *(self._server.name, question),
            )
        for call in calls:
            call.questions.add(question)

    async def _subscribe(self, client: Client, stack: contextlib.AsyncExitStack) -> None:
        """From the protocol of 2026 on, a server tells of changes only if it is asked to."""
        offer = client.server_capabilities.tools
        is_modern = client.protocol_version in MODERN_PROTOCOL_VERSIONS
        if self._on_news and is_modern and offer and offer.list_changed:
            with trio.move_on_after(_SECONDS_TO_SUBSCRIBE), contextlib.suppress(MCPError):
                await stack.enter_async_context(client.listen(tools_list_changed=True))

    @contextlib.asynccontextmanager
    async def _tapped(self) -> AsyncIterator[tuple[Any, Any]]:
        async with self._transport.open() as (inbox, outbox):
            yield _Tap(inbox, self._hear, self._hang_up), outbox

    def _hear(self, item: SessionMessage | Exception) -> None:
        """The SDK refuses a question, since it has no callback for one. It does not say which call
        the question belongs to, so each call under way is told, though not what was asked.
        """
        method = getattr(getattr(item, "message", None), "method", "")
        if method == "notifications/tools/list_changed" and self._on_news:
            self._on_news()
        self._note(_QUESTIONS.get(method), self._calls)

    def _hang_up(self) -> None:
        # While it is opening, the handshake fails by itself, and with the better error.
        if self._client is not None:
            self.retire()


class _Tap:
    """The SDK's read stream, which shows each message to `hear` in order, and tells of its end."""

    def __init__(self, inbox: Any, hear: Callable[[Any], None], end: Callable[[], None]) -> None:
        self._inbox, self._hear, self._end = inbox, hear, end

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> SessionMessage | Exception:
        self._hear(item := await anext(self._inbox))
        return cast(SessionMessage | Exception, item)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._end()
        await self._inbox.aclose()


def _offered(tool: types.Tool) -> Offered:
    hints = tool.annotations
    is_repeatable = bool(hints and (hints.read_only_hint or hints.idempotent_hint))
    return Offered(tool.name, tool.description or "", tool.input_schema, is_repeatable)
