"""TCP keep-alive. A NAT may forget a connection after two silent minutes, and models think longer.

The probes also end a call whose server has vanished, about three minutes after its last byte.
"""

import contextlib
import socket
from typing import Any

# Each system has only some of these names: macOS calls the idle time TCP_KEEPALIVE.
_SETTINGS = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 20, "TCP_KEEPCNT": 6}
_OPTIONS = [(getattr(socket, name), n) for name, n in _SETTINGS.items() if hasattr(socket, name)]


def keep_alive(sock: socket.socket) -> None:
    """A socket on which the user's client has already turned it on keeps its own timings."""
    # If the connection is already broken, the first write says so.
    with contextlib.suppress(OSError):
        if not sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _OPTIONS:
                sock.setsockopt(socket.IPPROTO_TCP, option, value)


async def keep_alive_on_connect(event: str, info: dict[str, Any]) -> None:
    """A `trace` hook for httpcore, whose own `socket_options` do not reach a proxy's socket."""
    if event.endswith("connect_tcp.complete") and (
        sock := info["return_value"].get_extra_info("socket")
    ):
        keep_alive(sock)
