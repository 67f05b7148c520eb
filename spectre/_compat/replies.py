"""Results, events and errors, written as OpenAI's API writes them."""

import array
import base64
import json
import time
from typing import Any, TypeAlias

import attrs

from spectre import Disposition, Finish, Reasoning, Result, SpectreError, ToolCall, Usage
from spectre._values.joined import JoinedText

Json: TypeAlias = dict[str, Any]

SIGNED_TURN = "spectre_turn"
"""The key under which a message carries the signatures that its provider wants back."""

TIMEOUTS = frozenset(
    {"deadline_exceeded", "queue_timeout", "provider_open_timeout", "provider_stall_timeout"}
)
_STATUSES = {
    code: status
    for status, codes in {
        401: "missing_api_key invalid_api_key provider_auth_failed",
        402: "budget_exhausted budget_exceeded",
        404: "unknown_provider unknown_model unknown_profile unknown_route operation_unsupported"
        " model_not_found",
        409: "run_exists cancelled superseded key_forgotten",
        413: "request_too_large",
        422: "invalid_output guard_rejected incomplete_output",
        429: "provider_rate_limited provider_quota_exhausted stream_capacity_exhausted"
        " too_many_waiters queue_full",
        400: "invalid_request invalid_sanitizer request_rejected provider_rejected price_required"
        " context_length_exceeded unknown_extension unknown_guard unknown_tool",
        503: "provider_unavailable provider_unreachable circuit_open route_exhausted"
        " runtime_closed store_unavailable",
    }.items()
    for code in codes.split()
}


def status(error: SpectreError) -> int:
    """The HTTP status for an error, which decides the exception that the SDK raises.

    It is the provider's own status, if there was one.
    """
    if error.status is not None and error.status >= 400:
        return error.status
    if error.reason == "unread_streams":
        return 429
    return _STATUSES.get(error.code, 502 if error.code.startswith("provider_") else 500)


def failure(error: SpectreError) -> Json:
    """The SDK prints all of this in its error, so it holds none of the answer's text."""
    return {
        "message": f"{error.code}: {error.message}",
        "type": "spectre_error",
        "code": error.code,
        "param": error.field,
        "reason": error.reason,
        "run_id": error.run_id,
        "retryable": error.retryable,
        "dispatch": error.dispatch,
        "usage": error.usage and _bill(error.usage),
    }


def as_answer(error: SpectreError, options: Json) -> Result:
    """Turn an answer that the provider cut short into a Result, since OpenAI's API reports one as a
    success. Any other error is raised again.

    Two kinds of cut answer are also raised. One was cut at Spectre's own cap, which a program
    written for the SDK does not expect. The other no longer fit its schema, so the guards never saw
    it.
    """
    unguarded = options.get("guard") and options.get("output_schema") and not error.partial_text
    if error.code != "incomplete_output" or error.field == "max_output_tokens" or unguarded:
        raise error
    assert error.usage is not None
    assert error.run_id is not None
    last = error.messages[-1].content if error.messages else ()
    return Result(
        text=error.partial_text,
        finish=Finish(error.reason or Finish.LENGTH),
        usage=error.usage,
        model=error.attempts[-1].model,
        run_id=error.run_id,
        reasoning="\n\n".join(one.text for one in last if isinstance(one, Reasoning) and one.text),
    )


def completion(result: Result, *, reasoning: bool) -> Json:
    message = {"role": "assistant", "refusal": None, **_calls(result)}
    message["content"] = result.text or (None if result.tool_calls else "")
    if reasoning and result.reasoning:
        message["reasoning_content"] = result.reasoning
    choice = {"index": 0, "message": message, "finish_reason": result.finish, "logprobs": None}
    head = _head("chat.completion", result.run_id, result.model)
    return head | {"choices": [choice], "usage": _usage(result.usage), "spectre": _extras(result)}


def embeddings(result: Result, *, encoded: bool) -> Json:
    data = [
        {"object": "embedding", "index": index, "embedding": _packed(vector) if encoded else vector}
        for index, vector in enumerate(result.vectors)
    ]
    tokens = result.usage.input_tokens
    return {
        "object": "list",
        "model": result.model,
        "data": data,
        "usage": None if tokens is None else {"prompt_tokens": tokens, "total_tokens": tokens},
        "spectre": _extras(result),
    }


class Chunks:
    """Writes one streamed answer as server-sent events, and knows what its reader has seen."""

    def __init__(self, run_id: str, model: str, *, usage: bool, reasoning: bool) -> None:
        self.begun = False
        self._head = _head("chat.completion.chunk", run_id, model)
        self._opening = f'data: {json.dumps(self._head)[:-1]}, "choices": [{{"index": 0, "delta": '
        self._wants_usage = usage
        self._owes_reasoning = reasoning
        self.joined = JoinedText()

    def text(self, text: str) -> bytes:
        return self._delta("content", self.joined.add(text))

    def reasoning(self, text: str) -> bytes:
        self._owes_reasoning = False
        return self._delta("reasoning_content", text)

    def _delta(self, field: str, value: object) -> bytes:
        # This runs for every token, so only the value goes through the JSON encoder.
        role = "" if self.begun else '"role": "assistant", '
        self.begun = True
        delta = f'{{{role}"{field}": {json.dumps(value)}}}'
        return f'{self._opening}{delta}, "finish_reason": null}}]}}\n\n'.encode()

    def ending(self, result: Result, step: int = 1) -> bytes:
        """All that the deltas left out, which is the whole answer if there were none."""
        frames = []
        if self._owes_reasoning and result.reasoning:
            frames.append(self.reasoning(result.reasoning))
        if (text := self.joined.rest(result.text, step)) or not self.begun:
            frames.append(self._delta("content", text))
        rest = _calls(result)
        for index, call in enumerate(rest.pop("tool_calls", ())):
            frames.append(self._delta("tool_calls", [{"index": index, **call}]))
        head = self._head | {"model": result.model}
        choice = {"index": 0, "delta": rest, "finish_reason": result.finish}
        frames.append(frame(head | {"choices": [choice], "spectre": _extras(result)}))
        if self._wants_usage:
            frames.append(frame(head | {"choices": [], "usage": _usage(result.usage)}))
        return b"".join([*frames, b"data: [DONE]\n\n"])


def frame(data: Json) -> bytes:
    return f"data: {json.dumps(data)}\n\n".encode()


def _head(kind: str, run_id: str, model: str) -> Json:
    return {"id": run_id, "object": kind, "created": int(time.time()), "model": model}


def _calls(result: Result) -> Json:
    """The fields of a message that have its tool calls, and any signatures."""
    fields: Json = {}
    for call in result.tool_calls:
        arguments = call.broken or json.dumps(call.arguments, ensure_ascii=False)
        function = {"name": call.name, "arguments": arguments}
        listed = {"id": call.id, "type": "function", "function": function}
        fields.setdefault("tool_calls", []).append(listed)
    turn = result.message
    if any(map(_is_signed, turn.content)):
        fields[SIGNED_TURN] = json.dumps(turn.to_dict())
    return fields


def _is_signed(part: object) -> bool:
    if isinstance(part, Reasoning):
        return bool(part.signature or part.encrypted)
    return isinstance(part, ToolCall) and bool(part.signature)


def _usage(usage: Usage) -> Json | None:
    if usage.total_tokens is None:
        return None
    cached = {
        "cached_tokens": usage.cache_read_tokens,
        "cache_write_tokens": usage.cache_write_tokens,
    }
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": _known(cached),
        "completion_tokens_details": _known({"reasoning_tokens": usage.reasoning_tokens}),
    }


def _known(figures: Json) -> Json | None:
    return {name: figure for name, figure in figures.items() if figure is not None} or None


def _bill(usage: Usage) -> Json | None:
    """A cost is a string, so that it stays exact."""
    return _known(attrs.asdict(usage) | {"cost": None if usage.cost is None else f"{usage.cost:f}"})


def _extras(result: Result) -> Json:
    dropped = {
        note.field: note.reason
        for decision in result.report
        for note in decision.components or [decision]
        if note.disposition is Disposition.DROPPED
    }
    known = dropped if result.report else None  # An answer that was cut short has no report.
    return {"run_id": result.run_id, "usage": _bill(result.usage), "dropped": known}


def _packed(vector: tuple[float, ...]) -> str:
    """32-bit floats in this machine's byte order, which is how the SDK reads them."""
    return base64.b64encode(array.array("f", vector)).decode()
