"""What an attempt sets aside before it is sent, given what the limits have left."""

import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from enum import StrEnum

import attrs

from spectre._budget.estimate import speech_tokens
from spectre._budget.pricing import (
    in_force,
    is_priced_apart,
    nano_for_audio,
    nano_per_token,
    priced,
    to_dollars,
)
from spectre._values import checks
from spectre._values.errors import Dispatch, SpectreError
from spectre._values.money import Prices
from spectre._values.request import Operation
from spectre._values.usage import Usage

DEFAULT_OUTPUT_CAP = 4096
"""The most that is asked for, under a limit, when the caller names no `max_output_tokens`.

A budget for thinking comes on top of it.
"""


class Measure(StrEnum):
    """Each value is a field of `Budget`."""

    INPUT = "input_tokens"
    OUTPUT = "output_tokens"
    TOTAL = "total_tokens"
    COST = "cost"
    ATTEMPTS = "attempts"


@attrs.frozen
class Ceiling:
    """What one limit has left. `shared` limits are allowances, which other Runs also draw on."""

    measure: Measure
    left: int
    name: str
    shared: bool = False
    held: int = 0


@attrs.frozen(kw_only=True)
class Quote:
    """The facts about an attempt that decide its reservation.

    `thinking_tokens` is a budget that the cap has to hold, and `extra_tokens` one that the provider
    may spend beyond it. `more_tokens` and `other_prices` name fields whose cost cannot be reserved.
    `media` are the shares of `input_tokens` that have prices of their own, and `dearer` the other
    kinds of token that the request asks for.
    """

    model: str
    provider: str
    input_tokens: int
    max_output_tokens: int | None
    model_max_output_tokens: int | None
    prices: Prices | None
    reports_cost: bool
    profile: str | None = None
    operation: Operation = Operation.GENERATE
    audio_seconds: float = 0
    self_hosted: bool = False
    prefix_bytes: int = 0  # of an earlier answer, which this attempt continues
    thinking_tokens: int = 0
    extra_tokens: int = 0
    more_tokens: tuple[str, ...] = ()
    other_prices: tuple[str, ...] = ()
    service_tier: str | None = None
    media: Mapping[str, int] = attrs.field(factory=dict, hash=False)
    dearer: tuple[str, ...] = ()

    @property
    def is_speech(self) -> bool:
        return self.operation in (Operation.TRANSCRIBE, Operation.LISTEN)

    def priced(self, usage: Usage) -> Usage:
        return usage if self.prices is None else priced(usage, self.prices, speech=self.is_speech)

    def uncounted(self, usage: Usage) -> list[str]:
        """The kinds of token with prices of their own that the call had, and its report lacks."""
        if self.prices is None or (self.reports_cost and usage.cost is not None):
            return []
        kinds = {*self.media, *self.dearer} - {*usage.parts, "output_image"}  # It may draw none.
        if usage.audio_seconds or "cache_read_audio" in usage.parts:
            kinds.discard("input_audio")
        if not usage.cache_write_tokens:
            kinds.discard("cache_write_1h")
        return [kind for kind in kinds if is_priced_apart(self.prices, kind)]

    def lasting(self, seconds: float) -> "Quote":
        heard, spoken = speech_tokens(seconds)
        return attrs.evolve(
            self,
            audio_seconds=seconds,
            input_tokens=heard,
            max_output_tokens=spoken,
            media={"input_audio": heard},
        )


@attrs.frozen(kw_only=True)
class Reservation:
    """A session's immutable snapshot of what it may spend.

    `cap` is the `max_output_tokens` to send plus the quote's `extra_tokens`, enforced if
    `limited`. `ceilings` are the limits that the provider's own counters may not pass.
    `most_audio` is the seconds of live audio that may be sent.
    """

    quote: Quote
    cap: int | None
    cost: int
    limited: bool
    ceilings: tuple[Ceiling, ...]
    most_audio: float | None = None


def reserve(quote: Quote, ceilings: Sequence[Ceiling]) -> Reservation:
    """Raises `budget_exhausted` unless the attempt fits under every ceiling."""
    if quote.self_hosted and quote.prices is None:
        ceilings = [ceiling for ceiling in ceilings if ceiling.measure is not Measure.COST]
    on_cost = [ceiling for ceiling in ceilings if ceiling.measure is Measure.COST]
    if on_cost and quote.prices is None and not quote.reports_cost:
        raise SpectreError(
            "price_required",
            f"{on_cost[0].name} limits cost, but {quote.model} has no prices: declare it as "
            'Model(name, prices=Prices(input=..., output=...)), or try prices="genai-prices"',
            dispatch=Dispatch.NOT_SENT,
        )
    _refuse_unreservable(quote, ceilings)
    if quote.operation is Operation.LISTEN:
        quote = _longest(quote, ceilings)
    least_output = 1 if quote.max_output_tokens is None else quote.max_output_tokens
    least_output += quote.extra_tokens
    for ceiling in ceilings:
        if (needed := _need(quote, ceiling.measure, least_output)) > ceiling.left:
            raise _exhausted(quote, ceiling, needed)

    limited = any(ceiling.measure not in (Measure.INPUT, Measure.ATTEMPTS) for ceiling in ceilings)
    limited = limited and quote.operation is Operation.GENERATE
    cap = None if quote.max_output_tokens is None else least_output
    if cap is None and limited:
        wanted = DEFAULT_OUTPUT_CAP + quote.thinking_tokens
        wanted = min(wanted, quote.model_max_output_tokens or wanted) + quote.extra_tokens
        cap = min(wanted, *(_most_output(quote, ceiling) for ceiling in ceilings))

    own = [ceiling for ceiling in ceilings if not ceiling.shared]
    if quote.prices is not None:
        cost = _need(quote, Measure.COST, cap or 0)
    elif on_cost:
        # With no prices the worst case is unknown, so the call takes all that it could spend.
        own.append(tightest := min(on_cost, key=lambda ceiling: ceiling.left))
        cost = tightest.left
    else:
        cost = 0
    if to_dollars(cost) > checks.MAX_DOLLARS:
        raise checks.invalid("max_output_tokens", "a number that a model could write", cap)
    metered = quote.operation is Operation.LISTEN and any(
        ceiling.measure is not Measure.ATTEMPTS for ceiling in ceilings
    )
    return Reservation(
        quote=quote,
        cap=cap,
        cost=cost,
        limited=limited,
        ceilings=tuple(own),
        most_audio=quote.audio_seconds if metered else None,
    )


def _refuse_unreservable(quote: Quote, ceilings: Sequence[Ceiling]) -> None:
    for ceiling in ceilings:
        on_cost = ceiling.measure is Measure.COST
        fields = quote.more_tokens + (quote.other_prices if on_cost and quote.prices else ())
        if fields and ceiling.measure is not Measure.ATTEMPTS:
            raise SpectreError(
                "price_required" if on_cost else "budget_exhausted",
                f'{ceiling.name} limits {ceiling.measure}, but "{fields[0]}" can raise the bill of '
                f"{quote.model} beyond what is reserved: remove it, or list it in the provider's "
                'wire setting "allow_unpriced"',
                dispatch=Dispatch.NOT_SENT,
            )


def _worst_case(quote: Quote, declared: Prices) -> tuple[Decimal, Decimal]:
    """In nano-dollars: the whole input, and one token of output."""
    # A call that asks for a cheaper tier may be served in the standard one.
    costs = [
        _cost_at(quote, in_force(declared, quote.input_tokens, tier))
        for tier in {quote.service_tier, None}
    ]
    return max(whole for whole, _ in costs), max(each for _, each in costs)


def _cost_at(quote: Quote, prices: Prices) -> tuple[Decimal, Decimal]:
    outputs = ["output", *(kind for kind in quote.dearer if kind.startswith("output"))]
    inputs = ["input", "cache_write", *(kind for kind in quote.dearer if kind not in outputs)]
    usual = max(nano_per_token(prices, kind) for kind in inputs)
    whole = quote.input_tokens * usual + nano_for_audio(quote.audio_seconds, prices)
    for kind, tokens in quote.media.items():
        whole += tokens * max(nano_per_token(prices, kind) - usual, Decimal(0))
    return whole, max(nano_per_token(prices, kind) for kind in outputs)


def _longest(quote: Quote, ceilings: Sequence[Ceiling]) -> Quote:
    """The most live audio that fits, in whole seconds, and at least one."""
    second, seconds = quote.lasting(1), int(quote.audio_seconds)
    for ceiling in ceilings:
        unpriced = ceiling.measure is Measure.COST and quote.prices is None
        need = _need(second, ceiling.measure, second.max_output_tokens or 0)
        if need and not unpriced and ceiling.measure is not Measure.ATTEMPTS:
            seconds = min(seconds, ceiling.left // need)
    return quote.lasting(max(seconds, 1))


def _need(quote: Quote, measure: Measure, output_tokens: int) -> int:
    match measure, quote.prices:
        case Measure.INPUT, _:
            return quote.input_tokens
        case Measure.OUTPUT, _:
            return output_tokens
        case Measure.TOTAL, _:
            return quote.input_tokens + output_tokens
        case Measure.COST, Prices() as prices:
            input_cost, each = _worst_case(quote, prices)
            return math.ceil(input_cost + output_tokens * each)
    return 1


def _most_output(quote: Quote, ceiling: Ceiling) -> int:
    match ceiling.measure, quote.prices:
        case Measure.OUTPUT, _:
            return ceiling.left
        case Measure.TOTAL, _:
            return ceiling.left - quote.input_tokens
        case Measure.COST, Prices() as prices:
            input_cost, each = _worst_case(quote, prices)
            if each:
                return int((ceiling.left - input_cost) / each)
    return checks.MAX_COUNT


def _exhausted(quote: Quote, ceiling: Ceiling, needed: int) -> SpectreError:
    left = max(ceiling.left, 0)
    if ceiling.measure is Measure.COST:
        figures = f"${to_dollars(left):f} left, and this call needs ${to_dollars(needed):f}"
    else:
        figures = f"{left} {ceiling.measure} left, and this call needs {needed}"
    generates = quote.operation is Operation.GENERATE
    smaller_would_fit = generates and _need(quote, ceiling.measure, 1) <= left
    cure = "raise it, or lower max_output_tokens" if smaller_would_fit else "raise it"
    if ceiling.held:
        on_cost = ceiling.measure is Measure.COST
        held = f"${to_dollars(ceiling.held):f}" if on_cost else f"{ceiling.held} tokens"
        cure += (
            f". Calls that are under way, or that await `resolve`, hold {held}, which is not "
            "spent: list those to resolve with runs(held=True)"
        )
    return SpectreError(
        "budget_exhausted", f"{ceiling.name} has {figures}: {cure}", dispatch=Dispatch.NOT_SENT
    )
