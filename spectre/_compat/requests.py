"""The body of an SDK request, read as a call's arguments. None is silently ignored."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

import attrs
import msgspec

from spectre import Binding, Budget, Limits, Message, SpectreError, ToolCall
from spectre._compat.replies import SIGNED_TURN, Json
from spectre._request import chat
from spectre._request.options import RunOptions, binding_of
from spectre._values.limits import overlay
from spectre._values.request import BrokenCalls

Options: TypeAlias = dict[str, Any]

_OPTIONS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "seed", "stop", "metadata")},
    **{name: name for name in ("reasoning_effort", "verbosity", "service_tier")},
    "parallel_tool_calls": "parallel_tool_calls",
    # The second name of each pair is the API's newer one, and wins if both are given.
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_output_tokens"),
    **dict.fromkeys(("user", "safety_identifier"), "safety_identifier"),
}
# Frameworks send these values, each of which asks for nothing.
_NEUTRAL: Json = {
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "modalities": ["text"],
    "store": False,
}
_TOOL_MODES = ("auto", "none", "required")
_CURES = {
    "n": "a Run has one answer, so make a call for each",
    "functions": "use tools",
    "function_call": "use tool_choice",
    "tool_choice": 'use "auto", "none", "required" or one function',
    "response_format": 'use "text", "json_object", or "json_schema" with its schema',
    "encoding_format": 'use "float" or "base64"',
    "input": "send text, and not token ids, which are one model's own",
    **dict.fromkeys(
        ("frequency_penalty", "presence_penalty", "logit_bias", "prompt_cache_key"),
        "remove it, or have it written into the provider's request with json_set= on the client",
    ),
}


def unsupported(parameter: str, cure: str | None = None) -> SpectreError:
    name, cure = parameter[:64], cure or _CURES.get(parameter, "remove it")
    return SpectreError(
        "invalid_request", f'"{name}" is not supported as given: {cure}', field=name
    )


@attrs.frozen
class Completion:
    prompt: Any
    options: Options
    stream: bool
    include_usage: bool


@attrs.frozen
class Embedding:
    texts: Any
    options: Options
    base64: bool


def fields_of(body: bytes) -> Json:
    """A null is the same as a parameter that was left out."""
    try:
        return {name: value for name, value in _decoded(body).items() if value is not None}
    except (ValueError, AttributeError, RecursionError):
        raise SpectreError("invalid_request", "the request's body is not a JSON object") from None


def _decoded(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except msgspec.DecodeError:
        # Python's slower decoder also reads NaN and lone surrogates, so that the call's own checks
        # can name the field that has one.
        return json.loads(body)


def completion(fields: Json, defaults: Options, timeout: float | None) -> Completion:
    """Takes what it reads out of `fields`."""
    options: Options = {"include_reasoning": True} | _with_model(fields, defaults)
    options |= {option: fields.pop(name) for name, option in _OPTIONS.items() if name in fields}
    if declared := chat.tools(fields.pop("tools", ())):
        theirs = (attrs.evolve(tool, _broken_calls=BrokenCalls.HAND_OVER) for tool in declared)
        options["tools"] = [*options.get("tools", ()), *theirs]
    if "tool_choice" in fields:
        choice = _tool_choice(fields.pop("tool_choice"))
        if options.get("tools") or choice not in ("auto", "none"):
            options["tool_choice"] = choice
    if "response_format" in fields:
        options["output_schema"] = _schema(fields.pop("response_format"))
    prompt, stream = fields.pop("messages", []), fields.pop("stream", False)
    if not isinstance(stream, bool):
        raise unsupported("stream")
    include_usage = _include_usage(fields.pop("stream_options", {}))
    _refuse({name: value for name, value in fields.items() if value != _NEUTRAL.get(name)})
    if isinstance(prompt, list):
        prompt = [_with_signatures(turn) for turn in prompt]
    return Completion(prompt, _within(timeout, options, stream), stream, include_usage)


def embedding(fields: Json, defaults: Options, timeout: float | None) -> Embedding:
    """Takes what it reads out of `fields`."""
    shared = {name: defaults[name] for name in defaults.keys() & RunOptions.__annotations__}
    options = _with_model(fields, shared) | {"dimensions": fields.pop("dimensions", None)}
    texts, encoding = fields.pop("input", None), fields.pop("encoding_format", "float")
    if encoding not in ("float", "base64"):
        raise unsupported("encoding_format")
    if isinstance(texts, list) and texts and isinstance(texts[0], int | list):
        raise unsupported("input")
    _refuse(fields)
    return Embedding(texts, _within(timeout, options, stream=False), encoding == "base64")


def _refuse(left: Mapping[str, Any]) -> None:
    if left:
        raise unsupported(min(left))


def _refuse_within(parameter: str, left: Mapping[Any, Any]) -> None:
    _refuse({f"{parameter}.{name}": value for name, value in left.items() if value})


def _with_model(fields: Json, defaults: Options) -> Options:
    """The SDK demands a model even where the client has one, or has a route that chooses it."""
    asked = fields.pop("model", "")
    if "route" in defaults:
        return dict(defaults)
    if "model" not in defaults:
        return defaults | {"model": asked}
    own = str(binding_of(defaults).model)
    provider, _, name = own.partition("/")
    if asked in (own, name) or "/" not in str(asked):
        return dict(defaults)
    # A server's own name for a model, such as "openai/gpt-oss-120b", may look like another
    # provider's. And a Binding's key is for its one model.
    if isinstance(defaults["model"], Binding) or not str(asked).startswith(f"{provider}/"):
        cure = f'this client is for "{own}", so make another for that model, or one with no model='
        raise unsupported("model", cure)
    return defaults | {"model": asked}


def _tool_choice(choice: object) -> str:
    match choice:
        case str() if choice in _TOOL_MODES:
            return choice
        case {"type": "function", "function": {"name": str(name)}} if name not in _TOOL_MODES:
            return name
    raise unsupported("tool_choice")


def _schema(form: object) -> Json | None:
    match form:
        case {"type": "text" | "json_object" as kind, **beside}:
            _refuse_within("response_format", beside)
            return None if kind == "text" else {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema), **rest}, **beside}:
            _refuse_within("response_format", beside)
            # The name is only a label, and every reply is held to its schema, `strict` or not.
            unread = rest.keys() - {"name", "strict", "description"}
            _refuse({f"response_format.json_schema.{key}": rest[key] for key in unread})
            said = filter(None, (rest.get("description"), schema.get("description")))
            description = "\n\n".join(dict.fromkeys(map(str, said)))
            return schema | {"description": description} if description else schema
    raise unsupported("response_format")


def _include_usage(options: object) -> bool:
    if not isinstance(options, dict):
        raise unsupported("stream_options")
    wanted = options.pop("include_usage", False)
    _refuse_within("stream_options", options)
    return bool(wanted)


def _with_signatures(turn: Any) -> Any:
    """If an earlier answer is sent back unedited, use its saved form, which has the signatures."""
    if not (isinstance(turn, dict) and (saved := turn.pop(SIGNED_TURN, None))):
        return turn
    try:
        signed, sent = chat.messages([json.loads(saved), turn])
    except (SpectreError, TypeError, ValueError):
        return turn  # If the turn itself is invalid, the call will report that.
    return signed if _said(signed) == _said(sent) else turn


def _said(turn: Message) -> object:
    calls = [part for part in turn.content if isinstance(part, ToolCall)]
    text = turn.text.strip()  # A signed turn leaves out a text that is only white space.
    return turn.role, turn.name, text, [(one.id, one.name, one.arguments) for one in calls]


def _within(timeout: float | None, options: Options, stream: bool) -> Options:
    """The SDK's timeout limits the wait for the next bytes: without a stream, the whole call."""
    if timeout is None:
        return options
    if not stream:
        budget = options.get("budget", Budget())
        duration = min(timeout, budget.duration or timeout)
        return options | {"budget": attrs.evolve(budget, duration=duration)}
    # A call's Limits override only the fields that they name, and a copy names the same ones.
    limits = options.get("limits", Limits())
    waits: Json = dict.fromkeys(("queue_timeout", "open_timeout", "stall_timeout"), timeout)
    most = overlay(Limits(**waits), limits)
    waits = {name: min(timeout, getattr(most, name)) for name in waits}
    return options | {"limits": attrs.evolve(limits, **waits)}
