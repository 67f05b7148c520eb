"""What both kinds of transcription ask for, and the parts that their replies share."""

from typing import Annotated, Any, Self, TypeVar

import msgspec

from spectre import Usage
from spectre.adapter import Bounds, ProviderDelta, ProviderEvent, Request
from spectre_adapters._json import one_line, pieces
from spectre_adapters._lowering import given
from spectre_adapters._usage import IMPOSSIBLE
from spectre_adapters.http import protocol_error, token_count

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_T = TypeVar("_T")

_TAKE_A_LIST_OF_LANGUAGES = ("gpt-transcribe", "gpt-live-transcribe")


def bare_name(model: str) -> str:
    """A model's name without the publisher that a hub or a gateway puts before it."""
    return model.rpartition("/")[2].lower()


def options(request: Request) -> dict[str, Any]:
    fields = given({"model": request.model, "prompt": request.system or None})
    if request.language and bare_name(request.model).startswith(_TAKE_A_LIST_OF_LANGUAGES):
        fields["languages"] = [request.language]
    elif request.language:
        fields["language"] = request.language
    return fields


def shaped(document: Any, shape: type[_T]) -> _T:
    try:
        # Not strict, because some servers write a duration as a string.
        return msgspec.convert(document, shape, strict=False)
    except (msgspec.ValidationError, UnicodeError) as fault:
        raise protocol_error(f"a malformed transcription ({one_line(str(fault))})") from None


def seconds_of(value: Any) -> float | None:
    """`None` for whatever is not a possible length."""
    try:
        seconds: float = msgspec.convert(value, _Seconds, strict=False)
    except (msgspec.ValidationError, UnicodeError):
        return None
    return seconds


class Bill(msgspec.Struct):
    """A model counts either tokens or seconds."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    seconds: float | None = None

    @classmethod
    def read(cls, report: Any) -> Self:
        """A report with an impossible figure counts as none, so that an estimate stands in."""
        if not isinstance(report, dict):
            return cls()
        tokens = token_count(report.get("input_tokens")), token_count(report.get("output_tokens"))
        seconds = seconds_of(report.get("seconds"))
        if IMPOSSIBLE in tokens or (seconds is None and report.get("seconds") is not None):
            return cls()
        return cls(*tokens, seconds)

    def usage(self) -> Usage:
        return Usage(
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            audio_seconds=self.seconds,
        )


class Language(msgspec.Struct):
    code: str


def deltas(text: str, bounds: Bounds) -> list[ProviderEvent]:
    return [ProviderDelta(piece) for piece in pieces(text, bounds.max_delta_bytes) if piece]
