"""Waiting in asyncio for the Runtime's thread, and the other way round."""

import asyncio
import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio
import trio

from spectre._faces.hosted import settled
from spectre._faces.portal import Bell, Call, Portal

_T = TypeVar("_T")


class _Waker:
    """Waking a loop from outside is a system call, so all who are due share one."""

    def __init__(self) -> None:
        self._due: deque[asyncio.Future[None]] = deque()
        self._asked = False

    def wake(self, future: asyncio.Future[None]) -> None:
        self._due.append(future)
        if not self._asked:
            self._asked = True
            with contextlib.suppress(RuntimeError):  # the loop has closed
                future.get_loop().call_soon_threadsafe(self._flush)

    def _flush(self) -> None:
        self._asked = False
        while self._due:
            if not (future := self._due.popleft()).done():
                future.set_result(None)


_wakers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waker] = weakref.WeakKeyDictionary()


def whoami() -> int:
    return id(asyncio.current_task())


async def until(bell: Bell, ready: Callable[[], bool]) -> None:
    loop = asyncio.get_running_loop()
    waker = _wakers.get(loop) or _wakers.setdefault(loop, _Waker())
    while not ready():
        future = loop.create_future()
        wake = functools.partial(waker.wake, future)
        try:
            bell.waiters.add(wake)
            if not ready():
                await future
        finally:
            bell.waiters.discard(wake)


async def unwound(call: Call[Any]) -> None:
    """After a cancellation. A cancelled anyio scope repeats itself, which is not a second one."""
    with anyio.CancelScope(shield=True):
        await until(call.bell, call.done)


async def wait_on(portal: Portal, work: Callable[[], Awaitable[_T]]) -> _T:
    """Cancelling this cancels the work, and waits for it to unwind, unless cancelled again."""
    call: Call[_T] = Call()
    portal.submit(call, work, whoami())
    try:
        await until(call.bell, call.done)
    except asyncio.CancelledError:
        portal.abandon(call)
        await unwound(call)
        raise
    return call.unwrap()


async def on_loop(loop: asyncio.AbstractEventLoop, function: Callable[[], Any]) -> Any:
    """From Trio. Cancelling this cancels the asyncio task."""

    async def call() -> Any:
        return await settled(function())

    def announce(_future: object) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(done.set)

    token, done = trio.lowlevel.current_trio_token(), trio.Event()
    if loop.is_closed():
        raise RuntimeError("the event loop that opened this Runtime has closed")
    future = asyncio.run_coroutine_threadsafe(call(), loop)
    future.add_done_callback(announce)
    try:
        await done.wait()
    finally:
        future.cancel()
    return future.result()
