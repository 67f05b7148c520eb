"""Token counts as providers report them. An impossible one is left out, and spoils no answer."""

import contextlib
from decimal import Decimal
from typing import Any

import attrs
import msgspec

from spectre import Quality, SpectreError, Usage

IMPOSSIBLE = -1
_MOST = 10**10


class Counts(msgspec.Struct, gc=False):
    """Base of a usage report and its parts. Whatever in one cannot be read counts as absent."""


def token_count(value: Any) -> int | None:
    """A count that came as any type: `None` if there is none, and -1 if it is impossible."""
    if value is None:
        return None
    if isinstance(value, str) and value.isdecimal() and len(value) < 16:
        value = int(value)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return int(value) if is_number and 0 <= value <= _MOST and value % 1 == 0 else IMPOSSIBLE


def token_sum(*values: Any) -> int:
    """The sum of such counts, or -1 if any is impossible, which would otherwise go unnoticed."""
    shares = [token_count(value) or 0 for value in values]
    return IMPOSSIBLE if IMPOSSIBLE in shares else sum(shares)


def usage_of(cost: Decimal | None = None, **figures: Any) -> Usage:
    """A `Usage` of the figures that are possible, marked as estimated if any is not."""
    counts = {name: token_count(value) for name, value in figures.items()}
    possible: dict[str, Any] = {name: n for name, n in counts.items() if n != IMPOSSIBLE}
    # Every request has input, so a zero is a placeholder.
    possible["input_tokens"] = possible.get("input_tokens") or None
    usage = Usage(**possible)
    with contextlib.suppress(SpectreError):
        usage = attrs.evolve(usage, cost=cost)
    if IMPOSSIBLE in counts.values() or (cost is not None and usage.cost is None):
        return attrs.evolve(usage, quality=Quality.ESTIMATED)
    return usage
