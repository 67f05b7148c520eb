"""Prices, and the limits that are set on spending."""

from decimal import Decimal

import attrs

from spectre._values import checks


@attrs.frozen(kw_only=True)
class Prices:
    """US dollars per million tokens. Cached tokens cost `input` unless they have a price."""

    input: Decimal = attrs.field(converter=checks.dollars)
    output: Decimal = attrs.field(converter=checks.dollars)
    cache_read: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
    cache_write: Decimal | None = attrs.field(default=None, converter=checks.optional_dollars)
