"""A sound adapter for Zenith on the HTTP kit. `bugs.py` plants its faults in this source."""

import base64

import msgspec

from spectre import Decision, Disposition, Finish, Image, Text, ToolCall, ToolResult
from spectre.adapter import Descriptor
from spectre_adapters.http import Frame, FrameDecoder, HttpAdapter

FINISHES = {
    "done": Finish.STOP,
    "limit": Finish.LENGTH,
    "tools": Finish.TOOL_CALLS,
    "blocked": Finish.CONTENT_FILTER,
}


class Call(msgspec.Struct):
    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


class Counts(msgspec.Struct):
    fresh: int
    cache_read: int
    cache_write: int
    visible: int
    thought: int


class Chunk(Frame):
    id: str | None = None
    thought: str = ""
    text: str = ""
    call: Call | None = None
    reason: str | None = None
    usage: Counts | None = None
    end: bool = False


class ZenithDecoder(FrameDecoder):
    frame_type = Chunk

    def request_id(self, frame):
        return frame.id

    def read(self, frame, reply):
        reply.reasoning(frame.thought)
        reply.text(frame.text)
        if call := frame.call:
            reply.tool_call(id=call.id, index=call.index, name=call.name, arguments=call.arguments)
        if counts := frame.usage:
            reply.usage(
                input_tokens=counts.fresh + counts.cache_read + counts.cache_write,
                output_tokens=counts.visible + counts.thought,
                cache_read_tokens=counts.cache_read,
                cache_write_tokens=counts.cache_write,
                reasoning_tokens=counts.thought,
            )
        if frame.reason:
            reply.stop(FINISHES.get(frame.reason, frame.reason))
        if frame.end and not frame.error:
            reply.end()


def lower(part, place, decisions):
    match part:
        case Text():
            return {"text": part.text}
        case Image(url=None):
            return {"image": base64.b64encode(part.data).decode(), "type": part.media_type}
        case ToolCall():
            return {"call": part.id, "name": part.name, "arguments": part.arguments}
        case ToolResult():
            content = lower_all(part.content, place, decisions)
            return {"result": part.call_id, "content": content, "failed": part.is_error}
    decisions.append(Decision(place, Disposition.REJECTED, "Zenith cannot carry this part"))
    return None


def lower_all(parts, place, decisions):
    return [lower(part, f"{place}.content[{at}]", decisions) for at, part in enumerate(parts)]


class Zenith(HttpAdapter):
    fields = frozenset(
        {"messages", "system", "max_output_tokens", "temperature", "top_p", "stop"}
        | {"tools", "tool_choice", "output_schema"}
    )

    def headers(self, key):
        return {"x-zenith-key": key} if key else {}

    def compile(self, request):
        decisions = []
        turns = [
            {"role": turn.role.value, "parts": lower_all(turn.content, f"messages[{n}]", decisions)}
            for n, turn in enumerate(request.messages)
        ]
        tools = [
            {"name": tool.name, "about": tool.description, "schema": tool.parameters}
            for tool in request.tools
        ]
        body = {
            "model": request.model,
            "system": request.system,
            "turns": turns,
            "limit": request.max_output_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "stop": list(request.stop),
            "tools": tools,
            "choice": request.tool_choice,
            "format": request.output_schema,
        }
        body = {name: value for name, value in body.items() if value is not None}
        return Descriptor(path="/chat", body=body, decisions=decisions)

    def decoder(self, descriptor, bounds, cursor=None):
        return ZenithDecoder(descriptor, bounds, cursor)
