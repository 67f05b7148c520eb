"""Keeping a credential until it nears its expiry, with one refresh for all who need it.

The first call that finds nothing fresh does the refresh in its own task, and the others wait for
it. If that call is cancelled, one of them takes over. A credential with no expiry is never shared,
because a key function may choose its key by the caller's context variables.
"""

import copy
import errno
import socket
import time
from collections.abc import Awaitable, Callable, Iterator

import attrs
import trio

from spectre._values.credential import Credential
from spectre._values.errors import SpectreError

# Cloud SDKs keep a token until a few minutes before its end, so they have a new one by now.
_MARGIN = 60.0
_PASSING_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_NO_ROUTE = frozenset({errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH})
_MOST_CAUSES = 64

Fetch = Callable[[], Awaitable[Credential | None]]


@attrs.define
class _Refresh:
    done: trio.Event = attrs.Factory(trio.Event)
    shared: Credential | SpectreError | None = None


@attrs.define
class Cache:
    """Owns one credential. `shares` says that the last one had an expiry, if that is known."""

    _shares: bool | None = None
    _kept: Credential | None = None
    _refresh_at: float = 0.0
    _refresh: _Refresh | None = None

    @property
    def valid(self) -> Credential | None:
        """What is kept, if it has not expired, though it may be due for a refresh."""
        kept = self._kept
        return kept if kept and time.time() < (kept.expires_at or 0) else None

    def keep(self, credential: Credential | None) -> None:
        expires_at = credential.expires_at if credential else None
        self._shares = expires_at is not None
        self._kept = credential if self._shares else None
        if expires_at is not None:
            self._refresh_at = expires_at - min(_MARGIN, (expires_at - time.time()) / 2)

    def drop(self, refused: Credential | None) -> None:
        """Of many calls that were refused together, only the first causes a refresh."""
        if self._kept is refused:
            self._kept = None

    async def get(self, fetch: Fetch, deadline: float, too_slow: SpectreError) -> Credential | None:
        """A refresh that fails for a passing cause is an error only once nothing valid is left."""
        error = too_slow
        with trio.move_on_at(deadline):
            try:
                return await self._get(fetch)
            except SpectreError as failure:
                error = failure
        if error.retryable and self.valid:
            return self._kept
        raise error

    async def _get(self, fetch: Fetch) -> Credential | None:
        while True:
            if self.valid and (self._refresh or time.time() < self._refresh_at):
                return self._kept
            if self._shares is False:
                self.keep(credential := await fetch())
                return credential
            if (refresh := self._refresh) is None:
                return await self._lead(fetch)
            await refresh.done.wait()
            if isinstance(refresh.shared, SpectreError):
                raise copy.copy(refresh.shared)
            if refresh.shared is not None:
                return refresh.shared

    async def _lead(self, fetch: Fetch) -> Credential | None:
        refresh = self._refresh = _Refresh()
        try:
            self.keep(credential := await fetch())
            refresh.shared = self._kept
            return credential
        except SpectreError as error:
            if self._shares or error.retryable:
                refresh.shared = error
            raise
        finally:
            self._refresh = None
            refresh.done.set()


def may_pass(error: BaseException) -> bool:
    """Whether a failure to fetch a credential is the network's, or a busy server's.

    Every SDK has its own exceptions, but raises them from these.
    """
    import httpx

    passing = (ConnectionError, TimeoutError, socket.gaierror, trio.TooSlowError)
    broken = (httpx.NetworkError, httpx.TimeoutException, httpx.RemoteProtocolError)
    for cause in _causes(error):
        if isinstance(cause, SpectreError):
            return cause.retryable
        if isinstance(cause, (*passing, *broken)):
            return True
        if isinstance(cause, OSError) and cause.errno in _NO_ROUTE:
            return True
        # httpx and requests keep the status in a response, and urllib and aiohttp on the error.
        response = getattr(cause, "response", None)
        status = getattr(response, "status_code", None) or getattr(cause, "status", None)
        if isinstance(status, int):
            return status in _PASSING_STATUSES
    return False


def _causes(error: BaseException) -> Iterator[BaseException]:
    todo = [error]
    for _ in range(_MOST_CAUSES):
        if not todo:
            return
        yield (error := todo.pop())
        if cause := error.__cause__ or error.__context__:
            todo.append(cause)
        if isinstance(error, BaseExceptionGroup):
            todo += error.exceptions
