"""Labels: a few short names and values by which Runs are limited, reported and listed."""

import re
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import attrs

from spectre._errors import checks
from spectre._errors.error import SpectreError

MOST_LABELS = 8
_LONGEST_VALUE = 128
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,31}")
_TAKEN = ("key", "model", "day")  # A report is grouped by these too.


class Label(NamedTuple):
    name: str
    value: str


Labels: TypeAlias = tuple[Label, ...]
"""In the order of their names, each of which appears once."""


@attrs.frozen
class Whose:
    """The Runs of one key, or those with one label. With neither, it means every Run."""

    key: str | None = None
    label: Label | None = None


def is_name(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name)) and name not in _TAKEN


def checked_labels(given: object) -> Labels:
    """Labels as a user gave them. `None` stands for none."""
    if given is None:
        return ()
    if not isinstance(given, Mapping):
        raise checks.invalid("labels", 'a dict of strings, such as {"tenant": "acme"}', given)
    _check_count(len(given))
    return tuple(sorted(label(name, value) for name, value in given.items()))


def label(name: object, value: object) -> Label:
    if not is_name(name):
        expected = (
            "a letter and up to 31 more letters, digits, dots, hyphens or underscores, other than "
            "key, model and day"
        )
        raise _about_labels(checks.invalid("a label's name", expected, name))
    plain = "".join([value, ""]) if isinstance(value, str) else ""  # It may be a member of an enum.
    if not (plain.strip() and plain.isprintable() and len(plain.encode()) <= _LONGEST_VALUE):
        expected = f"printable text of 1 to {_LONGEST_VALUE} bytes"
        raise _about_labels(checks.invalid(f'the label "{name}"', expected, value))
    return Label(str(name), plain)


def added(own: Labels, more: Labels, whose: str = "this handle") -> Labels:
    """A handle's labels with those of one call, which may repeat them but not replace them."""
    if not (own and more):
        return own or more
    merged = dict(own)
    for name, value in more:
        if merged.setdefault(name, value) != value:
            problem = f'{whose} has its own value for the label "{name}": leave it out here'
            raise SpectreError("invalid_request", problem, field="labels")
    _check_count(len(merged))
    return tuple(sorted(map(Label._make, merged.items())))


def _check_count(count: int) -> None:
    if count > MOST_LABELS:
        problem = f"a Run can have {MOST_LABELS} labels, not {count}: leave some out"
        raise SpectreError("invalid_request", problem, field="labels")


def _about_labels(error: SpectreError) -> SpectreError:
    error.field = "labels"
    return error
