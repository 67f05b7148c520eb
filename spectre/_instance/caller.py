"""A caller that waits for work which goes on even if the caller is cancelled."""

from typing import Generic, TypeVar

import outcome
import trio

_T = TypeVar("_T")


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
