"""Sends a provider's requests: by the user's client, through a proxy, or directly."""

import functools
from collections.abc import Awaitable, Callable, Mapping

import httpx

from spectre import Dispatch, SpectreError
from spectre.adapter import Endpoint
from spectre_adapters._transport import (
    CANCELLED_UNSENT,
    DirectTransport,
    ProxyTransport,
    RequestBody,
    keep_alive_on_connect,
    proxy_for,
)
from spectre_adapters.http._failures import CONNECT_SECONDS, unanswered

# The runtime times everything after the connection is made.
_TIMEOUT = httpx.Timeout(None, connect=CONNECT_SECONDS).as_dict()
_PATHS_REMEMBERED = 32  # Making a URL takes longer than sending a short request.


class Client:
    """Calls our own transports without an `httpx.AsyncClient`, so that no cookie is kept."""

    def __init__(self, endpoint: Endpoint, direct: httpx.AsyncBaseTransport | None = None) -> None:
        """`direct` replaces the transport that is used where no proxy applies."""
        self._provider = endpoint.name
        self._users = endpoint.http_client
        try:
            self._base = httpx.URL(endpoint.base_url or "")
        except httpx.InvalidURL:
            self._base = httpx.URL()
        base = self._base
        if base.scheme not in ("http", "https") or not base.host or (base.port or 0) > 65_535:
            problem = "needs an address: set base_url to an http:// or https:// URL"
            raise self._invalid(problem, field="base_url")
        try:
            self._proxy = proxy_for(base) if self._users is None else None
        except (ValueError, httpx.InvalidURL):
            raise self._invalid(
                f"has a proxy that is not a valid URL: correct {base.scheme.upper()}_PROXY "
                "or ALL_PROXY"
            ) from None
        self.url = functools.lru_cache(_PATHS_REMEMBERED)(self._url)
        self._transport = (
            ProxyTransport(self._proxy) if self._proxy else direct or DirectTransport()
        )

    def _url(self, path: str) -> httpx.URL:
        """`path` under the base URL, with the queries of both. It cannot change the host."""
        prefix, _, base_query = self._base.raw_path.decode().partition("?")
        path, _, query = path.partition("?")
        query = "&".join(filter(None, (base_query, query)))
        try:
            return self._base.copy_with(
                path=prefix.rstrip("/") + path, query=query.encode() or None
            )
        except (httpx.InvalidURL, UnicodeError):
            raise SpectreError(
                "invalid_request",
                f'the request to provider "{self._provider}" has a path that no URL can hold: '
                "check the model's name",
                dispatch=Dispatch.NOT_SENT,
            ) from None

    async def send(
        self,
        method: str,
        url: httpx.URL,
        headers: Mapping[str, str],
        content: bytes | None,
        sign: Callable[[httpx.Request], Awaitable[None]],
    ) -> httpx.Response:
        """Send once, and return at the response's head. The caller closes the response."""
        try:
            request = self._request(method, url, headers, content)
            await self._signed(request, sign)
            if self._users is None:
                return await self._transport.handle_async_request(request)
            if self._users.is_closed:
                raise self._invalid("has a closed http_client: keep it open as long as the Runtime")
            return await self._users.send(request, stream=True, follow_redirects=False)
        except (httpx.LocalProtocolError, UnicodeEncodeError):
            # These errors' messages quote the header, which may hold a key, so they are not passed
            # on.
            raise self._invalid(
                "has a header that HTTP cannot carry: keep headers to printable ASCII"
            ) from None
        except httpx.HTTPStatusError as error:
            # An event hook on the user's client raised this, and httpx has closed the body.
            return httpx.Response(error.response.status_code, headers=error.response.headers)
        except (httpx.RequestError, OSError) as error:
            raise unanswered(self._provider, error, url, self._proxy) from error

    async def _signed(
        self, request: httpx.Request, sign: Callable[[httpx.Request], Awaitable[None]]
    ) -> None:
        try:
            await sign(request)
        except SpectreError as error:
            error.dispatch = Dispatch.NOT_SENT
            raise
        except Exception as error:  # noqa: BLE001 - a signer's words may quote a key
            raise SpectreError(
                "invalid_api_key",
                f'the request to provider "{self._provider}" could not be signed '
                f"({type(error).__name__}): check the parts of its credential",
                dispatch=Dispatch.NOT_SENT,
            ) from None
        except BaseException:
            CANCELLED_UNSENT.set(True)
            raise

    async def aclose(self) -> None:
        await self._transport.aclose()

    def _request(
        self, method: str, url: httpx.URL, headers: Mapping[str, str], content: bytes | None
    ) -> httpx.Request:
        if (users := self._users) is not None:
            # Not `build_request`, which adds the client's cookies and can drop the URL's query.
            headers = {**users.headers, **headers}
            url = url.copy_merge_params(users.params) if users.params else url
        extensions = {"timeout": _TIMEOUT, "trace": keep_alive_on_connect}
        # With `content=`, httpx would add these two headers itself, and take thrice as long.
        usual = {"host": url.netloc.decode()}
        if content is not None or method in ("POST", "PUT", "PATCH"):
            usual["content-length"] = str(len(content or b""))
        body = RequestBody(content or b"")
        request = httpx.Request(
            method, url, headers=usual | {**headers}, stream=body, extensions=extensions
        )
        request.read()
        if url.userinfo:
            return next(httpx.BasicAuth(url.username, url.password).auth_flow(request))
        return request

    def _invalid(self, problem: str, field: str | None = None) -> SpectreError:
        message = f'provider "{self._provider}" {problem}'
        return SpectreError("invalid_provider", message, dispatch=Dispatch.NOT_SENT, field=field)
