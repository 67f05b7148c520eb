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
    """What a model costs, in US dollars for a million tokens unless a field says otherwise.

    When a price is left out, another stands in for it. Where that is called unpriced below,
    `Usage.unpriced` names the price and the usage's quality is `estimated`.
    """

    input: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    """Text in the input."""
    output: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    """Text in the output."""
    cache_read: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    """Input that is read from a cache. Left out, it costs `input` and is unpriced."""
    cache_write: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    """Input that is written to a cache. Left out, it costs `input` and is unpriced."""
    audio_minute: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    """A minute of audio that is billed by its length. Left out, it is free and unpriced."""
    cache_write_1h: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    """Writes to the one-hour cache. Left out, they cost `cache_write` and are unpriced."""
    cache_read_audio: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    """Audio that is read from a cache. Left out, it costs `cache_read` and is unpriced."""
    input_audio: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    """Audio in the input. Left out, it costs `input` and is unpriced."""
    input_image: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    """Images in the input. Left out, they cost `input`."""
    input_video: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    """Video in the input. Left out, it costs `input`."""
    output_audio: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    """Audio in the output. Left out, it costs `output` and is unpriced."""
    output_image: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    """Images in the output. Left out, they cost `output` and are unpriced."""
    fees: Mapping[str, Decimal] = attrs.field(factory=dict, converter=_fees, hash=False)
    """Dollars for one use of each hosted tool, by its name in `Usage.parts`.

    A tool that is left out is free and unpriced.
    """
    tiers: tuple["PriceTier", ...] = attrs.field(default=(), converter=_tiers)
    """Other prices, for long prompts or for service tiers."""


@attrs.frozen(kw_only=True)
class PriceTier:
    """Prices that replace a model's usual ones for a whole call.

    They hold when the input is `above` so many tokens, when the call is served in `service_tier`,
    or, if both are given, when both are true.

    A tier changes only the prices that it names, and cached input counts towards `above`. A call's
    service tier is the one that the provider says it used, or else the one that you asked for.
    Anthropic's `speed: "fast"` is the tier "fast".

    A service tier with no prices is billed at the standard ones. If a call matches both a service
    tier and a length, and no PriceTier covers the two together, the service tier's prices apply. In
    both cases the call is marked as unpriced.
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

    A call that does not fit is refused as `budget_exhausted`. Under a budget or an allowance,
    Spectre also counts or refuses these extra fields of a request, in any dialect and letter case:

    - `thinking_budget`, `budget_tokens`, `reasoning_budget` and `thinking_token_budget`, at any
      depth, are reserved on top of the output cap.
    - Fields that ask for other models or answers are refused under a limit on cost or tokens:
      `fallbacks`, `models`, `preset`, `best_of`, `n_cmpl`, `num_return_sequences` and
      `use_beam_search`.
    - So are those that ask for more output: `max_new_tokens`, `n_predict` and `prediction`.
    - So are those that add input: `thread`, `documents`, `compaction`, and a `context_management`
      that compacts.
    - So are hosted tools: `mcp_servers`, `container`, `plugins`, `compound_custom`,
      `web_search_options`, `search_parameters` and `enable_search`. A search whose `mode` is "off"
      passes, and so does a plugin that is disabled, "response-healing" or "context-compression".
    - `speed`, a `cache_control.ttl` of "1h", and a `service_tier` other than the standard one,
      "auto" or "flex" are reserved at their prices. If the model has prices, but none for these,
      they are refused under a limit on cost.
    - `performanceConfig.latency`, `guardrailConfig`, `inference_geo` and `prompt_cache_options.ttl`
      are refused under a limit on cost, if the model has prices.

    A value of false, null, an empty list or "off" passes, and so does a count of 1. The refusal is
    `price_required` under a limit on cost and `budget_exhausted` under another, and a route goes on
    to its next target.
    """

    input_tokens: int | None = attrs.field(default=None, validator=checks.count)
    output_tokens: int | None = attrs.field(default=None, validator=checks.count)
    total_tokens: int | None = attrs.field(default=None, validator=checks.count)
    cost: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    attempts: int | None = attrs.field(default=None, validator=checks.count)
    duration: float | None = attrs.field(default=None, validator=checks.seconds)


class Period(StrEnum):
    """The span over which an allowance is counted. Days and months are in UTC."""

    DAY = "day"
    MONTH = "month"
    FOREVER = "forever"


def period(per: Period | str | None) -> Period:
    return Period.FOREVER if per is None else checks.member(Period, "per", per)


@attrs.frozen(kw_only=True)
class Allowance:
    """Bounds what a key, a label or a whole store may spend in each period.

    Give a `cost` in US dollars, a number of `total_tokens`, or both. `per` is `"day"` or `"month"`,
    in UTC. With neither, the count never starts again.
    """

    cost: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    total_tokens: int | None = attrs.field(default=None, validator=checks.count)
    per: Period = attrs.field(default=Period.FOREVER, converter=period)

    def __attrs_post_init__(self) -> None:
        if self.cost is None and self.total_tokens is None:
            raise SpectreError("invalid_request", "an Allowance needs cost= or total_tokens=")


@attrs.frozen(kw_only=True)
class Amount:
    """Some spending: a `cost` in US dollars, and a number of tokens."""

    cost: Decimal | None
    total_tokens: int | None


@attrs.frozen(kw_only=True)
class Spending:
    """The current period of the ledger. A figure of `remaining` is `None` where there is no limit.

    `held` is reserved by calls in flight and by calls whose bill is unknown. `spent.cost` leaves
    out `unpriced_attempts`, whose cost nobody stated.

    `remaining` counts only the allowance of this one period, and no other that also applies.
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

    `attempts` counts those that were not refused. Forgotten keys share one row, whose `key` is
    `None`. So do the keys that the memory store no longer keeps: it keeps the spending of every key
    and label that has an allowance, and of the 10,000 other keys and 10,000 sets of labels that
    were last in use. Older sets count as unlabelled, and the total is always complete.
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
