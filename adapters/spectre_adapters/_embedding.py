"""The end of an embedding call. The runtime checks the vectors' number, lengths and values."""

from collections.abc import Iterable
from decimal import Decimal

from spectre import Finish
from spectre.adapter import ProviderCompleted, ProviderEvent, ProviderUsage
from spectre_adapters._usage import Count
from spectre_adapters.http import usage_of

EMBEDDING_FIELDS = frozenset({"messages", "dimensions"})

Vector = tuple[float, ...]


def billed(input_tokens: Count, cost: Decimal | None = None) -> list[ProviderEvent]:
    """The usage of an embedding call. Any text has tokens, so a count of zero means unknown."""
    if not input_tokens and not cost:
        return []
    return [ProviderUsage(usage_of(cost, input_tokens=input_tokens, output_tokens=0))]


def embedded(vectors: Iterable[Vector]) -> ProviderEvent:
    return ProviderCompleted(Finish.STOP, vectors=tuple(vectors))
