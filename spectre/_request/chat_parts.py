"""The parts of a message, read from the forms in which vendors write them.

OpenAI's two APIs, Anthropic and Mistral tag a part with its `type`. Gemini names it by its key.
"""

import contextlib
import json
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import attrs

from spectre._errors.error import SpectreError
from spectre._values.messages import (
    ANY_SCOPE,
    PARTS,
    Data,
    File,
    Image,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    from_base64,
    part_from_dict,
)

_LONGEST_KEY = 64
_AUDIO_TYPES = {"mp3": "audio/mpeg"}
_VIDEO_TYPES = {"webm": "video/webm", "mov": "video/quicktime", "mpeg": "video/mpeg"}
# How each kind of image begins in base64.
_IMAGE_TYPES = {"/9j/": "image/jpeg", "R0lG": "image/gif", "UklG": "image/webp"}
_HOSTED_TOOL_TYPES = ("_tool_use", "_tool_result", "_call")
# The types of the parts that a tool's result can consist of.
_RESULT_TYPES = (
    *("text", "input_text", "output_text", "tool_result", "function_call_output"),
    *("image", "image_url", "input_image", "file", "input_file", "document", "document_url"),
    *("audio", "audio_url", "input_audio", "video_url"),
)
_GEMINI_KEYS = {
    "functionCall": "function_call",
    "functionResponse": "function_response",
    "inlineData": "inline_data",
    "fileData": "file_data",
    "mimeType": "mime_type",
    "fileUri": "file_uri",
}


def plain(value: Any) -> Any:
    """The vendors' SDKs give pydantic models, which read like the dicts that they stand for."""
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return value.model_dump(exclude_none=True, warnings=False)
    return value


def keys_in_use(fields: Mapping[Any, Any], prefix: str = "") -> list[str]:
    """The keys that have a value, except `type` and `index`, which describe only the dict."""
    return [
        prefix + str(key)[:_LONGEST_KEY]
        for key, value in fields.items()
        if value and key not in ("type", "index")
    ]


class CallIds:
    """Makes up ids for the formats in which tool calls have none.

    A result with no id is matched with the oldest unanswered call of the same tool.
    """

    def __init__(self) -> None:
        self._count = 0
        self._unanswered: defaultdict[str, deque[str]] = defaultdict(deque)

    def for_call(self, id: str | None, name: str) -> str:
        if id:
            return id
        self._count += 1
        self._unanswered[name].append(made := f"unnamed_call_{self._count}")
        return made

    def for_result(self, id: str | None, name: str | None) -> str:
        if id:
            return id
        if name is None or not self._unanswered[name]:
            raise KeyError("tool_call_id")
        return self._unanswered[name].popleft()


@attrs.define
class Content:
    """The parts read so far, and the paths of the keys that they have no place for."""

    ids: CallIds
    parts: list[Part] = attrs.Factory(list)
    unread: list[str] = attrs.Factory(list)

    def read(self, content: Any) -> None:
        if isinstance(content, Mapping) and "type" not in content:
            self.parts.append(Data(dict(content)))
        elif isinstance(content, str | Mapping | Part):
            self._read_one(content)
        else:
            for part in () if content is None else content:
                self._read_one(plain(part))

    def read_result(self, content: Any) -> None:
        """Read a tool's output.

        A dict whose `type` is no known kind of part is the tool's own data.
        """
        is_data = isinstance(content, Mapping) and content.get("type") not in _RESULT_TYPES
        self.read(Data(dict(content)) if is_data else content)

    def add(self, part: Part, *rest: Mapping[Any, Any]) -> None:
        for fields in rest:
            self.unread += keys_in_use(fields, f"content[{len(self.parts)}].")
        self.parts.append(part)

    def set_phase(self, start: int, phase: str) -> None:
        """Gives the texts from `start` on a phase. As in a Result, a blank line sets them apart."""
        parts = self.parts
        for position in range(start, len(parts)):
            if isinstance(part := parts[position], Text):
                parts[position] = attrs.evolve(part, phase=phase)
        if 0 < start < len(parts) and isinstance(before := parts[start - 1], Text):
            parts[start - 1] = attrs.evolve(before, text=f"{before.text}\n\n")

    def add_call(self, call: Any) -> None:
        """One of a Chat Completions turn's `tool_calls`."""
        if isinstance(call := plain(call), ToolCall):
            return self.add(call)
        fields, function = dict(call), dict(plain(call["function"]))
        del fields["function"]
        id, name = fields.pop("id", None), function.pop("name")
        return self.add(self._call(id, name, function.pop("arguments", None)), fields, function)

    def add_result(self, id: str, content: Any, is_error: object, *rest: Mapping[Any, Any]) -> None:
        inner = Content(self.ids)
        inner.read_result(content)
        self.unread += [f"content[{len(self.parts)}].{path}" for path in inner.unread]
        self.add(ToolResult(id, inner.parts, is_error=bool(is_error)), *rest)

    def add_image(self, encoded: str) -> None:
        """One of an Ollama turn's `images`, which come without their media type."""
        kind = _IMAGE_TYPES.get(encoded[:4], "image/png")
        self.add(Image(data=from_base64(encoded), media_type=kind))

    def _call(self, id: str | None, name: str, arguments: Any) -> ToolCall:
        id = self.ids.for_call(id, name)
        if not (arguments and isinstance(arguments, str)):
            return ToolCall(id, name, arguments or {})
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(arguments) or {}, dict):
                return ToolCall(id, name, parsed)
        # The model wrote invalid JSON. It is kept as broken, since many servers refuse such text.
        return ToolCall(id, name, broken=arguments)

    def _read_one(self, part: Any) -> None:
        match part:
            case Part():
                self.add(part)
            case str():
                self.add(Text(part))
            case {"kind": str(kind)} if kind in PARTS and "type" not in part:
                self.add(part_from_dict(part))
            case {"type": "text" | "input_text" | "output_text", "text": text, **rest}:
                self.add(Text(text), rest)
            case {"type": "refusal", "refusal": text, **rest}:
                self.add(Text(text), rest)
            case {"type": "tool_use", "id": id, "name": name, "input": arguments, **rest}:
                self.add(self._call(id, name, arguments), rest)
            case {"type": "function_call", "call_id": id, "name": name, **rest}:
                self.add(self._call(id, name, rest.pop("arguments", None)), rest)
            case {"type": "tool_result", "tool_use_id": id, **rest}:
                self.add_result(id, rest.pop("content", None), rest.pop("is_error", None), rest)
            case {"type": "function_call_output", "call_id": id, "output": output, **rest}:
                self.add_result(id, output, False, rest)
            case {"type": "thinking" | "redacted_thinking" | "reasoning"}:
                self.add(_reasoning(part))
            case {"type": str(kind)} if kind.endswith(_HOSTED_TOOL_TYPES):
                self.unread.append(kind[:_LONGEST_KEY])
            case {"type": _}:
                self.add(*_media(part))
            case _:
                self._read_geminis(_snake_case(part))

    def _read_geminis(self, part: Mapping[str, Any]) -> None:
        match part:
            case {"text": text, "thought": True, **rest}:
                self.add(Reasoning(text=text, source=ANY_SCOPE), rest)
            case {"text": text, **rest}:
                self.add(Text(text), rest)
            case {"function_call": call, **rest}:
                self.add(self._call(call.get("id"), call["name"], call.get("args")), rest)
            case {"function_response": response, **rest}:
                result = dict(response)
                id = self.ids.for_result(result.pop("id", None), result.pop("name"))
                self.add_result(id, Data(result.pop("response", {})), False, result, rest)
            case {"inline_data": source, **rest} | {"file_data": source, **rest}:
                source = _snake_case(source)
                kind, data = source.pop("mime_type", None), source.pop("data", None)
                media = Image if (kind or "").startswith("image/") else File
                data = from_base64(data) if isinstance(data, str) else data
                url = source.pop("file_uri", None)
                self.add(media(data=data, url=url, media_type=kind), source, rest)
            case _:
                raise _unknown_part()


def _snake_case(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {_GEMINI_KEYS.get(key, key): value for key, value in fields.items() if value is not None}


def _reasoning(block: Mapping[str, Any]) -> Reasoning:
    """Read a reasoning block.

    A signature or encrypted content is valid only for the model and account that made it. The dict
    names neither, so only plain text is marked as safe to send.
    """
    words = block.get("thinking") or block.get("content") or block.get("summary") or ""
    text = words if isinstance(words, str) else "".join(piece["text"] for piece in words)
    signature = block.get("signature")
    encrypted = block.get("data") or block.get("encrypted_content")
    source = None if signature or encrypted else ANY_SCOPE
    return Reasoning(text=text, signature=signature, encrypted=encrypted, source=source)


def _media(part: Mapping[str, Any]) -> tuple[Part, Mapping[str, Any]]:
    """The part, and the keys that are left over."""
    kind, fields = part["type"], dict(part)
    # Chat Completions nests what Responses writes flat, and Anthropic calls it the source.
    nested = "source" if kind in ("image", "document") else kind
    inner = fields.pop(nested) if isinstance(fields.get(nested), Mapping) else {}
    fields |= inner
    match kind:
        case "file" if "file_data" in inner and "filename" not in inner:
            # Chat Completions defines no name beside "file", so one there is reported as dropped.
            # Reading it would change the digests of Runs that are already stored.
            return _located(File, fields.pop("file_data")), fields
        case "image_url" | "input_image":
            url = _take(fields, "url", "image_url")
            return _located(Image, url, detail=_take(fields, "detail")), fields
        case "file" | "input_file" | "document_url":
            url = _take(fields, "file_data", "file_url", "document_url")
            return _located(File, url, name=_take(fields, "filename", "document_name")), fields
        case "image":
            return Image(**_source(fields, None)), fields
        case "document" if fields["type"] == "text":
            media_type, data = fields.pop("media_type", "text/plain"), fields.pop("data").encode()
            return File(data=data, media_type=media_type, name=_take(fields, "title")), fields
        case "document":
            return File(**_source(fields, None), name=_take(fields, "title")), fields
        case "input_audio" | "audio_url" | "audio":
            form = _take(fields, "format") or "wav"
            if audio := _take(fields, "input_audio", "audio_url"):
                fields["url" if ":" in audio[:8] else "data"] = audio
            return File(**_source(fields, _AUDIO_TYPES.get(form, f"audio/{form}"))), fields
        case "video_url":
            source = _at_url(_take(fields, "url", "video_url"))
            ending = urlsplit(source.get("url", "")).path.rpartition(".")[2].lower()
            source.setdefault("media_type", _VIDEO_TYPES.get(ending, "video/mp4"))
            return File(**source), fields
    raise _unknown_part()


def _take(fields: dict[str, Any], *names: str) -> Any:
    """Takes a value out of a dict, by any of its names."""
    return next((value for name in names if (value := fields.pop(name, None))), None)


def _source(fields: dict[str, Any], usual_type: str | None) -> dict[str, Any]:
    """The arguments of an `Image` or a `File` that is given by `data` or by `url`."""
    media_type = _take(fields, "media_type", "mimeType", "mime_type") or usual_type
    if encoded := _take(fields, "data"):
        return {"data": from_base64(encoded), "media_type": media_type}
    return {"media_type": media_type} | _at_url(_take(fields, "url"))


def _at_url(url: object) -> dict[str, Any]:
    if not isinstance(url, str):
        problem = "an attachment needs its bytes or a URL: a file id means nothing elsewhere"
        raise SpectreError("invalid_request", problem)
    head, marker, encoded = url.partition(";base64,")
    if marker and head.startswith("data:"):
        return {"data": from_base64(encoded), "media_type": head.removeprefix("data:")}
    return {"url": url}


def _located(kind: type[Image | File], url: object, **fields: Any) -> Image | File:
    """It keeps a `data:` URL as it came, so that its bytes need not be encoded again."""
    media = kind(**_at_url(url), **fields)
    if media.data is not None:
        media._came_as(str(url))
    return media


def _unknown_part() -> SpectreError:
    return SpectreError(
        "invalid_request",
        "a content part must be text, image_url or file, or audio, video, reasoning or a tool's "
        "call or result: to send JSON, use spectre.Data",
    )
