"""Keeping slow work off the event loop, which is also the thread that renews the lease.

Trio's own worker threads look host names up, so nothing slow may use them up. Each kind of work
has its own `Threads`, and waits only for others of its kind.
"""

import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import attrs
import trio
from trio.testing import MockClock

_T = TypeVar("_T")

# About ten milliseconds of parsing, hashing and compiling.
_SMALL = 1_000_000
_BYTES_PER_VALUE = 200
_TEXT, _CONTAINERS = (str, bytes), (list, tuple, Mapping)


@attrs.define(eq=False)
class _Share:
    """One key's part of a limit. A thread keeps its place until it ends, even if nobody waits."""

    own: trio.CapacityLimiter
    everyones: trio.CapacityLimiter

    async def acquire_on_behalf_of(self, borrower: object) -> None:
        await self.own.acquire_on_behalf_of(borrower)
        try:
            await self.everyones.acquire_on_behalf_of(borrower)
        except BaseException:
            self.own.release_on_behalf_of(borrower)
            raise

    def release_on_behalf_of(self, borrower: object) -> None:
        self.everyones.release_on_behalf_of(borrower)
        self.own.release_on_behalf_of(borrower)


class Threads:
    """At most `most` worker threads in each event loop, and `for_a_key` for any one key.

    A cancelled caller does not wait for its thread.
    """

    def __init__(self, most: int, for_a_key: int | None = None) -> None:
        self._most, self._for_a_key = most, for_a_key or most
        self._limiter = trio.lowlevel.RunVar[trio.CapacityLimiter | None]("threads", None)
        self._shares = weakref.WeakValueDictionary[object, _Share]()

    async def run(self, function: Callable[..., _T], *args: object, key: str | None = None) -> _T:
        # The manual lets users' tests run on a clock that jumps whenever every task waits. Trio has
        # no way to hold such a clock while a thread works.
        clock = trio.lowlevel.current_clock()
        if isinstance(clock, MockClock) and clock.autojump_threshold == 0:
            return function(*args)
        if (everyones := self._limiter.get()) is None:
            self._limiter.set(everyones := trio.CapacityLimiter(self._most))
        limiter: Any = everyones
        if key is not None:
            share = _Share(trio.CapacityLimiter(self._for_a_key), everyones)
            limiter = self._shares.setdefault((everyones, key), share)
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
    """It stops counting at the limit, so that finding out is itself cheap."""
    left = _SMALL
    todo: list[Any] = [value]
    while todo and left >= 0:
        if (item := todo.pop()) is None:
            continue
        if isinstance(item, _TEXT):
            left -= len(item)
        elif (fields := getattr(type(item), "__attrs_attrs__", None)) is not None:
            todo += [getattr(item, field.name) for field in fields]
            left -= _BYTES_PER_VALUE
        elif isinstance(item, _CONTAINERS) and (left := left - len(item) * _BYTES_PER_VALUE) >= 0:
            todo += item.items() if isinstance(item, Mapping) else item
    return left >= 0


def size_of(value: object, known: dict[int, int] | None = None) -> int:
    """The least that it could take as JSON. Raises `RecursionError` if it refers to itself.

    A value that it holds in many places is measured once, and counted for each.
    """
    if isinstance(value, _TEXT):
        return len(value)
    if attrs.has(type(value)):
        parts: Iterable[object] = attrs.astuple(value, recurse=False)  # type: ignore[arg-type]
    elif isinstance(value, _CONTAINERS):
        parts = (*value, *value.values()) if isinstance(value, Mapping) else value
    else:
        return 0
    known = {} if known is None else known
    if id(value) not in known:
        known[id(value)] = 1 + sum([size_of(part, known) for part in parts])
    return known[id(value)]
