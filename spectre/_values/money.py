"""Prices, the limits that are set on spending, and what is left of them."""

from collections.abc import Iterable, Mapping
from datetime import date
from decimal import Decimal
from enum import StrEnum

import attrs

from spectre._errors import checks
from spectre._errors.error import SpectreError


def _fees(given: Mapping[str, Decimal | str | float]) -> Mapping[str, Decimal]:
    if not isinstance(given, Mapping):
        raise checks.invalid("fees", "a dict from tools' names to US dollars", given)
    return {checks.name("each tool in fees", tool): checks.dollars(given[tool]) for tool in given}


def _tiers(given: Iterable["PriceTier"]) -> tuple["PriceTier", ...]:
    if not all(isinstance(tier, PriceTier) for tier in checks.listed(given)):
        raise checks.invalid("tiers", "a list of PriceTier", given)
    return checks.listed(given)


@attrs.frozen(kw_only=True)
class Prices:
    """US dollars per million tokens, per minute of audio, or in `fees` per use of a hosted tool.

    docs/money.md says what stands in for a price that is left out.
    """

    input: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    output: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    cache_read: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    cache_write: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    audio_minute: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    cache_write_1h: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    cache_read_audio: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    input_audio: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    input_image: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    input_video: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    output_audio: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    output_image: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    fees: Mapping[str, Decimal] = attrs.field(factory=dict, converter=_fees, hash=False)
    tiers: tuple["PriceTier", ...] = attrs.field(default=(), converter=_tiers)


@attrs.frozen(kw_only=True)
class PriceTier:
    """Prices that replace a model's usual ones for a whole call.

    They hold when the input is `above` so many tokens, when the call is served in `service_tier`,
    or, if both are given, when both are true.
    """

    prices: Prices = attrs.field(validator=checks.a(Prices))
    above: int | None = attrs.field(default=None, validator=checks.count)
    service_tier: str | None = attrs.field(default=None, validator=checks.word)

    def __attrs_post_init__(self) -> None:
        if self.above is None and self.service_tier is None:
            raise SpectreError("invalid_request", "a PriceTier needs above= or service_tier=")
        if self.prices.tiers:
            raise SpectreError(
                "invalid_request", "a PriceTier's prices cannot have tiers: list them all together"
            )


@attrs.frozen(kw_only=True)
class Budget:
    """Bounds one Run, over all its attempts and steers. `cost` is US dollars, `duration` seconds.

    An attempt that the provider refused, or that was never sent, uses up no `attempts`.
    """

    input_tokens: int | None = attrs.field(default=None, validator=checks.count)
    output_tokens: int | None = attrs.field(default=None, validator=checks.count)
    total_tokens: int | None = attrs.field(default=None, validator=checks.count)
    cost: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    attempts: int | None = attrs.field(default=None, validator=checks.count)
    duration: float | None = attrs.field(default=None, validator=checks.seconds)


class Period(StrEnum):
    """Days and months are UTC."""

    DAY = "day"
    MONTH = "month"
    FOREVER = "forever"


def period(per: Period | str | None) -> Period:
    return Period.FOREVER if per is None else checks.member(Period, "per", per)


@attrs.frozen(kw_only=True)
class Allowance:
    """Bounds what a key, a label or a whole store may spend in each period."""

    cost: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    total_tokens: int | None = attrs.field(default=None, validator=checks.count)
    per: Period = attrs.field(default=Period.FOREVER, converter=period)

    def __attrs_post_init__(self) -> None:
        if self.cost is None and self.total_tokens is None:
            raise SpectreError("invalid_request", "an Allowance needs cost= or total_tokens=")


@attrs.frozen(kw_only=True)
class Amount:
    cost: Decimal | None
    total_tokens: int | None


@attrs.frozen(kw_only=True)
class Spending:
    """The current period of the ledger. A figure of `remaining` is `None` where there is no limit.

    `held` is reserved by calls in flight and by calls whose bill is unknown. `spent.cost` leaves
    out `unpriced_attempts`, whose cost nobody stated.
    """

    per: Period
    spent: Amount
    held: Amount
    remaining: Amount
    unpriced_attempts: int


@attrs.frozen(kw_only=True)
class SpendRow:
    """One line of a spend report. Of `key`, `model` and `day`, those not asked for are `None`.

    `exact` is what providers counted, at known prices, and `estimated` is the rest of what was
    spent. `input_tokens` and `output_tokens` cover both. `held` and `unpriced_attempts` are as in
    `Spending`. `labels` has the value of each label that was asked for, or `None` for the Runs
    without it.
    """

    key: str | None
    model: str | None
    day: date | None
    attempts: int
    input_tokens: int
    output_tokens: int
    exact: Amount
    estimated: Amount
    held: Amount
    unpriced_attempts: int
    labels: Mapping[str, str | None] = attrs.field(factory=dict, hash=False)
