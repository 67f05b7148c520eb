"""Reads messages and tools from Spectre's values, vendors' dicts, or SDK objects.

A key that Spectre has no field for is recorded in the value's `_unread`, so that the compile report
lists it as dropped.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from spectre._errors import checks
from spectre._errors.error import SpectreError
from spectre._request.chat_parts import CallIds, Content, keys_in_use, plain
from spectre._values.messages import ANY_SCOPE, Data, Message, Reasoning, Role, Text, ToolResult
from spectre._values.request import Tool


class SdkObject(Protocol):
    """A pydantic model, such as the message in a reply of a vendor's SDK."""

    def model_dump(self) -> dict[str, Any]: ...


Prompt: TypeAlias = str | Sequence[Message | Mapping[str, Any] | SdkObject]

_MESSAGE_KEYS = ("role", "content", "tool_calls", "tool_call_id")
_ROLES = {"developer": Role.SYSTEM, "model": Role.ASSISTANT, "function": Role.TOOL}
_TEXT_ROLES = ("user", "assistant", "system")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_SCHEMA_KEYS = (
    "parameters",
    "input_schema",
    "inputSchema",
    "parameters_json_schema",
    "parametersJsonSchema",
)
_TOOL_KEYS = ("name", "description", "parameters", "strict")


def messages(prompt: Prompt) -> tuple[Message, ...]:
    if isinstance(prompt, str):
        prompt = [Message(Role.USER, prompt)] if prompt.strip() else []
    if not isinstance(prompt, list | tuple):
        raise checks.invalid("the prompt", "a string or a list of messages", prompt)
    if not prompt:
        raise SpectreError("invalid_request", "the prompt is empty: pass some text or a message")
    turns: list[Message] = []
    ids = CallIds()
    for index, group in _grouped(prompt):
        try:
            turns += group if isinstance(group[0], Message) else _read(group, ids)
        except SpectreError as error:
            raise SpectreError("invalid_request", f"messages[{index}]: {error}") from None
        except KeyError as key:
            raise SpectreError("invalid_request", f"messages[{index}] lacks {key}") from None
        except (TypeError, ValueError, AttributeError, RecursionError):
            raise SpectreError(
                "invalid_request",
                f"messages[{index}] is malformed: use a Message, or a dict with role and content",
            ) from None
    return tuple(turns)


def _grouped(prompt: Sequence[Any]) -> Iterator[tuple[int, list[Any]]]:
    """Each turn with its index. Responses writes one answer as several items, which are joined."""
    start, group, joinable = 0, list[Any](), False
    for index, turn in enumerate(prompt):
        match turn := _if_only_text(turn) or plain(turn):
            case Message():
                in_answer = False
            case {"role": role}:
                in_answer = role == "assistant" and turn.get("type") == "message"
            case {"type": str(kind)}:
                in_answer = kind != "function_call_output"
                turn = {"role": "assistant" if in_answer else "tool", "content": [turn]}
            case _:
                in_answer = False
        if group and not (joinable and in_answer):
            yield start, group
            start, group = index, []
        group.append(turn)
        joinable = in_answer
    yield start, group


def _if_only_text(turn: Any) -> Message | None:
    """Most of a long history is like this, and `_read` would take five times as long over it."""
    if type(turn) is dict and len(turn) == 2 and type(text := turn.get("content")) is str:
        role = turn.get("role")
        return Message(role, text) if role in _TEXT_ROLES else None
    return None


def _read(turns: list[Any], ids: CallIds) -> list[Message]:
    content, name = Content(ids), None
    for turn in turns:
        role = _ROLES.get(turn["role"], turn["role"])
        fields = {key: value for key, value in turn.items() if key != "role"}
        if role == Role.TOOL:
            _read_result(fields, content)
        else:
            name = fields.pop("name", None) or name
            _read_turn(role, fields, content)
        _check_spelling(fields, turn, _MESSAGE_KEYS, "a message")
        content.unread += keys_in_use(fields)
    results = [part for part in content.parts if isinstance(part, ToolResult)]
    unread = tuple(content.unread)
    if role != Role.USER or not results:
        return [Message(role, content.parts, name=name, _unread=unread)]
    # Anthropic and Gemini put the results of tools in a user's turn.
    rest = [part for part in content.parts if not isinstance(part, ToolResult)]
    answers = Message(Role.TOOL, results, name=None if rest else name, _unread=unread)
    return [answers, Message(role, rest, name=name)] if rest else [answers]


def _read_turn(role: str, fields: dict[str, Any], content: Content) -> None:
    """Takes what it reads out of `fields`."""
    calls = list(fields.pop("tool_calls", None) or ())
    if role == Role.ASSISTANT:
        if call := fields.pop("function_call", None):
            calls.append({"function": call})
        thoughts = [fields.pop(key) for key in _REASONING_KEYS if isinstance(fields.get(key), str)]
        for text in dict.fromkeys(filter(None, thoughts)):
            content.add(Reasoning(text=text, source=ANY_SCOPE))
    elif not (calls or fields.keys() & {"content", "parts", "images"}):
        _check_spelling(fields, fields, _MESSAGE_KEYS, "a message")
        raise KeyError("content")
    said = fields.pop("content" if "content" in fields else "parts", None)
    start = len(content.parts)
    content.read(said or None if calls else said)
    if role == Role.ASSISTANT and (phase := fields.pop("phase", None)):
        content.set_phase(start, phase)
    if role == Role.ASSISTANT and (refusal := fields.pop("refusal", None)):
        content.add(Text(refusal))
    for image in fields.pop("images", None) or () if role == Role.USER else ():
        content.add_image(image)
    for call in calls:
        content.add_call(call)


def _read_result(fields: dict[str, Any], content: Content) -> None:
    """Takes what it reads out of `fields`."""
    _check_spelling(fields, fields, _MESSAGE_KEYS[:2], "a message")
    given = fields.pop("parts" if fields.get("parts") else "content")
    # A tool's name is implied by the call that it answers.
    name = fields.pop("name", None) or fields.pop("tool_name", None)
    whole = Content(content.ids)
    whole.read_result(given)
    if any(isinstance(part, ToolResult) for part in whole.parts):
        content.parts += whole.parts
        content.unread += whole.unread
    else:
        id = content.ids.for_result(fields.pop("tool_call_id", None), name)
        content.unread += [f"content[0].{path}" for path in whole.unread]
        content.add_result(id, whole.parts, fields.pop("is_error", None))


def _check_spelling(
    left: Mapping[str, Any], whole: Mapping[str, Any], known: Sequence[str], what: str
) -> None:
    """A key that is nearly a known one, which is itself missing, is a mistake and not an extra."""
    for key in keys_in_use(left):
        if key not in known and (meant := checks.nearest(key, known)) and meant not in whole:
            problem = f'"{key}" is not a key of {what}: did you mean "{meant}"?'
            raise SpectreError("invalid_request", problem)


def hosted_tool(given: object) -> dict[str, Any] | None:
    """A copy of a vendor's definition of a tool that is not a function, or else `None`.

    Most vendors name its `type`. Gemini and Bedrock make its name the key of its settings.
    """
    match tool := plain(given):
        case {"function": _} | {"toolSpec": _} | {"type": "function" | "custom"}:
            return None
        case {"type": str(kind)} if ":" in kind or tool.keys().isdisjoint(_SCHEMA_KEYS):
            pass  # OpenRouter's types have a colon, and their settings are named "parameters".
        case Mapping() if tool and tool.keys().isdisjoint(_SCHEMA_KEYS):
            if not all(isinstance(settings, Mapping) for settings in tool.values()):
                return None
        case _:
            return None
    try:
        copy: dict[str, Any] = json.loads(Data(dict(tool)).text.encode())
    except (SpectreError, UnicodeError):
        raise checks.invalid("a hosted tool's definition", "plain JSON data", tool) from None
    return copy


def tools(declared: Sequence[Tool | Mapping[str, Any]]) -> tuple[Tool, ...]:
    if not isinstance(declared, list | tuple):
        raise checks.invalid("tools", "a list of Tool", declared)
    return tuple(_tool(plain(tool)) for tool in declared)


def _tool(tool: Tool | Mapping[str, Any]) -> Tool:
    match tool:
        case Tool():
            return tool
        case {"function": {"name": _} as function}:
            # Chat Completions defines no keys beside "function", so any are reported as dropped.
            # Reading them would change the digests of Runs that are already stored.
            return _function(dict(function), keys_in_use({**tool, "function": None}))
        case {"type": "custom", "name": _} if not tool.get("format"):
            # Anthropic's word for a function. With a format, it is OpenAI's tool for free text.
            return _function(dict(tool))
        case {"type": str(kind)} if kind != "function" and tool.keys().isdisjoint(_SCHEMA_KEYS):
            raise SpectreError(
                "invalid_request",
                f'a tool of type "{kind[:64]}" is one that its vendor defines, and only functions '
                "can be sent: remove it, or declare a Tool with its parameters and run it yourself",
            )
        case {"name": _}:
            return _function(dict(tool))
    raise checks.invalid("each tool", "a Tool, or a dict with its name and parameters", tool)


def _function(fields: dict[str, Any], outer_keys: Sequence[str] = ()) -> Tool:
    given = {key: value for key in _TOOL_KEYS if (value := fields.pop(key, None))}
    for key in _SCHEMA_KEYS:
        if "parameters" not in given and (schema := fields.pop(key, None)):
            given["parameters"] = schema
    _check_spelling(fields, given, _TOOL_KEYS, "a tool")
    for key, value in fields.items():
        if "parameters" not in given and isinstance(value, Mapping) and "properties" in value:
            problem = f'"{str(key)[:64]}" is not a key of a tool: put its schema in "parameters"'
            raise SpectreError("invalid_request", problem)
    return Tool(given.pop("name", ""), **given, _unread=(*outer_keys, *keys_in_use(fields)))
