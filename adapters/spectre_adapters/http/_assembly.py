"""Tool calls and reasoning traces, put together from fragments in bounded memory."""

import hashlib
import math
from collections.abc import Hashable
from typing import Any

import attrs

from spectre import Dispatch, Reasoning, SpectreError, ToolCall
from spectre.adapter import Descriptor
from spectre_adapters.http._errors import one_line
from spectre_adapters.http._json import parse, valid_text

# Ids, names and signatures are no part of the reply, so they have room of their own beyond it.
_LABEL_ROOM = 1_000_000
_ENTRY_BYTES = 256
# Deep enough for any schema, and shallow enough for whatever walks the arguments later.
_MAX_DEPTH = 64
_MAX_PROBES = 8


@attrs.define
class _Call:
    id: str | None
    index: int | None
    name: str = ""
    signature: str | None = None
    arguments: bytearray = attrs.Factory(bytearray)
    probes: int = 0

    def is_whole(self) -> bool:
        if not self.arguments[-16:].rstrip().endswith(b"}") or self.probes == _MAX_PROBES:
            return False
        self.probes += 1
        return isinstance(parse(self.arguments), dict)


@attrs.define
class _Trace:
    text: bytearray = attrs.Factory(bytearray)
    labels: dict[str, str] = attrs.Factory(dict)


class Assembly:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._reply_bytes = 0
        self._label_bytes = 0
        self._calls: list[_Call] = []
        self._by_id: dict[str, _Call] = {}
        self._by_index: dict[int, _Call] = {}
        self._traces: dict[Hashable, _Trace] = {}

    def add_call(
        self, id: str | None, index: int | None, name: str | None, text: str, signature: str | None
    ) -> None:
        if not (id or name or text or signature):
            return
        call = self._route(id, index, name, text)
        if call is None:
            self._calls.append(call := _Call(id or None, index))
            self._charge(labels=_ENTRY_BYTES + len(id or ""))
            if id:
                self._by_id.setdefault(id, call)
        if index is not None:
            self._charge(labels=0 if index in self._by_index else _ENTRY_BYTES)
            self._by_index[index] = call
        if name and not call.name:
            self._charge(labels=len(name))
            call.name = name
        if signature:
            self._charge(labels=len(signature) - len(call.signature or ""))
            call.signature = signature
        self._append(call.arguments, text)

    def _route(
        self, id: str | None, index: int | None, name: str | None, text: str
    ) -> _Call | None:
        """The call that a fragment continues: by id, then by index, then the last one."""
        placed = None if index is None else self._by_index.get(index)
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
        # A name may be repeated on each fragment, or be the only sign of a second call.
        if name and call.name and (name != call.name or (text[:1] == "{" and call.is_whole())):
            return None
        return call

    def add_trace(self, key: Hashable, text: str, **labels: str | None) -> None:
        if (trace := self._traces.get(key)) is None:
            self._charge(labels=_ENTRY_BYTES + len(repr(key)))
            trace = self._traces[key] = _Trace()
        for label, value in labels.items():
            if value:
                self._charge(labels=len(value) - len(trace.labels.get(label, "")))
                trace.labels[label] = valid_text(value)
        self._append(trace.text, text)

    def _append(self, buffer: bytearray, text: str) -> None:
        data = text.encode("utf-8", "surrogatepass")
        self._charge(reply=len(data))
        buffer += data

    def _charge(self, *, reply: int = 0, labels: int = 0) -> None:
        self._reply_bytes += reply
        self._label_bytes += labels
        if self._reply_bytes > self._limit or self._label_bytes > self._limit + _LABEL_ROOM:
            raise SpectreError(
                "provider_response_too_large",
                f"the reply's tool calls and reasoning passed {self._limit:,} bytes: "
                "lower max_output_tokens or raise max_reply_bytes",
                dispatch=Dispatch.UNKNOWN,
            )

    def traces(self) -> tuple[Reasoning, ...]:
        return tuple(
            Reasoning(text=_text(trace.text), **trace.labels)
            for trace in self._traces.values()
            if trace.text or trace.labels
        )

    def calls(
        self, descriptor: Descriptor, dispatch: Dispatch, *, cut_short: bool
    ) -> tuple[ToolCall, ...]:
        """With `cut_short`, a last call without arguments may simply have not reached them."""
        calls: dict[str, ToolCall] = {}
        seed = ""
        for position, call in enumerate(self._calls):
            name = valid_text(call.name)
            arguments = _arguments(call, dispatch, required=cut_short and call is self._calls[-1])
            id = valid_text(call.id or "")
            if not id or id in calls:
                # The request differs from turn to turn, so a conversation never repeats an id.
                seed = seed or _digest(descriptor.body)
                id = f"call_{_digest((seed, position))}"
            calls[id] = ToolCall(
                id, name, arguments, signature=valid_text(call.signature or "") or None
            )
        return tuple(calls.values())


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


def _text(buffer: bytearray) -> str:
    return valid_text(buffer.decode("utf-8", "surrogatepass"))


def _arguments(call: _Call, dispatch: Dispatch, *, required: bool) -> dict[str, Any]:
    text = _text(call.arguments).strip()
    value = {} if text in ("", "null") and not required else parse(text.encode())
    if not call.name:
        fault = "a tool without naming it"
    else:
        fault = f'"{one_line(call.name)}" with arguments that are not a usable JSON object'
        try:
            if isinstance(arguments := _storable(value, _MAX_DEPTH), dict):
                return arguments
        except ValueError:
            pass
    raise SpectreError(
        "invalid_tool_call",
        f"the model called {fault}: try again, with more max_output_tokens if it was cut short",
        dispatch=dispatch,
    )


def _storable(value: Any, depth: int) -> Any:
    if isinstance(value, str):
        return valid_text(value)
    if depth < 0 or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError
    if isinstance(value, list):
        return [_storable(item, depth - 1) for item in value]
    if isinstance(value, dict):
        return {valid_text(key): _storable(item, depth - 1) for key, item in value.items()}
    return value
