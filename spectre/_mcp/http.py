"""A server at a URL: the SDK's transport, on a client that bounds replies and notes deliveries."""

import contextlib
import json
from collections.abc import AsyncIterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import httpx2
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client

from spectre._mcp.delivery import DELIVERY, MOST_MESSAGE_BYTES, TOO_LARGE, Delivery
from spectre.adapter import is_loopback

_SECONDS_TO_END_A_SESSION = 2
_NEVER_CONNECTED = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)
_EVENTS, _JSON = "text/event-stream", "application/json"
# A request is in doubt if the server closes an idle connection as it is sent, so none idles long.
_POOL = httpx2.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=1)


class Http:
    """Owns the HTTP client of one session, so that no cookie or header reaches another."""

    def __init__(self, url: str, headers: Mapping[str, str], seconds_to_connect: float) -> None:
        self._url = url
        self._client = _Client(
            headers={**{n: v.strip() for n, v in headers.items()}, "accept-encoding": "identity"},
            timeout=httpx2.Timeout(None, connect=seconds_to_connect),
            limits=_POOL,
            trust_env=not is_loopback(urlsplit(url).hostname or ""),
        )

    @property
    def trouble(self) -> str | None:
        """What was wrong with the last message that was posted, if anything was."""
        return self._client.trouble

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[tuple[Any, Any]]:
        async with (
            self._client,
            streamable_http_client(
                self._url,
                http_client=self._client,
                max_sse_event_size=MOST_MESSAGE_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams


class _Client(httpx2.AsyncClient):
    trouble: str | None = None

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if request.method == "DELETE":
            request.extensions["timeout"] = httpx2.Timeout(_SECONDS_TO_END_A_SESSION).as_dict()
        is_post = request.method == "POST"
        is_call = is_post and json.loads(request.content).get("method") == "tools/call"
        delivery = (DELIVERY.get() if is_call else None) or Delivery()
        delivery.left, delivery.bounced, delivery.status = True, False, None
        delivery.had_session = MCP_SESSION_ID in request.headers
        try:
            response = await super().send(request, **options)
        except httpx2.RequestError as error:
            delivery.bounced = isinstance(error, _NEVER_CONNECTED)
            if is_post:
                cause = f"{type(error).__name__}: {error}" if delivery.bounced else "no reply"
                self.trouble = f"could not be reached at {request.url.host} ({cause})"
            raise
        delivery.status = status = response.status_code
        if is_post:
            self.trouble = None if response.is_success else f"answered with HTTP status {status}"
        kind = response.headers.get("content-type", "").lower()
        is_compressed = response.headers.get("content-encoding", "identity") != "identity"
        is_no_answer = status == 202 or not kind.startswith((_EVENTS, _JSON))
        if is_compressed or (is_call and response.is_success and is_no_answer):
            await response.aclose()
            self.trouble = "sent a reply that is compressed, or is not an answer"
            raise httpx2.RemoteProtocolError(self.trouble, request=request)
        # The SDK bounds each event of a stream, and reads any other body whole.
        if not (kind.startswith(_EVENTS) and response.is_success and request.method != "DELETE"):
            assert isinstance(response.stream, httpx2.AsyncByteStream)
            response.stream = _Bounded(response.stream, self)
        return response


class _Bounded(httpx2.AsyncByteStream):
    def __init__(self, body: httpx2.AsyncByteStream, client: _Client) -> None:
        self._body, self._client = body, client

    async def __aiter__(self) -> AsyncIterator[bytes]:
        room = MOST_MESSAGE_BYTES
        chunks: Any = aiter(self._body)
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                if (room := room - len(chunk)) < 0:
                    self._client.trouble = TOO_LARGE
                    raise httpx2.ReadError(TOO_LARGE)
                yield chunk

    async def aclose(self) -> None:
        await self._body.aclose()
