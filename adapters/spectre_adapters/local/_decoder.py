"""What a generation pushes, and how that becomes events."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TypeAlias, assert_never

import attrs

from spectre import Finish, SpectreError, Usage
from spectre.adapter import (
    Bounds,
    Decoder,
    ProviderCompleted,
    ProviderDelta,
    ProviderEvent,
    ProviderStarted,
    ProviderUsage,
)


@attrs.frozen
class Began:
    input_tokens: int


@attrs.frozen
class Ended:
    input_tokens: int
    output_tokens: int
    finish: Finish


Pushed: TypeAlias = Began | bytes | Ended
"""Text is UTF-8, in whole characters."""


class LocalDecoder(Decoder):
    def __init__(self, bounds: Bounds) -> None:
        self._bounds = bounds
        self._events: Iterator[ProviderEvent] = iter(())

    def feed(self, item: Sequence[Pushed]) -> Sequence[ProviderEvent]:
        limit = self._bounds.max_transport_chunk_bytes
        if sum(len(value) for value in item if isinstance(value, bytes)) > limit:
            raise SpectreError(
                "provider_stream_overflow",
                f"the model gave more than {limit} bytes at once: raise max_transport_chunk_bytes",
            )
        self._events = (event for value in item for event in self._decode(value))
        return self.more()

    def more(self) -> Sequence[ProviderEvent]:
        return list(islice(self._events, self._bounds.max_events_per_item))

    def _decode(self, value: Pushed) -> Iterator[ProviderEvent]:
        match value:
            case bytes():
                size = self._bounds.max_delta_bytes
                if len(value) <= size:
                    yield ProviderDelta(value.decode())
                else:
                    yield from (
                        ProviderDelta(value[at : at + size]) for at in range(0, len(value), size)
                    )
            case Began(input_tokens):
                yield ProviderStarted()
                yield ProviderUsage(Usage(input_tokens=input_tokens))
            case Ended(input_tokens, output_tokens, finish):
                yield ProviderUsage(Usage(input_tokens=input_tokens, output_tokens=output_tokens))
                yield ProviderCompleted(finish)
            case _:
                assert_never(value)
