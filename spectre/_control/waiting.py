"""A waiter's own timeout, which ends that wait and nothing else."""

import contextlib
import math
from collections.abc import Iterator

import trio

from spectre._errors import checks
from spectre._errors.error import WaitTimeout


def seconds(timeout: float | None) -> float:
    if timeout is None or timeout == math.inf:
        return math.inf
    if not checks.is_number(timeout) or timeout < 0:
        raise checks.invalid("timeout", "a number of seconds, or None", timeout)
    return timeout


@contextlib.contextmanager
def at_most(timeout: float, *, floor: float = 0) -> Iterator[trio.CancelScope]:
    with trio.move_on_after(max(timeout, floor)) as scope:
        yield scope
    if scope.cancelled_caught:
        raise WaitTimeout(
            "wait_timeout",
            f"no result in {timeout:g} s, and the Run goes on: wait again, or cancel",
        )
