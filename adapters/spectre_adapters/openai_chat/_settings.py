"""Where servers that speak this dialect differ."""

from typing import Annotated, Literal

import msgspec

from spectre_adapters._openai.settings import OpenAISettings

_Name = Annotated[str, msgspec.Meta(pattern=r"\A\w")]


class Settings(OpenAISettings, frozen=True, kw_only=True):
    """A provider's `wire`. The defaults ask nothing that a compatible server may not know."""

    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    seed_field: Literal["seed", "random_seed"] = "seed"
    stream_usage: bool = True
    """Ask for usage. Turn this off only for a server that rejects `stream_options`."""
    cost_usage: bool = False
    """The server reports `usage.cost` in US dollars, as OpenRouter does."""
    top_k: bool = False
    """The server honours `top_k`. OpenAI refuses it, and some others ignore it."""
    structured_output: Literal["json_schema", "strict", "json_object", None] = None
    """`strict` has OpenAI enforce the schema. With `json_object` it is sent as an instruction,
    which is the default only for a model that is known to refuse `json_schema`."""
    reasoning_field: Literal["reasoning_content", "reasoning", None] = None
    """Where the server wants plain reasoning from earlier turns, if it does."""
    tool_signatures: bool = False
    """The server wants Gemini's thought signatures back with tool calls."""
    store: bool | Literal["omit"] = "omit"
    """Whether the provider keeps completions. OpenAI does not unless told to."""
    upstream: _Name | None = None
    """OpenRouter's slug for the only company that may serve a call."""
    upstream_name: _Name | None = None
    """What replies call the upstream, if that differs by more than case and punctuation."""
    cache_write_usage: Literal["required", "not_applicable", None] = None
    """What usage without cache writes means: a failure, or none written. By default, unknown."""
