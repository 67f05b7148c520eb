"""What a follower's events become on the wire. No I/O."""

import json
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import attrs

from spectre._values import checks
from spectre._values.errors import SpectreError
from spectre._values.events import (
    ApprovalNeeded,
    Cancelled,
    Committed,
    ContentClass,
    Delta,
    Event,
    ReasoningDelta,
    Stopped,
    Superseded,
    ToolCalled,
    ToolReturned,
)
from spectre._values.messages import Text, ToolCall, ToolResult
from spectre._values.result import Finish, Result
from spectre._values.usage import Usage

_Json = dict[str, Any]


def dumps(value: _Json) -> bytes:
    """One line of printable ASCII, in which no text can end a field or an event."""
    return json.dumps(value, ensure_ascii=True, separators=(",", ":")).encode()


@attrs.frozen
class Disclosure:
    """What the host lets a browser know."""

    reasoning: bool = attrs.field(validator=checks.flag)
    show_tool_results: bool = attrs.field(validator=checks.flag)
    show_usage: bool
    error_message: Callable[[SpectreError], str] | None

    def error(self, error: SpectreError) -> _Json:
        if self.error_message is not None:
            message = self.error_message(error)
        else:
            message = _REASONS.get(error.reason) or _MESSAGES.get(error.code, _FAILED)
        return {"code": error.code, "message": message}

    def tool_result(self, result: ToolResult) -> _Json:
        if not self.show_tool_results:
            return {}
        return {"text": "".join(part.text for part in result.content if isinstance(part, Text))}

    def usage(self, usage: Usage) -> _Json:
        if not self.show_usage:
            return {}
        figures = {
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "cost": None if usage.cost is None else f"{usage.cost:f}",
            "quality": usage.quality,
        }
        return {"usage": figures}


_FAILED = "The answer could not be completed."
_MESSAGES = {
    "cancelled": "The answer was stopped.",
    "run_not_found": "There is no such answer.",
    "invalid_cursor": "That event id is not from this answer: connect again without it.",
    "too_many_waiters": "This answer has too many readers: try again shortly.",
    "approval_timeout": "An action was not approved in time, so it was not taken: ask again.",
    "tool_in_doubt": "An action was cut off and may have taken effect: check before you ask again.",
    "too_many_steps": "The answer needed too many steps: ask for less at a time.",
    "request_too_large": "The conversation is too large: send less, or start a new one.",
}
_REASONS: dict[str | None, str] = {
    "context_length_exceeded": "The conversation is too long for the model: start a new one.",
}


class Format(Protocol):
    """The body of one response."""

    def opening(self) -> bytes: ...

    def event(self, event: Event) -> bytes: ...

    def broken(self, error: SpectreError) -> bytes:
        """The following failed, which says nothing about the Run."""


def _call(call: ToolCall) -> _Json:
    return {"id": call.id, "name": call.name, "arguments": call.arguments}


def _cause(event: Superseded) -> _Json:
    return {} if event.error.reason is None else {"cause": event.error.reason}


@attrs.frozen
class Events:
    _disclosure: Disclosure

    def opening(self) -> bytes:
        return b"retry: 1000\n\n"

    def event(self, event: Event) -> bytes:
        name, epoch, shown = str(event.kind), event.epoch, self._disclosure
        data: _Json
        match event:
            case Delta() | ReasoningDelta():
                data = {"text": event.text}
            case ToolCalled() | ApprovalNeeded():
                data = {"step": event.step, "call": _call(event.call)}
            case ToolReturned(result=returned):
                data = {"step": event.step, "call_id": returned.call_id}
                data |= {"is_error": returned.is_error, **shown.tool_result(returned)}
            case Superseded():
                name, epoch, data = "reset", event.next_epoch, _cause(event)
            case Committed(result=result):
                calls = [_call(call) for call in result.tool_calls]
                data = {"text": result.text, "finish": result.finish, "tool_calls": calls}
                data |= shown.usage(result.usage)
            case Stopped():
                data = {"error": shown.error(event.error), **shown.usage(event.usage)}
            case _:
                return b""
        if event.step > 1:
            data["step"] = event.step
        fields = f"id: {event.cursor}\nevent: {name}\ndata: ".encode()
        return fields + dumps({"epoch": epoch, **data}) + b"\n\n"

    def broken(self, error: SpectreError) -> bytes:
        # A body that ends with no outcome makes the client reconnect, perhaps to a better worker.
        return b""


_DONE = b"data: [DONE]\n\n"
_FINISH_REASONS = {
    Finish.STOP: "stop",
    Finish.LENGTH: "length",
    Finish.TOOL_CALLS: "tool-calls",
    Finish.CONTENT_FILTER: "content-filter",
}


def _chunks(*chunks: _Json) -> bytes:
    return b"".join(b"data: " + dumps(chunk) + b"\n\n" for chunk in chunks)


class UIMessage:
    """The AI SDK's chunks. A text part can only grow, so other text needs another part."""

    def __init__(self, disclosure: Disclosure, run_id: str, *, reset_step: bool) -> None:
        self._disclosure = disclosure
        self._run_id = run_id
        self._reset_step = reset_step
        self._part = 0
        self._shown: list[str] = []
        self._space = ""

    def opening(self) -> bytes:
        # The SDK replaces a message of the same id, and a Run's id is often that of the question.
        start = {"messageId": f"answer-{self._run_id}", "messageMetadata": {"run_id": self._run_id}}
        return _chunks({"type": "start", **start}, {"type": "start-step"})

    def event(self, event: Event) -> bytes:
        match event:
            case Delta():
                return _chunks(*self._append(self._trimmed(event)))
            case Superseded():
                return _chunks(*self._reset())
            case Committed():
                return _chunks(*self._commit(event.result)) + _DONE
            case Stopped():
                return _chunks(*self._stop(event)) + _DONE
            case _:
                return b""

    def broken(self, error: SpectreError) -> bytes:
        return _chunks(*self._close(), self._error(error)) + _DONE

    def _trimmed(self, delta: Delta) -> str:
        """The sanitizer trims a Result, and outer whitespace is not worth a reset."""
        if delta.content_class is ContentClass.UNSANITIZED:
            return delta.text
        text = self._space + delta.text if self._shown else delta.text.lstrip()
        kept = text.rstrip()
        self._space = text[len(kept) :]
        return kept

    def _append(self, text: str) -> Iterator[_Json]:
        if text:
            if not self._shown:
                self._part += 1
                yield {"type": "text-start", "id": str(self._part)}
            self._shown.append(text)
            yield {"type": "text-delta", "id": str(self._part), "delta": text}

    def _close(self) -> Iterator[_Json]:
        if self._shown:
            self._shown, self._space = [], ""
            yield {"type": "text-end", "id": str(self._part)}

    def _reset(self) -> Iterator[_Json]:
        if self._shown:
            yield from self._close()
            yield {"type": "reset-step"} if self._reset_step else {"type": "data-reset", "data": {}}

    def _commit(self, result: Result) -> Iterator[_Json]:
        shown = "".join(self._shown)
        if not result.text.startswith(shown):
            shown = ""
            yield from self._reset()
        yield from self._append(result.text[len(shown) :])
        yield from self._close()
        for call in result.tool_calls:
            called = {"toolCallId": call.id, "toolName": call.name, "input": call.arguments}
            yield {"type": "tool-input-available", **called}
        yield {"type": "finish-step"}
        yield {
            "type": "finish",
            "finishReason": _FINISH_REASONS.get(result.finish, "other"),
            "messageMetadata": {"outcome": "result", **self._disclosure.usage(result.usage)},
        }

    def _stop(self, event: Stopped) -> Iterator[_Json]:
        yield from self._reset() if event.error.code == "guard_rejected" else self._close()
        metadata = {"outcome": event.kind, **self._disclosure.usage(event.usage)}
        yield {"type": "message-metadata", "messageMetadata": metadata}
        yield {"type": "abort"} if isinstance(event, Cancelled) else self._error(event.error)

    def _error(self, error: SpectreError) -> _Json:
        return {"type": "error", "errorText": self._disclosure.error(error)["message"]}
