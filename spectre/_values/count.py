"""The size of a prompt, known before it is sent."""

from enum import StrEnum

import attrs

from spectre._values import checks


class CountBasis(StrEnum):
    PROVIDER = "provider"
    BOUND = "bound"
    ESTIMATE = "estimate"


@attrs.frozen
class TokenCount:
    """`basis` says who vouches for it: the provider, the operator's declared bound, or nobody."""

    tokens: int = attrs.field(validator=checks.count)
    basis: CountBasis = CountBasis.PROVIDER
