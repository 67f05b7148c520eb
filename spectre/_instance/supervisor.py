"""The task behind one Instance. It exists only while its key has work.

Nothing in it is cancelled from outside. A caller can be cancelled just after its commit has
landed, so admissions and commands are done here, where they can be undone for a caller that has
gone. An admission's task goes on as the task of its Run.
"""

import contextvars
from collections.abc import Awaitable, Callable
from typing import Generic, TypeAlias, TypeVar

import outcome
import trio

from spectre._errors.crashes import crash

_T = TypeVar("_T")

Work: TypeAlias = Callable[[], Awaitable[None]]


class Caller(Generic[_T]):
    """Someone who waits for the answer to some work, and may be cancelled at any moment.

    The work is not cancelled with them. It learns from `gone` that it must undo what it did, and
    may use `patience` around a wait that is only for their sake.
    """

    __slots__ = ("_task", "patience")

    def __init__(self) -> None:
        self.patience = trio.CancelScope()
        self._task: trio.lowlevel.Task | None = None

    @property
    def gone(self) -> bool:
        return self.patience.cancel_called

    def answer(self, value: _T) -> None:
        self._wake(outcome.Value(value))

    def refuse(self, error: BaseException) -> None:
        self._wake(outcome.Error(error))

    def _wake(self, reply: outcome.Outcome[_T]) -> None:
        if self._task is not None:
            task, self._task = self._task, None
            trio.lowlevel.reschedule(task, reply)

    @trio.lowlevel.enable_ki_protection
    async def wait(self) -> _T:
        # With an Event, `gone` would become true one scheduler turn after the caller was cancelled.
        def leave(_raise_cancel: object) -> trio.lowlevel.Abort:
            self._task = None
            self.patience.cancel()
            return trio.lowlevel.Abort.SUCCEEDED

        self._task = trio.lowlevel.current_task()
        value: _T = await trio.lowlevel.wait_task_rescheduled(leave)
        return value


class Supervisor:
    """Owns one key's tasks. Each piece of work has its own, so that their commits can be shared."""

    __slots__ = ("_nursery", "_tasks", "_waiting")

    def __init__(self) -> None:
        self._nursery: trio.Nursery | None = None
        self._tasks = 0
        self._waiting: list[tuple[Work, contextvars.Context]] = []

    def post(self, work: Work) -> None:
        """The task sees the poster's context variables."""
        if self._nursery is not None and self._tasks:
            self._tasks += 1
            self._nursery.start_soon(self._contain, work)
        else:
            self._waiting.append((work, contextvars.copy_context()))

    async def serve(self) -> None:
        """Returns when there is no work left."""
        while self._waiting:
            async with trio.open_nursery() as nursery:
                self._nursery, self._tasks = nursery, len(self._waiting)
                self._start_waiting(nursery)

    def _start_waiting(self, nursery: trio.Nursery) -> None:
        for work, context in self._waiting:
            context.run(nursery.start_soon, self._contain, work)
        self._waiting.clear()

    @trio.lowlevel.enable_ki_protection
    async def _contain(self, work: Work) -> None:
        try:
            await work()
        except Exception as error:  # noqa: BLE001 - one task's crash is no other's
            crash(error)
        finally:
            self._tasks -= 1
