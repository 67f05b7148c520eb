"""The time of one check: its limit in real seconds, and its event loop's clock."""

import contextlib
import time
from collections.abc import Iterator

import trio
import trio.testing


class TimeLimit:
    """A check's time limit. The runner's thread watches `left`, since the check's may
    be blocked.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.clock = trio.testing.MockClock(rate=1)
        self.renew()

    def renew(self) -> None:
        """Start the limit anew, for a check that is many replays and has finished one."""
        self._deadline = time.monotonic() + self.seconds

    @property
    def left(self) -> float:
        return self._deadline - time.monotonic()


class Steps(trio.abc.Instrument):
    """Finds the longest time for which any task kept the event loop to itself."""

    def __init__(self) -> None:
        self.longest = 0.0
        self._began = time.monotonic()

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self._began = time.monotonic()

    def after_task_step(self, task: trio.lowlevel.Task | None) -> None:
        self.longest = max(self.longest, time.monotonic() - self._began)


@contextlib.contextmanager
def timing_steps() -> Iterator[Steps]:
    trio.lowlevel.add_instrument(steps := Steps())
    try:
        yield steps
    finally:
        steps.after_task_step(None)
        trio.lowlevel.remove_instrument(steps)
