"""The httpx transports that carry a provider's calls when the user brings no client.

httpx's stock transport takes a scheduler round trip per HTTP chunk, and its pool does work in
proportion to the open connections for each request. So it serves only to go through a proxy.
"""

from spectre_adapters._transport.direct import CANCELLED_UNSENT, DirectTransport, Exchange
from spectre_adapters._transport.keepalive import keep_alive_on_connect
from spectre_adapters._transport.proxy import ProxyTransport, proxy_for
from spectre_adapters._transport.request_body import RequestBody
from spectre_adapters._transport.tls import UnreadableTrust

__all__ = [
    "CANCELLED_UNSENT",
    "DirectTransport",
    "Exchange",
    "ProxyTransport",
    "RequestBody",
    "UnreadableTrust",
    "keep_alive_on_connect",
    "proxy_for",
]
