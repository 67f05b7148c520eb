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


def nano_per_token(price: Decimal) -> Decimal:
    return price * _NANO_PER_TOKEN


def cost_of(usage: Usage, prices: Prices) -> Decimal | None:
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    read, written = usage.cache_read_tokens or 0, usage.cache_write_tokens or 0
    per_million = (
        max(usage.input_tokens - read - written, 0) * prices.input
        + read * (prices.input if prices.cache_read is None else prices.cache_read)
        + written * (prices.input if prices.cache_write is None else prices.cache_write)
        + usage.output_tokens * prices.output
    )
    return to_dollars(math.ceil(nano_per_token(per_million)))
