"""`reasoning_details`: blocks that OpenRouter and others want back just as they sent them.

A `Reasoning` has no room for a block's type, format and index, so they travel in its signature,
which is opaque and goes back only to the model that made it.
"""

import json
from typing import Any

import msgspec

from spectre import Reasoning
from spectre_adapters.http import Reply

_MARK = "reasoning_details:"


class Detail(msgspec.Struct, gc=False):
    type: str | None = None
    format: str | None = None
    index: int | None = None
    id: str | None = None
    text: str | None = None
    summary: str | None = None
    data: str | None = None
    signature: str | None = None


class Details:
    """Joins consecutive fragments of one block."""

    def __init__(self) -> None:
        self._blocks = 0
        self._envelope: dict[str, Any] = {}

    def keep(self, detail: Detail, reply: Reply) -> None:
        given = {
            name: value
            for name in ("type", "format", "index", "signature")
            if (value := getattr(detail, name)) not in (None, "")
        }
        known = self._envelope
        # An encrypted block comes whole, and a signature closes its block, whatever the index.
        if (
            detail.data
            or ("signature" in known and detail.text)
            or any(
                given.get(name, known.get(name)) != known.get(name) for name in ("type", "index")
            )
        ):
            self._blocks += 1
            known = {}
        self._envelope = known | given
        changed = self._envelope != known or not known
        reply.trace(
            self._blocks,
            detail.text or detail.summary,
            id=detail.id,
            signature=_MARK + json.dumps(self._envelope) if changed else None,
            encrypted=detail.data,
        )


def replay(trace: Reasoning) -> dict[str, Any] | None:
    """The block that a trace was made from, if it was made from one."""
    if not (trace.signature and trace.signature.startswith(_MARK)):
        return None
    try:
        block = msgspec.json.decode(trace.signature.removeprefix(_MARK), type=dict[str, Any])
    except (msgspec.DecodeError, ValueError):
        return None
    if trace.id:
        block["id"] = trace.id
    if trace.encrypted:
        block["data"] = trace.encrypted
    else:
        block["summary" if block.get("type") == "reasoning.summary" else "text"] = trace.text
    return block
