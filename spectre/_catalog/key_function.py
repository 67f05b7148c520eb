"""Calling a user's key function, which may block, fail, or be unsafe for threads."""

import errno
import inspect
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

import trio

from spectre._errors.error import SpectreError
from spectre._threads import Threads, is_async

_THREADS = 4  # One thread does the work. The others are spares, in case calls hang.
_PASSING_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_NO_ROUTE = frozenset({errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH})
_MOST_CAUSES = 64


class KeyCaller:
    """Awaits an async function, and runs a plain one in a worker thread, one call at a time.

    A thread cannot be stopped, so the next call waits for the one before it even if that caller was
    cancelled. A call that outlasts its caller's deadline is assumed to hang, and later calls no
    longer wait for it.
    """

    def __init__(self) -> None:
        self._threads = Threads(_THREADS)
        self._queue = trio.Lock()
        self._running = threading.Lock()

    async def call(self, function: Callable[[], Any], deadline: float) -> Any:
        value = function() if is_async(function) else await self._in_thread(function, deadline)
        return await value if inspect.isawaitable(value) else value

    async def _in_thread(self, function: Callable[[], Any], deadline: float) -> Any:
        async with self._queue:
            seconds = min(max(deadline - trio.current_time(), 0), threading.TIMEOUT_MAX)
            try:
                return await self._threads.run(_holding, self._running, seconds, function)
            finally:
                if trio.current_time() >= deadline:
                    self._running = threading.Lock()


def _holding(lock: threading.Lock, seconds: float, function: Callable[[], Any]) -> Any:
    if not lock.acquire(timeout=seconds):
        raise TimeoutError
    try:
        return function()
    finally:
        lock.release()


def is_transient(error: BaseException) -> bool:
    """Whether a failure to fetch a credential is the network's, or a busy server's.

    Every SDK has its own exceptions, so this looks for standard ones in the chain of causes.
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
