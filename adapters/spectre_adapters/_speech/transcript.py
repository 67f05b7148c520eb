"""What both kinds of transcription ask for, and the parts that their replies share."""

from typing import Any, Self, TypeVar

import msgspec

from spectre import Usage
from spectre.adapter import Bounds, ProviderDelta, ProviderEvent, Request
from spectre_adapters._json import one_line, pieces, seconds_of
from spectre_adapters._lowering import given
from spectre_adapters._usage import IMPOSSIBLE
from spectre_adapters.http import protocol_error, token_count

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


class Bill(msgspec.Struct):
    """A model counts either tokens or seconds."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    seconds: float | None = None
    audio_tokens: int | None = None

    @classmethod
    def read(cls, report: Any) -> Self:
        """A report with an impossible figure counts as none, so that an estimate stands in."""
        if not isinstance(report, dict):
            return cls()
        tokens = token_count(report.get("input_tokens")), token_count(report.get("output_tokens"))
        # Mistral bills these seconds alone, and its `prompt_tokens` leave the audio out.
        stated = report.get("seconds", report.get("prompt_audio_seconds"))
        seconds = seconds_of(stated)
        if IMPOSSIBLE in tokens or (seconds is None and stated is not None):
            return cls()
        details = report.get("input_token_details")
        audio = token_count(details.get("audio_tokens")) if isinstance(details, dict) else None
        return cls(*tokens, seconds, min(max(audio or 0, 0), tokens[0] or 0) or None)

    def usage(self) -> Usage:
        return Usage(
            input_tokens=self.input_tokens,
            output_tokens=self.output_tokens,
            audio_seconds=self.seconds,
            parts=given({"input_audio": self.audio_tokens}),
        )


class Language(msgspec.Struct):
    code: str


def deltas(text: str, bounds: Bounds) -> list[ProviderEvent]:
    return [ProviderDelta(piece) for piece in pieces(text, bounds.max_delta_bytes) if piece]
