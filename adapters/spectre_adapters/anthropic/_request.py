"""A request as a Messages body."""

from spectre import Decision, Disposition, Model, Tool
from spectre.adapter import Descriptor, Request
from spectre_adapters._lowering import (
    ALWAYS_REASONS,
    NO_PREFIX,
    NOT_ENFORCED,
    Json,
    cached_prefix,
    given,
    level_budget,
    marked,
    schema_rule,
    token_budget,
)
from spectre_adapters._traits import NO_PREFILL, Traits, traits_of
from spectre_adapters.anthropic._history import History
from spectre_adapters.anthropic._schema import ENFORCED
from spectre_adapters.anthropic._settings import Settings
from spectre_adapters.anthropic._traces import Prefix
from spectre_adapters.http import SchemaSubset, tool_schema

RESERVED = frozenset(
    {"model", "messages", "system", "stream", "max_tokens", "tools", "tool_choice", "metadata"}
    | {"temperature", "top_p", "top_k", "stop_sequences", "thinking.type", "thinking.budget_tokens"}
    | {"output_config.effort", "output_config.format", "service_tier", "speed"}
)

_DEFAULT_MAX_TOKENS = 16_384
_ROOM_TO_ANSWER = 4096
_LEAST_BUDGET = 1024
_TOOL_MODES = {"auto": "auto", "none": "none", "required": "any"}
_ONE_AT_A_TIME = "disable_parallel_tool_use"


def compile_request(request: Request, settings: Settings, model: Model | None) -> Descriptor:
    history = History(request, system_turns=settings.system_turns)
    system, decisions = history.system, history.decisions
    decisions += [
        Decision(field, Disposition.REJECTED, "this server does not honour it")
        for field in settings.unsupported
        if getattr(request, field) not in (None, ())
    ]
    traits, output_format = traits_of(request.model, model), None
    if (schema := request.output_schema) is not None:
        output_format = _format(schema, settings, traits, decisions)
        if output_format is None:
            system.append(schema_rule(schema))
    cap = request.max_output_tokens or _default_cap(settings, model)
    thinking, effort = _thinking(request.reasoning_effort, cap, traits, decisions)
    if request.prefill and traits.prefill is None:
        decisions.append(NO_PREFILL)
    elif request.prefill and thinking and thinking["type"] != "disabled":
        reason = "the API takes no prefill while thinking is on"
        decisions.append(Decision("prefill", Disposition.REJECTED, reason))
    budget = (thinking or {}).get("budget_tokens", 0)
    subset = ENFORCED if _enforces_schemas(settings, traits) else None
    tools = [_tool(tool, n, subset, decisions) for n, tool in enumerate(request.tools)]
    user = request.safety_identifier
    body = {
        "model": request.model,
        "max_tokens": cap or max(_DEFAULT_MAX_TOKENS, budget + _ROOM_TO_ANSWER),
        "stream": True,
        "system": _system(request, system, decisions),
        "messages": history.messages(
            Prefix("\n\n".join(system), tools) if traits.binds_traces else None
        ),
        # Older Claudes and compatible servers sample as told. Newer Claudes refuse these three.
        "temperature": request.temperature,
        "top_p": request.top_p,
        "top_k": request.top_k,
        "stop_sequences": list(request.stop) or None,
        "tools": tools or None,
        "tool_choice": _tool_choice(request),
        "thinking": thinking,
        "output_config": given({"effort": effort, "format": output_format}) or None,
        "service_tier": request.service_tier,
        "metadata": user and {"user_id": user},
    }
    return Descriptor(body=given(body), path="/v1/messages", decisions=tuple(decisions))


def _default_cap(settings: Settings, model: Model | None) -> int | None:
    caps = settings.default_max_tokens, model.max_output_tokens if model else None
    return min(filter(None, caps), default=None)


def _system(
    request: Request, texts: list[str], decisions: list[Decision]
) -> str | list[Json] | None:
    if cached_prefix(request):
        return marked(texts, {"cache_control": {"type": "ephemeral"}})
    if request.cache_prefix:
        decisions.append(NO_PREFIX)
    return "\n\n".join(texts) or None


def _enforces_schemas(settings: Settings, traits: Traits) -> bool:
    declared = settings.structured_output
    return traits.json_schema if declared is None else declared == "json_schema"


def _tool(
    tool: Tool, position: int, subset: SchemaSubset | None, decisions: list[Decision]
) -> Json:
    strict = subset.tool(tool, position, decisions) if subset else None
    return given(
        {
            "name": tool.name,
            "description": tool.description or None,
            "input_schema": strict or tool_schema(tool),
            "strict": True if strict else None,
        }
    )


def _tool_choice(request: Request) -> Json | None:
    choice = request.tool_choice
    if request.parallel_tool_calls is None or not request.tools or choice == "none":
        parallel = {}
    else:
        choice, parallel = choice or "auto", {_ONE_AT_A_TIME: not request.parallel_tool_calls}
    if choice is None:
        return None
    if choice in _TOOL_MODES:
        return {"type": _TOOL_MODES[choice], **parallel}
    return {"type": "tool", "name": choice, **parallel}


def _format(
    schema: Json, settings: Settings, traits: Traits, decisions: list[Decision]
) -> Json | None:
    if _enforces_schemas(settings, traits):
        enforced = ENFORCED.output(schema, decisions)
        return enforced and {"type": "json_schema", "schema": enforced}
    if settings.structured_output is None:
        decisions.append(NOT_ENFORCED)
    return None


def _thinking(
    effort: str | None, cap: int | None, traits: Traits, decisions: list[Decision]
) -> tuple[Json | None, str | None]:
    """The values of `thinking` and `output_config.effort`."""
    if effort is None:
        return None, None
    budget = token_budget(effort)
    if effort == "none" or budget == 0:
        if traits.always_reasons:
            decisions.append(ALWAYS_REASONS)
        return {"type": traits.thinking_off or "disabled"}, None
    if budget is None and traits.only_budgets:
        budget = level_budget(effort, cap)
    if budget is None:
        # Some models show none of their reasoning unless asked.
        return {"type": "adaptive", "display": "summarized"}, effort
    if budget < _LEAST_BUDGET or (cap is not None and budget >= cap):
        below = f" and below the cap of {cap}" if cap else ""
        reason = f"a budget must be at least {_LEAST_BUDGET}{below}"
        decisions.append(Decision("reasoning_effort", Disposition.REJECTED, reason))
    return {"type": "enabled", "budget_tokens": budget}, None
