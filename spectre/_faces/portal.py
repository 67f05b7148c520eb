"""A Runtime on a Trio thread of its own, and calls into it from any other thread.

A thread, not Trio's guest mode: it serves blocking callers too, any number of them may be open, and
a host that blocks its own loop does not lose its leases.
"""

import atexit
import contextlib
import contextvars
import os
import select
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

import outcome
import trio

from spectre._api.runtime import Runtime
from spectre._api.stream import Stream, foreign_caller
from spectre._errors.error import SpectreError
from spectre._ownership.lifecycle import runtime_closed
from spectre._run.outlet import Outlet

_T = TypeVar("_T")

# Seconds that calls get to end after the Runtime has closed. Then those that are left are
# cancelled.
_STRAGGLERS = 1.0
_AT_EXIT = 10.0

_unclosed: set["Portal"] = set()


class Bell:
    """Wakes whoever waits for something. Add a waiter, look again, and only then sleep."""

    __slots__ = ("waiters",)

    def __init__(self) -> None:
        self.waiters: set[Callable[[], None]] = set()

    @property
    def has_waiters(self) -> bool:
        return bool(self.waiters)

    def ring(self) -> None:
        while self.waiters:
            try:
                wake = self.waiters.pop()
            except KeyError:
                return
            wake()


class Pending(Generic[_T]):
    """The outcome of some work in another thread."""

    __slots__ = ("_outcome", "bell", "scope")

    def __init__(self, bell: Bell | None = None) -> None:
        self.bell = bell or Bell()
        self.scope: trio.CancelScope | None = None
        self._outcome: outcome.Maybe[_T] | None = None

    def done(self) -> bool:
        return self._outcome is not None

    def settle(self, result: outcome.Maybe[_T]) -> None:
        self._outcome = result
        self.bell.ring()

    def unwrap(self) -> _T:
        assert self._outcome is not None
        return self._outcome.unwrap()

    def orphan(self) -> Stream | None:
        """A Stream that was made for a caller who has gone."""
        value = self._outcome.value if isinstance(self._outcome, outcome.Value) else None
        return value if isinstance(value, Stream) else None


class Portal:
    def __init__(self, opening: AbstractAsyncContextManager[Runtime]) -> None:
        _refuse_gevent()
        self.opened: Pending[Runtime] = Pending()
        self.closed: Pending[None] = Pending()
        self._opening = opening
        self._pid = os.getpid()
        self._token: trio.lowlevel.TrioToken | None = None
        self._calls: trio.Nursery | None = None
        self._closing = False
        self._close_requested = trio.Event()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=[self._main], name="spectre", daemon=True
        )
        _unclosed.add(self)
        self._thread.start()

    def _main(self) -> None:
        failure = outcome.capture(trio.run, self._serve)
        _unclosed.discard(self)
        result = failure.value if isinstance(failure, outcome.Value) else failure
        if self.opened.done():
            self.closed.settle(result)
        else:
            assert isinstance(result, outcome.Error)
            self.opened.settle(result)
            self.closed.settle(outcome.Value(None))

    async def _serve(self) -> outcome.Maybe[None]:
        self._token = trio.lowlevel.current_trio_token()
        async with trio.open_nursery() as self._calls:
            result = await outcome.acapture(self._hold_open)
            self._calls.cancel_scope.relative_deadline = _STRAGGLERS
            self._calls = None
        return result

    async def _hold_open(self) -> None:
        async with self._opening as runtime:
            self.opened.settle(outcome.Value(runtime))
            if not self._closing:
                await self._close_requested.wait()

    def close(self) -> None:
        """Returns at once. `closed` is settled when the Runtime has closed."""
        self._closing = True
        _unclosed.discard(self)
        self.tell(self._close_requested.set)
        if os.getpid() != self._pid:  # the Runtime is the parent's to close
            self.closed = Pending()
            self.closed.settle(outcome.Value(None))

    def submit(self, call: Pending[_T], work: Callable[[], Awaitable[_T]], caller: int) -> None:
        """Start `work` in a task of its own, which sees the caller's context variables.

        Ctrl-C can strike in here, before or after the work is handed over. So the caller holds
        `call` beforehand, and may then abandon it or submit it again.
        """
        if (error := self.refusal()) is not None:
            call.settle(outcome.Error(error))
        else:
            self._tell_of(call, contextvars.copy_context().run, self._start, call, work, caller)

    def refusal(self) -> SpectreError | None:
        """Why the calling thread would wait for the Runtime for ever, if it would."""
        if os.getpid() != self._pid:
            return runtime_closed()
        if threading.get_ident() != self._thread.ident or not self._thread.is_alive():
            return None
        return SpectreError(
            "invalid_request",
            "code that the Runtime calls on its own thread, such as an extension or an "
            "adapter, cannot call the Runtime: move that call elsewhere",
        )

    def _tell_of(self, call: Pending[Any], function: Callable[..., object], *args: object) -> None:
        if not self.tell(function, *args) and not call.done():
            call.settle(outcome.Error(runtime_closed()))

    def abandon(self, call: Pending[Any]) -> None:
        """Cancel a call. If it has already made a Stream, stop that."""
        self._tell_of(call, self._abandon, call)

    def tell(self, function: Callable[..., object], *args: object) -> bool:
        """Have the Runtime's thread call a function that cannot raise, in order. No waiting."""
        # A forked child has the token, but not the thread.
        if self._token is not None and os.getpid() == self._pid:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(function, *args)
                return True
        return False

    def _start(self, call: Pending[_T], work: Callable[[], Awaitable[_T]], caller: int) -> None:
        if call.scope is not None or call.done():
            return
        if self._calls is None:
            call.settle(outcome.Error(runtime_closed()))
            return
        foreign_caller.set(caller)
        call.scope = trio.CancelScope()
        self._calls.start_soon(self._run, call, call.scope, work)

    async def _run(
        self, call: Pending[_T], scope: trio.CancelScope, work: Callable[[], Awaitable[_T]]
    ) -> None:
        result: outcome.Maybe[_T] = outcome.Error(runtime_closed())
        try:
            with scope:
                result = outcome.Value(await work())
        except (Exception, SystemExit) as error:  # noqa: BLE001 - raised again in the caller
            result = outcome.Error(error)
        finally:
            call.settle(result)
        if scope.cancel_called:
            self._abandon(call)

    def _abandon(self, call: Pending[Any]) -> None:
        if call.scope is not None:
            call.scope.cancel()
        elif not call.done():  # it was never submitted
            call.settle(outcome.Error(runtime_closed()))
        if (stream := call.orphan()) is not None and isinstance(stream._source, Outlet):
            stream._stop()


def _refuse_gevent() -> None:
    monkey = sys.modules.get("gevent.monkey")
    is_patched = monkey is not None and monkey.is_module_patched("threading")
    if is_patched or (sys.platform == "linux" and not hasattr(select, "epoll")):
        raise SpectreError(
            "invalid_request",
            "gevent or eventlet has patched this process, and a Runtime needs a real thread and "
            "the real `select`: use threads or asyncio, such as gunicorn's gthread workers",
        )


@atexit.register
def _close_the_rest() -> None:
    """A daemon thread just stops, which would leave its Runs looking alive in the store."""
    portals, deadline = list(_unclosed), time.monotonic() + _AT_EXIT
    for portal in portals:
        portal.close()
    for portal in portals:
        portal._thread.join(max(0, deadline - time.monotonic()))
