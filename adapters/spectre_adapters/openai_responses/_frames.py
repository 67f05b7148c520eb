"""The shapes of the wire's events."""

from typing import Any, TypeAlias

from msgspec import Struct

from spectre_adapters._openai.usage import TokenDetails
from spectre_adapters._usage import Count
from spectre_adapters.http import Counts, Frame

# Numbers and booleans are left out of this type, so that they fail to decode and are then read as
# the text that they were written as.
_Text: TypeAlias = str | dict[str, Any] | list[Any] | None


class Event(Frame):
    """Every event is read, for its number. An unknown one may give the other names any type."""

    type: str | None = None
    sequence_number: int | None = None
    output_index: int | None = None
    item_id: str | None = None
    content_index: Any = None
    summary_index: Any = None
    delta: _Text = None
    text: _Text = None
    refusal: Any = None
    arguments: Any = None
    part: Any = None
    annotation: Any = None
    item: Any = None
    response: Any = None
    object: Any = None
    message: Any = None
    code: Any = None

    @property
    def model(self) -> Any:
        return self.response.get("model") if isinstance(self.response, dict) else None


class Part(Struct, gc=False):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None
    annotations: Any = None


class Output(Struct, gc=False):
    """A message, a reasoning item or a function call."""

    id: str | None = None
    status: str | None = None
    phase: str | None = None
    content: list[Part] | None = None
    summary: list[Part] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class Usage(Counts, gc=False):
    input_tokens: Count = None
    output_tokens: Count = None
    total_tokens: Count = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None
    server_side_tool_usage_details: dict[str, Count] | None = None


class Incomplete(Struct, gc=False):
    reason: str | None = None


class Response(Struct, gc=False):
    status: str | None = None
    error: Any = None
    incomplete_details: Incomplete | None = None
    output: list[dict[str, Any]] | None = None
    usage: Usage | None = None
    tool_usage: Any = None
    service_tier: Any = None
