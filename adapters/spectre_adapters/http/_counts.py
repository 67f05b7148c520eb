"""Token counts as providers report them. An impossible one is left out, and spoils no answer."""

import contextlib
from decimal import Decimal
from typing import Any, TypeAlias

import attrs
import msgspec

from spectre import Quality, SpectreError, Usage

Count: TypeAlias = Any
"""A count as it came, of any type. Read it with `count`."""

IMPOSSIBLE = -1
_MOST = 10**10


class Counts(msgspec.Struct, gc=False):
    """Base of a usage report and its parts. Whatever in one cannot be read counts as absent."""


def count(value: Count) -> int | None:
    """The count, `None` if there is none, or `IMPOSSIBLE`."""
    if value is None:
        return None
    if isinstance(value, str) and value.isdecimal() and len(value) < 16:
        value = int(value)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return int(value) if is_number and 0 <= value <= _MOST and value % 1 == 0 else IMPOSSIBLE


def summed(*values: Count) -> int:
    """One impossible share makes the sum impossible, where it would otherwise go unnoticed."""
    shares = [count(value) or 0 for value in values]
    return IMPOSSIBLE if IMPOSSIBLE in shares else sum(shares)


def output_within(total: Count, input_tokens: Count, output_tokens: Count) -> int | None:
    """xAI, Gemini's OpenAI endpoint and others count reasoning in the total alone."""
    whole, prompt, output = count(total) or 0, count(input_tokens) or 0, count(output_tokens)
    if output is None or output == IMPOSSIBLE or prompt <= 0:
        return output
    return max(output, whole - prompt)


def usage_of(cost: Decimal | None = None, **figures: Count) -> Usage:
    """The figures that are possible, marked as estimated if any is not."""
    counts = {name: count(value) for name, value in figures.items()}
    possible: dict[str, Any] = {name: n for name, n in counts.items() if n != IMPOSSIBLE}
    # Every request has input, so a zero is a placeholder.
    possible["input_tokens"] = possible.get("input_tokens") or None
    usage = Usage(**possible)
    with contextlib.suppress(SpectreError):
        usage = attrs.evolve(usage, cost=cost)
    if IMPOSSIBLE in counts.values() or (cost is not None and usage.cost is None):
        return attrs.evolve(usage, quality=Quality.ESTIMATED)
    return usage
