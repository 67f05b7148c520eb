"""What a failure of the connection means: whether the request left, and what cures it."""

import errno
import os
import socket
import ssl
from collections.abc import Iterator

import httpx

from spectre import Dispatch, SpectreError
from spectre_adapters._json import one_line
from spectre_adapters._transport import UnreadableTrust
from spectre_adapters.http._errors import status_error

CONNECT_SECONDS = 10.0

_NO_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)
_NO_SUCH_HOST = (socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME))
_TLS_HANG_UPS = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)
_CONNECTING = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.ProxyError)


def unanswered(
    provider: str, error: Exception, url: httpx.URL, proxy: httpx.Proxy | None
) -> SpectreError:
    """The error for a request that got no response head."""
    causes = list(_causes(error))
    if _lacks_descriptors(causes):
        return SpectreError(
            "too_many_open_files",
            f'no file descriptor is left to connect to provider "{provider}": '
            "raise the limit with `ulimit -n` or run fewer streams at once",
            dispatch=Dispatch.NOT_SENT,
            retryable=True,
        )
    where = f'provider "{provider}" at {_address(url)}'
    if proxy is not None:
        where += f" through the proxy {_address(proxy.url)}"
    if not isinstance(error, _CONNECTING):
        return SpectreError(
            "provider_disconnected",
            f"{where} did not answer ({_words(error)}) and may have run the request: "
            "try again if a second run is acceptable",
            dispatch=Dispatch.UNKNOWN,
            retryable=True,
        )
    if fault := _tls_fault(causes):
        return SpectreError(
            "tls_failed", f"no secure connection to {where}: {fault}", dispatch=Dispatch.NOT_SENT
        )
    cure = "check base_url and the network"
    if proxy is not None or isinstance(error, httpx.ProxyError):
        cure = "check the proxy, or exempt this host with NO_PROXY"
    why, transient = _words(error), True
    if isinstance(error, httpx.ConnectTimeout):
        why = f"no connection within {CONNECT_SECONDS:g} s"
    elif isinstance(error, httpx.ProxyError):
        transient = why.startswith(("408", "429", "5"))  # httpx gives the status only as text.
    elif any(isinstance(cause, ConnectionRefusedError) for cause in causes):
        why = "connection refused"
        if proxy is None:
            cure = "start the server or correct base_url"
    elif any(isinstance(c, socket.gaierror) and c.errno in _NO_SUCH_HOST for c in causes):
        why, transient = "no such host", False
    return SpectreError(
        "provider_unreachable",
        f"cannot reach {where} ({why}): {cure}",
        dispatch=Dispatch.NOT_SENT,
        retryable=transient,
    )


def truncated(provider: str, why: Exception | str) -> SpectreError:
    return SpectreError(
        "provider_truncated",
        f'the reply from provider "{provider}" broke off ({_words(why)}): '
        "try again if a second run is acceptable",
        dispatch=Dispatch.UNKNOWN,
        retryable=True,
    )


def redirected(response: httpx.Response, url: httpx.URL) -> SpectreError:
    """Describe a redirect by its address, without the query, which may hold a secret."""
    try:
        target = url.join(response.headers["location"])
        words = b"go to " + _address(target).encode() + target.raw_path.partition(b"?")[0]
    except (KeyError, ValueError, httpx.InvalidURL):
        words = b""
    return status_error(response.status_code, response.headers, words)


def _address(url: httpx.URL) -> str:
    """A URL with no part that may hold a secret."""
    return f"{url.scheme}://{url.netloc.decode()}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    # httpcore re-raises `from None`, which leaves the cause only as the context.
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        if isinstance(error, BaseExceptionGroup):
            for member in error.exceptions:
                yield from _causes(member)
        error = error.__cause__ or error.__context__


def _lacks_descriptors(causes: list[BaseException]) -> bool:
    if any(isinstance(cause, socket.gaierror) for cause in causes):
        # A resolver that cannot open its files may report an unknown name.
        try:
            os.close(os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            causes = [error]
    return any(isinstance(cause, OSError) and cause.errno in _NO_DESCRIPTORS for cause in causes)


def _tls_fault(causes: list[BaseException]) -> str | None:
    """Why TLS failed and the cure, unless the handshake was merely cut short."""
    for cause in causes:
        if isinstance(cause, UnreadableTrust):
            return f"the trusted certificates did not load ({cause}), so correct SSL_CERT_FILE"
        if isinstance(cause, ssl.SSLCertVerificationError):
            return (
                f"its certificate was rejected ({cause.verify_message.rstrip('.')}), so check "
                "base_url or set SSL_CERT_FILE to the authority that signed it"
            )
        if isinstance(cause, (*_TLS_HANG_UPS, ssl.SSLWantReadError, ssl.SSLWantWriteError)):
            return None
        if isinstance(cause, ssl.SSLError):
            return f"the handshake failed ({cause.reason}), so check that it serves https"
    return None


def _words(why: Exception | str) -> str:
    if isinstance(why, str):
        return why
    reasons = [c.strerror for c in _causes(why) if isinstance(c, OSError) and c.strerror]
    words = reasons[0] if reasons else str(why) or type(why).__name__
    return one_line(words).rstrip(".")
