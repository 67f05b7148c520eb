"""Reasoning traces, put together from fragments."""

from collections.abc import Hashable, Iterable

import attrs

from spectre import Reasoning
from spectre_adapters._json import bytes_of, text_of, valid_text
from spectre_adapters._room import Room

ENTRY_BYTES = 256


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

    def reorder(self, keys: Iterable[Hashable]) -> None:
        """Put the traces with these keys first, in this order."""
        self._traces = {key: self._traces[key] for key in keys if key in self} | self._traces

    def finished(self) -> tuple[Reasoning, ...]:
        return tuple(
            Reasoning(text=text_of(trace.text), **trace.labels)
            for key, trace in self._traces.items()
            if key in self
        )
