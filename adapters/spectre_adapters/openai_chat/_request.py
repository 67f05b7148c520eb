"""A request as a Chat Completions body."""

from spectre import Decision, Disposition, Model, Tool
from spectre.adapter import Descriptor, Request
from spectre_adapters._lowering import (
    NOT_ENFORCED,
    NOT_ENFORCED_WITH_TOOLS,
    Json,
    given,
    marked,
    schema_rule,
    tool_parameters,
)
from spectre_adapters._marks import with_marks
from spectre_adapters._openai.caching import caching, marks_history
from spectre_adapters._openai.hosted import hosted_tools
from spectre_adapters._openai.options import defaults, effort, options
from spectre_adapters._openai.schema import STRICT
from spectre_adapters._schema import without_top_choice
from spectre_adapters._traits import Traits
from spectre_adapters.openai_chat._history import History
from spectre_adapters.openai_chat._settings import Settings
from spectre_adapters.openai_chat._upstream import routing

_JSON_MODE = {"type": "json_object"}


def compile_request(
    request: Request, settings: Settings, model: Model | None, traits: Traits
) -> Descriptor:
    history, cache = History(request, settings, traits), caching(request, settings, model, traits)
    decisions = [*history.decisions, *cache.decisions]
    if request.top_k is not None and not settings.top_k:
        reason = 'top_k is an extension: omit it, or set wire={"top_k": True} if this server has it'
        decisions.append(Decision("top_k", Disposition.REJECTED, reason))
    texts, response_format = [request.system] if request.system else [], None
    if (schema := request.output_schema) is not None:
        if request.tools and not traits.schema_with_tools:
            decisions.append(NOT_ENFORCED_WITH_TOOLS)
        else:
            response_format = _response_format(schema, settings, traits, decisions)
        if response_format in (None, _JSON_MODE):
            # Some chat templates refuse a second system message.
            if not texts and history.messages and history.messages[0]["role"] == "system":
                texts.append(history.messages.pop(0)["content"])
            texts.append(schema_rule(schema, after_tools=bool(request.tools)))
    system = marked(texts, cache.mark) if cache.mark else "\n\n".join(texts)
    # OpenRouter also takes one mark for the whole request, but then routes only to Anthropic.
    turns = with_marks(history.messages) if marks_history(request, traits) else history.messages
    tools = _tools(request, traits, decisions)
    hosted, uses = hosted_tools(request, traits, decisions, in_responses=False)
    if hosted:
        tools["tools"] = [*(tools["tools"] or ()), *hosted]
    body = {
        "model": request.model,
        "messages": ([{"role": "system", "content": system}] if system else []) + turns,
        "stream": True,
        "stream_options": {"include_usage": True} if settings.stream_usage else None,
        settings.max_tokens_field: request.max_output_tokens,
        "top_k": request.top_k if settings.top_k else None,
        settings.seed_field: request.seed,
        "stop": list(request.stop) or None,
        **tools,
        "response_format": response_format,
        **_reasoning(effort(request, traits, decisions), traits),
        "store": None if settings.store == "omit" else settings.store,
        "provider": routing(settings),
        **options(request, traits, decisions),
        **cache.fields,
    }
    return Descriptor(
        body=given(body),
        path="/chat/completions",
        decisions=tuple(decisions),
        defaults=defaults(traits),
        most_uses=uses,
    )


def _tools(request: Request, traits: Traits, decisions: list[Decision]) -> Json:
    tools = {tool.name: _tool(tool, n, traits, decisions) for n, tool in enumerate(request.tools)}
    choice = request.tool_choice
    if choice is None or choice in ("auto", "none", "required"):
        return {"tools": list(tools.values()) or None, "tool_choice": choice}
    if not traits.named_tool_choice:
        reason = "this server cannot be told which tool to call, so it gets only the chosen one"
        decisions += [
            Decision(f"tools[{n}]", Disposition.DROPPED, reason)
            for n, tool in enumerate(request.tools)
            if tool.name != choice
        ]
        return {"tools": [tools[choice]], "tool_choice": "required"}
    named = {"type": "function", "function": {"name": choice}}
    return {"tools": list(tools.values()), "tool_choice": named}


def _tool(tool: Tool, position: int, traits: Traits, decisions: list[Decision]) -> Json:
    if not traits.top_choice:
        tool = without_top_choice(tool, position, decisions)
    strict = STRICT.tool(tool, position, decisions)
    function = {
        "name": tool.name,
        "parameters": strict or tool_parameters(tool),
        "description": tool.description or None,
        "strict": True if strict else None,
    }
    return {"type": "function", "function": given(function)}


def _response_format(
    schema: Json, settings: Settings, traits: Traits, decisions: list[Decision]
) -> Json:
    if settings.structured_output is None and not traits.json_schema:
        decisions.append(NOT_ENFORCED)
        return dict(_JSON_MODE)
    if settings.structured_output == "json_object":
        return dict(_JSON_MODE)
    strict = STRICT.output(schema, decisions) if settings.structured_output == "strict" else None
    enforced = {"schema": strict, "strict": True} if strict else {"schema": schema}
    return {"type": "json_schema", "json_schema": {"name": "output", **enforced}}


def _reasoning(level: str | None, traits: Traits) -> Json:
    if level == "none" and traits.thinking_off:
        return {"thinking": {"type": traits.thinking_off}}
    return {"reasoning_effort": level}
