"""Where servers that speak this dialect differ."""

from typing import Any, Literal

import msgspec

from spectre_adapters.http._settings import HeaderName


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """A provider's `wire`. The defaults ask nothing that a compatible server may not know."""

    auth_header: HeaderName = "authorization"
    """Any other header, such as Azure's `api-key`, carries the key without `Bearer`."""
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    seed_field: Literal["seed", "random_seed"] = "seed"
    stream_usage: bool = True
    """Ask for usage. Turn this off only for a server that rejects `stream_options`."""
    cost_usage: bool = False
    """The server reports `usage.cost` in US dollars, as OpenRouter does."""
    top_k: bool = False
    """The server honours `top_k`. OpenAI refuses it, and some others ignore it."""
    structured_output: Literal["json_schema", "strict", "json_object"] = "json_schema"
    """`strict` has OpenAI enforce the schema. With `json_object` it is sent as an instruction."""
    reasoning_field: Literal["reasoning_content", "reasoning", None] = None
    """Where the server wants plain reasoning from earlier turns, if it does."""
    tool_signatures: bool = False
    """The server wants Gemini's thought signatures back with tool calls."""
    extra_body: dict[str, Any] = {}
    """Further fields for every request. Those that a request sets take precedence."""
