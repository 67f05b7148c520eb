"""Thinking blocks that are bound to their conversation.

Recent Claudes refuse a whole request if one of its thinking blocks was made under another system
prompt, other tools or other earlier turns. They accept the request without that block. So a trace
gets a digest of the request that produced it as its `id`, which this API has no other use for,
and is replayed only where the conversation up to it has the same digest.
"""

import hashlib
from collections.abc import Sequence

import attrs
import msgspec

from spectre.adapter import Decoder, ProviderCompleted, ProviderEvent
from spectre_adapters._lowering import Json, json_text

_MARK = "after:"


class Prefix:
    """The running digest of a conversation."""

    def __init__(self, head: Json) -> None:
        self._hash = hashlib.sha256()
        self.add(head)

    def add(self, turn: Json) -> None:
        self._hash.update(json_text(turn, sort_keys=True).encode("utf-8", "surrogatepass"))

    def stamp(self) -> str:
        return _MARK + self._hash.hexdigest()[:24]

    def has_changed_since(self, trace_id: str | None) -> bool:
        """A trace with no stamp is given the benefit of the doubt."""
        return trace_id is not None and trace_id.startswith(_MARK) and trace_id != self.stamp()


class StampingDecoder(Decoder):
    """Passes on what `inner` decodes, and stamps the traces of its completion."""

    def __init__(self, inner: Decoder, body: Json) -> None:
        self._inner = inner
        self._body = body

    def feed(self, item: bytes) -> Sequence[ProviderEvent]:
        return self._stamped(self._inner.feed(item))

    def more(self) -> Sequence[ProviderEvent]:
        return self._stamped(self._inner.more())

    def finish(self) -> Sequence[ProviderEvent]:
        return self._stamped(self._inner.finish())

    def _stamped(self, events: Sequence[ProviderEvent]) -> Sequence[ProviderEvent]:
        self.finishing = self._inner.finishing
        if not (events and isinstance(last := events[-1], ProviderCompleted) and last.traces):
            return events
        system = self._body.get("system", "")
        if not isinstance(system, str):
            system = "\n\n".join(block["text"] for block in system)
        prefix = Prefix({"system": system, "tools": self._body.get("tools", [])})
        for turn in self._body["messages"]:
            prefix.add(turn)
        traces = tuple(attrs.evolve(trace, id=prefix.stamp()) for trace in last.traces)
        return [*events[:-1], msgspec.structs.replace(last, traces=traces)]
