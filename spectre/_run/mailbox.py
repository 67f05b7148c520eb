"""How a live Run is told things.

A Run's task is either committing or waiting. A commit learns of commands from the store itself. A
wait happens inside `attend`, where a reason to stop cuts it short. A steer is weighed beside the
wait, not instead of it, because a refused steer must leave the connection as it was.
"""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

import attrs
import trio

from spectre._run import news
from spectre._run.news import Interruption, Stop
from spectre._run.outlet import Outlet
from spectre._store.records import Cancel, Command, Steer

_T = TypeVar("_T")
_Weigh = Callable[[Steer], Awaitable[None]]


@attrs.define
class _Wait:
    nursery: trio.Nursery
    weigh: _Weigh | None
    grace: float
    weighing: bool = False
    verdict: Exception | None = None


class Mailbox:
    """Owns the messages that a Run has not acted on yet. Any task may send one, without waiting."""

    __slots__ = ("_outlets", "_steer", "_stop", "_wait", "closing")

    def __init__(self) -> None:
        self.closing = False
        self._stop: Stop | None = None
        self._steer: Steer | None = None
        self._outlets: dict[str, Outlet] = {}
        self._wait: _Wait | None = None

    def deliver(self, command: Command) -> None:
        if isinstance(command, Cancel):
            self._halt(news.Cancelled(command.reason))
        else:
            self._steer = command
            self._start_weighing()

    def close(self) -> None:
        self.closing = True
        self._halt(news.Closing())

    def fence(self) -> None:
        self._halt(news.Fenced())

    @contextlib.contextmanager
    def offering(self, steer_id: str, outlet: Outlet) -> Iterator[None]:
        """Have an outlet ready for the epoch that a steer may begin."""
        self._outlets[steer_id] = outlet
        try:
            yield
        finally:
            self._outlets.pop(steer_id, None)

    def take_outlet(self, steer_id: str) -> Outlet | None:
        if (outlet := self._outlets.get(steer_id)) is not None:
            outlet.taken = True
        return outlet

    def _halt(self, reason: Stop) -> None:
        """Record a reason to stop, and end the current wait. Only the first reason is kept."""
        self._stop = self._stop or reason
        if (wait := self._wait) is None:
            return
        scope = wait.nursery.cancel_scope
        if wait.grace:
            scope.deadline = min(scope.deadline, trio.current_time() + wait.grace)
        else:
            scope.cancel()

    def check(self) -> None:
        """Raise if there is a reason to stop."""
        if self._stop is not None:
            raise Interruption(self._stop)

    async def attend(
        self, work: Callable[[], Awaitable[_T]], weigh: _Weigh | None, *, grace: float = 0
    ) -> _T:
        """Run `work`, which has `grace` seconds to finish once there is a reason to stop.

        What `weigh` raises cuts it short, and outranks any other outcome.
        """
        if not grace:
            self.check()
        outcomes: list[_T] = []
        failure: Exception | None = None
        async with trio.open_nursery() as nursery:
            wait = self._wait = _Wait(nursery, weigh, grace)
            if self._stop is not None:
                self._halt(self._stop)
            self._start_weighing()
            try:
                outcomes.append(await work())
            except Exception as error:  # noqa: BLE001 - raised below, outside any group
                failure = error
            finally:
                self._wait = None
        if wait.verdict is not None:
            raise wait.verdict
        if outcomes:
            return outcomes[0]
        if failure is not None:
            raise failure
        assert self._stop is not None, "a wait was cancelled for no reason"
        raise Interruption(self._stop)

    def _start_weighing(self) -> None:
        wait = self._wait
        if self._steer and wait and wait.weigh and not wait.weighing and wait.verdict is None:
            wait.weighing = True
            # It does the Run's work, so it gets the Run's context variables and not the sender's.
            context = wait.nursery.parent_task.context.copy()
            context.run(wait.nursery.start_soon, self._weigh, wait, wait.weigh)

    @trio.lowlevel.enable_ki_protection
    async def _weigh(self, wait: _Wait, weigh: _Weigh) -> None:
        try:
            while (steer := self._steer) is not None:
                self._steer = None
                with trio.CancelScope(shield=True):  # A commit is never left half done.
                    await weigh(steer)
        except Exception as error:  # noqa: BLE001 - raised by `attend`
            wait.verdict = error
            wait.nursery.cancel_scope.cancel()
        finally:
            wait.weighing = False
