"""Reading many sockets from one task.

To wake a task for a token, Trio arms the socket again, schedules the task, and resumes each
coroutine in its stack. That costs more than decoding the token does. So a stream that is flowing
leaves a callback here, and its task sleeps until that callback asks for it.
"""

import contextlib
import functools
import select
import sys
from collections.abc import Callable

import outcome
import trio
from trio.lowlevel import Abort, RunVar, Task

# With this many streams, a short pause between polls lets each poll serve many of them.
_MANY = 32
_GATHERING = 0.01

_current: RunVar["_Poller | None"] = RunVar("poller", default=None)


async def while_readable(fd: int, callback: Callable[[], bool]) -> None:
    """Call `callback` whenever there is something to read, until it returns False or raises.

    It runs in another task, but with the caller's context variables. This may return early, as it
    does where there is no epoll, so the caller must be able to read in the usual way too.
    """
    if sys.platform != "linux":
        return
    task = trio.lowlevel.current_task()
    try:
        poller = _current.get() or _Poller()
        poller.add(fd, task, callback)
    except OSError:  # The process has no descriptors left.
        return
    await trio.lowlevel.wait_task_rescheduled(functools.partial(poller.abort, fd))


def notify_closing(fd: int) -> None:
    if (poller := _current.get()) is not None:
        poller.wake(fd, outcome.Value(None))


class _Poller:
    """Owns one Trio run's sleeping tasks and their callbacks, and ends with the last of them."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._waiting: dict[int, tuple[Task, Callable[[], bool]]] = {}
        self._serving = trio.CancelScope()

    def add(self, fd: int, task: Task, callback: Callable[[], bool]) -> None:
        self._epoll.register(fd, select.EPOLLIN)
        if not self._waiting:
            _current.set(self)
            trio.lowlevel.spawn_system_task(self._serve)
        self._waiting[fd] = task, callback

    def _remove(self, fd: int) -> Task:
        # A socket that was closed behind our back has left the epoll already.
        with contextlib.suppress(OSError, ValueError):
            self._epoll.unregister(fd)
        task, _ = self._waiting.pop(fd)
        if not self._waiting:
            _current.set(None)
            self._serving.cancel()
        return task

    def abort(self, fd: int, _raise_cancel: object) -> Abort:
        self._remove(fd)
        return Abort.SUCCEEDED

    def wake(self, fd: int, result: outcome.Outcome[None]) -> None:
        if fd in self._waiting:
            trio.lowlevel.reschedule(self._remove(fd), result)

    async def _serve(self) -> None:
        with self._epoll, self._serving:
            while True:
                await trio.lowlevel.wait_readable(self._epoll)
                while self._call_back() and len(self._waiting) >= _MANY:  # noqa: ASYNC110
                    await trio.sleep(_GATHERING)

    def _call_back(self) -> bool:
        """Returns whether any socket was readable."""
        ready = self._epoll.poll(0)
        for fd, _ in ready:
            if (waiting := self._waiting.get(fd)) is None:
                continue
            task, callback = waiting
            try:
                if not task.context.run(callback):
                    self.wake(fd, outcome.Value(None))
            except BaseException as error:  # noqa: BLE001 - raised in the task that it is for
                self.wake(fd, outcome.Error(error))
        return bool(ready)
