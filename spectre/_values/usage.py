"""Tokens and cost, with how far to trust them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from decimal import Decimal
from enum import StrEnum
from typing import Any

import attrs

from spectre._errors import checks


class Quality(StrEnum):
    """How far a `Usage` can be trusted."""

    PROVIDER = "provider"
    """The provider's own totals. They replace any estimate."""
    ESTIMATED = "estimated"
    """Some part is Spectre's own count, or had no price.

    That happens when a reply is cut short or the server reports nothing. It also happens when some
    tokens have a price of their own and the provider did not count them separately. Spectre then
    estimates the share of any media in the input.
    """
    UNAVAILABLE = "unavailable"
    """Nothing is known, and the figures are `None`."""


def _are_counts(parts: object) -> bool:
    if parts == {}:  # Nearly all are, and each call makes several.
        return True
    return isinstance(parts, Mapping) and all(
        isinstance(name, str) and checks.is_count(count) for name, count in parts.items()
    )


_counts = checks.rule("a dict from names to whole numbers", _are_counts)


@attrs.frozen(kw_only=True)
class Usage:
    """What a call used. An unknown figure is `None`, never 0.

    `input_tokens` includes `cache_read_tokens` and `cache_write_tokens`, and `output_tokens`
    includes `reasoning_tokens`. `audio_seconds` is the audio that was transcribed. `cost` is in US
    dollars. `quality` says whether the figures are the provider's own.

    `parts` counts what has a price of its own: tokens under the names of `Prices`, such as
    `input_audio`, and uses of hosted tools, such as `web_search`. `service_tier` is `None` for the
    standard one. `unpriced` names whatever had no price, and so makes `cost` an estimate.
    """

    input_tokens: int | None = attrs.field(default=None, validator=checks.count)
    output_tokens: int | None = attrs.field(default=None, validator=checks.count)
    cache_read_tokens: int | None = attrs.field(default=None, validator=checks.count)
    cache_write_tokens: int | None = attrs.field(default=None, validator=checks.count)
    reasoning_tokens: int | None = attrs.field(default=None, validator=checks.count)
    audio_seconds: float | None = attrs.field(default=None, validator=checks.measure)
    cost: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    quality: Quality = Quality.PROVIDER
    parts: Mapping[str, int] = attrs.field(factory=dict, validator=_counts, hash=False)
    service_tier: str | None = attrs.field(default=None, validator=checks.word)
    unpriced: tuple[str, ...] = ()

    @property
    def total_tokens(self) -> int | None:
        """The input and the output together, or `None` if either is unknown."""
        if self.input_tokens is None or self.output_tokens is None:
            return None
        return self.input_tokens + self.output_tokens


FIGURES = (
    "input_tokens",
    "output_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "reasoning_tokens",
    "audio_seconds",
    "cost",
)
NOTHING = Usage(input_tokens=0, output_tokens=0, cost=Decimal(0))
UNAVAILABLE = Usage(quality=Quality.UNAVAILABLE)


def total(usages: Iterable[Usage]) -> Usage:
    """The sum of what is known, which is only as good as its weakest part."""
    billed = [one for one in usages if one.input_tokens or (one is not NOTHING and one != NOTHING)]
    if len(billed) < 2:
        return billed[0] if billed else NOTHING
    sums: dict[str, Any] = {}
    for figure in FIGURES:
        if known := [value for usage in billed if (value := getattr(usage, figure)) is not None]:
            sums[figure] = sum(known)
    parts = Counter[str]()
    for usage in billed:
        parts.update(usage.parts)
    qualities = {usage.quality for usage in billed}
    tiers = {usage.service_tier for usage in billed}
    return Usage(
        **sums,
        quality=qualities.pop() if len(qualities) == 1 else Quality.ESTIMATED,
        parts=dict(parts),
        service_tier=tiers.pop() if len(tiers) == 1 else None,
        unpriced=tuple(sorted({name for usage in billed for name in usage.unpriced})),
    )
