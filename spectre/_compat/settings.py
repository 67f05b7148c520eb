"""The SDK client's own settings. The Runtime would ignore a change to them, so it is refused."""

from collections.abc import Mapping
from typing import Any, TypeVar

import httpx2
import openai

from spectre._compat import replies
from spectre._compat.requests import unsupported

_Client = TypeVar("_Client", bound=openai.OpenAI | openai.AsyncOpenAI)

_BASE_URL = "http://spectre.invalid/v1/"
FIXED: Mapping[str, Any] = {
    "api_key": "unused",
    "base_url": _BASE_URL,
    # The SDK opens WebSockets without the transport, but refuses this scheme before it dials.
    "websocket_base_url": "unsupported://spectre-serves-no-websockets.invalid",
    # Retries and time limits are the Runtime's, unless the caller sets a timeout.
    "max_retries": 0,
    "timeout": None,
}

_CURE = "set keys, addresses and headers on a spectre.Provider, and choose a key with profile="
# The options that a copy of the client may set. Either the SDK applies one itself, or it shows in
# each request, where `check` can refuse it.
_COPY_OPTIONS = frozenset(
    {"timeout", "max_retries", "on_retry", "on_call_finished", "webhook_secret"}
    | {"api_key", "base_url", "organization", "project"}
    | {"default_headers", "set_default_headers", "default_query", "set_default_query"}
)
_SETTING_OF_HEADER = {
    "authorization": "api_key",
    "openai-organization": "organization",
    "openai-project": "project",
}
# The transport reads the first. The SDK, frameworks and tracers add the rest to every request.
_ALLOWED_HEADERS = frozenset(
    {"idempotency-key", "accept", "accept-encoding", "connection", "content-length"}
    | {"content-type", "host", "user-agent", "baggage", "traceparent", "tracestate"}
    | {"b3", "sentry-trace", "x-amzn-trace-id", "x-cloud-trace-context", "newrelic"}
)
_ALLOWED_PREFIXES = ("x-stainless-", "x-b3-", "x-datadog-")


def headers_of(client: openai.OpenAI | openai.AsyncOpenAI) -> dict[str, str]:
    """What a new client sends. That includes `OPENAI_ORG_ID` and the like, which presets read."""
    headers = {**client.auth_headers, **client.default_headers}
    return {name.lower(): value for name, value in headers.items() if isinstance(value, str)}


def check(request: httpx2.Request, usual_headers: Mapping[str, str]) -> None:
    """Refuse a request whose address, query or headers differ from a new client's.

    Checking the request catches a change however it was made: by a copy, an assignment or an
    argument.
    """
    if not str(request.url).startswith(_BASE_URL):
        raise unsupported("base_url", _CURE)
    if request.url.params:
        raise unsupported(min(request.url.params))
    for name, value in request.headers.items():
        allowed = name in _ALLOWED_HEADERS or name.startswith(_ALLOWED_PREFIXES)
        if not allowed and value != usual_headers.get(name):
            raise unsupported(_SETTING_OF_HEADER.get(name, name), _CURE)


def with_checked_copies(client: _Client) -> _Client:
    """Make the client refuse copies with options such as `http_client`, whose requests would bypass
    the transport, and so `check`.
    """

    def copy(**options: Any) -> _Client:
        for name, value in options.items():
            if value and name not in _COPY_OPTIONS:
                body = replies.failure(unsupported(name, _CURE))
                response = httpx2.Response(400, request=httpx2.Request("POST", _BASE_URL))
                raise openai.BadRequestError(body["message"], response=response, body=body)
        make: Any = type(client).copy
        return with_checked_copies(make(client, **options))  # type: ignore[no-any-return]

    vars(client).update(copy=copy, with_options=copy)
    return client
