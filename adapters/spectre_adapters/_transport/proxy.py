"""Which proxy the environment names for a URL, and httpx's stock transport through it."""

import ipaddress
import math
import re
import urllib.request
from typing import Any

import httpx
import trio

from spectre.adapter import is_loopback
from spectre_adapters._transport.keepalive import keep_alive_on_connect
from spectre_adapters._transport.pool import IDLE_SECONDS, MAX_IDLE
from spectre_adapters._transport.tls import default_context

_LIMITS = httpx.Limits(
    max_connections=None, max_keepalive_connections=MAX_IDLE, keepalive_expiry=IDLE_SECONDS
)


def proxy_for(url: httpx.URL) -> httpx.Proxy | None:
    """Raises `ValueError` or `httpx.InvalidURL` if the setting is not a proxy's URL."""
    settings = urllib.request.getproxies()
    address = settings.get(url.scheme) or settings.get("all")
    exemptions = settings.get("no", "").lower().replace(",", " ").split()
    if not address or any(_exempts(entry, url) for entry in exemptions):
        return None
    address = address if "://" in address else f"http://{address}"
    if not is_loopback(url.host):
        # Desktops write a SOCKS proxy with no version.
        return httpx.Proxy(re.sub(r"(?i)\Asocks:", "socks5:", address))
    try:
        proxy = httpx.Proxy(address)
    except (ValueError, httpx.InvalidURL):
        return None
    # Another machine cannot reach our loopback, and would see a key that was meant to stay here.
    return proxy if is_loopback(proxy.url.host) else None


def _exempts(entry: str, url: httpx.URL) -> bool:
    """Whether a NO_PROXY entry (`*`, a network, or a host with or without a port) covers it."""
    if entry == "*":
        return True
    port = url.port or (443 if url.scheme == "https" else 80)
    entry = entry.removeprefix(f"{url.scheme}://")
    # In an IPv6 address without brackets, the last number is no port.
    if entry.count(":") == 1 or "]:" in entry:
        entry = entry.removesuffix(f":{port}")
    domain = entry.lstrip("*").strip(".")
    return _is_within(url.host, entry.strip("[]")) or (
        domain != "" and f".{url.host.rstrip('.')}".endswith(f".{domain}")
    )


def _is_within(host: str, network: str) -> bool:
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False


class ProxyTransport(httpx.AsyncBaseTransport):
    """The stock transport, for which setting up a tunnel counts as connecting.

    Left alone, it reports a proxy that hangs up on CONNECT as it does a provider that hangs up on
    the request, and only the first of these is safe to retry.
    """

    def __init__(self, proxy: httpx.Proxy) -> None:
        self._proxy = proxy
        self._stock: httpx.AsyncHTTPTransport | None = None

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        stock = self._stock or await self._make_stock()
        setup = _Setup(request.extensions.get("timeout", {}).get("connect"))
        request.extensions["trace"] = setup.trace
        try:
            with setup.scope:
                return await stock.handle_async_request(request)
        except (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError) as error:
            if setup.done:
                raise
            raise httpx.ConnectError(str(error)) from error
        finally:
            await setup.abandon()
        raise httpx.ConnectTimeout("the proxy made no connection in time")

    async def aclose(self) -> None:
        if self._stock is not None:
            await self._stock.aclose()

    async def _make_stock(self) -> httpx.AsyncHTTPTransport:
        context = await default_context()
        if self._proxy.url.scheme == "https":
            self._proxy.ssl_context = context
        try:
            self._stock = self._stock or httpx.AsyncHTTPTransport(
                verify=context, proxy=self._proxy, limits=_LIMITS
            )
        except ImportError as error:
            raise httpx.ProxyError('SOCKS needs `pip install "httpx[socks]"`') from error
        return self._stock


class _Setup:
    """Follows httpcore's trace of one request, up to the moment that it starts to leave."""

    def __init__(self, timeout: float | None) -> None:
        self.scope = trio.move_on_after(math.inf if timeout is None else timeout)
        self.done = False
        self._stream: Any = None

    async def trace(self, event: str, info: dict[str, Any]) -> None:
        await keep_alive_on_connect(event, info)
        if event.endswith("connect_tcp.complete"):
            self._stream = info["return_value"]
        elif (
            event.endswith("send_request_headers.started") and info["request"].method != b"CONNECT"
        ):
            self.done = True
            self.scope.deadline = math.inf

    async def abandon(self) -> None:
        """Close an unfinished tunnel, which httpcore leaves open if cancelled in a handshake."""
        if not self.done and self._stream is not None:
            with trio.CancelScope(shield=True):
                await self._stream.aclose()
