"""The end of an embedding call. The runtime checks the vectors' number, lengths and values."""

from collections.abc import Iterable
from decimal import Decimal

from spectre import Finish, SpectreError, Usage
from spectre.adapter import ProviderCompleted, ProviderEvent, ProviderUsage
from spectre_adapters.http._reply import protocol_error

EMBEDDING_FIELDS = frozenset({"messages", "dimensions"})

Vector = tuple[float, ...]


def billed(input_tokens: int | None, cost: Decimal | None = None) -> list[ProviderEvent]:
    """No text is embedded with no tokens, so a zero is a placeholder."""
    if not input_tokens and not cost:
        return []
    try:
        return [ProviderUsage(Usage(input_tokens=input_tokens or None, output_tokens=0, cost=cost))]
    except SpectreError as error:
        raise protocol_error(f"impossible usage ({error})") from None


def embedded(vectors: Iterable[Vector]) -> ProviderEvent:
    return ProviderCompleted(Finish.STOP, vectors=tuple(vectors))
