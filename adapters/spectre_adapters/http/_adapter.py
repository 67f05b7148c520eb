"""The I/O half of every adapter that speaks JSON over HTTP."""

import contextlib
from collections.abc import Mapping
from collections.abc import Set as AbstractSet
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar

import attrs
import httpx
import msgspec
import trio

from spectre import Dispatch, RemoteStatus, SpectreError
from spectre.adapter import Adapter, Bounds, Capability, Descriptor, Endpoint, Transport
from spectre_adapters._transport import CANCELLED_UNSENT
from spectre_adapters.http._body import Body
from spectre_adapters.http._client import Client
from spectre_adapters.http._errors import status_error
from spectre_adapters.http._failures import redirected

if TYPE_CHECKING:
    from spectre_adapters.http._websocket import WebSocket

_CAPABILITIES = frozenset({Capability.STREAM, Capability.PULL_TRANSPORT})
_MAX_ERROR_BYTES = 65_536
_ERROR_SECONDS = 2.0
_FETCH_SECONDS = 60.0

# Calls share an adapter and may share a descriptor, but each is opened and cancelled in one task.
_UNSENT: ContextVar[Descriptor | None] = ContextVar("_UNSENT", default=None)


def hung_up(descriptor: Descriptor) -> RemoteStatus:
    """Whether the call that this task was cancelled in had been sent."""
    return RemoteStatus.NOT_STARTED if _UNSENT.get() is descriptor else RemoteStatus.CLOSED


@attrs.frozen
class Upload:
    """A request body that is not JSON, to give to `stream` or `fetch`."""

    content_type: str
    content: bytes = attrs.field(repr=False)


class HttpAdapter(Adapter):
    """A dialect adds `compile` and `decoder`, and `headers` if its key is not a bearer token.

    Raises `invalid_provider` if the endpoint has no usable `base_url`, or asks for
    `background` of a dialect that can neither resume nor reconcile.
    """

    headers_to_decoder: ClassVar[bool] = False
    """Set this to have the `response_headers` of a `FrameDecoder` filled in."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        kind = type(self)
        outlives = kind.resume is not Adapter.resume or kind.reconcile is not Adapter.reconcile
        if endpoint.background and not outlives:
            raise SpectreError(
                "invalid_provider",
                f'provider "{endpoint.name}" has an api that cannot run in the background: '
                'remove background, or use the api "openai-responses"',
                field="background",
            )
        self.__client = Client(endpoint)

    def capabilities(self, model: str) -> AbstractSet[Capability]:
        return _CAPABILITIES

    def headers(self, key: str | None) -> dict[str, str]:
        """The dialect's headers for one request. The endpoint's own take precedence."""
        return {"authorization": f"Bearer {key}"} if key else {}

    async def sign_http(self, request: httpx.Request) -> None:
        """Add to the headers or the query of a request whose method, URL and bytes are final.

        The secrets are in `self.endpoint.credential()`. Whatever this raises is `not_sent`.
        """

    def read_headers(self, status: int, headers: Mapping[str, str]) -> None:
        """See the head of every response, before its body. It may raise `SpectreError`."""

    def map_error(
        self, error: SpectreError, headers: Mapping[str, str], body: bytes
    ) -> SpectreError:
        """Correct the reading of a status other than 2xx: change `error`, or return another.

        The reason `invalid_api_key` has the credential refreshed, as status 401 does.
        """
        return error

    async def open(self, descriptor: Descriptor, bounds: Bounds) -> Transport:
        CANCELLED_UNSENT.set(False)
        try:
            return await self.stream("POST", descriptor.path, descriptor.body, bounds)
        finally:
            _UNSENT.set(descriptor if CANCELLED_UNSENT.get() else None)

    async def cancel(self, descriptor: Descriptor, request_id: str | None) -> RemoteStatus:
        return hung_up(descriptor)

    async def stream(self, method: str, path: str, body: Any, bounds: Bounds) -> Transport:
        """Send one request, with `body` as JSON unless it is `None`, and return its reply's body.

        Any status but 2xx is raised. The items are non-empty `bytes` of at most
        `max_transport_chunk_bytes`, and the caller closes the transport.
        """
        return await self.__request(method, path, body, bounds)

    async def fetch(self, method: str, path: str, body: Any, bounds: Bounds) -> Any:
        """As `stream`, but return the whole reply as JSON data, or `None` if it is empty.

        The reply may be as large as one wire event, and must come within a minute.
        """
        limit, data = bounds.max_parser_residual_bytes, bytearray()
        provider = f'provider "{self.endpoint.name}"'
        with trio.move_on_after(_FETCH_SECONDS) as scope:
            async with contextlib.aclosing(
                await self.__request(method, path, body, bounds)
            ) as reply:
                await reply.read_into(data, limit)
        if scope.cancelled_caught:
            raise SpectreError(
                "provider_stall_timeout",
                f"{provider} gave no whole reply within {_FETCH_SECONDS:g} s: try again later",
                dispatch=Dispatch.UNKNOWN,
                retryable=True,
            )
        if len(data) > limit:
            raise SpectreError(
                "provider_stream_overflow",
                f"{provider} sent a reply of more than {limit} bytes: "
                "raise max_parser_residual_bytes",
                dispatch=Dispatch.UNKNOWN,
            )
        try:
            return msgspec.json.decode(data) if data else None
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            raise SpectreError(
                "provider_protocol_error",
                f"{provider} sent a reply that is not JSON: check base_url",
                dispatch=Dispatch.UNKNOWN,
            ) from None

    async def preflight(self, path: str, body: Any, bounds: Bounds) -> Any:
        """As `fetch`, for a question that generates nothing, so that its failure costs nothing.

        It is a GET if `body` is `None`, and otherwise a POST.
        """
        try:
            return await self.fetch("GET" if body is None else "POST", path, body, bounds)
        except SpectreError as error:
            # Even if this request was sent, the call that generates was not, so nothing is billed.
            if error.dispatch is not Dispatch.REFUSED:
                error.dispatch = Dispatch.NOT_SENT
            raise

    async def websocket(self, path: str, bounds: Bounds) -> "WebSocket":
        """Open a WebSocket, which has `send(text)`, `receive()` and `aclose()`.

        It needs the extra `realtime`. The caller closes it.
        """
        from spectre_adapters.http._websocket import connect

        headers = self.__headers()
        return await connect(
            self.endpoint,
            lambda client, upgrade: self.__send(client, "GET", path, headers | upgrade, None),
            bounds,
        )

    async def aclose(self) -> None:
        await self.__client.aclose()

    async def __request(self, method: str, path: str, body: Any, bounds: Bounds) -> Body:
        content, headers = _encode(body), {}
        if content is not None:
            is_upload = isinstance(body, Upload)
            headers["content-type"] = body.content_type if is_upload else "application/json"
        headers |= self.__headers()
        response = await self.__send(self.__client, method, path, headers, content)
        limit = bounds.max_transport_chunk_bytes
        return Body(response, limit, self.endpoint.name, with_headers=self.headers_to_decoder)

    def __headers(self) -> dict[str, str]:
        headers = {"user-agent": "spectre-runtime", "accept-encoding": "identity"}
        for layer in self.headers(self.endpoint.api_key()), self.endpoint.headers:
            headers.update((name.lower(), value) for name, value in layer.items())
        return headers

    async def __send(
        self,
        client: Client,
        method: str,
        path: str,
        headers: Mapping[str, str],
        content: bytes | None,
    ) -> httpx.Response:
        """Return a response that is not a refusal, which the caller closes."""
        url = client.url(path)
        response = await client.send(method, url, headers, content, self.sign_http)
        status, words = response.status_code, bytearray()
        try:
            self.read_headers(status, response.headers)
            if response.is_success or (status == 101 and "upgrade" in headers):
                return response
        except BaseException:
            await Body(response, _MAX_ERROR_BYTES, self.endpoint.name).aclose()
            raise
        async with contextlib.aclosing(
            Body(response, _MAX_ERROR_BYTES, self.endpoint.name)
        ) as reply:
            if response.is_redirect:
                raise self.map_error(redirected(response, url), response.headers, b"")
            # The status is reported even if its body cannot be read.
            with trio.move_on_after(_ERROR_SECONDS), contextlib.suppress(SpectreError):
                await reply.read_into(words, _MAX_ERROR_BYTES)
        said = bytes(words[:_MAX_ERROR_BYTES])
        error = status_error(status, response.headers, said)
        dispatch, mapped = error.dispatch, self.map_error(error, response.headers, said)
        mapped.dispatch, mapped.status = mapped.dispatch or dispatch, mapped.status or status
        raise mapped


def _encode(body: Any) -> bytes | None:
    if isinstance(body, Upload):
        return body.content
    try:
        return None if body is None else msgspec.json.encode(body)
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError) as error:
        raise SpectreError(
            "invalid_request",
            f"the request cannot be written as JSON ({type(error).__name__}): "
            "use only JSON values and valid Unicode text",
            dispatch=Dispatch.NOT_SENT,
        ) from None
