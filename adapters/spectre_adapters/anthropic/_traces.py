"""Thinking blocks that are bound to what came before them.

Recent Claudes refuse a whole request if one of its thinking blocks was made under another system
prompt, other tools or other earlier turns, or if anything before it in its own turn has changed.
Every Claude refuses two thinking blocks that have come together because what lay between them is
gone. They all accept the request without the later block. So a trace's `id`, which this API has no
other use for, records what preceded it, and the trace is replayed only behind the same.
"""

import hashlib

from spectre_adapters._lowering import Json, json_text

_AFTER = "after:"
_APART = "apart"


class Prefix:
    """The running digest of a conversation's whole turns."""

    def __init__(self, head: Json) -> None:
        self._hash = hashlib.sha256()
        self.add(head)

    def add(self, turn: Json) -> None:
        self._hash.update(json_text(turn, sort_keys=True).encode("utf-8", "surrogatepass"))

    def stamp(self) -> str:
        return _AFTER + self._hash.hexdigest()[:24]


class Preceding:
    """Follows one assistant turn, as it is decoded or as it is sent back.

    `stamp` is that of the `Prefix` of the earlier turns, for a model that binds its thinking to
    them. Report each piece of text and each other block in order. A decoder then asks `new_trace`
    for a trace's `id`, and a history asks whether it `takes_back` a trace with that `id`.
    """

    __slots__ = ("_hash", "_last", "_stamp")

    def __init__(self, stamp: str | None) -> None:
        self._stamp = stamp
        self._hash = hashlib.sha256() if stamp else None
        self._last: str | None = None

    def text(self, text: str) -> None:
        self._last = "text"
        if self._hash:
            self._hash.update(text.encode("utf-16-le", "surrogatepass"))

    def block(self, kind: str) -> None:
        """A block that is not text, such as a call or a hosted tool's."""
        self.text(f"\0{kind}\0")
        self._last = "thinking" if kind == "thinking" else "block"

    def new_trace(self) -> str | None:
        id = self._id()
        self.block("thinking")
        return id

    def takes_back(self, id: str | None) -> bool:
        """Whether a trace with this `id` may be sent back here.

        Whatever the `id` does not record, such as the earlier part of its turn, is assumed to
        match.
        """
        if self._stamp and id and id.startswith(_AFTER):
            is_valid = id in (self._stamp, self._id()) and self._last != "dropped"
        else:
            is_valid = self._last != "dropped" and (id, self._last) != (_APART, "thinking")
        if is_valid:
            self.block("thinking")
        else:
            self._last = "dropped"
        return is_valid

    def _id(self) -> str | None:
        if self._hash is None:
            return _APART if self._last in ("text", "block") else None
        if self._last is None:
            return self._stamp
        return f"{self._stamp}:{self._last}:{self._hash.hexdigest()[:16]}"
