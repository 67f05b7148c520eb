"""How a running Run is told things.

A session is either committing or waiting. A commit learns of commands from the store itself. A
wait happens inside `attend`, where a stop cuts it short. A steer is weighed beside the wait, not
instead of it, because a refused steer must leave the connection as it was.
"""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import attrs
import trio

from spectre._store.records import Cancel, Command, Steer

_T = TypeVar("_T")
_Weigh = Callable[[Steer], Awaitable[None]]


class Halt(Exception):
    """Why a session must not go on."""


class CancelHalt(Halt):
    def __init__(self, reason: str) -> None:
        self.reason = reason


class InterruptHalt(Halt):
    """The Runtime is closing, or the Instance's supervisor has crashed."""


@attrs.define
class _Wait:
    nursery: trio.Nursery
    scope: trio.CancelScope
    weigh: _Weigh | None
    grace: float
    verdict: Exception | None = None


class Mailbox:
    __slots__ = ("_steer", "_wait", "deciding", "halt")

    def __init__(self) -> None:
        self.halt: Exception | None = None
        self.deciding: trio.Event | None = None
        self._steer: Steer | None = None
        self._wait: _Wait | None = None

    def stop(self, halt: Exception) -> None:
        """The first reason stands. It holds for the Run's later epochs too."""
        self.halt = self.halt or halt
        if (wait := self._wait) is None:
            return
        if wait.grace:
            wait.scope.deadline = min(wait.scope.deadline, trio.current_time() + wait.grace)
        else:
            wait.scope.cancel()

    def deliver(self, command: Command) -> None:
        if isinstance(command, Cancel):
            self.stop(CancelHalt(command.reason))
        else:
            self._steer = command
            self._start_weighing()

    async def decided(self) -> None:
        """While a steer is weighed no text is released, so the text that it saw is final."""
        while self.deciding is not None:
            await self.deciding.wait()
        await trio.lowlevel.checkpoint_if_cancelled()

    async def attend(
        self, work: Callable[[], Awaitable[_T]], weigh: _Weigh | None, *, grace: float = 0
    ) -> _T:
        """Run `work`, which has `grace` seconds to finish once there is a reason to stop.

        What `weigh` raises cuts it short, and outranks any other outcome.
        """
        if self.halt is not None and not grace:
            raise self.halt
        outcomes: list[_T] = []
        failure: Exception | None = None
        async with trio.open_nursery() as nursery:
            with trio.CancelScope() as scope:
                wait = self._wait = _Wait(nursery, scope, weigh, grace)
                if self.halt is not None:
                    self.stop(self.halt)
                self._start_weighing()
                try:
                    outcomes.append(await work())
                except Exception as error:  # noqa: BLE001 - raised below, outside any group
                    failure = error
            self._wait = None
        if wait.verdict is not None:
            raise wait.verdict
        if outcomes:
            return outcomes[0]
        raise failure or self.halt or AssertionError("a wait was cancelled for no reason")

    def _start_weighing(self) -> None:
        wait = self._wait
        if self._steer and wait and wait.weigh and self.deciding is None and wait.verdict is None:
            self.deciding = trio.Event()
            wait.nursery.start_soon(self._weigh, wait, wait.weigh, self.deciding)

    @trio.lowlevel.enable_ki_protection
    async def _weigh(self, wait: _Wait, weigh: _Weigh, decided: trio.Event) -> None:
        try:
            while (steer := self._steer) is not None:
                self._steer = None
                await weigh(steer)
        except Exception as error:  # noqa: BLE001 - raised by `attend`
            wait.verdict = error
            wait.scope.cancel()
        finally:
            self.deciding = None
            decided.set()
