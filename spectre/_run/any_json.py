"""Any Python value as JSON, as far as it has a sensible form. It may run the value's own code."""

import contextlib
import dataclasses
import inspect
import itertools
import numbers
import sqlite3
import types
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import msgspec

from spectre._values.text import valid

_DEEPEST = 100


class NoForm(TypeError):
    """The value says nothing about itself but its type and its address."""


def text_of(value: object, most_bytes: int) -> str:
    """A value that is only text, such as a path, as that text. Anything else as its JSON.

    Reading a lazy value stops soon after `most_bytes`, so one with no end is safe.
    """
    if not isinstance(value, str):
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            return msgspec.json.encode(value).decode()
    plain = _Walk(most_bytes).plain(value)
    return plain if isinstance(plain, str) else msgspec.json.encode(plain).decode()


class _Walk:
    def __init__(self, room: int) -> None:
        self._room = room
        self._above: list[int] = []

    def plain(self, value: Any) -> Any:
        self._room -= 1
        if (kind := type(value)) is str:
            text = valid(value[: max(self._room + 2, 0)])
            self._room -= len(text)
            return text
        if value is None or kind in (int, float, bool):
            return value
        if id(value) in self._above or len(self._above) > _DEEPEST:
            return "..."
        self._above.append(id(value))
        try:
            return self._opened(value)
        finally:
            self._above.pop()

    def _opened(self, value: Any) -> Any:
        if type(value) is dict:
            return {self._key(key): self._inner(value[key]) for key in self._while_room(value)}
        if type(value) in (list, tuple, itertools.chain):
            return [self._inner(item) for item in self._while_room(value)]
        return self.plain(_simpler(value, self._room))

    def _while_room(self, items: Iterable[Any]) -> Iterable[Any]:
        return itertools.takewhile(lambda _: self._room >= 0, items)

    def _inner(self, value: Any) -> Any:
        try:
            return self.plain(value)
        except NoForm:  # The rest of the result is still worth having.
            return f"<{type(value).__name__}>"

    def _key(self, key: Any) -> str:
        plain = self._inner(key)
        return plain if isinstance(plain, str) else msgspec.json.encode(plain).decode()


def _simpler(value: Any, room: int) -> Any:
    """The value, one step nearer to JSON. `isinstance` sees through lazy proxies, as it should."""
    kind: Any = type(value)
    if hasattr(kind, "model_dump"):
        try:
            return value.model_dump(mode="json")
        except ValueError:  # It holds something that pydantic cannot write.
            return value.model_dump()
    if hasattr(kind, "to_dict") and not _is_record(value):  # as in pandas
        return value.to_dict()
    if hasattr(kind, "tolist"):  # as in numpy, which would give some times as bare numbers
        is_time = getattr(getattr(value, "dtype", None), "kind", None) in ("m", "M")
        listed = (value.astype(str) if is_time else value).tolist()
        return float(listed) if type(listed) is kind else listed
    if isinstance(value, Mapping):
        return dict(itertools.islice(value.items(), max(room, 0) + 1))
    if isinstance(value, sqlite3.Row):
        return dict(value)
    if isinstance(value, list | tuple | set | frozenset):
        return itertools.chain(value)
    # msgspec knows records, enums, times, decimals, UUIDs and bytes. It writes them their own way.
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return msgspec.to_builtins(value)
    if _is_record(value):
        return {name: getattr(value, name) for name in _names(value) if not name.startswith("_")}
    if isinstance(value, str):
        return str.__str__(value) if issubclass(kind, str) else str(value)
    if isinstance(value, numbers.Real) and issubclass(kind, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, types.SimpleNamespace):
        return vars(value)
    if kind.__str__ is not object.__str__:
        return str(value)
    if isinstance(value, Iterable):
        return itertools.chain(value)
    if inspect.iscoroutine(value):
        value.close()
    if isinstance(value, complex) or (
        kind.__repr__ is not object.__repr__ and kind.__module__ != "builtins"
    ):
        return repr(value)
    raise NoForm


def _is_record(value: object) -> bool:
    kind = type(value)
    return dataclasses.is_dataclass(kind) or attrs.has(kind) or issubclass(kind, msgspec.Struct)


def _names(record: Any) -> Iterable[str]:
    if isinstance(record, msgspec.Struct):
        return record.__struct_fields__
    fields = attrs.fields(type(record)) if attrs.has(type(record)) else dataclasses.fields(record)
    return [field.name for field in fields]
