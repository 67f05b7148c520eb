"""What a tool returned or raised, as the result that the model reads."""

import logging
from collections.abc import Iterable
from typing import Any

from spectre import _threads
from spectre._request.functions import ToolError
from spectre._values import shapes
from spectre._values.crashes import frames
from spectre._values.messages import Data, File, Image, Part, Text, ToolCall, ToolResult
from spectre._values.text import pieces, valid
from spectre._values.turn import refusal

_log = logging.getLogger("spectre")


async def returned(call: ToolCall, value: Any, most_bytes: int) -> ToolResult:
    return await _threads.by_size(value, _result_of, call, value, most_bytes)


def raised(call: ToolCall, error: BaseException, most_bytes: int) -> ToolResult:
    told = _bounded([Text(explained(call.name, error))], most_bytes)
    return ToolResult(call.id, told, is_error=True)


def explained(tool: str, error: BaseException) -> str:
    """Only a `ToolError` is meant for the model. Any other is logged, without its message."""
    if isinstance(error, ToolError):
        return str(error)
    _log.error('tool "%s" raised %s\n%s', tool, type(error).__name__, frames(error))
    return "The tool failed with an internal error."


def _result_of(call: ToolCall, value: Any, most_bytes: int) -> ToolResult:
    items = value if isinstance(value, list | tuple) else [value]
    try:
        if isinstance(value, str) or any(isinstance(item, Part) for item in items):
            parts = [_part(item) for item in items]
        else:
            parts = [Text(shapes.as_json(value))]
    except Exception as error:  # noqa: BLE001 - a value's own way to dump itself is users' code
        _log.error(
            'tool "%s" returned a value that is not JSON: %s', call.name, type(error).__name__
        )
        return refusal(call.id, "The tool ran, but its result could not be passed on.")
    return ToolResult(call.id, _bounded(parts, most_bytes))


def _part(item: object) -> Text | Image | File:
    if isinstance(item, Text | Data):
        return Text(item.text)
    if isinstance(item, Image | File):
        return item
    return Text(item if isinstance(item, str) else shapes.as_json(item))


def _bounded(parts: Iterable[Text | Image | File], room: int) -> list[Part]:
    kept: list[Part] = []
    for part in parts:
        if isinstance(part, Text):
            part = Text(valid(part.text[: room + 1]))
            data = part.text.encode()
        else:
            data = part.data or (part.url or "").encode()
        if len(data) > room or not room:
            head = next(pieces(data, room), b"").decode() if isinstance(part, Text) else ""
            return [*kept, Text(f"{head}\n[The rest of this result was too large to pass on.]")]
        kept.append(part)
        room = max(room - max(len(data), 1), 0)
    return kept
