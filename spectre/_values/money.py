"""Prices, the limits that are set on spending, and what is left of them."""

from decimal import Decimal
from enum import StrEnum

import attrs

from spectre._values import checks
from spectre._values.errors import SpectreError


@attrs.frozen(kw_only=True)
class Prices:
    """US dollars per million tokens, or per minute of transcribed audio.

    Cached tokens cost `input` unless they have a price.
    """

    input: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    output: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    cache_read: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    cache_write: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    audio_minute: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)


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
    """Bounds what a key, or a whole store, may spend in each period."""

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
