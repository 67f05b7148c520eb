"""The lines of a streamed `/api/chat` reply."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from spectre import Finish
from spectre.adapter import Bounds, Descriptor, ProviderEvent
from spectre_adapters.http import Frame, FrameDecoder, Reply

_FINISHES = {"stop": Finish.STOP, "length": Finish.LENGTH}


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: dict[str, Any] | str | None = None


class _Call(Struct, gc=False):
    id: str | None = None
    function: _Function | None = None


class _Message(Struct, gc=False):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[_Call] | None = None


class _Line(Frame):
    message: _Message | None = None
    done: bool | None = None
    done_reason: str | None = None
    prompt_eval_count: int | None = None
    prompt_eval_cached_count: int | None = None
    eval_count: int | None = None


class OllamaDecoder(FrameDecoder[_Line]):
    frame_type = _Line
    framing = "ndjson"

    def __init__(self, descriptor: Descriptor, bounds: Bounds) -> None:
        super().__init__(descriptor, bounds)
        self._calls = 0
        self._body_ended = False

    def finish(self) -> Sequence[ProviderEvent]:
        self._body_ended = True
        return super().finish()

    def is_whole_reply(self, frame: _Line) -> bool:
        # A true stream can be one line too, when the server holds text back in case it is a tool
        # call. But it ends each line, whereas a buffered reply has no newline.
        return bool(frame.done) and self._body_ended

    def read(self, frame: _Line, reply: Reply) -> None:
        if (message := frame.message) is not None:
            if message.thinking:
                reply.reasoning(message.thinking)
            reply.text(message.content)
            for call in message.tool_calls or ():
                self._read_call(call, reply)
        if frame.done:
            reply.usage(
                input_tokens=frame.prompt_eval_count,
                output_tokens=frame.eval_count,
                cache_read_tokens=frame.prompt_eval_cached_count,
            )
            if reason := frame.done_reason:
                reply.stop(_FINISHES.get(reason, reason))
            reply.end()

    def _read_call(self, call: _Call, reply: Reply) -> None:
        function = call.function or _Function()
        # Each call comes whole, and some versions give them all the same index, or none.
        self._calls += 1
        reply.tool_call(
            id=call.id, index=self._calls, name=function.name, arguments=function.arguments or {}
        )
