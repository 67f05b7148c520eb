"""Messages and tools from what callers have at hand: our values, or Chat Completions dicts."""

import base64
import binascii
import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from spectre._values import checks
from spectre._values.errors import SpectreError
from spectre._values.messages import File, Image, Message, Part, Role, Text, ToolCall, ToolResult
from spectre._values.request import Tool

Prompt: TypeAlias = str | Sequence[Message | Mapping[str, Any]]

_MESSAGE_KEYS = ("role", "content", "tool_calls", "tool_call_id")


def messages(prompt: Prompt) -> tuple[Message, ...]:
    if isinstance(prompt, str):
        prompt = [Message(Role.USER, prompt)] if prompt.strip() else []
    if not isinstance(prompt, list | tuple):
        raise checks.invalid("the prompt", "a string or a list of messages", prompt)
    if not prompt:
        raise SpectreError("invalid_request", "the prompt is empty: pass some text or a message")
    turns = []
    for index, turn in enumerate(prompt):
        try:
            turns.append(turn if isinstance(turn, Message) else _message(turn))
        except SpectreError as error:
            raise SpectreError("invalid_request", f"messages[{index}]: {error}") from None
        except KeyError as key:
            raise SpectreError("invalid_request", f"messages[{index}] lacks {key}") from None
        except (TypeError, AttributeError):
            raise SpectreError(
                "invalid_request",
                f"messages[{index}] is malformed: use a Message, or a dict with role and content",
            ) from None
    return tuple(turns)


def _message(turn: Mapping[str, Any]) -> Message:
    role = Role.SYSTEM if turn["role"] == "developer" else turn["role"]
    # A tool's name is implied by the call that it answers.
    known = (*_MESSAGE_KEYS, "name") if role == Role.TOOL else _MESSAGE_KEYS
    for key, value in turn.items():
        if key not in known and value:
            cure = checks.suggest(key, _MESSAGE_KEYS)
            raise SpectreError("invalid_request", f'"{key}" is not a key of a message: {cure}')
    calls = [_call(call) for call in turn.get("tool_calls") or ()]
    content = (turn.get("content") or ()) if calls else turn["content"]
    parts = [Text(content)] if isinstance(content, str) else [_part(part) for part in content]
    if role == Role.TOOL and not any(isinstance(part, ToolResult) for part in parts):
        return Message(role, ToolResult(turn["tool_call_id"], parts))
    return Message(role, [*parts, *calls])


def _part(part: Part | str | Mapping[str, Any]) -> Part:
    match part:
        case Part():
            return part
        case str(text) | {"type": "text", "text": text}:
            return Text(text)
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return Image(**_source(url))
        case {"type": "file", "file": {"file_data": str(url)} as file}:
            return File(**_source(url), name=file.get("filename"))
    raise SpectreError("invalid_request", "a content part must be text, image_url or file")


def _source(url: str) -> dict[str, Any]:
    head, marker, encoded = url.partition(";base64,")
    if not (marker and head.startswith("data:")):
        return {"url": url}
    try:
        return {"data": base64.b64decode(encoded), "media_type": head.removeprefix("data:")}
    except (binascii.Error, ValueError):
        raise SpectreError("invalid_request", "a data: URL is not valid base64") from None


def _call(call: ToolCall | Mapping[str, Any]) -> ToolCall:
    if isinstance(call, ToolCall):
        return call
    arguments = call["function"].get("arguments") or {}
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        raise SpectreError("invalid_request", "a tool call's arguments are not JSON") from None
    return ToolCall(call["id"], call["function"]["name"], parsed)


def tools(declared: Sequence[Tool | Mapping[str, Any]]) -> tuple[Tool, ...]:
    if not isinstance(declared, list | tuple):
        raise checks.invalid("tools", "a list of Tool", declared)
    return tuple(map(_tool, declared))


def _tool(tool: Tool | Mapping[str, Any]) -> Tool:
    match tool:
        case Tool():
            return tool
        case {"function": {"name": _} as function} | ({"name": _} as function):
            fields = {key: value for key, value in function.items() if value and key != "type"}
            if unknown := fields.keys() - {"name", "description", "parameters"}:
                raise SpectreError(
                    "invalid_request",
                    f'a tool has only name, description and parameters: remove "{min(unknown)}"',
                )
            return Tool(fields.pop("name", ""), **fields)
    raise checks.invalid("each tool", "a Tool, or a dict with its name and parameters", tool)
