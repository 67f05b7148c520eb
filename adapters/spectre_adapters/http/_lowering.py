"""Steps that dialects share in turning a request into a body."""

import base64
import json
from collections.abc import Iterable
from typing import Any

from spectre import Decision, Disposition, File, Image, Part, SpectreError
from spectre.adapter import Request

Json = dict[str, Any]

ALL_FIELDS = frozenset(
    {"messages", "system", "tools", "tool_choice", "output_schema", "reasoning_effort"}
    | {"max_output_tokens", "temperature", "top_p", "top_k", "seed", "stop"}
)
NO_PREFIX = Decision("cache_prefix", Disposition.DROPPED, "there is no system prompt to cache")


def given(fields: Json) -> Json:
    """The fields that are not `None`."""
    return {name: value for name, value in fields.items() if value is not None}


def only(fields: Json, names: Iterable[str]) -> Json:
    return {name: fields[name] for name in names if name in fields}


def cached_prefix(request: Request) -> str | None:
    """The system prompt, if it is to be cached and is not blank."""
    return request.system if request.cache_prefix and (request.system or "").strip() else None


def marked(texts: list[str], mark: Json) -> list[Json]:
    """Text blocks, of which the first ends the cached prefix."""
    first, *rest = texts
    tail = [{"type": "text", "text": "\n\n".join(rest)}] if rest else []
    return [{"type": "text", "text": first, **mark}, *tail]


def placed(parts: tuple[Part, ...], place: str) -> list[tuple[str, Part]]:
    """Each part, with the path by which a `Decision` names it."""
    return [(f"{place}.content[{position}]", part) for position, part in enumerate(parts)]


def base64_of(media: Image | File) -> str:
    return base64.b64encode(media.data or b"").decode()


def data_url(media: Image | File) -> str:
    return f"data:{media.media_type};base64,{base64_of(media)}"


def file_name(file: File) -> str:
    """OpenAI refuses a file without a name."""
    return file.name or ("file.pdf" if file.media_type == "application/pdf" else "file")


def json_text(value: Json) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError):
        raise SpectreError(
            "invalid_request", "tool arguments and schemas must be plain JSON data: convert them"
        ) from None


def schema_rule(schema: Json) -> str:
    """An instruction that stands in for a schema which the server cannot enforce."""
    return f"Reply with JSON that satisfies this schema: {json_text(schema)}"


def token_budget(effort: str) -> int | None:
    """The number of thinking tokens, if a reasoning effort is written as one."""
    return int(effort) if effort.isascii() and effort.isdigit() and len(effort) < 10 else None


def key_header(name: str, key: str | None) -> dict[str, str]:
    """Only `authorization` carries its key as a bearer token."""
    name = name.lower()
    return {name: f"Bearer {key}" if name == "authorization" else key} if key else {}
