"""The task behind one Instance. It exists only while its key has work."""

import contextvars
from collections.abc import Awaitable, Callable
from typing import Generic, TypeAlias, TypeVar

import outcome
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

    __slots__ = ("_task", "gone")

    def __init__(self) -> None:
        self.gone = False
        self._task: trio.lowlevel.Task | None = None

    def answer(self, value: _T) -> None:
        self._wake(outcome.Value(value))

    def refuse(self, error: SpectreError | SystemExit) -> None:
        self._wake(outcome.Error(error))

    def _wake(self, reply: outcome.Outcome[_T]) -> None:
        if self._task is not None:
            task, self._task = self._task, None
            trio.lowlevel.reschedule(task, reply)

    @trio.lowlevel.enable_ki_protection
    async def wait(self) -> _T:
        # With an Event, a caller would be cancelled a turn before it could say so.
        def leave(_raise_cancel: object) -> trio.lowlevel.Abort:
            self.gone, self._task = True, None
            return trio.lowlevel.Abort.SUCCEEDED

        self._task = trio.lowlevel.current_task()
        value: _T = await trio.lowlevel.wait_task_rescheduled(leave)
        return value


class Supervisor:
    """Runs each job in a task of its own, so that one key's commits can share a transaction."""

    __slots__ = ("_busy", "_mailbox", "_wake", "crashed", "key", "slots", "tenures")

    def __init__(self, key: str) -> None:
        self.key = key
        self.slots = 0
        self.tenures: set[Tenure] = set()
        self.crashed = False
        self._mailbox: list[tuple[Job, contextvars.Context]] = []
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
                # Taken off only once started, so that a crash here loses no job.
                self._start(nursery, *self._mailbox[0])
                del self._mailbox[0]
            self._wake = trio.Event()
            await self._wake.wait()

    def _start(self, nursery: trio.Nursery, job: Job, context: contextvars.Context) -> None:
        context.run(nursery.start_soon, self._work, job)
        self._busy += 1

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
