"""A check, and the ways in which it stops short of passing."""

import contextlib
import reprlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Generic, TypeVar

import attrs

_T = TypeVar("_T")

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 160
show = _SHORT.repr


class Breach(Exception):
    """The rule is broken. The message is the offending item."""


class Skip(Exception):
    """The rule does not apply, or cannot be checked. The message is the reason."""


class SubjectFault(Exception):
    """A function of the Subject's is at fault, and not the adapter. The message says how."""


def not_checked(how_to_enable: str) -> Skip:
    return Skip(f"not checked: {how_to_enable}")


@contextlib.contextmanager
def noting(circumstance: str) -> Iterator[None]:
    """Add a note about the circumstances to any exception that is raised within the block."""
    try:
        yield
    except Exception as error:
        error.add_note(circumstance)
        raise


@contextlib.contextmanager
def calling(function: str) -> Iterator[None]:
    """Blame the Subject's function of this name for whatever is raised inside."""
    try:
        yield
    except Exception as error:
        raise SubjectFault(f"the Subject's {function} raised") from error


@attrs.frozen
class Check(Generic[_T]):
    """`probe` is given whatever its family of checks works on.

    `needs` names the checks that must pass first. If one of them fails, this one might fail for the
    same fault, and would then give the wrong advice.
    """

    name: str
    rule: str
    fix: str
    probe: Callable[[_T], Awaitable[None]]
    needs: tuple[str, ...]


def check(
    rule: str, fix: str, *, needs: str = ""
) -> Callable[[Callable[[_T], Awaitable[None]]], Check[_T]]:
    """The function's name is the check's. `needs` is names with spaces between them."""
    return lambda probe: Check(
        probe.__name__.replace("_", "-"), rule, fix, probe, tuple(needs.split())
    )
