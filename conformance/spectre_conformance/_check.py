"""A check, and the two ways in which it stops short of passing."""

import reprlib
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import attrs

_T = TypeVar("_T")

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 160
show = _SHORT.repr


class Breach(Exception):
    """The rule is broken. The message is the offending item."""


class Skip(Exception):
    """The rule does not apply. The message is the reason."""


@attrs.frozen
class Check(Generic[_T]):
    """`probe` is given whatever its family of checks works on."""

    name: str
    rule: str
    fix: str
    probe: Callable[[_T], Awaitable[None]]


def check(rule: str, fix: str) -> Callable[[Callable[[_T], Awaitable[None]]], Check[_T]]:
    return lambda probe: Check(probe.__name__.replace("_", "-"), rule, fix, probe)
