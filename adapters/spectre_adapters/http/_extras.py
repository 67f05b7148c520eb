"""What a reply holds besides text, reasoning and calls. It becomes `Result.details`."""

import hashlib
import itertools
import json
from typing import Any, Literal, TypeAlias

from spectre_adapters._json import bytes_of, parse, storable, text_of

Section: TypeAlias = Literal["citations", "media", "blocks"]

_ENTRY_BYTES = 64


class Extras:
    """Keeps the provider's own JSON, up to `limit` bytes. What does not fit is named as dropped."""

    def __init__(self, limit: int) -> None:
        self._left = limit
        self._numbers = itertools.count()
        self._kept: dict[tuple[Section, bytes], bytes] = {}
        self._fields: dict[tuple[Section, bytes], dict[str, bytearray]] = {}
        self._dropped: set[Section] = set()

    def keep(self, section: Section, value: Any, key: Any = None) -> None:
        """A value replaces the one with the same `key`. With no key, equal values are one."""
        try:
            value = storable(value)
        except ValueError:
            self._dropped.add(section)
            return
        place = section, _digest(value if key is None else [key])
        data = json.dumps(value, ensure_ascii=False).encode()
        earlier = self._kept.get(place)
        growth = len(data) + (_ENTRY_BYTES if earlier is None else -len(earlier))
        if self._fits(section, growth):
            self._kept[place] = data

    def extend(
        self, section: Section, key: Any, field: Literal["input", "content"], piece: str
    ) -> None:
        """Add to a field of the object kept under `key`. The pieces of an `input` are JSON text."""
        place, data = (section, _digest([key])), bytes_of(piece)
        if place not in self._kept:
            return
        if self._fits(section, len(data)):
            self._fields.setdefault(place, {}).setdefault(field, bytearray()).extend(data)
        else:
            del self._kept[place]

    def append(self, section: Section, value: Any) -> None:
        """Keep a value even if it equals an earlier one, for a wire that never repeats itself."""
        self.keep(section, value, ["appended", next(self._numbers)])

    def _fits(self, section: Section, size: int) -> bool:
        if size > self._left:
            self._dropped.add(section)
            return False
        self._left -= size
        return True

    def details(self) -> dict[str, Any] | None:
        details: dict[str, Any] = {}
        for place, data in self._kept.items():
            value = json.loads(data)
            for field, pieces in self._fields.get(place, {}).items():
                value[field] = _input(text_of(pieces)) if field == "input" else text_of(pieces)
            details.setdefault(place[0], []).append(value)
        if self._dropped:
            details["dropped"] = sorted(self._dropped)
        return details or None


def _input(text: str) -> Any:
    """The object, or the text itself if it is not a usable one."""
    value = parse(text.encode())
    try:
        return storable(value) if isinstance(value, dict) else text
    except ValueError:
        return text


def _digest(value: Any) -> bytes:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()
