"""The blocks of hosted tools, which a paused turn must be sent back with in order to go on.

Each becomes a trace, since a trace is opaque, keeps its place and goes only to its own model.
"""

import json
from typing import Any

from spectre_adapters._json import parse
from spectre_adapters._lowering import Json
from spectre_adapters.anthropic._traces import HOSTED
from spectre_adapters.http import Reply


class HostedBlocks:
    """Holds about `limit` bytes. Past that it keeps none, as the API refuses a partial set."""

    def __init__(self, limit: int) -> None:
        self._left = limit
        self._blocks: dict[int, tuple[Json, dict[str, list[str]]]] = {}

    def start(self, key: int, block: Json, reply: Reply) -> None:
        if self._fits(len(json.dumps(block))):
            self._blocks[key] = block, {}
            # An empty trace is discarded. This one is filled only if the turn is paused.
            reply.trace(key)

    def extend(self, key: int, field: str, piece: str) -> None:
        if self._fits(len(piece)) and key in self._blocks:
            self._blocks[key][1].setdefault(field, []).append(piece)

    def keep_as_traces(self, reply: Reply) -> None:
        for key, (block, fields) in self._blocks.items():
            whole = {field: _value(field, "".join(pieces)) for field, pieces in fields.items()}
            reply.trace(key, id=HOSTED, encrypted=json.dumps(block | whole))

    def _fits(self, size: int) -> bool:
        self._left -= size
        if self._left < 0:
            self._blocks.clear()
        return self._left >= 0


def _value(field: str, text: str) -> Any:
    """The pieces of an `input` are JSON text."""
    if field != "input":
        return text
    value = parse(text.encode("utf-8", "replace"))
    return value if isinstance(value, dict) else {}
