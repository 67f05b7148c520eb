"""The tool calls of one reply, put together from fragments in the same way for every dialect.

This file decides which call a fragment belongs to. `_arguments.py` decides what they mean.
"""

import functools
import hashlib
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from spectre import Dispatch, ToolCall
from spectre_adapters._json import bytes_of, one_line, text_of, valid_text
from spectre_adapters._room import Room
from spectre_adapters._tool_calls import Listed, invalid_call, is_placeholder
from spectre_adapters.http._arguments import Arguments, Unsettled, Version
from spectre_adapters.http._assembly import ENTRY_BYTES
from spectre_adapters.http._causes import Reason

_NOTE_BYTES = 32
_MAX_NAME = 512


@attrs.define
class _Call:
    index: int | None
    position: int | None
    id: str | None = None
    name: str = ""
    arguments: Arguments = attrs.Factory(Arguments)
    finished: int = 0
    is_copy: bool = False  # The provider's final list has its id, but for another call.


class Calls:
    """`request` is the body that was sent. It names the tools, and seeds any made-up ids."""

    def __init__(self, room: Room, request: Mapping[str, Any]) -> None:
        self._room = room
        self._request = request
        self._calls: list[_Call] = []
        self._by_id: dict[str, _Call] = {}
        self._by_index: dict[int, _Call] = {}
        self._closed = 0

    def open(self, position: int | None) -> int:
        """Begin a call, for a wire that marks where each begins. Returns its fragments' index.

        `position` is the wire's own index, if it has one. It tells a call that is sent again from
        another call with the same id.
        """
        index = len(self._calls)
        self._place(self._begin(index, position), index)
        return index

    def add(
        self, id: str | None, index: int | None, name: str | None, text: str, signature: str | None
    ) -> None:
        if not (id or name or text or signature):
            return
        call = self._route(id, index, name, text) or self._begin(index, index)
        self._place(call, index)
        if id and not call.id:
            self._identify(call, id)
        is_heading = False
        if name:
            whole = self._joined(call, name)
            self._rename(call, whole)
            is_heading = name == whole
        piece, arguments = bytes_of(text), call.arguments
        notes, signed = arguments.notes, len(signature or "")
        self._room.charge(
            reply=len(piece), labels=0 if signature == arguments.signature else signed
        )
        arguments.add(piece, has_name=is_heading, has_id=bool(id), signature=signature)
        self._room.charge(labels=(arguments.notes - notes) * _NOTE_BYTES)

    def restate(
        self, index: int, *, id: str | None = None, name: str | None = None, text: str | None = None
    ) -> None:
        """The provider's final values, which replace what the fragments said."""
        self._restate(self._by_index[index], id, name, text)

    def restate_all(self, listed: Sequence[Listed]) -> list[str]:
        """The provider's final list, which wins. Returns the arguments that were never streamed.

        An entry is the streamed call with its id, or else the next one with its name.
        """
        free = dict(enumerate(self._calls))
        alike: defaultdict[tuple[str, str | None], deque[int]] = defaultdict(deque)
        for number, call in free.items():
            alike["name", call.name].append(number)
            if call.id:
                alike["id", call.id].append(number)

        def take(key: tuple[str, str | None]) -> _Call | None:
            while alike[key]:
                if found := free.pop(alike[key].popleft(), None):
                    return found
            return None

        by_id = [take(("id", entry.id)) for entry in listed]
        paired = [c or take(("name", entry.name)) for c, entry in zip(by_id, listed, strict=True)]
        if free and not all(by_id):
            raise invalid_call("a tool, and then listed other calls", Dispatch.UNKNOWN)
        ids = {entry.id for entry in listed}
        for call in free.values():
            call.is_copy = call.id in ids
        for streamed, entry in zip(paired, listed, strict=True):
            call = streamed or self._begin(None, None)
            text = None if streamed and is_placeholder(entry.text) else entry.text
            self._restate(call, entry.id, entry.name, text)
            if entry.signature and entry.signature != call.arguments.signature:
                self._room.charge(labels=len(entry.signature))
                call.arguments.add(b"", has_name=False, has_id=False, signature=entry.signature)
        return [entry.text for c, entry in zip(paired, listed, strict=True) if not c and entry.text]

    def mark_as_copy(self, index: int) -> None:
        """The provider's final list shows that this is an earlier call, sent again."""
        self._by_index[index].is_copy = True

    def _restate(self, call: _Call, id: str | None, name: str | None, text: str | None) -> None:
        if id and id != call.id:
            self._identify(call, id)
        if name:
            self._rename(call, name)
        if text:
            whole = bytes_of(text)
            self._room.charge(reply=len(whole) - len(call.arguments.data))
            call.arguments.replace(whole)

    def close(self, index: int | None = None) -> None:
        """Mark this call, or every call so far, as complete.

        A later fragment that would make its arguments invalid is ignored.
        """
        if index is not None:
            self._by_index[index].arguments.closed = True
            return
        for call in self._calls[self._closed :]:
            call.arguments.closed = True
        self._closed = len(self._calls)

    def has_arguments(self, id: str | None, index: int | None, name: str | None) -> bool | None:
        if (call := self._route(id, index, name, "[]")) is None:
            return None
        return bool(call.arguments.data) and not call.arguments.data.isspace()

    def _begin(self, index: int | None, position: int | None) -> _Call:
        self._room.charge(labels=ENTRY_BYTES)
        self._calls.append(call := _Call(index, position))
        return call

    def _place(self, call: _Call, index: int | None) -> None:
        if index is not None:
            self._room.charge(labels=0 if index in self._by_index else ENTRY_BYTES)
            self._by_index[index] = call

    def _identify(self, call: _Call, id: str) -> None:
        self._room.charge(labels=len(id))
        call.id = id
        self._by_id[id] = call

    def _rename(self, call: _Call, name: str) -> None:
        # Keep one character over the limit, so that the call later fails as too long.
        name = name[: _MAX_NAME + 1]
        self._room.charge(labels=len(name) - len(call.name))
        call.name = name

    def _route(
        self, id: str | None, index: int | None, name: str | None, text: str
    ) -> _Call | None:
        """The call that a fragment continues: by id, then by index, then the last one."""
        placed = None if index is None else self._by_index.get(index)
        if id and placed and not placed.id and (not name or placed.name in ("", name)):
            return placed
        if id and id in self._by_id:
            call = placed if placed and placed.id == id else self._by_id[id]
            # Some servers give every call the same id.
            if name and call.name and None not in (index, call.index) and index != call.index:
                return None
        elif id:
            # Others give every fragment a new one.
            return placed if text and not name else None
        elif placed:
            call = placed
        elif self._calls and (index is None or not name):
            call = self._calls[-1]
        else:
            return None
        if name and call.name not in ("", name) and not self._is_piece(call, id, index, name):
            return None
        return call

    def _is_piece(self, call: _Call, id: str | None, index: int | None, name: str) -> bool:
        """Whether another name goes on with the call's name, or is the only sign of a new call."""
        offered = self._offered
        if call.name not in offered and self._begins_a_name(self._joined(call, name)):
            return True
        if call.arguments.data and call.arguments.data != b"{}":
            return False
        # A server that gave this call an id would give one to the next.
        if call.id and not id:
            return not (call.name in offered and name in offered)
        if call.name in offered:
            return name not in offered and self._begins_a_name(call.name + name)
        return not call.arguments.data and (index is not None or bool(id))

    def _joined(self, call: _Call, name: str) -> str:
        """A server may repeat the name, send all of it so far, or send the next piece."""
        joined = call.name + name
        repeats = name.startswith(call.name)
        return (
            name
            if repeats and (name in self._offered or not self._begins_a_name(joined))
            else joined
        )

    def _begins_a_name(self, start: str) -> bool:
        return any(name.startswith(start) for name in self._offered)

    @functools.cached_property
    def _offered(self) -> frozenset[str]:
        """The request's tools, where it lists them as Chat Completions does."""
        names = set()
        tools = self._request.get("tools")
        for tool in tools if isinstance(tools, list | tuple) else ():
            match tool:
                case {"function": {"name": str(name)}}:
                    names.add(name)
        return frozenset(names)

    def finished(self, dispatch: Dispatch, *, cut_short: bool) -> tuple[ToolCall, ...]:
        """With `cut_short`, a last call without arguments may simply have not reached them.

        A call whose arguments cannot be used is marked as `broken`.
        """
        calls: dict[str, ToolCall] = {}
        seed = ""
        for number, (call, version) in enumerate(self._distinct(dispatch, cut_short)):
            id = valid_text(call.id or "")
            if not id or id in calls:
                # The request differs from turn to turn, so a conversation never repeats an id.
                seed = seed or _digest(self._request)
                id = f"call_{_digest((seed, number))}"
            signature = valid_text(version.signature or "") or None
            name, broken = valid_text(call.name), version.broken
            calls[id] = ToolCall(id, name, version.value, signature=signature, broken=broken)
            call.finished += 1
        return tuple(calls.values())

    def count_at(self, index: int) -> int:
        """How many of the `finished` calls came from this one: none if it was only sent again."""
        return self._by_index[index].finished

    def _distinct(self, dispatch: Dispatch, cut_short: bool) -> list[tuple[_Call, Version]]:
        found: list[tuple[_Call, Version]] = []
        latest: dict[tuple[str | None, str], int] = {}
        stated: dict[tuple[str | None, str, str], Version] = {}
        for call in self._calls:
            for version in _settled(call, dispatch, cut_short and call is self._calls[-1]):
                if version.broken is not None:
                    found.append((call, version))
                    continue
                if call.id and (same := stated.get((call.id, call.name, version.canonical))):
                    same.signature = same.signature or version.signature
                    continue
                number = latest.get((call.id, call.name))
                if number is not None:
                    first, original = found[number]
                    try:
                        is_again = _is_sent_again(call, version, first, original)
                    except Unsettled:
                        fault = f'"{one_line(call.name)}" under one id, either once or twice'
                        raise invalid_call(fault, dispatch) from None
                    if is_again:
                        kept = original if original.value else version
                        kept.signature = original.signature or version.signature
                        found[number] = first, kept
                        stated[call.id, call.name, kept.canonical] = kept
                        continue
                if call.id:
                    latest[call.id, call.name] = len(found)
                    stated[call.id, call.name, version.canonical] = version
                found.append((call, version))
        return found


def _is_sent_again(call: _Call, version: Version, first: _Call, original: Version) -> bool:
    """Whether two calls with one id and one name are one, although their arguments differ.

    Usually they are two, because some servers give all calls the same id.
    """
    if call is first:
        return False
    one_is_empty = bool(version.value) != bool(original.value)
    same_form = version.in_one_piece == original.in_one_piece
    is_apart = call.position != first.position and None not in (call.position, first.position)
    if call.is_copy or not is_apart:
        if one_is_empty:
            return True
        if call.is_copy or version.may_continue(original):
            raise Unsettled
    elif one_is_empty:
        raise Unsettled
    if version.in_one_piece and not same_form:
        raise Unsettled
    return False


def _settled(call: _Call, dispatch: Dispatch, cut_short: bool) -> list[Version]:
    if not 0 < len(call.name) <= _MAX_NAME:
        error = invalid_call("a tool without a usable name", dispatch)
        error.reason = Reason.MALFORMED_CALL.value
        raise error
    try:
        return call.arguments.settle(call_has_id=bool(call.id), cut_short=cut_short)
    except Unsettled:
        arguments = call.arguments
        return [Version({}, signature=arguments.signature, broken=text_of(arguments.data))]


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]
