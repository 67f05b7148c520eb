"""A request as a `GenerateContentRequest`."""

from urllib.parse import quote

from spectre import Tool
from spectre.adapter import Descriptor, Request
from spectre_adapters.gemini._history import History
from spectre_adapters.http._lowering import Json, given, token_budget

_TOOL_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}


def compile_request(request: Request) -> Descriptor:
    history = History(request)
    system = [{"text": text} for text in history.system]
    functions = [_function(tool) for tool in request.tools]
    config = {
        "maxOutputTokens": request.max_output_tokens,
        "temperature": request.temperature,
        "topP": request.top_p,
        "topK": request.top_k,
        "seed": request.seed,
        "stopSequences": list(request.stop) or None,
        "responseMimeType": None if request.output_schema is None else "application/json",
        "responseJsonSchema": request.output_schema,
        "thinkingConfig": _thinking(request.reasoning_effort),
    }
    body = {
        "systemInstruction": {"parts": system} if system else None,
        "contents": history.contents(),
        "tools": [{"functionDeclarations": functions}] if functions else None,
        "toolConfig": _tool_config(request.tool_choice),
        "generationConfig": given(config) or None,
    }
    path = f"/v1beta/{_resource(request.model)}:streamGenerateContent?alt=sse"
    return Descriptor(body=given(body), path=path, decisions=tuple(history.decisions))


def _resource(model: str) -> str:
    collection, slash, name = model.partition("/")
    if not slash or collection not in ("models", "tunedModels"):
        collection, name = "models", model
    return f"{collection}/{quote(name, safe='', errors='surrogatepass')}"


def _function(tool: Tool) -> Json:
    return given(
        {
            "name": tool.name,
            "description": tool.description or None,
            # `parameters` would take only a subset of OpenAPI.
            "parametersJsonSchema": {"type": "object"} | tool.parameters,
        }
    )


def _tool_config(choice: str | None) -> Json | None:
    if choice is None:
        return None
    if choice in _TOOL_MODES:
        return {"functionCallingConfig": {"mode": _TOOL_MODES[choice]}}
    return {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": [choice]}}


def _thinking(effort: str | None) -> Json | None:
    if effort is None:
        return None
    budget = token_budget(effort)
    if effort == "none" or budget == 0:
        return {"thinkingBudget": 0}
    amount: Json = {"thinkingBudget": budget} if budget else {"thinkingLevel": effort.upper()}
    return amount | {"includeThoughts": True}
