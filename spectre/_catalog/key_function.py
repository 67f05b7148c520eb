"""A key function that may block, and that need not be safe for threads."""

import contextvars
import inspect
import threading
import time
from collections.abc import Callable
from typing import Any

import outcome
import trio

from spectre._threads import Threads
from spectre._values.credential import Credential

_THREADS = 4  # One at work, and those whose callers gave up.
# How Trio and sqlite3 refuse another thread. Version 0.1.0 ran key functions on the loop.
_WRONG_THREAD = ("must be called from async context", "can only be used in that same thread")


class Turnstile:
    """Runs a function in worker threads, one call at a time.

    A thread cannot be stopped, so the call of a cancelled caller keeps its turn. Only one that has
    outlasted a caller's deadline is taken to hang, and holds up nobody after that. A call that
    fails for being in a worker thread is made again in the caller's.
    """

    def __init__(self) -> None:
        self._threads = Threads(_THREADS)
        self._queue = trio.Lock()
        self._turn = threading.Lock()

    async def run(self, function: Callable[[], Any], deadline: float) -> Any:
        async with self._queue:
            seconds = min(max(deadline - trio.current_time(), 0), threading.TIMEOUT_MAX)
            try:
                return await self._threads.run(_in_turn, self._turn, seconds, function)
            except Exception as error:
                if not _is_wrong_thread(error):
                    raise
                return function()
            finally:
                if trio.current_time() >= deadline:
                    self._turn = threading.Lock()

    def begin(self, function: Callable[[], Any], seconds: float) -> "Begun":
        """Start a call for a caller that cannot await, and block for at most `seconds`."""
        begun, turn, done = Begun(function), self._turn, threading.Event()
        deadline = time.monotonic() + seconds

        def deliver(result: outcome.Outcome[Any]) -> None:
            begun.keep(result)
            turn.release()
            done.set()

        if turn.acquire(timeout=seconds):
            trio.lowlevel.start_thread_soon(begun, deliver)
            if done.wait(deadline - time.monotonic()):
                begun.repeat_if_in_wrong_thread()
        return begun


def _is_wrong_thread(error: BaseException) -> bool:
    return any(words in str(error) for words in _WRONG_THREAD)


def _in_turn(turn: threading.Lock, seconds: float, function: Callable[[], Any]) -> Any:
    if not turn.acquire(timeout=seconds):
        raise TimeoutError
    try:
        return function()
    finally:
        turn.release()


class Begun:
    """Stands for a function that was called ahead, and gives that call's outcome first.

    It always sees the context variables of the caller that began it.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self._context = contextvars.copy_context()
        self._early: outcome.Outcome[Any] | None = None

    @property
    def is_ready(self) -> bool:
        """Whether calling it now would not call the function."""
        value = self._early.value if isinstance(self._early, outcome.Value) else None
        ends = value.expires_at if isinstance(value, Credential) else None
        return self._early is not None and (ends is None or time.time() < ends)

    def keep(self, result: outcome.Outcome[Any]) -> None:
        if isinstance(result, outcome.Value) and inspect.iscoroutine(result.value):
            result.value.close()  # The Binding may never be used, and so never await it.
        else:
            self._early = result

    def repeat_if_in_wrong_thread(self) -> None:
        if isinstance(self._early, outcome.Error) and _is_wrong_thread(self._early.error):
            self._early = None
            self.keep(outcome.capture(self))

    def __call__(self) -> Any:
        early, self._early = self._early if self.is_ready else None, None
        return self._context.copy().run(self._function) if early is None else early.unwrap()
