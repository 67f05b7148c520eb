"""The process's one TLS context."""

import os
import ssl
import threading

import httpx
import trio

_built: dict[tuple[str | None, str | None], ssl.SSLContext] = {}
_building = threading.Lock()


async def default_context() -> ssl.SSLContext:
    """A context that trusts the system's store, or else SSL_CERT_FILE and SSL_CERT_DIR if set.

    Loading a bundle takes tens of milliseconds, so it is done once, in a thread.
    """
    source = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
    try:
        return _built.get(source) or await trio.to_thread.run_sync(
            _build, source, abandon_on_cancel=True
        )
    except OSError as error:
        raise httpx.ConnectError("no trusted certificates") from UnreadableTrust(error)


class UnreadableTrust(Exception):
    """The trusted certificates could not be loaded."""

    def __init__(self, cause: OSError) -> None:
        super().__init__(cause.strerror)
        self.__cause__ = cause


def _build(source: tuple[str | None, str | None]) -> ssl.SSLContext:
    with _building:
        if source not in _built:
            file, folder = source
            context = ssl.create_default_context(cafile=file or None, capath=folder or None)
            context.set_alpn_protocols(["http/1.1"])
            _built.clear()
            _built[source] = context
        return _built[source]
