"""Matching a model's text against a pattern within a time limit, and its numbers against a step.

Python's `re` can backtrack for years, and holds the GIL while it does. `regex` reads the same
patterns, releases the GIL, and takes a timeout.
"""

import atexit
import contextlib
import contextvars
import math
import time
from collections.abc import Iterator
from fractions import Fraction

_FIRST_TRY = 0.1
_PAUSE_EVERY = 0.0005


class OutOfTime(Exception):
    """The check's deadline has passed, or nobody waits for its answer any more."""


class Deadline:
    """When one check must stop. The check looks at it as it goes, and any thread may end it."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._began = self._ends = self._next_pause = 0.0

    def expire(self) -> None:
        self._seconds = self._ends = 0.0

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Starts the clock, for the checks that this thread makes inside the block."""
        now = self._began = time.monotonic()
        self._ends, self._next_pause = now + self._seconds, now + _PAUSE_EVERY
        token = _current.set(self)
        _in_force.add(self)
        try:
            yield
        finally:
            _in_force.discard(self)
            _current.reset(token)


_current: contextvars.ContextVar[Deadline] = contextvars.ContextVar("deadline")
_in_force: set[Deadline] = set()


@atexit.register
def _let_checks_stop() -> None:
    """A thread that is still inside pydantic when the interpreter ends aborts the process."""
    now, running = time.monotonic(), list(_in_force)
    for deadline in running:
        deadline.expire()
    longest = max((now - deadline._began for deadline in running), default=0)
    while _in_force and time.monotonic() < now + longest + 2 * _FIRST_TRY:
        time.sleep(0.01)


def time_left() -> float:
    """Raises `OutOfTime` if there is none."""
    deadline, now = _current.get(), time.monotonic()
    if now >= deadline._ends or not deadline._seconds:
        raise OutOfTime
    if now > deadline._next_pause:
        # Otherwise the event loop would wait 5 ms for the GIL after each of its system calls.
        time.sleep(0)
        deadline._next_pause = time.monotonic() + _PAUSE_EVERY
    return deadline._ends - now


def matches(pattern: str, text: str) -> bool:
    """Whether the pattern is found in the text. Raises `OutOfTime`."""
    import regex

    # A match cannot be interrupted, so it is tried for longer and longer. A check that is
    # abandoned then stops within about as much time as it has already had.
    seconds = _FIRST_TRY
    while True:
        try:
            timeout = max(min(seconds, time_left()), 0)
            return bool(regex.search(pattern, text, concurrent=True, timeout=timeout))
        except TimeoutError:
            seconds *= 2


def is_multiple(step: float, value: float) -> bool:
    """The numbers count as they were written, since in binary 19.99 is no multiple of 0.01."""
    return abs(value) < math.inf and not Fraction(str(value)) % Fraction(str(step))
