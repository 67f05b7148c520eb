"""A request as a Responses body."""

from spectre import (
    Decision,
    Disposition,
    File,
    Image,
    Message,
    Model,
    Part,
    Reasoning,
    Role,
    Text,
    Tool,
    ToolCall,
    ToolResult,
)
from spectre.adapter import HOSTED, Descriptor, Request
from spectre_adapters._lowering import (
    ALL_FIELDS,
    HOSTED_FIELDS,
    NOT_ENFORCED_WITH_TOOLS,
    Json,
    call_arguments,
    dropped_phases,
    file_name,
    given,
    joined,
    marked,
    placed,
    schema_rule,
    tool_parameters,
)
from spectre_adapters._marks import MARK
from spectre_adapters._openai.caching import caching, marks_history
from spectre_adapters._openai.hosted import hosted_tools, max_tool_calls
from spectre_adapters._openai.options import OPTIONS, defaults, effort, options, reasons
from spectre_adapters._openai.schema import STRICT
from spectre_adapters._schema import without_top_choice
from spectre_adapters._traits import NO_PREFILL, Traits, traits_of
from spectre_adapters.http import call_id, hosted_block
from spectre_adapters.openai_responses._settings import Settings
from spectre_adapters.openai_responses._traces import BREAK, COMMENTARY, VERBATIM

FIELDS = ALL_FIELDS - {"stop", "seed", "top_k"}
FIELDS |= {"cache_prefix", "cache_history", "max_tool_calls", "prefill", *OPTIONS}
FIELDS |= {"Image.detail", "Text.phase", "Tool.strict", *HOSTED_FIELDS}
# The last three add input that the provider holds, and that no budget has seen.
OWN_RESERVED = frozenset(
    {"instructions", "background", "conversation", "previous_response_id", "prompt"}
)
_CALL_ID = ".{1,64}"


def compile_request(
    request: Request, settings: Settings, model: Model | None, *, background: bool
) -> Descriptor:
    traits = traits_of(request.model, model, settings.vendor)
    history, cache = _History(), caching(request, settings, model, traits)
    for position, message in enumerate(request.messages):
        history.add(message, f"messages[{position}]")
    decisions = [*history.decisions, *cache.decisions]
    texts, schema = [request.system] if request.system else [], request.output_schema
    if schema is not None and request.tools and not traits.schema_with_tools:
        decisions.append(NOT_ENFORCED_WITH_TOOLS)
        texts.append(schema_rule(schema, after_tools=True))
        schema = None
    # OpenRouter takes `cache_control` only for a whole request.
    mark = {} if "cache_control" in cache.mark else cache.mark
    # `instructions` is a string with no place for a mark, and some models never cache it.
    if texts and (mark or traits.instructions_uncached):
        blocks = [block | {"type": "input_text"} for block in marked(texts, mark)]
        history.items.insert(0, _message(Role.SYSTEM, blocks))
        texts = []
    level = effort(request, traits, decisions)
    reasoning = given({"effort": level, "summary": settings.reasoning_summary})
    hosted, uses = hosted_tools(request, traits, decisions, in_responses=True)
    encrypted = settings.encrypted_reasoning
    if encrypted is None:
        # Asking for encrypted reasoning from a model that does not reason is an error.
        encrypted = bool(reasoning) or any("encrypted_content" in item for item in history.items)
        # A hosted tool's item is taken back only with the reasoning that led to it.
        encrypted = encrypted or bool(hosted and reasons(request, traits))
    if request.prefill:
        decisions.append(NO_PREFILL)
    shared = options(request, traits, decisions)
    text = {
        "format": _text_format(schema, settings, decisions),
        "verbosity": shared.pop("verbosity", None),
    }
    tools = [_tool(tool, n, traits, decisions) for n, tool in enumerate(request.tools)]
    body = {
        "model": request.model,
        "instructions": "\n\n".join(texts) or None,
        "input": history.items,
        "stream": True,
        "store": None if settings.store == "omit" else bool(settings.store or background),
        "background": background or None,
        "include": ["reasoning.encrypted_content"] if encrypted else None,
        "max_output_tokens": request.max_output_tokens,
        "tools": tools + hosted or None,
        "tool_choice": _tool_choice(request.tool_choice),
        "text": given(text) or None,
        "max_tool_calls": max_tool_calls(request, traits),
        "reasoning": reasoning or None,
        **shared,
        **cache.fields,
    }
    return Descriptor(
        body=given(body),
        path="/responses",
        decisions=tuple(decisions),
        defaults=defaults(traits) | (MARK if marks_history(request, traits) else {}),
        most_uses=uses,
    )


def _tool(tool: Tool, position: int, traits: Traits, decisions: list[Decision]) -> Json:
    if not traits.top_choice:
        tool = without_top_choice(tool, position, decisions)
    strict = STRICT.tool(tool, position, decisions)
    return given(
        {
            "type": "function",
            "name": tool.name,
            "description": tool.description or None,
            "parameters": strict or tool_parameters(tool),
            # `strict` defaults to true here, which would make every optional parameter required.
            "strict": strict is not None,
        }
    )


def _tool_choice(choice: str | None) -> str | Json | None:
    if choice in (None, "auto", "none", "required"):
        return choice
    return {"type": "function", "name": choice}


def _text_format(schema: Json | None, settings: Settings, decisions: list[Decision]) -> Json | None:
    if schema is None:
        return None
    strict = STRICT.output(schema, decisions) if settings.structured_output == "strict" else None
    sent_schema = {"schema": strict or schema, "strict": strict is not None}
    return {"type": "json_schema", "name": "output", **sent_schema}


class _History:
    """Messages as input items, and what could not be put in them."""

    def __init__(self) -> None:
        self.items: list[Json] = []
        self.decisions: list[Decision] = []

    def add(self, message: Message, place: str) -> None:
        if message.role is Role.ASSISTANT:
            self._add_assistant(message.content, place)
        elif message.role is Role.TOOL:
            for where, part in placed(message.content, place):
                assert isinstance(part, ToolResult)
                self._add_result(part, where)
        else:
            self.items.append(_message(message.role, self._content(message.content, place)))

    def _add_result(self, result: ToolResult, place: str) -> None:
        output = self._content(result.content, place)
        # The wire has no flag for a failure, so the model is told in words.
        if result.is_error and isinstance(output, str):
            output = f"Error: {output}"
        elif result.is_error:
            output = [{"type": "input_text", "text": "Error:"}, *output]
        id = call_id(result.call_id, _CALL_ID)
        self.items.append({"type": "function_call_output", "call_id": id, "output": output})

    def _add_assistant(self, parts: tuple[Part, ...], place: str) -> None:
        items: list[Json] = []
        phase: str | None = None  # of a text that has none of its own
        said = [n for n, part in enumerate(parts) if _is_said(part)]
        for position, (where, part) in enumerate(placed(parts, place)):
            match part:
                case Reasoning() if part.id == HOSTED:
                    items += self._hosted(part, where)
                case Reasoning() if part.signature == COMMENTARY and part.text:
                    items.append(_message(Role.ASSISTANT, part.text) | {"phase": "commentary"})
                case Reasoning() if part.signature == COMMENTARY:
                    phase = "commentary"
                case Reasoning() if not (part.encrypted or part.signature == VERBATIM):
                    self._drop(where, "it is only a summary (see the wire's encrypted_reasoning)")
                case Reasoning() if not said or position > said[-1]:
                    self._drop(where, "the provider refuses reasoning that no output follows")
                case Reasoning():
                    items.append(_reasoning(part))
                case ToolCall():
                    items.append(_call(part))
                    if part.signature:
                        self._drop(f"{where}.signature", "Responses takes no signatures back")
                case Text(phase=str()) if part.text:
                    text = part.text.removesuffix(BREAK)
                    items.append(_message(Role.ASSISTANT, text) | {"phase": part.phase})
                case Text() if items and "role" in items[-1] and items[-1].get("phase") == phase:
                    items[-1]["content"] = joined((items[-1]["content"], part.text))
                case Text() if part.text:
                    items.append(given(_message(Role.ASSISTANT, part.text) | {"phase": phase}))
        self.items += items or [_message(Role.ASSISTANT, "")]

    def _hosted(self, trace: Reasoning, place: str) -> list[Json]:
        item = hosted_block(trace)
        if isinstance(item.get("type"), str) and "role" not in item:
            return [item]
        reason = "the trace does not hold a hosted tool's item"
        self.decisions.append(Decision(place, Disposition.REJECTED, reason))
        return []

    def _content(self, parts: tuple[Part, ...], place: str) -> str | list[Json]:
        self.decisions += dropped_phases(parts, place)
        texts = [part.text for part in parts if isinstance(part, Text)]
        if len(texts) == len(parts):
            return "".join(texts)
        return [
            block for where, part in placed(parts, place) if (block := self._block(part, where))
        ]

    def _block(self, part: Part, place: str) -> Json | None:
        match part:
            case Text():
                return {"type": "input_text", "text": part.text}
            case Image():
                url = part.url or part.data_url
                return {"type": "input_image", "image_url": url, "detail": part.detail or "auto"}
            case File(media_type=str(kind)) if kind.startswith("video/"):
                reason = "Responses takes no video"
            case File(media_type=str(kind), data=None) if kind.startswith("audio/"):
                reason = "Responses cannot fetch audio from a URL: pass its bytes as data="
            case File(media_type=str(kind)) if kind.startswith("audio/"):
                if part.name:
                    self._drop(f"{place}.name", "Responses takes no name with audio")
                return {"type": "input_audio", "audio_url": part.data_url}
            case File(data=None):
                if part.name:
                    self._drop(f"{place}.name", "Responses takes no name with a file's URL")
                return {"type": "input_file", "file_url": part.url}
            case File():
                name = file_name(part)
                return {"type": "input_file", "filename": name, "file_data": part.data_url}
            case _:
                reason = f"Responses cannot carry a {type(part).__name__} here: remove it"
        self.decisions.append(Decision(place, Disposition.REJECTED, reason))
        return None

    def _drop(self, place: str, reason: str) -> None:
        self.decisions.append(Decision(place, Disposition.DROPPED, reason))


def _is_said(part: Part) -> bool:
    if isinstance(part, Text):
        return bool(part.text)
    return isinstance(part, ToolCall) or (isinstance(part, Reasoning) and part.id == HOSTED)


def _message(role: Role, content: str | list[Json]) -> Json:
    return {"type": "message", "role": role.value, "content": content}


def _reasoning(trace: Reasoning) -> Json:
    item: Json = {"type": "reasoning", "id": trace.id, "summary": []}
    if trace.signature == VERBATIM:
        item["content"] = [{"type": "reasoning_text", "text": trace.text}]
    elif trace.text:
        item["summary"] = [{"type": "summary_text", "text": trace.text}]
    return given(item | {"encrypted_content": trace.encrypted})


def _call(call: ToolCall) -> Json:
    id, arguments = call_id(call.id, _CALL_ID), call_arguments(call)
    return {"type": "function_call", "call_id": id, "name": call.name, "arguments": arguments}
