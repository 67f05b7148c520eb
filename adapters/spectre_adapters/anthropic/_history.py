"""A conversation as content blocks."""

from spectre import File, Image, Part, Reasoning, Text, ToolCall, ToolResult
from spectre.adapter import Request
from spectre_adapters._lowering import Json, base64_of, given
from spectre_adapters._traits import Traits
from spectre_adapters.anthropic._traces import Prefix
from spectre_adapters.http import Turns, call_id

_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_PDF = "application/pdf"
_CALL_ID = "[A-Za-z0-9_-]+"


class History(Turns):
    def __init__(self, request: Request, traits: Traits, *, system_turns: bool) -> None:
        self._unread_blocks = traits.unread_blocks
        self._traces: dict[int, tuple[str, str | None]] = {}
        """For each thinking block, by its identity: its place, and the `id` of its trace."""
        super().__init__(request, system_turns=system_turns)

    def messages(self, prefix: Prefix | None) -> list[Json]:
        """`prefix` is for a model that binds its thinking blocks to the conversation."""
        messages = []
        for turn in self.turns:
            # The API looks for results at the head of a turn only.
            blocks = sorted(turn.blocks, key=lambda block: block["type"] != "tool_result")
            if prefix is not None:
                blocks = [block for block in blocks if self._is_still_valid(block, prefix)]
            blocks = self._without_last_thoughts(blocks)
            if blocks:
                messages.append({"role": turn.role.value, "content": blocks})
                if prefix is not None:
                    prefix.add(messages[-1])
        return messages

    def _without_last_thoughts(self, blocks: list[Json]) -> list[Json]:
        """An answer that was cut short may end in thinking."""
        end = len(blocks)
        while end and id(blocks[end - 1]) in self._traces:
            end -= 1
        for block in blocks[end or len(blocks) :]:
            self.drop(self._traces[id(block)][0], "the API refuses a turn that ends in thinking")
        return blocks[:end] or blocks

    def _is_still_valid(self, block: Json, prefix: Prefix) -> bool:
        place, trace_id = self._traces.get(id(block), ("", None))
        if changed := prefix.has_changed_since(trace_id):
            self.drop(place, "the system prompt, the tools or an earlier turn has changed since")
        return not changed

    def block(self, part: Part, place: str) -> Json | None:
        match part:
            case Text() if part.text.isspace():
                self.drop(place, "the API refuses text that is only white space")
            case Text():
                return {"type": "text", "text": part.text}
            case Image() | File() if (kind := _block_type(part)) in self._unread_blocks:
                return self._unread(kind, place)
            case Image() | File():
                return self._media(part, place)
            case Reasoning(encrypted=str()) | Reasoning(signature=str()):
                block = _thinking(part)
                self._traces[id(block)] = place, part.id
                return block
            case Reasoning():
                self.drop(place, "the API takes back only reasoning that it signed")
            case ToolCall():
                if part.signature:
                    self.drop(f"{place}.signature", "the API takes no signature with a call")
                call = {"id": call_id(part.id, _CALL_ID), "name": part.name}
                return {"type": "tool_use", **call, "input": part.arguments}
            case ToolResult():
                return self._result(part, place)
            case _:
                self.reject(place, f"the Messages API cannot carry a {type(part).__name__}")
        return None

    def _result(self, result: ToolResult, place: str) -> Json:
        content = self.blocks(result.content, place)
        if not all(isinstance(part, Text | Image | File) for part in result.content):
            self.reject(place, "a tool result can hold only text, images and files")
        if result.is_error and not content:
            # The API refuses a failure that says nothing.
            content = [{"type": "text", "text": "Error"}]
        return given(
            {
                "type": "tool_result",
                "tool_use_id": call_id(result.call_id, _CALL_ID),
                "content": content or None,
                "is_error": result.is_error or None,
            }
        )

    def _unread(self, kind: str, place: str) -> Json | None:
        """The caller did not choose what a tool gave, so the call goes on without such a part."""
        reason = f"this model takes no {kind}, and its server would skip it without saying so"
        if place.count(".content[") == 1:
            self.reject(place, reason)
            return None
        self.drop(place, reason)
        return {"type": "text", "text": f"[omitted tool output: {kind}]"}

    def _media(self, media: Image | File, place: str) -> Json | None:
        kind = (media.media_type or "").partition(";")[0].strip().lower()
        if media.url:
            source = {"type": "url", "url": media.url}
        else:
            source = {"type": "base64", "media_type": kind, "data": base64_of(media)}
        if isinstance(media, Image) or kind.startswith("image/"):
            if media.url or kind in _IMAGE_TYPES:
                return {"type": "image", "source": source}
            self.reject(place, "the Messages API takes images as JPEG, PNG, GIF or WebP")
        elif kind == _PDF or (media.url and not kind):
            return given({"type": "document", "source": source, "title": media.name})
        elif (text := _text_of(media, kind)) is not None:
            source = {"type": "text", "media_type": "text/plain", "data": text}
            return given({"type": "document", "source": source, "title": media.name})
        else:
            self.reject(place, "the Messages API takes a file as a PDF, or as UTF-8 text in data=")
        return None


def _block_type(media: Image | File) -> str:
    named_image = (media.media_type or "").strip().lower().startswith("image/")
    return "image" if isinstance(media, Image) or named_image else "document"


def _thinking(trace: Reasoning) -> Json:
    if trace.encrypted is not None:
        return {"type": "redacted_thinking", "data": trace.encrypted}
    return {"type": "thinking", "thinking": trace.text, "signature": trace.signature}


def _text_of(file: File, kind: str) -> str | None:
    if file.data is None or not (kind.startswith("text/") or kind.endswith(("json", "xml"))):
        return None
    try:
        return file.data.decode()
    except UnicodeDecodeError:
        return None
