"""A conversation as content blocks."""

import hashlib
import re

from spectre import File, Image, Part, Reasoning, Text, ToolCall, ToolResult
from spectre_adapters.http._lowering import Json, base64_of, given
from spectre_adapters.http._turns import Turns

_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_PDF = "application/pdf"
_CALL_ID = re.compile(r"[A-Za-z0-9_-]+")


class History(Turns):
    def messages(self) -> list[Json]:
        # The API looks for results at the head of a turn only.
        return [
            {
                "role": turn.role.value,
                "content": sorted(turn.blocks, key=lambda block: block["type"] != "tool_result"),
            }
            for turn in self.turns
        ]

    def block(self, part: Part, place: str) -> Json | None:
        match part:
            case Text() if part.text.isspace():
                self.drop(place, "the API refuses text that is only white space")
            case Text():
                return {"type": "text", "text": part.text}
            case Image() | File():
                return self._media(part, place)
            case Reasoning(encrypted=str(data)):
                return {"type": "redacted_thinking", "data": data}
            case Reasoning(signature=str(signature)):
                return {"type": "thinking", "thinking": part.text, "signature": signature}
            case Reasoning():
                self.drop(place, "the API takes back only reasoning that it signed")
            case ToolCall():
                if part.signature:
                    self.drop(f"{place}.signature", "the API takes no signature with a call")
                id = _call_id(part.id)
                return {"type": "tool_use", "id": id, "name": part.name, "input": part.arguments}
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
                "tool_use_id": _call_id(result.call_id),
                "content": content or None,
                "is_error": result.is_error or None,
            }
        )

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


def _text_of(file: File, kind: str) -> str | None:
    if file.data is None or not (kind.startswith("text/") or kind.endswith(("json", "xml"))):
        return None
    try:
        return file.data.decode()
    except UnicodeDecodeError:
        return None


def _call_id(id: str) -> str:
    """Other providers make ids, such as `functions.f:0`, that this API refuses."""
    if _CALL_ID.fullmatch(id):
        return id
    return f"call_{hashlib.sha256(ascii(id).encode()).hexdigest()[:24]}"
