"""A request as a Messages body."""

from spectre import Decision, Disposition, Model, Tool
from spectre.adapter import Descriptor, Request
from spectre_adapters.anthropic._history import History
from spectre_adapters.anthropic._schema import enforceable
from spectre_adapters.anthropic._settings import Settings
from spectre_adapters.http._lowering import (
    NO_PREFIX,
    Json,
    cached_prefix,
    given,
    marked,
    schema_rule,
    token_budget,
)

RESERVED = frozenset(
    {"model", "messages", "system", "stream", "max_tokens", "tools", "tool_choice", "metadata"}
    | {"temperature", "top_p", "top_k", "stop_sequences", "thinking.type", "thinking.budget_tokens"}
    | {"output_config.effort", "output_config.format", "service_tier", "speed"}
)

_DEFAULT_MAX_TOKENS = 16_384
_LEAST_BUDGET = 1024
_TOOL_MODES = {"auto": "auto", "none": "none", "required": "any"}


def compile_request(request: Request, settings: Settings, model: Model | None) -> Descriptor:
    history = History(request, system_turns=settings.system_turns)
    system, decisions = history.system, history.decisions
    decisions += [
        Decision(field, Disposition.REJECTED, "this server does not honour it")
        for field in settings.unsupported
        if getattr(request, field) not in (None, ())
    ]
    output_format = None
    if (schema := request.output_schema) is not None:
        if settings.structured_output == "json_schema":
            output_format = _format(schema, decisions)
        if output_format is None:
            system.append(schema_rule(schema))
    max_tokens = request.max_output_tokens or _default_cap(settings, model)
    thinking, effort = _thinking(request.reasoning_effort, max_tokens, decisions)
    body = {
        "model": request.model,
        "max_tokens": max_tokens,
        "stream": True,
        "system": _system(request, system, decisions),
        "messages": history.messages(),
        # Older Claudes and compatible servers sample as told. Newer Claudes refuse these three.
        "temperature": request.temperature,
        "top_p": request.top_p,
        "top_k": request.top_k,
        "stop_sequences": list(request.stop) or None,
        "tools": [_tool(tool) for tool in request.tools] or None,
        "tool_choice": _tool_choice(request.tool_choice),
        "thinking": thinking,
        "output_config": given({"effort": effort, "format": output_format}) or None,
    }
    return Descriptor(body=given(body), path="/v1/messages", decisions=tuple(decisions))


def _default_cap(settings: Settings, model: Model | None) -> int:
    caps = settings.default_max_tokens, model.max_output_tokens if model else None
    return min(filter(None, caps), default=_DEFAULT_MAX_TOKENS)


def _system(
    request: Request, texts: list[str], decisions: list[Decision]
) -> str | list[Json] | None:
    if cached_prefix(request):
        return marked(texts, {"cache_control": {"type": "ephemeral"}})
    if request.cache_prefix:
        decisions.append(NO_PREFIX)
    return "\n\n".join(texts) or None


def _tool(tool: Tool) -> Json:
    schema = {"type": "object"} | tool.parameters
    return given(
        {"name": tool.name, "description": tool.description or None, "input_schema": schema}
    )


def _tool_choice(choice: str | None) -> Json | None:
    if choice is None:
        return None
    if choice in _TOOL_MODES:
        return {"type": _TOOL_MODES[choice]}
    return {"type": "tool", "name": choice}


def _format(schema: Json, decisions: list[Decision]) -> Json | None:
    enforced, described = enforceable(schema)
    if enforced is None or described:
        what = "this schema" if enforced is None else ", ".join(described)
        reason = f"the API cannot enforce {what}, so the model is told and the reply is checked"
        decisions.append(Decision("output_schema.enforcement", Disposition.DROPPED, reason))
    return None if enforced is None else {"type": "json_schema", "schema": enforced}


def _thinking(
    effort: str | None, max_tokens: int, decisions: list[Decision]
) -> tuple[Json | None, str | None]:
    """The values of `thinking` and `output_config.effort`."""
    if effort is None:
        return None, None
    budget = token_budget(effort)
    if effort == "none" or budget == 0:
        return {"type": "disabled"}, None
    if budget is None:
        # Some models show none of their reasoning unless asked.
        return {"type": "adaptive", "display": "summarized"}, effort
    if not _LEAST_BUDGET <= budget < max_tokens:
        reason = f"a budget must be at least {_LEAST_BUDGET} and below the cap of {max_tokens}"
        decisions.append(Decision("reasoning_effort", Disposition.REJECTED, reason))
    return {"type": "enabled", "budget_tokens": budget}, None
