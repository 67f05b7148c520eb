"""The events of a streamed response."""

import json
from typing import Any

import attrs

from spectre import Finish
from spectre.adapter import Bounds, Descriptor, ProviderEvent
from spectre_adapters._lowering import NOT_ENFORCED_WITH_TOOLS
from spectre_adapters.http import (
    Reply,
    TolerantDecoder,
    finish_of,
    protocol_error,
    read_as,
)
from spectre_adapters.openai_responses._frames import (
    Event,
    Part,
    Response,
)
from spectre_adapters.openai_responses._output import Outputs
from spectre_adapters.openai_responses._place import Kind, Place
from spectre_adapters.openai_responses._usage import Uses, read_usage

ENDED = ("completed", "incomplete", "failed", "cancelled")
_RUNNING = ("queued", "in_progress")

_ENDINGS = {f"response.{status}": status for status in ENDED}
_STREAMS: dict[str, Kind] = {
    "response.output_text": "message",
    "response.refusal": "message",
    "response.reasoning": "reasoning",
    "response.reasoning_text": "reasoning",
    "response.reasoning_summary_text": "reasoning",
    "response.function_call_arguments": "function_call",
}
_DELTAS = {f"{stream}.delta": kind for stream, kind in _STREAMS.items()}
_WHOLES = {f"{stream}.done": kind for stream, kind in _STREAMS.items()}
_PART_ENDS = ("response.content_part.done", "response.reasoning_summary_part.done")
_PARTS: dict[str | None, Kind] = {
    "output_text": "message",
    "refusal": "message",
    "reasoning_text": "reasoning",
    "summary_text": "reasoning",
}


class ResponsesDecoder(TolerantDecoder[Event]):
    """Checks sequence numbers only if `resumable`, since many other servers get them wrong."""

    frame_type = Event

    def __init__(
        self, descriptor: Descriptor, bounds: Bounds, cursor: str | None, *, resumable: bool
    ) -> None:
        super().__init__(descriptor, bounds, cursor)
        self._resumable = resumable
        self._cap = descriptor.body.get("max_output_tokens")
        self._place = Place() if cursor is None else Place.load(cursor)
        self._uses = Uses(self._place.uses, self._place.running)
        self.reply.uses(self._uses.counts())
        text = descriptor.body.get("text")
        is_enforced = isinstance(text, dict) and "format" in text
        structured = is_enforced or NOT_ENFORCED_WITH_TOOLS in descriptor.decisions
        self._outputs = Outputs(
            self._place, self.reply, bounds.max_reply_bytes, structured=structured
        )
        # The arguments and uses that a cursor restores have been counted already.
        while self.more():
            pass

    def cursor(self) -> str | None:
        place = self._place
        self.place = place.dump() if place.response_id and place.sequence is not None else None
        return super().cursor()

    def request_id(self, frame: Event) -> str | None:
        id = frame.response.get("id") if isinstance(frame.response, dict) else None
        self._place.response_id = id if isinstance(id, str) else ""
        return self._place.response_id

    def is_whole_reply(self, frame: Event) -> bool:
        return frame.type is None and frame.object == "response"

    def _is_frame(self, name: str, data: bytes) -> bool:
        # A keep-alive may take a number, and skipping it would look like a gap.
        numbered = self._place.sequence is not None and b'"sequence_number"' in data
        return super()._is_frame(name, data) or (numbered and data.startswith(b"{"))

    def _salvage(self, data: bytes) -> Any:
        # Proxies add this marker, also to a stream that was cut, so it ends nothing.
        return None if data.strip() == b"[DONE]" else super()._salvage(data)

    def read(self, frame: Event, reply: Reply) -> None:
        name = frame.type or self.event_name
        if name in ("error", "response.error") or (frame.type is None and frame.message):
            raise self.error(frame.error or {"message": frame.message, "code": frame.code})
        if self._resumable and not self._is_next(frame.sequence_number, name):
            return
        if kind := _DELTAS.get(name):
            text = frame.delta if type(frame.delta) is str else _string(frame.delta)
            if text and name == "response.refusal.delta":
                self._place.refused = True
            item = self._place.find(kind, frame.output_index, frame.item_id, is_part=True)
            self._outputs.extend(item, text)
        elif kind := _WHOLES.get(name):
            self._read_whole(kind, frame, frame.text or frame.arguments, frame.refusal)
        elif name in _PART_ENDS:
            part = read_as(frame.part or {}, Part)
            if kind := _PARTS.get(part.type):
                self._read_whole(kind, frame, part.text, part.refusal)
        elif name == "response.output_text.annotation.added":
            reply.detail("citations", frame.annotation)
        elif name == "response.output_item.added":
            self._outputs.added(frame.item, frame.output_index)
            self._uses.begin(frame.item, frame.output_index)
            reply.uses(self._uses.counts())
        elif name == "response.output_item.done":
            self._outputs.done(frame.item, frame.output_index)
            self._uses.add(frame.item, frame.output_index)
            reply.uses(self._uses.counts())
        elif status := _ENDINGS.get(name):
            self._read_ending(status, read_as(frame.response, Response), reply)

    def _is_next(self, number: int | None, name: str) -> bool:
        """`False` for an event that was read before."""
        last = self._place.sequence
        if number is None:
            if last is not None and name.endswith((".delta", ".added", ".done")):
                raise protocol_error(f"output with no number after event {last}")
            return True
        if last is not None and number != last + 1:
            if number <= last:
                return False
            raise protocol_error(f"event {number} straight after event {last}")
        self._place.sequence = number
        return True

    def _read_whole(self, kind: Kind, frame: Event, text: Any, refusal: Any) -> None:
        self._place.refused |= bool(refusal)
        if kind == "function_call" and isinstance(text, dict):
            text = json.dumps(text)
        if whole := _string(text or refusal):
            item = self._place.find(kind, frame.output_index, frame.item_id, is_part=True)
            is_first = not (frame.content_index or frame.summary_index)
            self._outputs.end_part(item, whole, is_first=is_first)

    def _read_ending(self, status: str, response: Response, reply: Reply) -> None:
        if status == "completed" and response.status not in (None, *_RUNNING):
            status = response.status or status
        failed = response.error or status not in ("completed", "incomplete")
        try:
            if not failed:
                self._outputs.snapshot(response.output or [])
                self._outputs.close()
        finally:
            # Report usage first, so that it is billed even if the final output is inconsistent.
            output_tokens = read_usage(response, self._uses, reply)
        if response.error or status == "failed":
            raise self.error(response.error or {})
        reason = response.incomplete_details.reason if response.incomplete_details else None
        finish = finish_of(reason)
        is_cut = finish not in (None, Finish.STOP, Finish.TOOL_CALLS)
        if failed:
            reply.stop(status or "unknown")
        elif is_cut:
            reply.stop(finish)
        elif status == "incomplete":
            reply.stop(Finish.LENGTH if finish is None else status)
        elif self._place.refused:
            reply.stop(Finish.CONTENT_FILTER)
        # llama.cpp and Ollama say `completed` even when the cap cut the answer.
        elif self._outputs.cut_short or (self._cap and output_tokens >= self._cap):
            reply.stop(Finish.LENGTH)
        reply.end()


def stored_events(
    response: Any, descriptor: Descriptor, bounds: Bounds
) -> list[ProviderEvent] | None:
    """A fetched response as events, or `None` while it runs."""
    status = response.get("status") if isinstance(response, dict) else None
    if status in _RUNNING:
        return None
    if not (status and isinstance(status, str)):
        raise protocol_error("a stored response with no status")
    frame = (
        b"data: %b\n\n" % json.dumps({"type": "response.completed", "response": response}).encode()
    )
    # Its size was checked as it arrived. Encoding it again may have made it larger.
    size = len(frame)
    room = attrs.evolve(bounds, max_transport_chunk_bytes=size, max_parser_residual_bytes=size)
    decoder = ResponsesDecoder(descriptor, room, None, resumable=False)
    events = list(decoder.feed(frame))
    while batch := decoder.more():
        events += batch
    return events


def _string(value: Any) -> str:
    return "" if value is None else read_as(value, str)
