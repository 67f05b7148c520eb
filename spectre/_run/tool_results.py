"""What a tool returned or raised, as the result that the model reads.

Nothing that a tool's value does makes this raise. The tool has had its effect, and an error would
cut off the calls that run beside it.
"""

import logging
from collections.abc import Iterable
from typing import Any

import attrs
import trio

from spectre._errors import checks
from spectre._errors.crashes import frames
from spectre._errors.error import SpectreError
from spectre._request.functions import FunctionTool
from spectre._request.tool_context import CallLost, ToolContext, ToolError
from spectre._run.any_json import text_of
from spectre._threads import Threads
from spectre._values.messages import Data, File, Image, LiveSource, Part, Text, ToolCall, ToolResult
from spectre._values.text import pieces, valid
from spectre._values.turn import refusal

_SECONDS_TO_READ = 30
_CUT = "[The rest of this result was too large to pass on.]"
_LOST = "The tool ran, but its result could not be passed on."
_LIVE = "A tool's result cannot be a live stream: it needs a File with data."

_READERS = Threads(32)
_log = logging.getLogger("spectre")


@attrs.frozen
class _Read:
    result: ToolResult


def called(tool: FunctionTool, call: ToolCall, context: ToolContext, most_bytes: int) -> Any:
    """Call a tool, in the thread or loop where it runs. Pass the awaited value to `returned`.

    A plain tool's value is read at once, because a lazy one, such as a database's cursor or a
    translated string, belongs to the tool's own thread and context.
    """
    if tool.is_async:
        return tool.call(call.arguments, context)
    try:
        return _Read(_result_of(call, tool.call(call.arguments, context), most_bytes))
    except BaseException as error:  # In the tool's own thread, it is all the tool's.
        if leaves_in_doubt(error):
            raise
        return _Read(raised(call, error, most_bytes))


def leaves_in_doubt(error: BaseException) -> bool:
    """Whether a tool's error says that it, or a tool of its child, may have had an effect."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(leaves_in_doubt, error.exceptions))
    return isinstance(error, CallLost) or (
        isinstance(error, SpectreError) and bool(error.calls_in_doubt)
    )


async def returned(call: ToolCall, value: Any, most_bytes: int) -> ToolResult:
    if type(value) is _Read:
        return value.result
    if value is None or type(value) in (str, int, float, bool):
        return _result_of(call, value, most_bytes)
    with trio.move_on_after(_SECONDS_TO_READ):
        return await _READERS.run(_result_of, call, value, most_bytes)
    _log.error('tool "%s" returned a value that took too long to read', call.name)
    return refusal(call.id, _LOST)


async def answered(call_id: str, value: object, most_bytes: int) -> ToolResult:
    """A person's answer, read as a tool's value is. It raises, since they can give another."""
    result = await returned(ToolCall(call_id, "answer"), value, most_bytes)
    last = result.content[-1]
    if isinstance(last, Text) and last.text.endswith(_CUT):
        problem = f"the answer is over {most_bytes:,} bytes: shorten it"
        raise SpectreError("request_too_large", problem)
    if result in (refusal(call_id, _LOST), refusal(call_id, _LIVE)):
        raise checks.invalid("the answer", "text, JSON data, or parts that hold their data", value)
    return result


def raised(call: ToolCall, error: BaseException, most_bytes: int) -> ToolResult:
    told = _bounded([Text(explained(call.name, error))], most_bytes)
    return ToolResult(call.id, told, is_error=True)


def explained(tool: str, error: BaseException) -> str:
    """Only a `ToolError` is meant for the model. Any other is logged, without its message."""
    if isinstance(error, ToolError):
        try:
            return str.__str__(str(error))
        except Exception as other:  # noqa: BLE001 - its message is any object of the user's
            error = other
    _log.error('tool "%s" raised %s\n%s', tool, type(error).__name__, frames(error))
    return "The tool failed with an internal error."


def _result_of(call: ToolCall, value: Any, most_bytes: int) -> ToolResult:
    try:
        is_error = isinstance(value, ToolResult) and value.is_error
        if isinstance(value, ToolResult):
            value = value.content or ""
        has_parts = isinstance(value, list | tuple) and any(isinstance(i, Part) for i in value)
        parts = (_part(item, most_bytes) for item in (value if has_parts else [value]))
        return ToolResult(call.id, _bounded(parts, most_bytes), is_error=is_error)
    except ToolError as error:  # A generator does its work only now.
        return raised(call, error, most_bytes)
    except BaseException as error:  # noqa: BLE001 - reading a value runs users' code
        problem = 'tool "%s" returned a value that could not be read: %s\n%s'
        _log.error(problem, call.name, type(error).__name__, frames(error))
        return refusal(call.id, _LOST)


def _part(item: object, most_bytes: int) -> Text | Image | File:
    if isinstance(item, LiveSource) or (isinstance(item, File) and item.stream is not None):
        raise ToolError(_LIVE)
    if isinstance(item, Image | File):
        # Make a plain copy, since the store could refuse a subclass or a name that is not valid
        # text.
        kind = Image if isinstance(item, Image) else File
        names = (field.name for field in attrs.fields(kind) if field.init and field.name != "data")
        said: dict[str, Any]
        said = {name: text_of(one, most_bytes) for name in names if (one := getattr(item, name))}
        return kind(data=None if item.data is None else bytes(item.data), **said)
    return Text(text_of(item.text if isinstance(item, Text | Data) else item, most_bytes))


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
            return [*kept, Text(f"{head}\n{_CUT}")]
        kept.append(part)
        room = max(room - max(len(data), 1), 0)
    return kept
