"""A request as a `GenerateContentRequest`."""

import itertools
import re
from urllib.parse import quote, unquote

from spectre import Decision, Disposition, Tool
from spectre.adapter import Descriptor, Request
from spectre_adapters._lowering import (
    ALWAYS_REASONS,
    NOT_ENFORCED_WITH_TOOLS,
    Json,
    always_parallel,
    given,
    level_budget,
    schema_rule,
    token_budget,
)
from spectre_adapters._traits import NO_PREFILL, Traits, level_for
from spectre_adapters.gemini._history import History, continued
from spectre_adapters.gemini._hosted import hosted_tools
from spectre_adapters.http import tool_schema

_OWNED = (
    {"model", "contents", "systemInstruction", "tools", "toolConfig", "cachedContent"}
    | {"serviceTier", "store"}
    | {
        f"generationConfig.{name}"
        for name in {"maxOutputTokens", "temperature", "topP", "topK", "seed", "stopSequences"}
        | {"responseMimeType", "responseJsonSchema", "responseSchema", "responseModalities"}
        | {"thinkingConfig.thinkingBudget", "thinkingConfig.thinkingLevel", "candidateCount"}
    }
)


def _spellings(path: str) -> set[str]:
    """The API takes each name in camel case or in snake case."""
    names = [{name, re.sub("([A-Z])", r"_\1", name).lower()} for name in path.split(".")]
    return set(map(".".join, itertools.product(*names)))


RESERVED = frozenset(spelling for path in _OWNED for spelling in _spellings(path))
_TOOL_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}


def compile_request(request: Request, traits: Traits, service: str) -> Descriptor:
    request, token = continued(request)
    history = History(request)
    decisions = [*history.decisions, *always_parallel(request)]
    if request.prefill and traits.prefill is None:
        decisions.append(NO_PREFILL)
    hosted, uses = hosted_tools(request, traits, decisions)
    # Beside functions, the model must be shown its hosted calls again, and that rules out AUTO.
    is_mixed = bool(hosted and request.tools)
    strict = is_mixed or any(tool.strict for tool in request.tools)
    tool_config = _tool_config(request.tool_choice, strict=strict)
    if is_mixed or history.has_hosted_calls:
        tool_config = (tool_config or {}) | {"includeServerSideToolInvocations": True}
    system, schema = [{"text": text} for text in history.system], request.output_schema
    if schema is not None and (request.tools or hosted) and not traits.gemini_schema_with_tools:
        system.append({"text": schema_rule(schema, after_tools=True)})
        decisions.append(NOT_ENFORCED_WITH_TOOLS)
        schema = None
    functions = [_function(tool) for tool in request.tools]
    config = {
        "maxOutputTokens": request.max_output_tokens,
        **_sampling(request, service in traits.ignores_sampling_at, decisions),
        "seed": request.seed,
        "stopSequences": list(request.stop) or None,
        "responseMimeType": None if schema is None else "application/json",
        "responseJsonSchema": schema,
        "thinkingConfig": _thinking(request, traits, decisions),
    }
    body = {
        "systemInstruction": {"parts": system} if system else None,
        "contents": history.contents(),
        "tools": [{"functionDeclarations": functions}, *hosted] if functions else hosted or None,
        "toolConfig": tool_config,
        "generationConfig": given(config) or None,
        "serviceTier": request.service_tier,
        "continuationToken": token,
    }
    path = method_path(request.model, "streamGenerateContent?alt=sse")
    return Descriptor(body=given(body), path=path, decisions=tuple(decisions), most_uses=uses)


def count_request(descriptor: Descriptor) -> tuple[str, Json]:
    """The path and body that count a whole request. `contents` alone would leave out the rest."""
    model = unquote(descriptor.path.removeprefix("/v1beta/").rpartition(":")[0])
    request = {"model": model, **descriptor.body}
    return method_path(model, "countTokens"), {"generateContentRequest": request}


def resource(model: str) -> str:
    return model if model.startswith(("models/", "tunedModels/")) else f"models/{model}"


def method_path(model: str, method: str) -> str:
    collection, _, name = resource(model).partition("/")
    return f"/v1beta/{collection}/{quote(name, safe='', errors='surrogatepass')}:{method}"


def _sampling(request: Request, is_ignored: bool, decisions: list[Decision]) -> Json:
    if not is_ignored:
        return {"temperature": request.temperature, "topP": request.top_p, "topK": request.top_k}
    decisions += [
        Decision(field, Disposition.DROPPED, "this model ignores it")
        for field in ("temperature", "top_p", "top_k")
        if getattr(request, field) is not None
    ]
    return {}


def _function(tool: Tool) -> Json:
    return given(
        {
            "name": tool.name,
            "description": tool.description or None,
            # `parameters` would take only a subset of OpenAPI.
            "parametersJsonSchema": tool_schema(tool),
        }
    )


def _tool_config(choice: str | None, *, strict: bool) -> Json | None:
    # The mode is for all tools at once. A call that is forced is always held to its schema.
    if strict and choice in (None, "auto"):
        return {"functionCallingConfig": {"mode": "VALIDATED"}}
    if choice is None:
        return None
    if choice in _TOOL_MODES:
        return {"functionCallingConfig": {"mode": _TOOL_MODES[choice]}}
    return {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": [choice]}}


def _thinking(request: Request, traits: Traits, decisions: list[Decision]) -> Json | None:
    if (effort := request.reasoning_effort) is None:
        return None
    budget = token_budget(effort)
    if effort == "none" or budget == 0:
        if traits.always_reasons:
            decisions.append(ALWAYS_REASONS)
        elif traits.least_budget:
            reason = f"this model refuses a budget of 0, so it gets {traits.least_budget} tokens"
            decisions.append(Decision("reasoning_effort.level", Disposition.DROPPED, reason))
        return {"thinkingBudget": traits.least_budget}
    if budget is None and traits.only_budgets:
        budget = level_budget(effort, request.max_output_tokens)
    if budget:
        return {"thinkingBudget": budget, "includeThoughts": True}
    return {"thinkingLevel": level_for(effort, traits, decisions).upper(), "includeThoughts": True}
