"""Where servers that speak this dialect differ."""

from typing import Annotated, Literal

import msgspec

from spectre_adapters._lowering import HeaderName

_Optional = Literal[
    "temperature",
    "top_p",
    "top_k",
    "stop",
    "tool_choice",
    "reasoning_effort",
    "parallel_tool_calls",
    "service_tier",
    "web_search",
    "hosted_tools",
]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """A provider's `wire`."""

    auth_header: HeaderName = "x-api-key"
    """With `authorization`, the key travels as a bearer token."""
    default_max_tokens: Annotated[int, msgspec.Meta(gt=0)] | None = None
    """The API demands a cap. A call that has none gets this, or else its model's maximum."""
    structured_output: Literal["json_schema", "instruction", None] = None
    """`instruction` puts the schema in the system prompt, as is done for a model too old for it."""
    system_turns: bool = False
    """The model takes system messages in the middle of a conversation, as recent Claudes do."""
    unsupported: tuple[_Optional, ...] = ()
    """Request fields that the server would ignore. A call that uses one is rejected."""
