"""Reasoning traces, put together from fragments, and the memory that they share with tool calls."""

from collections.abc import Hashable

import attrs

from spectre import Dispatch, Reasoning, SpectreError
from spectre_adapters._json import bytes_of, text_of, valid_text

ENTRY_BYTES = 256
# Ids, names and signatures are no part of the reply, so they have room of their own beyond it.
_LABEL_ROOM = 1_000_000


@attrs.define
class Room:
    """Bounds what a decoder holds until the answer ends."""

    limit: int
    _reply_bytes: int = 0
    _label_bytes: int = 0

    def charge(self, *, reply: int = 0, labels: int = 0) -> None:
        self._reply_bytes += reply
        self._label_bytes += labels
        if self._reply_bytes > self.limit or self._label_bytes > self.limit + _LABEL_ROOM:
            raise SpectreError(
                "provider_response_too_large",
                f"the reply passed {self.limit:,} bytes: "
                "lower max_output_tokens or raise max_reply_bytes",
                dispatch=Dispatch.UNKNOWN,
            )


@attrs.define
class _Trace:
    text: bytearray = attrs.Factory(bytearray)
    labels: dict[str, str] = attrs.Factory(dict)


class Traces:
    def __init__(self, room: Room) -> None:
        self._room = room
        self._traces: dict[Hashable, _Trace] = {}

    def add(self, key: Hashable, text: str, **labels: str | None) -> None:
        if (trace := self._traces.get(key)) is None:
            self._room.charge(labels=ENTRY_BYTES + len(repr(key)))
            trace = self._traces[key] = _Trace()
        for label, value in labels.items():
            if value:
                self._room.charge(labels=len(value) - len(trace.labels.get(label, "")))
                trace.labels[label] = valid_text(value)
        data = bytes_of(text)
        self._room.charge(reply=len(data))
        trace.text += data

    def __contains__(self, key: Hashable) -> bool:
        """Whether `finished` has a trace for this key."""
        trace = self._traces.get(key)
        return trace is not None and bool(trace.text or trace.labels)

    def finished(self) -> tuple[Reasoning, ...]:
        return tuple(
            Reasoning(text=text_of(trace.text), **trace.labels)
            for key, trace in self._traces.items()
            if key in self
        )
