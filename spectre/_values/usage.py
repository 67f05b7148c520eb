"""Tokens and cost, with how far to trust them."""

from collections.abc import Iterable
from decimal import Decimal
from enum import StrEnum
from typing import Any

import attrs

from spectre._values import checks


class Quality(StrEnum):
    PROVIDER = "provider"
    ESTIMATED = "estimated"
    UNAVAILABLE = "unavailable"


@attrs.frozen(kw_only=True)
class Usage:
    """What a call used. An unknown figure is `None`, never 0.

    `input_tokens` includes cache reads and writes, and `output_tokens` includes reasoning.
    `audio_seconds` is the audio that was transcribed. `cost` is in US dollars.
    """

    input_tokens: int | None = attrs.field(default=None, validator=checks.count)
    output_tokens: int | None = attrs.field(default=None, validator=checks.count)
    cache_read_tokens: int | None = attrs.field(default=None, validator=checks.count)
    cache_write_tokens: int | None = attrs.field(default=None, validator=checks.count)
    reasoning_tokens: int | None = attrs.field(default=None, validator=checks.count)
    audio_seconds: float | None = attrs.field(default=None, validator=checks.measure)
    cost: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    quality: Quality = Quality.PROVIDER

    @property
    def total_tokens(self) -> int | None:
        if self.input_tokens is None or self.output_tokens is None:
            return None
        return self.input_tokens + self.output_tokens


FIGURES = tuple(field.name for field in attrs.fields(Usage) if field.name != "quality")
NOTHING = Usage(input_tokens=0, output_tokens=0, cost=Decimal(0))
UNAVAILABLE = Usage(quality=Quality.UNAVAILABLE)


def total(usages: Iterable[Usage]) -> Usage:
    """The sum of what is known, which is only as good as its weakest part."""
    billed = [usage for usage in usages if usage != NOTHING]
    if len(billed) < 2:
        return billed[0] if billed else NOTHING
    sums: dict[str, Any] = {}
    for figure in FIGURES:
        if known := [value for usage in billed if (value := getattr(usage, figure)) is not None]:
            sums[figure] = sum(known)
    qualities = {usage.quality for usage in billed}
    return Usage(**sums, quality=qualities.pop() if len(qualities) == 1 else Quality.ESTIMATED)
