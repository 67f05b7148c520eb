"""The I/O half of every adapter that speaks JSON over HTTP."""

import contextlib
from collections.abc import Set as AbstractSet
from contextvars import ContextVar
from typing import Any

import attrs
import msgspec
import trio

from spectre import Dispatch, RemoteStatus, SpectreError
from spectre.adapter import Adapter, Bounds, Capability, Descriptor, Endpoint, Transport
from spectre_adapters._transport import CANCELLED_UNSENT
from spectre_adapters.http._body import Body
from spectre_adapters.http._client import Client
from spectre_adapters.http._errors import status_error
from spectre_adapters.http._failures import redirected

_CAPABILITIES = frozenset({Capability.STREAM, Capability.PULL_TRANSPORT})
_MAX_ERROR_BYTES = 65_536
_ERROR_SECONDS = 2.0
_FETCH_SECONDS = 60.0

# Calls share an adapter and may share a descriptor, but each is opened and cancelled in one task.
_UNSENT: ContextVar[Descriptor | None] = ContextVar("_UNSENT", default=None)


def hung_up(descriptor: Descriptor) -> RemoteStatus:
    """What became of this task's call, now that it is cancelled."""
    return RemoteStatus.NOT_STARTED if _UNSENT.get() is descriptor else RemoteStatus.CLOSED


@attrs.frozen
class Upload:
    """A request body that is not JSON."""

    content_type: str
    content: bytes = attrs.field(repr=False)


class HttpAdapter(Adapter):
    """A dialect adds `compile` and `decoder`, and `headers` if its key is not a bearer token.

    Raises `invalid_provider` if the endpoint has no usable `base_url`, or asks for
    `background` of a dialect that can neither resume nor reconcile.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        kind = type(self)
        outlives = kind.resume is not Adapter.resume or kind.reconcile is not Adapter.reconcile
        if endpoint.background and not outlives:
            raise SpectreError(
                "invalid_provider",
                f'provider "{endpoint.name}" has an api that cannot run in the background: '
                'remove background, or use the api "openai-responses"',
            )
        self.__client = Client(endpoint)

    def capabilities(self, model: str) -> AbstractSet[Capability]:
        return _CAPABILITIES

    def headers(self, key: str | None) -> dict[str, str]:
        """The dialect's headers for one request. The endpoint's own take precedence."""
        return {"authorization": f"Bearer {key}"} if key else {}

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

    async def aclose(self) -> None:
        await self.__client.aclose()

    async def __request(self, method: str, path: str, body: Any, bounds: Bounds) -> Body:
        url, content = self.__client.url(path), _encode(body)
        headers = {"user-agent": "spectre-runtime", "accept-encoding": "identity"}
        if content is not None:
            is_upload = isinstance(body, Upload)
            headers["content-type"] = body.content_type if is_upload else "application/json"
        for layer in self.headers(self.endpoint.api_key()), self.endpoint.headers:
            headers.update((name.lower(), value) for name, value in layer.items())

        response = await self.__client.send(method, url, headers, content)
        reply = Body(response, bounds.max_transport_chunk_bytes, self.endpoint.name)
        if response.is_success:
            return reply
        words = bytearray()
        async with contextlib.aclosing(reply):
            if response.is_redirect:
                raise redirected(response, url)
            # The status stands, however little of the explanation arrives.
            with trio.move_on_after(_ERROR_SECONDS), contextlib.suppress(SpectreError):
                await reply.read_into(words, _MAX_ERROR_BYTES)
        raise status_error(response.status_code, response.headers, bytes(words[:_MAX_ERROR_BYTES]))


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
