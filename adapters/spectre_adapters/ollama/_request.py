"""A request as an `/api/chat` body."""

import math

from spectre import (
    Decision,
    Disposition,
    File,
    Image,
    Message,
    Part,
    Reasoning,
    Role,
    Text,
    Tool,
    ToolCall,
    ToolResult,
)
from spectre.adapter import Descriptor, Request
from spectre_adapters._lowering import (
    NOT_ENFORCED_WITH_TOOLS,
    Json,
    always_parallel,
    base64_of,
    given,
    placed,
    schema_rule,
    text_of,
    tool_parameters,
)
from spectre_adapters.ollama._models import refusals
from spectre_adapters.ollama._settings import Settings

RESERVED = frozenset(
    {"model", "messages", "stream", "tools", "format", "think", "truncate", "shift", "keep_alive"}
    | {"options.num_ctx", "options.num_predict", "options.temperature", "options.top_p"}
    | {"options.top_k", "options.seed", "options.stop"}
)

# Ollama loads the model anew whenever the window changes, so similar calls share a size.
_WINDOW_STEP = 4096


def compile_request(request: Request, settings: Settings) -> Descriptor:
    history = _History()
    if request.system:
        history.messages.append({"role": "system", "content": request.system})
    for position, message in enumerate(request.messages):
        history.add(message, f"messages[{position}]")
    decisions = [*history.decisions, *refusals(request.model, settings), *always_parallel(request)]
    if request.tool_choice not in (None, "auto", "none"):
        reason = 'Ollama cannot force a tool call: use "auto", or output_schema'
        decisions.append(Decision("tool_choice", Disposition.REJECTED, reason))
    # The wire has no tool_choice, so the way to forbid calls is to offer no tools.
    tools = () if request.tool_choice == "none" else request.tools
    schema = request.output_schema
    if schema is not None and tools:
        decisions.append(NOT_ENFORCED_WITH_TOOLS)
        history.instruct(schema_rule(schema, after_tools=True))
        schema = None
    window, needed = settings.num_ctx, request.context_tokens
    if needed and needed > (window or 0):
        window = math.ceil(needed / _WINDOW_STEP) * _WINDOW_STEP
    options = {
        "num_ctx": window,
        "num_predict": request.max_output_tokens,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "top_k": request.top_k,
        "seed": request.seed,
        "stop": list(request.stop) or None,
    }
    body = {
        "model": request.model,
        "messages": history.messages,
        "stream": True,
        "truncate": settings.truncate and not needed,
        "shift": settings.shift and not needed,
        "keep_alive": settings.keep_alive,
        "options": given(options) or None,
        "tools": [_tool(tool) for tool in tools] or None,
        "format": schema,
        "think": False if request.reasoning_effort == "none" else request.reasoning_effort,
    }
    return Descriptor(body=given(body), path="/api/chat", decisions=tuple(decisions))


def _tool(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description}
    return {"type": "function", "function": function | {"parameters": tool_parameters(tool)}}


class _History:
    """Messages in the wire's form, and what could not be put in it."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self.decisions: list[Decision] = []
        self._tool_names: dict[str, str] = {}

    def add(self, message: Message, place: str) -> None:
        if message.role is not Role.TOOL:
            self.messages.append(self._turn(message.role, message.content, place))
            return
        for where, result in placed(message.content, place):
            assert isinstance(result, ToolResult)
            turn = self._turn(Role.TOOL, result.content, where)
            if result.is_error:
                # The wire has no flag for a failure, so the model is told in words.
                turn["content"] = f"Error: {turn['content']}"
            # Most templates show the model the tool's name, and not the call's id.
            name = self._tool_names.get(result.call_id)
            self.messages.append(turn | given({"tool_call_id": result.call_id, "tool_name": name}))

    def instruct(self, rule: str) -> None:
        """Adds to the first turn, since a new system turn would replace the model's own."""
        if self.messages and self.messages[0]["role"] in ("system", "user"):
            self.messages[0]["content"] += f"\n\n{rule}"
        else:
            self.messages.insert(0, {"role": "system", "content": rule})

    def _turn(self, role: Role, parts: tuple[Part, ...], place: str) -> Json:
        turn: Json = {"role": role.value, "content": text_of(parts)}
        for where, part in placed(parts, place):
            match part:
                case Text():
                    pass
                case Image(url=None):
                    turn.setdefault("images", []).append(base64_of(part))
                case Image():
                    self._reject(where, "Ollama cannot fetch an image: pass its bytes as data=")
                case File():
                    self._reject(where, "Ollama takes no files: pass text or an Image")
                case Reasoning() if role is Role.ASSISTANT and part.text:
                    turn["thinking"] = turn.get("thinking", "") + part.text
                case Reasoning() if role is Role.ASSISTANT:
                    self._drop(where, "Ollama takes reasoning back only as text")
                case ToolCall() if role is Role.ASSISTANT:
                    turn.setdefault("tool_calls", []).append(self._call(part, where))
                case _:
                    kind = type(part).__name__
                    self._reject(where, f"Ollama cannot carry a {kind} here: remove it")
        return turn

    def _call(self, call: ToolCall, place: str) -> Json:
        self._tool_names[call.id] = call.name
        if call.signature:
            self._drop(f"{place}.signature", "Ollama takes no signatures back")
        return {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}

    def _drop(self, place: str, reason: str) -> None:
        self.decisions.append(Decision(place, Disposition.DROPPED, reason))

    def _reject(self, place: str, reason: str) -> None:
        self.decisions.append(Decision(place, Disposition.REJECTED, reason))
