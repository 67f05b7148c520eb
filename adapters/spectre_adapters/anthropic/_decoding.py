"""The events of a streamed message."""

from typing import Any

import attrs
from msgspec import Struct

from spectre import Finish
from spectre.adapter import Bounds, Descriptor
from spectre_adapters.anthropic._usage import Report, Tally
from spectre_adapters.http import Frame, FrameDecoder, Reply
from spectre_adapters.http._reply import protocol_error

_FINISHES = {
    "end_turn": Finish.STOP,
    "stop_sequence": Finish.STOP,
    "max_tokens": Finish.LENGTH,
    "model_context_window_exceeded": Finish.LENGTH,
    "tool_use": Finish.TOOL_CALLS,
    "pause_turn": Finish.PAUSE,
    "compaction": Finish.PAUSE,
    "refusal": Finish.CONTENT_FILTER,
}
_MAX_OPEN_BLOCKS = 1024


class _Content(Struct, gc=False):
    """A block as it starts, or a delta to one."""

    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    partial_json: str | None = None
    id: str | None = None
    name: str | None = None
    # Hosted tools' blocks hold other things under these names.
    input: Any = None
    data: Any = None


class _Message(Struct, gc=False):
    id: str | None = None
    content: list[_Content] | None = None
    stop_reason: str | None = None
    usage: Report | None = None


class _MessageStart(Frame, tag="message_start"):
    message: _Message


class _BlockStart(Frame, tag="content_block_start"):
    content_block: _Content
    index: int | None = None


class _BlockDelta(Frame, tag="content_block_delta"):
    delta: _Content
    index: int | None = None


class _BlockStop(Frame, tag="content_block_stop"):
    index: int | None = None


class _MessageDelta(Frame, tag="message_delta"):
    delta: _Message | None = None
    usage: Report | None = None


class _MessageStop(Frame, tag="message_stop"):
    pass


class _Whole(Frame, tag="message"):
    pass


_Event = (
    _BlockDelta | _BlockStart | _BlockStop | _MessageStart | _MessageDelta | _MessageStop | _Whole
)


@attrs.define
class _Block:
    """`number` is unique, which the wire's index is not on every server."""

    number: int
    is_call: bool = False


class MessagesDecoder(FrameDecoder[_Event]):
    frame_type = _Event
    end_marker = b"[DONE]"  # Gateways add it.

    def __init__(self, descriptor: Descriptor, bounds: Bounds) -> None:
        super().__init__(descriptor, bounds)
        self._tally = Tally()
        self._blocks = 0
        self._open: dict[int | None, _Block] = {}
        # The last call's number and opening input, which stands unless fragments follow.
        self._opening: tuple[int, Any] | None = None

    def request_id(self, frame: _Event) -> str | None:
        return frame.message.id if isinstance(frame, _MessageStart) else None

    def is_whole_reply(self, frame: _Event) -> bool:
        return isinstance(frame, _Whole)

    def read(self, frame: _Event, reply: Reply) -> None:
        if isinstance(frame, _BlockDelta):
            if frame.delta.type == "text_delta":
                reply.text(frame.delta.text)
            else:
                self._read_delta(frame.index, frame.delta, reply)
            return
        self._settle_call(reply)
        match frame:
            case _BlockStart():
                self._start_block(frame.index, frame.content_block, reply)
            case _BlockStop():
                self._open.pop(frame.index, None)
            case _MessageStart(message=message):
                if self._blocks:
                    raise protocol_error("a second message in the middle of the first")
                for content in message.content or ():
                    self._start_block(None, content, reply)
                    self._settle_call(reply)
                self._read_totals(None, message.usage, reply)
            case _MessageDelta(delta=delta):
                self._read_totals(delta.stop_reason if delta else None, frame.usage, reply)
            case _MessageStop():
                reply.end()

    def _read_totals(self, reason: str | None, usage: Report | None, reply: Reply) -> None:
        if reason:
            reply.stop(_FINISHES.get(reason, reason))
        if usage:
            self._tally.read(usage, reply)

    def _start_block(self, index: int | None, content: _Content, reply: Reply) -> None:
        block = self._open_block(index)
        match content.type:
            case "text":
                reply.text(content.text)
            case "thinking":
                _think(block, content, reply)
            case "redacted_thinking":
                if not isinstance(content.data, str):
                    raise protocol_error("redacted reasoning without its data")
                reply.trace(block.number, encrypted=content.data)
            case "tool_use":
                if not content.name or not isinstance(content.input, dict | str | None):
                    raise protocol_error("a malformed tool call")
                block.is_call = True
                reply.tool_call(id=content.id, index=block.number, name=content.name)
                self._opening = (block.number, content.input) if content.input else None

    def _open_block(self, index: int | None) -> _Block:
        self._blocks += 1
        block = self._open[index] = _Block(self._blocks)
        if len(self._open) > _MAX_OPEN_BLOCKS:
            raise protocol_error(f"more than {_MAX_OPEN_BLOCKS} unfinished blocks")
        return block

    def _read_delta(self, index: int | None, delta: _Content, reply: Reply) -> None:
        block = self._open.get(index)
        if delta.type in ("thinking_delta", "signature_delta"):
            _think(block or self._open_block(index), delta, reply)
        elif delta.type == "input_json_delta" and delta.partial_json:
            if block is None:
                raise protocol_error("tool arguments outside any block")
            # A hosted tool is the provider's to run.
            if block.is_call:
                if self._opening and self._opening[0] == block.number:
                    self._opening = None
                reply.tool_call(index=block.number, arguments=delta.partial_json)

    def _settle_call(self, reply: Reply) -> None:
        if self._opening:
            (number, arguments), self._opening = self._opening, None
            reply.tool_call(index=number, arguments=arguments)


def _think(block: _Block, content: _Content, reply: Reply) -> None:
    reply.reasoning(content.thinking)
    reply.trace(block.number, content.thinking, signature=content.signature)
