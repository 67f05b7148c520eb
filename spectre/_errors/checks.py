"""Validators for what users pass in. Each failure is an `invalid_request` that names the field."""

import difflib
import re
import sys
from collections.abc import Callable, Iterable
from decimal import Decimal, InvalidOperation
from enum import StrEnum
from typing import Any, TypeVar

import attrs

from spectre._errors.error import SpectreError

_E = TypeVar("_E", bound=StrEnum)
_T = TypeVar("_T")
_Validator = Callable[[Any, "attrs.Attribute[Any]", Any], None]

# Counts and nano-dollars are stored as 64-bit integers; these leave room to add them up.
MAX_COUNT = 10**15
MAX_DOLLARS = Decimal(10**9)
_MAX_NAME_LENGTH = 512
_UNSTORABLE = re.compile(r"[\0\ud800-\udfff]")
_MAX_REAL = sys.float_info.max


def invalid(field: str, expected: str, value: object) -> SpectreError:
    # Anything longer than a number or a word may be a prompt, and errors get logged.
    shown = repr(value)
    if len(shown) > 40:
        shown = f"a {type(value).__name__}"
    hint = f"must be {expected}"
    name = None if " " in field else field  # Some callers describe a value that has no name.
    return SpectreError("invalid_request", f"{field} {hint}, not {shown}", field=name, hint=hint)


def nearest(word: object, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(str(word), sorted(known), n=1)), None)


def suggest(word: object, known: Iterable[str]) -> str:
    """The end of a sentence about a name that is not among the `known` ones."""
    names = sorted(known)
    if close := nearest(word, names):
        return f'did you mean "{close}"?'
    return f"use one of {', '.join(names)}" if names else "there are none"


def is_number(value: object) -> bool:
    return (
        isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= _MAX_REAL
    )


def is_count(value: object) -> bool:
    return isinstance(value, int) and type(value) is not bool and 0 <= value <= MAX_COUNT


def rule(expected: str, holds: Callable[[Any], object]) -> _Validator:
    def validate(_owner: Any, field: "attrs.Attribute[Any]", value: Any) -> None:
        if not ((value is None and field.default is None) or holds(value)):
            raise invalid(field.name, expected, value)

    return validate


count = rule("a whole number, zero or more", is_count)
positive_count = rule("a positive whole number", lambda value: is_count(value) and value > 0)
seconds = rule("a finite, positive number of seconds", lambda value: is_number(value) and value > 0)
number = rule("a finite number", is_number)
measure = rule("a finite number, zero or more", lambda value: is_number(value) and value >= 0)
text = rule("a string", lambda value: isinstance(value, str))
word = rule("a non-empty string", lambda value: isinstance(value, str) and value)
flag = rule("True or False", lambda value: isinstance(value, bool))


def a(kind: type) -> _Validator:
    return rule(f"a {kind.__name__}", lambda value: isinstance(value, kind))


def each(kind: type) -> _Validator:
    return rule(
        f"a non-empty list of {kind.__name__}",
        lambda items: items and all(isinstance(item, kind) for item in items),
    )


def one_of(*words: str) -> _Validator:
    return rule(f"one of {', '.join(words)}", lambda value: value in words)


def some_of(*words: str) -> _Validator:
    return rule(
        f"a list with some of {', '.join(words)}", lambda items: all(w in words for w in items)
    )


def listed(items: Iterable[_T]) -> tuple[_T, ...]:
    """A list as a tuple. Anything else counts as one item, for a validator to judge."""
    return tuple(items) if isinstance(items, list | tuple | set | frozenset) else (items,)  # type: ignore[return-value]


def optional_listed(items: Iterable[str] | None) -> tuple[str, ...] | None:
    return None if items is None else listed(items)


def whole(value: _T) -> _T | int:
    """For files, in which pandas and spreadsheets write 200 as `200.0`."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def member(kind: type[_E], field: str, value: object) -> _E:
    try:
        return kind(value)  # type: ignore[arg-type]
    except ValueError:
        raise invalid(field, f"one of {', '.join(kind)}", value) from None


def name(field: str, value: object) -> str:
    """An identifier that every store can keep as it is."""
    if (
        not isinstance(value, str)
        or not 0 < len(value) <= _MAX_NAME_LENGTH
        or _UNSTORABLE.search(value)
    ):
        raise invalid(field, f"1 to {_MAX_NAME_LENGTH} characters of text without NUL", value)
    return value


def dollars(value: Decimal | str | float) -> Decimal:
    expected = 'a finite amount of US dollars, zero or more, such as "2.50"'
    try:
        amount = Decimal(str(value))
    except InvalidOperation:
        raise invalid("a price or cost", expected, value) from None
    if not amount.is_finite() or not 0 <= amount <= MAX_DOLLARS:
        raise invalid("a price or cost", expected, value)
    return amount


def optional_dollars(value: Decimal | str | float | None) -> Decimal | None:
    return None if value is None else dollars(value)
