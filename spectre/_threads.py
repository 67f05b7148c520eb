"""Keeping slow work off the event loop, which is also the thread that renews the lease.

Trio's own worker threads look host names up, so nothing slow may use them up. Each kind of work
has its own `Threads`, and waits only for others of its kind.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import trio
from trio.testing import MockClock

_T = TypeVar("_T")

# About ten milliseconds of parsing, hashing and compiling.
_SMALL = 1_000_000
_BYTES_PER_VALUE = 200
_TEXT, _CONTAINERS = (str, bytes), (list, tuple, Mapping)


class Threads:
    """At most `most` worker threads in each event loop. A cancelled caller does not wait."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._limiter = trio.lowlevel.RunVar[trio.CapacityLimiter | None]("threads", None)

    async def run(self, function: Callable[..., _T], *args: object) -> _T:
        # A test's clock that jumps whenever every task waits would not wait for a thread.
        clock = trio.lowlevel.current_clock()
        if isinstance(clock, MockClock) and clock.autojump_threshold == 0:
            return function(*args)
        if (limiter := self._limiter.get()) is None:
            self._limiter.set(limiter := trio.CapacityLimiter(self._most))
        # The list is because Trio refuses a function that returns a coroutine.
        (value,) = await trio.to_thread.run_sync(
            lambda: [function(*args)], limiter=limiter, abandon_on_cancel=True
        )
        return value


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


for_large = Threads(4).run
"""Call a function that may take long over a prompt or a reply."""


async def by_size(value: object, function: Callable[..., _T], *args: object) -> _T:
    """Call a function whose cost grows with `value`: here if that is small, else in a thread."""
    return function(*args) if is_small(value) else await for_large(function, *args)


def is_small(value: object) -> bool:
    return fits(value, _SMALL, _BYTES_PER_VALUE)


def fits(value: object, left: int, per_value: int) -> bool:
    """Whether its text, and `per_value` for each item, come to no more than `left`.

    It stops counting at the limit, so that finding out is itself cheap.
    """
    todo: list[Any] = [value]
    while todo and left >= 0:
        if (item := todo.pop()) is None:
            continue
        if isinstance(item, _TEXT):
            left -= len(item)
        elif (fields := getattr(type(item), "__attrs_attrs__", None)) is not None:
            todo += [getattr(item, field.name) for field in fields]
            left -= per_value
        elif isinstance(item, _CONTAINERS) and (left := left - len(item) * per_value) >= 0:
            todo += item.items() if isinstance(item, Mapping) else item
    return left >= 0
