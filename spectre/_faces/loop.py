"""Waiting in asyncio for the Runtime's thread, and the other way round."""

import asyncio
import contextlib
import functools
import logging
import math
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio
import trio

from spectre._faces.hosted import settled
from spectre._faces.portal import Bell, Pending, Portal

_T = TypeVar("_T")

_GATHERING = 0.002
_LOOK_EVERY, _LONGEST_IDLE = 0.5, 3.0
_IDLE = (
    "the event loop that opened this Runtime is not running, and async tools, guards and key "
    "functions run there: open the Runtime in the loop that uses it"
)

_log = logging.getLogger("spectre")


class _Waker:
    """Wakes an asyncio loop from another thread, once for all who are due, since that is costly.

    A `patient` wake is for a token, and comes from Trio. It waits until the tokens that arrived
    with it are read, or the two threads would pass the GIL back and forth for each. While such
    wakes come thick and fast, the loop collects them on a timer instead.
    """

    def __init__(self) -> None:
        self._due: deque[asyncio.Future[None]] = deque()
        self._asked = False
        self._timed = False
        self._woken_at = -math.inf

    def wake(self, future: asyncio.Future[None], patient: bool) -> None:
        self._due.append(future)
        if not (self._asked or (patient and self._timed)):
            self._asked, loop = True, future.get_loop()
            if patient:
                trio.lowlevel.current_trio_token().run_sync_soon(self._ask, loop, patient)
            else:
                self._ask(loop, patient)

    def _ask(self, loop: asyncio.AbstractEventLoop, patient: bool) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self._on_call, loop, patient)

    def _on_call(self, loop: asyncio.AbstractEventLoop, patient: bool) -> None:
        self._asked = False
        if patient:
            before, self._woken_at = self._woken_at, loop.time()
            if self._woken_at - before < _GATHERING and not self._timed:
                self._set_timer(loop)
        self._flush()

    def _set_timer(self, loop: asyncio.AbstractEventLoop) -> None:
        self._timed = True
        loop.call_later(_GATHERING, self._on_timer, loop)

    def _on_timer(self, loop: asyncio.AbstractEventLoop) -> None:
        self._timed = False
        if self._due:
            self._set_timer(loop)
        self._flush()

    def _flush(self) -> None:
        while self._due:
            if not (future := self._due.popleft()).done():
                future.set_result(None)


_wakers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waker] = weakref.WeakKeyDictionary()


def whoami() -> int:
    return id(asyncio.current_task())


async def until(bell: Bell, ready: Callable[[], bool], *, patient: bool = False) -> None:
    loop = asyncio.get_running_loop()
    waker = _wakers.get(loop) or _wakers.setdefault(loop, _Waker())
    while not ready():
        future = loop.create_future()
        wake = functools.partial(waker.wake, future, patient)
        try:
            bell.waiters.add(wake)
            if not ready():
                await future
        finally:
            bell.waiters.discard(wake)


async def unwound(call: Pending[Any]) -> None:
    """Wait for a cancelled call to end. It is shielded, since anyio repeats its cancellation."""
    with anyio.CancelScope(shield=True):
        await until(call.bell, call.done)


async def wait_on(portal: Portal, work: Callable[[], Awaitable[_T]]) -> _T:
    """Cancelling this cancels the work, and waits for it to unwind, unless cancelled again."""
    call: Pending[_T] = Pending()
    portal.submit(call, work, whoami())
    try:
        await until(call.bell, call.done)
    except asyncio.CancelledError:
        portal.abandon(call)
        await unwound(call)
        raise
    return call.unwrap()


async def on_loop(loop: asyncio.AbstractEventLoop, function: Callable[[], Any]) -> Any:
    """From Trio, call a function on an asyncio loop. Cancelling this cancels the asyncio task."""

    token, done, has_begun = trio.lowlevel.current_trio_token(), trio.Event(), False

    async def call() -> Any:
        nonlocal has_begun
        has_begun = True
        return await settled(function())

    def announce(_future: object) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(done.set)

    if loop.is_closed():
        raise RuntimeError("the event loop that opened this Runtime has closed")
    future = asyncio.run_coroutine_threadsafe(call(), loop)
    future.add_done_callback(announce)
    try:
        idle_for = 0.0
        while not done.is_set():
            with trio.move_on_after(_LOOK_EVERY):
                await done.wait()
            idle_for = 0 if has_begun or loop.is_running() else idle_for + _LOOK_EVERY
            if idle_for >= _LONGEST_IDLE:
                _log.error(_IDLE)
                raise RuntimeError(_IDLE)
    finally:
        future.cancel()
    return future.result()
