"""A chat stream, with the cache report that SGLang adds to it in an `sglext` frame."""

import contextlib
from collections import deque
from collections.abc import Sequence
from typing import Annotated, Any

import attrs
import msgspec

from spectre import Usage
from spectre.adapter import (
    Bounds,
    Decoder,
    Descriptor,
    ProviderCompleted,
    ProviderEvent,
    ProviderUsage,
)
from spectre_adapters.http import Frame, FrameDecoder, Reply

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=2**40)]


class _Tiers(msgspec.Struct, gc=False):
    device: _Tokens | None = None
    host: _Tokens | None = None
    storage: _Tokens | None = None
    storage_backend: Annotated[str, msgspec.Meta(max_length=256)] | None = None


class _Chunk(Frame):
    sglext: Any = None


class _TierReader(FrameDecoder[_Chunk]):
    frame_type = _Chunk
    end_marker = b"[DONE]"
    tiers = _Tiers()

    def read(self, frame: _Chunk, reply: Reply) -> None:
        if isinstance(frame.sglext, dict) and (report := frame.sglext.get("cached_tokens_details")):
            # A report that cannot be read is no reason to lose the answer.
            with contextlib.suppress(msgspec.ValidationError, ValueError):
                self.tiers = msgspec.convert(report, _Tiers)


class SGLangDecoder(Decoder):
    """Passes on what `chat` decodes, and adds the cache report to its completion."""

    def __init__(self, chat: Decoder, descriptor: Descriptor, bounds: Bounds) -> None:
        self._chat = chat
        self._reader = _TierReader(descriptor, bounds)
        self._batch = bounds.max_events_per_item
        self._events: deque[ProviderEvent] = deque()
        self._usage = Usage()

    def feed(self, item: bytes) -> Sequence[ProviderEvent]:
        return self._merge(self._reader.feed(item), self._chat.feed(item))

    def finish(self) -> Sequence[ProviderEvent]:
        return self._merge(self._reader.finish(), self._chat.finish())

    def more(self) -> Sequence[ProviderEvent]:
        return [self._events.popleft() for _ in range(min(self._batch, len(self._events)))]

    def _merge(
        self, aside: Sequence[ProviderEvent], events: Sequence[ProviderEvent]
    ) -> Sequence[ProviderEvent]:
        # The chat decoder reads the same bytes, and reports any fault in them.
        while aside:
            aside = self._reader.more()
        while events:
            for event in events:
                if isinstance(event, ProviderUsage):
                    self._usage = event.usage
                if isinstance(event, ProviderCompleted):
                    self._events += self._ending(event)
                else:
                    self._events.append(event)
            events = self._chat.more()
        self.finishing = self._chat.finishing
        return self.more()

    def _ending(self, completed: ProviderCompleted) -> list[ProviderEvent]:
        tiers, usage = self._reader.tiers, self._usage
        counts = {"device": tiers.device, "host": tiers.host, "storage": tiers.storage}
        cache: dict[str, Any] = {f"{tier}_tokens": n for tier, n in counts.items() if n is not None}
        if not cache:
            return [completed]
        events: list[ProviderEvent] = []
        # Usage has this figure only on a server started with --enable-cache-report.
        if usage.cache_read_tokens is None and usage.input_tokens is not None:
            cached = min(sum(cache.values()), usage.input_tokens)
            events.append(ProviderUsage(attrs.evolve(usage, cache_read_tokens=cached)))
        if tiers.storage_backend and tiers.storage_backend.isprintable():
            cache["storage_backend"] = tiers.storage_backend
        details = (completed.details or {}) | {"cache": cache}
        return [*events, msgspec.structs.replace(completed, details=details)]
