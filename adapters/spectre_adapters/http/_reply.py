"""What a dialect may say about a frame, and the events that follow from it."""

import contextlib
import json
from collections.abc import Hashable, Iterable, Mapping
from decimal import Decimal
from typing import Any, Literal

import attrs
import msgspec

from spectre import Dispatch, Finish, Quality, Reasoning, SpectreError, ToolCall, Usage
from spectre.adapter import (
    HOSTED,
    Bounds,
    ProviderArguments,
    ProviderCompleted,
    ProviderDelta,
    ProviderEvent,
    ProviderFailed,
    ProviderReasoning,
    ProviderUsage,
)
from spectre_adapters._json import one_line, pieces, storable, valid_text
from spectre_adapters._room import Room
from spectre_adapters._tool_calls import Listed, arguments_text, invalid_call
from spectre_adapters.http._assembly import Traces
from spectre_adapters.http._calls import Calls
from spectre_adapters.http._causes import Reason
from spectre_adapters.http._citations import citations_in
from spectre_adapters.http._counts import token_count, usage_of
from spectre_adapters.http._extras import Extras, Section
from spectre_adapters.http._finishes import blames_a_call

_CUT_SHORT = (Finish.LENGTH, Finish.CONTENT_FILTER)
_USUAL_ORDER = ("reasoning", "text", "tool_call")
_PLACE_BYTES = 64
_MAX_PARTS = 32


class Held:
    """The parts of a reply that are held until it ends, such as tool calls and traces.

    For a reply of only text, this is not made until the end.
    """

    def __init__(self, limit: int, request: Mapping[str, Any]) -> None:
        self.room = Room(limit)
        self.calls = Calls(self.room, request)
        self.traces = Traces(self.room)
        self.extras = Extras(limit)
        self.text: str | None = None
        self.has_hosted = False
        self._places: list[tuple[str, int]] = []

    def place(self, kind: str, number: int) -> None:
        self.room.charge(labels=_PLACE_BYTES)
        self._places.append((kind, number))

    def finished_traces(self) -> tuple[Reasoning, ...]:
        # A dialect may hand over a hosted tool's block late, so the places give the true order.
        if self.has_hosted:
            self.traces.reorder(key for kind, key in self._places if kind == "reasoning")
        return self.traces.finished()

    def layout(self) -> tuple[tuple[str, int], ...]:
        """For `ProviderCompleted`, once the calls are finished."""
        layout: list[tuple[str, int]] = []
        for kind, count in self._places:
            if kind == "reasoning":
                count = int(count in self.traces)
            elif kind == "tool_call":
                count = self.calls.count_at(count)
            # Texts with a phase are messages, and stay apart.
            if kind in _USUAL_ORDER and layout and layout[-1][0] == kind:
                count += layout.pop()[1]
            if count:
                layout.append((kind, count))
        usual = iter(_USUAL_ORDER)
        return () if all(kind in usual for kind, _ in layout) else tuple(layout)

    def restate_text(self, text: str) -> None:
        self.text = valid_text(text)
        Room(self.room.limit).charge(reply=len(self.text.encode()))


class Reply:
    """The answer being decoded. Empty and `None` values are ignored, so pass on what came."""

    __slots__ = (
        "_bounds",
        "_counted",
        "_ended",
        "_events",
        "_finish",
        "_finishing",
        "_holding",
        "_parts",
        "_request",
        "_short",
        "_tier",
        "_uses",
    )

    def __init__(self, bounds: Bounds) -> None:
        self._bounds = bounds
        # No string of this many code points is too long for one delta.
        self._short = bounds.max_delta_bytes // 4
        self._events: list[ProviderEvent] = []
        self._request: Mapping[str, Any] = {}
        self._holding: Held | None = None
        self._finish: Finish | str | None = None
        self._finishing = False
        self._ended = False
        self._counted = False
        self._parts: tuple[str, ...] = ()  # the names that have been reported
        self._tier: str | None = None
        self._uses: Mapping[str, int] = {}

    def text(self, text: str | None) -> None:
        """A piece of the answer."""
        if text:
            if len(text) <= self._short and not self._finishing:
                self._events.append(ProviderDelta(text))
            else:
                self._output(ProviderDelta, text)

    def reasoning(self, text: str | None) -> None:
        """A piece of reasoning. It is replayed as plain text, unless `trace` is used too."""
        if text:
            self._output(ProviderReasoning, text)

    def trace(
        self,
        key: Hashable,
        text: str | None = None,
        *,
        id: str | None = None,
        signature: str | None = None,
        encrypted: str | None = None,
    ) -> None:
        """Add to the trace kept under `key` for replay. Text is appended; the rest replaces."""
        self._held.traces.add(key, text or "", id=id, signature=signature, encrypted=encrypted)

    def hosted(self, key: int, block: dict[str, Any]) -> None:
        """Keep a hosted tool's whole block for replay, as a trace. Give `place` the same key."""
        # A block that is too deep, or has a number that is not finite, cannot be stored or sent.
        with contextlib.suppress(ValueError):
            data = json.dumps(storable(block), ensure_ascii=False, separators=(",", ":"))
            self.trace(key, id=HOSTED, encrypted=data)
            self._held.has_hosted = True

    def tool_call(
        self,
        *,
        id: str | None = None,
        index: int | None = None,
        name: str | None = None,
        arguments: str | dict[str, Any] | None = None,
        signature: str | None = None,
    ) -> None:
        """A call or a fragment of one. `arguments` is a piece of JSON text, or the whole object."""
        if isinstance(arguments, dict):
            arguments = arguments_text(arguments)
        self._held.calls.add(id, index, name, arguments or "", signature)
        if arguments:
            self._output(ProviderArguments, arguments)

    def begin_call(self, position: int | None = None) -> int:
        """For a wire that marks where a call begins. Returns the `index` for its fragments.

        `position` is the wire's own index, which tells a repeated call from an equal one.
        """
        return self._held.calls.open(position)

    def end_call(self, index: int | None = None) -> None:
        """This call, or every call so far, is over. A later fragment that spoils it is ignored."""
        self._held.calls.close(index)

    def restate_call(
        self,
        index: int,
        *,
        id: str | None = None,
        name: str | None = None,
        arguments: str | None = None,
        is_copy: bool = False,
    ) -> None:
        """The provider's final values for a call, which win over its fragments.

        `is_copy` says that it is an earlier call with the same id, which was sent again.
        """
        self._held.calls.restate(index, id=id, name=name, text=arguments)
        if is_copy:
            self._held.calls.mark_as_copy(index)

    def restate_calls(
        self, calls: Iterable[tuple[str | None, str | None, str, str | None]]
    ) -> None:
        """The provider's final list of calls, each as its id, name, arguments and signature.

        An entry replaces the streamed call with its id, or else the next one with its name.
        """
        for arguments in self._held.calls.restate_all([Listed(*call) for call in calls]):
            self._output(ProviderArguments, arguments)

    def has_arguments(
        self, *, id: str | None = None, index: int | None = None, name: str | None = None
    ) -> bool | None:
        """Whether the call that such a fragment would continue has had any arguments.

        By default that is the last call. `None` says that the fragment would begin a new one.
        """
        return self._held.calls.has_arguments(id, index, name)

    def restate_text(self, text: str) -> None:
        """The provider's final statement of the whole answer, which wins over the deltas."""
        self._held.restate_text(text)

    def place(self, kind: str, number: int) -> None:
        """Say what comes next, for a wire that wants the parts of a reply back in their order.

        Pass "reasoning" with a trace's key, "tool_call" with a call's index, or "text" (or the
        text's phase) with its size in UTF-16 code units.
        """
        self._held.place(kind, number)

    def detail(
        self, section: Section, value: Any, key: Any = None, *, repeats: bool = False
    ) -> None:
        """Keep a JSON value, or each of a list, in `Result.details`.

        It replaces the one with the same `key`. Equal values are kept once, unless `repeats`. The
        web pages among the "citations" also become `Result.citations`.
        """
        for one in filter(None, value if isinstance(value, list) else [value]):
            if repeats:
                self._held.extras.append(section, one)
            else:
                self._held.extras.keep(section, one, key)

    def extend_detail(
        self, section: Section, key: Any, field: Literal["input", "content"], piece: str
    ) -> None:
        """Add to a field of the object kept under `key`. The pieces of an `input` are JSON text."""
        self._held.extras.extend(section, key, field, piece)

    def usage(
        self,
        *,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cache_read_tokens: int | None = None,
        cache_write_tokens: int | None = None,
        reasoning_tokens: int | None = None,
        cost: Decimal | None = None,
        audio_seconds: float | None = None,
        parts: Mapping[str, int | None] | None = None,
        service_tier: str | None = None,
    ) -> None:
        """Running totals, as `Usage` defines them. Report them after the frame's output.

        A figure that is impossible is left out, and the rest are marked as estimated. A part and
        the `service_tier` stand until they are stated again.
        """
        usage = usage_of(
            cost,
            audio_seconds=audio_seconds,
            parts=parts,
            service_tier=service_tier or self._tier,
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            cache_read_tokens=cache_read_tokens,
            cache_write_tokens=cache_write_tokens,
            reasoning_tokens=reasoning_tokens,
        )
        is_new_tier = usage.service_tier not in (None, self._tier)
        self._tier = usage.service_tier or self._tier
        counts = usage.input_tokens, usage.output_tokens, cache_read_tokens, cache_write_tokens
        # Every request has input, so a report of nothing but zeros is a placeholder.
        if any(counts) or usage.cost or usage.quality is Quality.ESTIMATED:
            self._counted = usage.output_tokens is not None
        elif usage.parts or usage.audio_seconds or (is_new_tier and self._counted):
            usage = Usage(
                audio_seconds=usage.audio_seconds, parts=usage.parts, service_tier=self._tier
            )
        else:
            return
        if parts:
            # A part that is now zero must be reported as zero, or its earlier count would be kept.
            if gone := {name: 0 for name in self._parts if token_count(parts.get(name)) == 0}:
                usage = attrs.evolve(usage, parts={**usage.parts, **gone})
            self._parts = tuple(dict.fromkeys([*self._parts, *usage.parts]))[:_MAX_PARTS]
        self._events.append(ProviderUsage(usage))

    def uses(self, counts: Mapping[str, int]) -> None:
        """The billed uses of hosted tools that the reply has shown so far, by their `parts` names.

        They are the bill of a call that stops early, so count one as soon as it begins, and take it
        back if it turns out to be free. A count that `usage` states later wins.
        """
        if counts != self._uses:
            parts, self._uses = {**dict.fromkeys(self._uses, 0), **counts}, dict(counts)
            self._parts = tuple(dict.fromkeys([*self._parts, *counts]))[:_MAX_PARTS]
            self._events.append(ProviderUsage(Usage(parts=parts, quality=Quality.ESTIMATED)))

    def stop(self, finish: Finish | str | None, *, final: bool = True) -> None:
        """Why the answer ended: a `Finish`, or the provider's word for a reason that is a failure.

        Reading goes on, for usage. Pass `final=False` if more output may follow as well.
        """
        if finish:
            # A routine "stop" in a trailing frame does not undo what was said before it.
            if self._finish is None or (
                isinstance(self._finish, Finish) and finish is not Finish.STOP
            ):
                self._finish = finish
            self._finishing = final

    def end(self) -> None:
        """This frame is the last. If no reason was given, it is `stop`."""
        self._ended = True

    @property
    def _held(self) -> Held:
        if self._holding is None:
            self._holding = Held(self._bounds.max_reply_bytes, self._request)
        return self._holding

    @property
    def _dispatch(self) -> Dispatch:
        """The bill is known if the provider reported usage, even for a failed answer with no
        output.
        """
        return Dispatch.ANSWERED if self._counted else Dispatch.UNKNOWN

    def _doubt_usage(self) -> None:
        """Mark the usage so far as incomplete, although no output came after it."""
        if self._counted:
            self._events.append(ProviderUsage(Usage(quality=Quality.ESTIMATED)))

    def _output(
        self, kind: type[ProviderDelta | ProviderReasoning | ProviderArguments], text: str
    ) -> None:
        self._finishing = False
        if len(text) <= self._short:
            self._events.append(kind(text))
        else:
            self._events += map(kind, pieces(text, self._bounds.max_delta_bytes))

    def _ending(self) -> ProviderCompleted | ProviderFailed:
        finish = self._finish or Finish.STOP
        if isinstance(finish, Finish):
            answer = self._answer(finish)
            if (call := next((c for c in answer.tool_calls if c.broken is not None), None)) is None:
                return answer
            fault = f'"{one_line(call.name)}" with arguments that are not one usable JSON object'
            # A call that was cut off is not the model's mistake, and a retry would be cut off too.
            rest = None if finish in _CUT_SHORT else answer
            return ProviderFailed(invalid_call(fault, self._dispatch), answer=rest)
        error = SpectreError(
            "provider_error",
            f'the provider gave up on the answer with the reason "{one_line(finish)}": '
            "try again, or check the server's log",
            dispatch=self._dispatch,
        )
        if not blames_a_call(finish):
            return ProviderFailed(error)
        error.reason = Reason.MALFORMED_CALL.value
        # The provider does not say which call it means, so none of them may run.
        answer = self._answer(Finish.STOP)
        calls = tuple(map(_as_broken, answer.tool_calls))
        rest = msgspec.structs.replace(answer, finish=Finish.TOOL_CALLS, tool_calls=calls)
        return ProviderFailed(error, answer=rest)

    def _answer(self, finish: Finish) -> ProviderCompleted:
        held = self._held
        calls = held.calls.finished(self._dispatch, cut_short=finish in _CUT_SHORT)
        if finish in (Finish.STOP, Finish.TOOL_CALLS):
            finish = Finish.TOOL_CALLS if calls else Finish.STOP
        details = held.extras.details()
        return ProviderCompleted(
            finish,
            calls,
            held.finished_traces(),
            details=details,
            citations=citations_in(details.get("citations", [])) if details else (),
            final_text=held.text,
            layout=held.layout(),
        )


def _as_broken(call: ToolCall) -> ToolCall:
    return attrs.evolve(call, arguments={}, broken=call.broken or arguments_text(call.arguments))
