"""A request as a Messages body."""

from spectre import Decision, Disposition, Model, Tool
from spectre.adapter import Descriptor, Request
from spectre_adapters._lowering import (
    NOT_ENFORCED,
    Json,
    cached_prefix,
    given,
    marked,
    schema_rule,
)
from spectre_adapters._marks import MARK, with_marks
from spectre_adapters._schema import SchemaSubset, without_top_choice
from spectre_adapters._traits import traits_of
from spectre_adapters.anthropic._history import History
from spectre_adapters.anthropic._hosted import hosted_tools
from spectre_adapters.anthropic._rules import ClaudeRules
from spectre_adapters.anthropic._schema import ENFORCED
from spectre_adapters.anthropic._settings import Settings
from spectre_adapters.http import tool_schema

RESERVED = frozenset(
    {"model", "messages", "system", "stream", "max_tokens", "tools", "tool_choice", "metadata"}
    | {"temperature", "top_p", "top_k", "stop_sequences", "thinking.type", "thinking.budget_tokens"}
    | {"output_config.effort", "output_config.format", "service_tier", "speed"}
)
_UNMARKED = Decision(
    "cache_history",
    Disposition.DROPPED,
    "this model is not known to take a cache mark, unless it declares explicit_cache",
)


def compile_request(request: Request, settings: Settings, model: Model | None) -> Descriptor:
    traits = traits_of(request.model, model)
    history = History(request, traits, system_turns=settings.system_turns)
    system, decisions = history.system, history.decisions
    decisions += [
        Decision(field, Disposition.REJECTED, "this server does not honour it")
        for field in settings.unsupported
        if getattr(request, field) not in (None, ())
    ]
    rules, output_format = ClaudeRules(request.model, model), None
    declared = settings.structured_output
    enforces = rules.enforces_schemas if declared is None else declared == "json_schema"
    subset = ENFORCED if enforces else None
    if (schema := request.output_schema) is not None:
        # Another server may hold the whole reply to the schema, so that no tool can be called.
        blocks_tools = request.tools and declared is None and not traits.is_claude
        output_format = _format(schema, None if blocks_tools else subset, settings, decisions)
        if output_format is None:
            system.append(schema_rule(schema, after_tools=bool(request.tools)))
    options = rules.options(request, decisions, settings.default_max_tokens)
    output_config = options.get("output_config", {}) | given({"format": output_format})
    tools = [_tool(tool, n, subset, decisions) for n, tool in enumerate(request.tools)]
    hosted, uses = hosted_tools(request, traits, decisions)
    tools += hosted
    user = request.safety_identifier
    messages = history.messages(rules.binding({"system": "\n\n".join(system), "tools": tools}))
    # Other vendors' servers may refuse a cache mark, so they get one only if the caller asks.
    takes_marks = traits.is_claude or (model is not None and model.explicit_cache)
    if request.cache_prefix or (request.cache_history and takes_marks):
        messages = with_marks(messages)
    elif request.cache_history:
        decisions.append(_UNMARKED)
    body = {
        "model": request.model,
        "max_tokens": options["max_tokens"],
        "stream": True,
        "system": marked(system, MARK) if cached_prefix(request) else "\n\n".join(system) or None,
        "messages": messages,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "top_k": request.top_k,
        "stop_sequences": list(request.stop) or None,
        "tools": tools or None,
        "tool_choice": options.get("tool_choice"),
        "thinking": options.get("thinking"),
        "output_config": output_config or None,
        "service_tier": request.service_tier,
        "metadata": user and {"user_id": user},
    }
    return Descriptor(
        body=given(body),
        path="/v1/messages",
        decisions=tuple(decisions),
        default_cap=None if request.max_output_tokens else options["max_tokens"],
        most_uses=uses,
    )


def _tool(
    tool: Tool, position: int, subset: SchemaSubset | None, decisions: list[Decision]
) -> Json:
    tool = without_top_choice(tool, position, decisions)
    strict = subset.tool(tool, position, decisions) if subset else None
    if tool.strict and not subset:
        reason = "this provider does not take it"
        decisions.append(Decision(f"tools[{position}].strict", Disposition.DROPPED, reason))
    return given(
        {
            "name": tool.name,
            "description": tool.description or None,
            "input_schema": strict or tool_schema(tool),
            "strict": True if strict else None,
        }
    )


def _format(
    schema: Json, subset: SchemaSubset | None, settings: Settings, decisions: list[Decision]
) -> Json | None:
    if subset:
        enforced = subset.output(schema, decisions)
        return enforced and {"type": "json_schema", "schema": enforced}
    if settings.structured_output is None:
        decisions.append(NOT_ENFORCED)
    return None
