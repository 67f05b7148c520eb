"""The chunks of a streamed chat completion."""

from typing import Any

from msgspec import Struct

from spectre import Finish
from spectre.adapter import Bounds, Descriptor
from spectre_adapters._openai.cost import Costed
from spectre_adapters.http import Frame, FrameDecoder, Reply
from spectre_adapters.http._reply import protocol_error
from spectre_adapters.openai_chat._details import Detail, Details
from spectre_adapters.openai_chat._settings import Settings
from spectre_adapters.openai_chat._upstream import check_served_by

_FINISHES = {
    "stop": Finish.STOP,
    "eos": Finish.STOP,
    "eos_token": Finish.STOP,
    "end_turn": Finish.STOP,
    "stop_sequence": Finish.STOP,
    "length": Finish.LENGTH,
    "max_tokens": Finish.LENGTH,
    "model_length": Finish.LENGTH,
    "tool_calls": Finish.TOOL_CALLS,
    "function_call": Finish.TOOL_CALLS,
    "content_filter": Finish.CONTENT_FILTER,
    "sensitive": Finish.CONTENT_FILTER,
}


class _TokenDetails(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Costed, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None
    cached_tokens: int | None = None
    num_cached_tokens: int | None = None
    prompt_cache_hit_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _Google(Struct, gc=False):
    thought_signature: str | None = None


class _Extra(Struct, gc=False):
    google: _Google | None = None


class _Call(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    type: str | None = None
    function: _Function | None = None
    extra_content: _Extra | None = None


class _Text(Struct, gc=False):
    text: str | None = None


class _Part(Struct, gc=False):
    type: str | None = None
    text: str | None = None
    thinking: str | list[_Text] | None = None


class _Delta(Struct, gc=False):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[Detail] | None = None
    tool_calls: list[_Call] | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    finish_reason: str | None = None
    usage: _Usage | None = None
    message: Any = None
    error: Any = None


class _Groq(Struct, gc=False):
    usage: _Usage | None = None
    error: Any = None


class _Chunk(Frame):
    id: str | None = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    x_groq: _Groq | None = None
    message: Any = None
    code: Any = None
    provider: Any = None


class ChatDecoder(FrameDecoder[_Chunk]):
    frame_type = _Chunk
    end_marker = b"[DONE]"

    def __init__(self, descriptor: Descriptor, bounds: Bounds, settings: Settings) -> None:
        super().__init__(descriptor, bounds)
        self._settings = settings
        self._refused = False
        self._details: Details | None = None

    def request_id(self, frame: _Chunk) -> str | None:
        return frame.id

    def is_whole_reply(self, frame: _Chunk) -> bool:
        return any(choice.message and not choice.delta for choice in frame.choices or ())

    def read(self, frame: _Chunk, reply: Reply) -> None:
        if self._settings.upstream and frame.provider and not frame.error:
            check_served_by(str(frame.provider), self._settings)
        usage, error = frame.usage, None
        for choice in frame.choices or ():
            if (delta := choice.delta) is not None:
                if delta.reasoning_content or delta.reasoning or delta.reasoning_details:
                    self._read_reasoning(delta, reply)
                if isinstance(content := delta.content, str):
                    reply.text(content)
                elif content:
                    _read_parts(content, reply)
                if delta.refusal:
                    self._refused = True
                    reply.text(delta.refusal)
                if delta.tool_calls:
                    _read_calls(delta.tool_calls, reply)
            if reason := choice.finish_reason:
                finish = _FINISHES.get(reason.lower(), reason)
                refused = self._refused and finish is Finish.STOP
                reply.stop(Finish.CONTENT_FILTER if refused else finish)
            usage, error = usage or choice.usage, choice.error
        if groq := frame.x_groq:
            usage, error = usage or groq.usage, error or groq.error
        if usage:
            self._read_usage(usage, reply)
        if error:
            raise self.error(error)
        if frame.message and frame.choices is None:
            raise self.error({"message": frame.message, "code": frame.code})

    def _read_reasoning(self, delta: _Delta, reply: Reply) -> None:
        details = delta.reasoning_details or ()
        # Where several of these fields come at once, they hold the same text.
        reply.reasoning(
            delta.reasoning_content
            or delta.reasoning
            or "".join(detail.text or detail.summary or "" for detail in details)
        )
        for detail in details:
            self._details = self._details or Details()
            self._details.keep(detail, reply)

    def _read_usage(self, usage: _Usage, reply: Reply) -> None:
        prompt = usage.prompt_tokens_details or _TokenDetails()
        output = usage.completion_tokens
        # xAI and Gemini count reasoning in the total alone.
        if output is not None and output >= 0 and usage.total_tokens and usage.prompt_tokens:
            output = max(output, usage.total_tokens - usage.prompt_tokens)
        policy = self._settings.cache_write_usage
        written = _first(prompt.cache_write_tokens, usage.cache_creation_input_tokens)
        reply.usage(
            input_tokens=usage.prompt_tokens,
            output_tokens=output,
            cache_read_tokens=_first(
                prompt.cached_tokens,
                usage.cached_tokens,
                usage.prompt_cache_hit_tokens,
                usage.num_cached_tokens,
            ),
            cache_write_tokens=_first(written, 0 if policy == "not_applicable" else None),
            reasoning_tokens=(usage.completion_tokens_details or _TokenDetails()).reasoning_tokens,
            cost=usage.total_cost() if self._settings.cost_usage else None,
        )
        if policy == "required" and written is None and usage.prompt_tokens:
            raise protocol_error('usage without the cache writes that "cache_write_usage" requires')


def _read_parts(parts: list[_Part], reply: Reply) -> None:
    for part in parts:
        if isinstance(part.thinking, list):
            reply.reasoning("".join(piece.text or "" for piece in part.thinking))
        elif part.type == "thinking":
            reply.reasoning(part.thinking or part.text)
        elif part.type in ("text", None):
            reply.text(part.text)


def _read_calls(calls: list[_Call], reply: Reply) -> None:
    for call in calls:
        # A hosted tool is the provider's to run.
        if call.function is None and call.type not in ("function", None):
            continue
        function = call.function or _Function()
        google = call.extra_content.google if call.extra_content else None
        reply.tool_call(
            id=call.id,
            index=call.index,
            name=function.name,
            arguments=function.arguments,
            signature=google.thought_signature if google else None,
        )


def _first(*counts: int | None) -> int | None:
    return next((count for count in counts if count is not None), None)
