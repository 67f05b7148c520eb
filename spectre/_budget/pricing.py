"""Tokens to money. The ledger counts whole nano-dollars, so that sums are exact."""

import math
from decimal import Decimal

from spectre._values.money import Prices
from spectre._values.usage import Usage

_NANO = 10**9
_NANO_PER_TOKEN = 1000  # at a price of one dollar per million tokens


def to_nano(cost: Decimal) -> int:
    return math.ceil(cost * _NANO)


def to_dollars(nano: int) -> Decimal:
    return Decimal(f"{Decimal(nano) / _NANO:f}")


def nano_per_token(price: Decimal | None) -> Decimal:
    return (price or Decimal(0)) * _NANO_PER_TOKEN


def nano_for_audio(seconds: float, prices: Prices) -> Decimal:
    return Decimal(str(seconds)) * (prices.audio_minute or 0) * _NANO / 60


def cost_of(usage: Usage, prices: Prices) -> Decimal | None:
    """`None` if a figure that has a price is unknown."""
    nano = Decimal(0)
    if prices.audio_minute is not None:
        if usage.audio_seconds is None:
            return None
        nano += nano_for_audio(usage.audio_seconds, prices)
    if prices.input is not None:
        if usage.input_tokens is None or (prices.output and usage.output_tokens is None):
            return None
        read, written = usage.cache_read_tokens or 0, usage.cache_write_tokens or 0
        nano += nano_per_token(
            max(usage.input_tokens - read - written, 0) * prices.input
            + read * (prices.input if prices.cache_read is None else prices.cache_read)
            + written * (prices.input if prices.cache_write is None else prices.cache_write)
            + (usage.output_tokens or 0) * (prices.output or 0)
        )
    return to_dollars(math.ceil(nano))
