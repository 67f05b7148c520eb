"""One cancel scope for all of a session's waits, so that a token costs no scope of its own."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

import trio

from spectre._errors.error import SpectreError
from spectre._values.limits import Limits

_TIMEOUTS = {
    "attach_timeout": ("consumer_never_attached", "nobody read the stream", "read or await it"),
    "idle_timeout": ("consumer_too_slow", "the reader took no event", "read faster"),
    "open_timeout": ("provider_open_timeout", "the provider gave no output", "try again"),
    "stall_timeout": ("provider_stall_timeout", "the provider gave no more output", "try again"),
}


class Timer:
    """Times one wait at a time, named by its `Limits` field, under the Run's own deadline.

    Its `with` block raises the `SpectreError` for whichever ran out.
    """

    __slots__ = ("_deadline", "_due", "_limit", "_limits", "_scope")

    def __init__(self, limits: Limits, deadline: float) -> None:
        self._limits = limits
        self._deadline = deadline
        self._limit = ""
        self._due = deadline
        self._scope = trio.CancelScope(deadline=deadline)

    def expect(self, limit: str) -> None:
        self._set(limit, getattr(self._limits, limit))

    def progress(self) -> None:
        """Restart `stall_timeout`. Moving a deadline is costly, so it may run up to 1% late."""
        seconds = self._limits.stall_timeout
        if self._limit != "stall_timeout":
            self._set("stall_timeout", seconds)
        elif self._due < trio.current_time() + seconds:
            self._set("stall_timeout", seconds * 1.01)

    def within(self, seconds: float) -> float:
        """A deadline for an optional wait, which must end before any that fails the Run."""
        now = trio.current_time()
        return now + min(seconds, (self._scope.deadline - now) / 2)

    def _set(self, limit: str, seconds: float) -> None:
        if not self._scope.cancel_called:
            self._limit = limit
            self._due = trio.current_time() + seconds
            self._scope.deadline = min(self._due, self._deadline)

    @contextlib.contextmanager
    def meanwhile(self, limit: str) -> Iterator[None]:
        """Time another wait, and pause the timeout of the current one meanwhile."""
        interrupted, left = self._limit, self._due - trio.current_time()
        self.expect(limit)
        yield
        self._set(interrupted, left)

    @trio.lowlevel.enable_ki_protection
    def __enter__(self) -> Self:
        self._scope.__enter__()
        return self

    @trio.lowlevel.enable_ki_protection
    def __exit__(self, *exception: Any) -> None:
        if not (self._scope.__exit__(*exception) and self._scope.cancelled_caught):
            return
        if self._due >= self._deadline:
            raise deadline_exceeded()
        code, what, cure = _TIMEOUTS[self._limit]
        raise SpectreError(
            code,
            f"{what} for {getattr(self._limits, self._limit):g} s: {cure}, or raise {self._limit}",
            retryable=code.startswith("provider"),
        )


def deadline_exceeded() -> SpectreError:
    return SpectreError(
        "deadline_exceeded", "the Run ran out of time: raise max_duration, or the budget's duration"
    )
