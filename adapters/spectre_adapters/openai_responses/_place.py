"""How far a response has been read. Written out as JSON, it is the cursor of a resume.

The wire says most things up to four times: in deltas, in a `done` event, in the finished item and
in the final snapshot. Servers leave out any of these, so each item remembers what was taken of it.
"""

import json
import zlib
from typing import Literal, TypeAlias

import msgspec

from spectre import Dispatch, SpectreError
from spectre_adapters._json import units_of

Kind: TypeAlias = Literal["message", "reasoning", "function_call"]

_MAX_ITEMS = 1024
_MAX_LABEL = 512


class Item(msgspec.Struct, array_like=True):
    """One output item. `size` and `checksum` describe its text so far, which is not kept.

    It is `settled` once the provider has stated all of its text, and `differs` if that is not what
    was passed on. Stored cursors hold these fields by position, so add new ones at the end.
    """

    kind: Kind
    number: int
    index: int | None
    id: str | None
    size: int = 0
    checksum: int = 0
    finished: bool = False
    commentary: bool = False
    call_id: str | None = None
    name: str | None = None
    arguments: list[str] = []
    settled: bool = False
    differs: bool = False
    final_answer: bool = False
    after_break: bool = False

    @property
    def phase(self) -> str | None:
        return "commentary" if self.commentary else "final_answer" if self.final_answer else None

    def take(self, text: str) -> None:
        data = units_of(text)
        self.size += len(data)
        self.checksum = zlib.crc32(data, self.checksum)

    def rest(self, whole: str) -> str | None:
        """What `whole` adds to the text taken, or `None` if the two disagree."""
        data = units_of(whole)
        if len(data) < self.size or zlib.crc32(data[: self.size]) != self.checksum:
            return None
        return data[self.size :].decode("utf-16-le", "surrogatepass")


class Place(msgspec.Struct):
    response_id: str = ""
    sequence: int | None = None
    refused: bool = False
    items: list[Item] = []
    uses: list[tuple[str, int]] = []  # for `Uses`, as is the next
    running: dict[str, tuple[str, int]] = {}

    @classmethod
    def load(cls, cursor: str) -> "Place":
        try:
            return msgspec.convert(json.loads(cursor), cls)
        except (msgspec.ValidationError, ValueError, RecursionError):
            raise SpectreError(
                "provider_protocol_error",
                "the cursor to resume from is not one that this adapter made: ask again",
            ) from None

    def dump(self) -> str:
        # msgspec would refuse half a surrogate pair.
        return json.dumps(msgspec.to_builtins(self), separators=(",", ":"))

    def add(self, kind: Kind, index: int | None, id: str | None) -> Item:
        check_count(len(self.items) + 1)
        self.items.append(item := Item(kind, len(self.items), index, _label(id)))
        return item

    def named(self, kind: Kind, index: int | None, id: str | None) -> Item | None:
        """The item with this id. Where several share it, the index decides."""
        id = _label(id)
        found = [item for item in self.of(kind) if id and id in (item.id, item.call_id)]
        return next((item for item in reversed(found) if index in (None, item.index)), None)

    def find(self, kind: Kind, index: int | None, id: str | None, *, is_part: bool = False) -> Item:
        """The item that an event continues. Some servers omit indexes, and some change ids.

        With `is_part`, the event holds only part of an item, which may have ended already.
        """
        if self.items:
            last = self.items[-1]
            if last.index == index and last.id == id and last.kind == kind and not last.finished:
                return last
        if item := self.named(kind, index, id):
            return item
        for item in reversed(self.of(kind)):
            if index in (None, item.index) and not item.finished:
                return item
        if is_part and index is not None and not id:
            for item in reversed(self.of(kind)):
                if item.index == index and item.settled:
                    return item
        return self.named(kind, None, id) or self.add(kind, index, id)

    def of(self, kind: Kind) -> list[Item]:
        return [item for item in self.items if item.kind == kind]


def check_count(items: int) -> None:
    if items > _MAX_ITEMS:
        raise SpectreError(
            "provider_response_too_large",
            f"the reply has more than {_MAX_ITEMS:,} parts: lower max_output_tokens",
            dispatch=Dispatch.UNKNOWN,
        )


def measure(text: str) -> tuple[int, int]:
    """The `size` and `checksum` of an item that has taken just this text."""
    data = units_of(text)
    return len(data), zlib.crc32(data)


def spell(items: list[Item], whole: str) -> bool:
    """Whether the items' texts, one after another, are `whole`."""
    data, start = units_of(whole), 0
    for item in items:
        if zlib.crc32(data[start : start + item.size]) != item.checksum:
            return False
        start += item.size
    return start == len(data)


def _label(id: str | None) -> str | None:
    return id[:_MAX_LABEL] if id else None
