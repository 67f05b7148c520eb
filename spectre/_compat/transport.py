"""The SDK's HTTP transport, which makes each request a call on an Instance.

It is written once, as coroutines. A blocking Instance never gives them anything to wait for, so
the blocking client runs each to its end in one step, with no event loop.
"""

import contextlib
import inspect
import json
import math
from collections.abc import Coroutine
from typing import Any, Self, TypeAlias, TypeVar

# The SDK uses httpx if it finds it in sys.modules. If an adapter were the first to import it, in
# the Runtime's thread, a call in another thread could find the module half made.
import httpx  # noqa: F401
import httpx2
import msgspec
import openai

import spectre
import spectre.aio
import spectre.sync
from spectre import SpectreError
from spectre._compat import replies, requests, settings
from spectre._request.options import binding_of

User: TypeAlias = spectre.Instance | spectre.aio.Instance | spectre.sync.Instance
_T = TypeVar("_T")


def client(user: User, defaults: requests.Options) -> openai.OpenAI | openai.AsyncOpenAI:
    transport = _InstanceTransport(user, defaults)
    made: openai.OpenAI | openai.AsyncOpenAI
    if isinstance(user, spectre.sync.Instance):
        http = httpx2.Client(transport=transport, trust_env=False)
        made = openai.OpenAI(http_client=http, **settings.FIXED)
    else:
        async_http = httpx2.AsyncClient(transport=transport, trust_env=False)
        made = openai.AsyncOpenAI(http_client=async_http, **settings.FIXED)
    transport.usual_headers = settings.headers_of(made)
    return settings.with_checked_copies(made)


async def _done(call: Any) -> Any:
    """The result of a method of any Instance, whether that method blocks or must be awaited."""
    return await call if inspect.isawaitable(call) else call


def _at_once(work: Coroutine[Any, Any, _T]) -> _T:
    try:
        work.send(None)
    except StopIteration as finished:
        value: _T = finished.value
        return value
    raise AssertionError("a call on a blocking Instance waited for an event loop")


class _InstanceTransport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    def __init__(self, user: User, defaults: requests.Options) -> None:
        self._user = user
        self._defaults = defaults
        self.usual_headers: dict[str, str] = {}

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        return _at_once(self.handle_async_request(request))

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        try:
            return await self._answer(request)
        except SpectreError as error:
            _raise_if_timeout(error, request)
            # This holds even if the caller turns the SDK's retries back on.
            headers = {"x-should-retry": "false"}
            if error.retry_after is not None:
                headers["retry-after"] = str(math.ceil(error.retry_after))
            body = {"error": replies.failure(error)}
            return _whole(body, error.run_id, replies.status(error), headers)

    async def _answer(self, request: httpx2.Request) -> httpx2.Response:
        settings.check(request, self.usual_headers)
        path = request.url.path.removeprefix("/v1")
        if request.method != "POST" or path not in ("/chat/completions", "/embeddings"):
            raise SpectreError(
                "operation_unsupported",
                f"{request.method} {path[:200]} is not supported: this client serves "
                "chat.completions.create, parse and stream, and embeddings.create",
            )
        fields = requests.fields_of(request.read())
        defaults = self._defaults | {"run_id": request.headers.get("idempotency-key")}
        timeout = request.extensions["timeout"]["read"]
        if path == "/embeddings":
            wanted = requests.embedding(fields, defaults, timeout)
            result = await _done(self._user.embed(wanted.texts, **wanted.options))
            return _whole(replies.embeddings(result, encoded=wanted.base64), result.run_id)
        call = requests.completion(fields, defaults, timeout)
        if call.stream:
            return await self._stream(call, request)
        result = await self._generate(call)
        reasoning = call.options["include_reasoning"]
        return _whole(replies.completion(result, reasoning=reasoning), result.run_id)

    async def _generate(self, call: requests.Completion) -> spectre.Result:
        try:
            result: spectre.Result = await _done(self._user.generate(call.prompt, **call.options))
        except SpectreError as error:
            result = replies.as_answer(error, call.options)
        return result

    async def _stream(self, call: requests.Completion, request: httpx2.Request) -> httpx2.Response:
        user, options = self._user, call.options
        shows = {"usage": call.include_usage, "reasoning": options["include_reasoning"]}
        try:
            stream = await _done(user.stream(call.prompt, **options))
        except SpectreError as error:
            if error.code != "run_exists":
                raise
            # Only its first caller can stream a Run. Another gets the answer once it is whole.
            result = await self._generate(call)
            content = replies.Chunks(result.run_id, result.model, **shows).ending(result)
            return _events(httpx2.ByteStream(content), result.run_id)
        # Which of a route's models answers is known only with the Result.
        model = options.get("route") or binding_of(options).model
        body = _StreamedBody(
            user, stream, replies.Chunks(stream.run_id, model, **shows), request, options
        )
        await body.begin()
        return _events(body, stream.run_id)


class _StreamedBody(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """Takes an event from its Stream only when the SDK asks for more, and so holds no buffer."""

    def __init__(
        self,
        user: User,
        stream: Any,
        chunks: replies.Chunks,
        request: httpx2.Request,
        options: requests.Options,
    ) -> None:
        self._user = user
        self._blocking = isinstance(user, spectre.sync.Instance)
        self._chunks = chunks
        self._request = request
        self._options = options
        self._unread = b""
        self._over = False
        self._attach(stream)

    def _attach(self, stream: Any) -> None:
        self._stream = stream
        self._events: Any = iter(stream) if self._blocking else aiter(stream)

    async def begin(self) -> None:
        """Wait for the first chunk, so that a refusal is raised by `create`, with its status."""
        try:
            self._unread = await self._next_chunks()
        except BaseException:
            await self.aclose()
            raise

    async def _next_chunks(self) -> bytes:
        while True:
            match next(self._events) if self._blocking else await anext(self._events):
                case spectre.Delta() as delta:
                    return self._chunks.text(delta.text)
                case spectre.ToolCalled(step=step):
                    self._chunks.joined.note_tool_call(step)
                case spectre.ReasoningDelta(text=text):
                    return self._chunks.reasoning(text)
                case spectre.Committed(result=result, step=step):
                    self._over = True
                    return self._chunks.ending(result, step)
                case spectre.Failed(error=error, step=step):
                    result, self._over = replies.as_answer(error, self._options), True
                    return self._chunks.ending(result, step)
                case spectre.Superseded(error=error):
                    await self._go_on_or_raise(error)
                case event if hasattr(event, "error"):
                    raise event.error

    async def _go_on_or_raise(self, error: SpectreError) -> None:
        """Go on with the Run's next epoch if nothing has been streamed yet. Otherwise cancel the
        Run, because the SDK has no way to take back text that its reader has seen.
        """
        if not self._chunks.begun:
            # A Stream cannot be resumed if it was replaced by a steer.
            with contextlib.suppress(SpectreError):
                return self._attach(await _done(self._user.resume(self._stream)))
        reason = "its text was replaced after it had been streamed"
        await _done(self._user.run(self._stream.run_id).cancel(reason))
        error.message = (
            "the Run took back what it had streamed, which the SDK cannot do, so it was "
            "cancelled: call without stream=True to have it go on"
        )
        raise error

    async def _read(self) -> bytes:
        """The next bytes for the SDK, which are empty once the answer has ended."""
        unread, self._unread = self._unread, b""
        if unread or self._over:
            return unread
        try:
            return await self._next_chunks()
        except SpectreError as error:
            _raise_if_timeout(error, self._request)
            await self.aclose()
            return replies.frame({"error": replies.failure(error)})

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        if data := _at_once(self._read()):
            return data
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if data := await self._read():
            return data
        raise StopAsyncIteration

    def close(self) -> None:
        _at_once(self.aclose())

    async def aclose(self) -> None:
        if not self._over:
            self._over = True
            # Whoever reads on must not take the close for the end of the answer.
            error = SpectreError("cancelled", "the stream was closed before its answer ended")
            error.run_id = self._stream.run_id
            self._unread = replies.frame({"error": replies.failure(error)})
            await _done(self._stream.close() if self._blocking else self._stream.aclose())


def _raise_if_timeout(error: SpectreError, request: httpx2.Request) -> None:
    """Raise the SDK's timeout error directly, because no HTTP status makes the SDK raise it. The
    SDK does not retry an error of one of its own classes.
    """
    if error.code in replies.TIMEOUTS:
        timeout, body = openai.APITimeoutError(request), replies.failure(error)
        timeout.body, timeout.code, timeout.type = body, error.code, body["type"]
        timeout.message, timeout.args = body["message"], (body["message"],)
        raise timeout from error


def _whole(
    body: replies.Json, run_id: str | None, status: int = 200, more: dict[str, str] | None = None
) -> httpx2.Response:
    headers = _headers("application/json", run_id) | (more or {})
    try:
        content = msgspec.json.encode(body)
    except UnicodeEncodeError:  # An error may quote a lone surrogate.
        content = json.dumps(body).encode()
    return httpx2.Response(status, headers=headers, content=content)


def _events(body: httpx2.SyncByteStream, run_id: str) -> httpx2.Response:
    return httpx2.Response(200, headers=_headers("text/event-stream", run_id), stream=body)


def _headers(content_type: str, run_id: str | None) -> dict[str, str]:
    return {"content-type": content_type} | ({"x-request-id": run_id} if run_id else {})
