"""The shapes of the wire's events."""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from spectre_adapters.http import Frame
from spectre_adapters.http._reply import protocol_error

_T = TypeVar("_T")


class Event(Frame):
    """Every event is read, for its number. An unknown one may give the other names any type."""

    type: str | None = None
    sequence_number: int | None = None
    output_index: int | None = None
    item_id: str | None = None
    content_index: Any = None
    summary_index: Any = None
    delta: Any = None
    text: Any = None
    refusal: Any = None
    arguments: Any = None
    part: Any = None
    item: Any = None
    response: Any = None
    object: Any = None
    message: Any = None
    code: Any = None


class Part(Struct, gc=False):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None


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


class TokenDetails(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class Usage(Struct, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None


class Incomplete(Struct, gc=False):
    reason: str | None = None


class Response(Struct, gc=False):
    status: str | None = None
    error: Any = None
    incomplete_details: Incomplete | None = None
    output: list[dict[str, Any]] | None = None
    usage: Usage | None = None


def checked(value: Any, shape: type[_T]) -> _T:
    """A field of an event whose type is known."""
    try:
        return msgspec.convert(value, shape)
    except (msgspec.ValidationError, ValueError) as fault:
        raise protocol_error(f"a malformed frame ({fault})") from None
