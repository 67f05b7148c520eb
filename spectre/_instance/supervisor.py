"""The task behind one Instance. It exists only while its key has work."""

import contextvars
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Generic, TypeAlias, TypeVar

import trio

from spectre._session.endings import crash
from spectre._session.mailbox import InterruptHalt
from spectre._session.tenure import Tenure
from spectre._values.errors import SpectreError

_T = TypeVar("_T")

Job: TypeAlias = Callable[["Supervisor"], Awaitable[None]]


class Caller(Generic[_T]):
    """Someone waiting for a job's answer, who may be cancelled at any moment.

    The job is not cancelled with them. It learns from `gone` that it must undo what it did.
    """

    __slots__ = ("_answered", "_error", "_values", "gone")

    def __init__(self) -> None:
        self.gone = False
        self._answered = trio.Event()
        self._values: list[_T] = []
        self._error: SpectreError | None = None

    def answer(self, value: _T) -> None:
        self._values.append(value)
        self._answered.set()

    def refuse(self, error: SpectreError) -> None:
        self._error = error
        self._answered.set()

    async def wait(self) -> _T:
        try:
            await self._answered.wait()
        finally:
            self.gone = True
        if self._values:
            # The job goes on to run the session, and must not keep the handle alive.
            return self._values.pop()
        assert self._error is not None
        raise self._error


class Supervisor:
    """Runs each job in a task of its own, so that one key's commits can share a transaction."""

    __slots__ = ("_busy", "_mailbox", "_wake", "crashed", "key", "slots", "tenures")

    def __init__(self, key: str) -> None:
        self.key = key
        self.slots = 0
        self.tenures: set[Tenure] = set()
        self.crashed = False
        self._mailbox: deque[tuple[Job, contextvars.Context]] = deque()
        self._busy = 0
        self._wake = trio.Event()

    def post(self, job: Job) -> None:
        self._mailbox.append((job, contextvars.copy_context()))
        self._wake.set()

    @trio.lowlevel.enable_ki_protection
    async def serve(self, on_restart: Callable[[], None]) -> None:
        """After a crash, its Runs are handed over or ended, and it starts afresh."""
        while self._mailbox:
            async with trio.open_nursery() as nursery:
                try:
                    await self._dispatch(nursery)
                except Exception as error:  # noqa: BLE001 - one key's crash is no other's
                    crash(error)
                    self.crashed = True
                    for tenure in self.tenures:
                        tenure.mailbox.stop(InterruptHalt())
            if self.crashed:
                self.crashed = False
                on_restart()

    async def _dispatch(self, nursery: trio.Nursery) -> None:
        while self._mailbox or self._busy:
            while self._mailbox:
                self._start(nursery, *self._mailbox.popleft())
            self._wake = trio.Event()
            await self._wake.wait()

    def _start(self, nursery: trio.Nursery, job: Job, context: contextvars.Context) -> None:
        self._busy += 1
        context.run(nursery.start_soon, self._work, job)

    @trio.lowlevel.enable_ki_protection
    async def _work(self, job: Job) -> None:
        try:
            await job(self)
        except Exception as error:  # noqa: BLE001 - one job's crash is no other's
            crash(error)
        finally:
            self._busy -= 1
            if not self._busy:
                self._wake.set()
