"""The lines of a streamed `/api/chat` reply."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from spectre.adapter import Bounds, Descriptor, ProviderEvent
from spectre_adapters._usage import Count
from spectre_adapters.http import Frame, Reply, TolerantDecoder, finish_of


class _Function(Struct, gc=False):
    index: int | None = None
    name: str | None = None
    arguments: dict[str, Any] | str | None = None


class _Call(Struct, gc=False):
    id: str | None = None
    function: _Function | None = None


class _Message(Struct, gc=False):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[_Call] | None = None
    images: Any = None


class _Line(Frame):
    model: Any = None
    message: _Message | None = None
    done: bool | None = None
    done_reason: str | None = None
    prompt_eval_count: Count = None
    prompt_eval_cached_count: Count = None
    eval_count: Count = None


class OllamaDecoder(TolerantDecoder[_Line]):
    frame_type = _Line
    framing = "ndjson"

    def __init__(self, descriptor: Descriptor, bounds: Bounds) -> None:
        super().__init__(descriptor, bounds)
        self._body_ended = False

    def finish(self) -> Sequence[ProviderEvent]:
        self._body_ended = True
        return super().finish()

    def is_whole_reply(self, frame: _Line) -> bool:
        # A real stream can be one line too, if the server held text back in case it was a tool
        # call. A stream ends each line with a newline, and a buffered reply does not.
        return bool(frame.done) and self._body_ended

    def read(self, frame: _Line, reply: Reply) -> None:
        if (message := frame.message) is not None:
            if message.thinking:
                reply.reasoning(message.thinking)
            reply.text(message.content)
            for call in message.tool_calls or ():
                function = call.function or _Function()
                index, arguments = reply.begin_call(function.index), function.arguments or {}
                reply.tool_call(id=call.id, index=index, name=function.name, arguments=arguments)
                reply.end_call(index)
            if message.images:
                reply.detail("media", message.images)
        if frame.done:
            reply.usage(
                input_tokens=frame.prompt_eval_count,
                output_tokens=frame.eval_count,
                cache_read_tokens=frame.prompt_eval_cached_count,
            )
            reply.stop(finish_of(frame.done_reason))
            reply.end()
