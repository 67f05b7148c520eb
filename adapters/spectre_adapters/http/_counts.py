"""Token counts as providers report them. An impossible one is left out, and spoils no answer."""

import contextlib
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import attrs
import msgspec

from spectre import Quality, SpectreError, Usage
from spectre_adapters._json import seconds_of

IMPOSSIBLE = -1
_MOST = 10**10
_TIER = re.compile(r"[a-z][\w-]{0,63}", re.ASCII)
# Servers repeat these from the request, and they do not say how it was served.
_NO_TIER = ("auto", "unspecified")


class Counts(msgspec.Struct, gc=False):
    """Base of a usage report and its parts. Whatever in one cannot be read counts as absent."""


def token_count(value: Any) -> int | None:
    """A count that came as any type: `None` if there is none, and -1 if it is impossible."""
    if value is None:
        return None
    if type(value) is int:
        return value if 0 <= value <= _MOST else IMPOSSIBLE
    if isinstance(value, str) and value.isdecimal() and len(value) < 16:
        value = int(value)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return int(value) if is_number and 0 <= value <= _MOST and value % 1 == 0 else IMPOSSIBLE


def token_sum(*values: Any) -> int:
    """The sum of such counts, or -1 if any is impossible, which would otherwise go unnoticed."""
    shares = [token_count(value) or 0 for value in values]
    return IMPOSSIBLE if IMPOSSIBLE in shares else sum(shares)


def usage_of(
    cost: Decimal | None = None,
    *,
    audio_seconds: Any = None,
    parts: Mapping[str, Any] | None = None,
    service_tier: Any = None,
    **figures: Any,
) -> Usage:
    """A `Usage` of the figures that are possible, marked as estimated if any is not.

    It leaves out each of `parts` that is zero, and a `service_tier` that names no tier.
    """
    counts = {name: token_count(value) for name, value in figures.items()}
    possible: dict[str, Any] = {name: n for name, n in counts.items() if n != IMPOSSIBLE}
    is_doubtful = len(possible) < len(counts)
    # Every request has input, so a zero is a placeholder.
    possible["input_tokens"] = possible.get("input_tokens") or None
    if parts:
        shares = {name: token_count(value) or 0 for name, value in parts.items()}
        possible["parts"] = {name: n for name, n in shares.items() if n > 0}
        is_doubtful |= IMPOSSIBLE in shares.values()
    if audio_seconds is not None:
        seconds = seconds_of(audio_seconds)
        possible["audio_seconds"] = seconds or None
        is_doubtful |= seconds is None
    if isinstance(service_tier, str) and _TIER.fullmatch(tier := service_tier.lower()):
        possible["service_tier"] = None if tier in _NO_TIER else tier
    usage = Usage(**possible)
    if cost is not None:
        with contextlib.suppress(SpectreError):
            usage = attrs.evolve(usage, cost=cost)
        is_doubtful |= usage.cost is None
    return attrs.evolve(usage, quality=Quality.ESTIMATED) if is_doubtful else usage
