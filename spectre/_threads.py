"""Keeping slow work off the event loop, which is also the thread that renews the lease.

Trio's own worker threads look host names up, so nothing slow may use them up. Each kind of work
has its own `Threads`, and waits only for others of its kind.
"""

import inspect
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

import attrs
import trio
from trio.testing import MockClock

_T = TypeVar("_T")

SMALL = 1_000_000
"""The bytes that take about ten milliseconds to parse, hash and compile."""
_SCALARS = frozenset({type(None), bool, int, float})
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
    left = SMALL
    todo: list[Any] = [value]
    for item in todo:
        if (kind := type(item)) is str:
            left -= len(item)
        elif kind not in _SCALARS:
            if isinstance(item, _TEXT):
                left -= len(item)
                continue
            parts = item.values() if kind is dict else _parts_of(item)
            if (left := left - len(parts) * _BYTES_PER_VALUE) < 0:
                break
            todo += parts
            if kind is dict:
                todo += item
    return left >= 0


def _parts_of(value: Any) -> Collection[object]:
    if isinstance(value, (list, tuple)):
        return value
    if (fields := getattr(type(value), "__attrs_attrs__", None)) is not None:
        return [part for field in fields if field.init and (part := getattr(value, field.name))]
    return (*value, *value.values()) if isinstance(value, Mapping) else ()


def size_of(value: object, known: dict[int, int] | None = None) -> int:
    """The least that it could take as JSON. Raises `RecursionError` if it refers to itself.

    A value that it holds in many places is measured once, and counted for each.
    """
    if isinstance(value, _TEXT):
        return len(value)
    if attrs.has(type(value)):
        parts: Iterable[object] = _parts_of(value)
    elif isinstance(value, _CONTAINERS):
        parts = (*value, *value.values()) if isinstance(value, Mapping) else value
    else:
        return 0
    known = {} if known is None else known
    if id(value) not in known:
        known[id(value)] = 1 + sum([size_of(part, known) for part in parts])
    return known[id(value)]
