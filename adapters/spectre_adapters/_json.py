"""JSON and text from a provider, which may be neither well formed nor valid."""

import json
import math
import re
from collections.abc import Iterator
from typing import Annotated, Any, NoReturn, Self

import msgspec

# Deep enough for any schema, and shallow enough for whatever walks the value later.
_MAX_DEPTH = 64
# This is far more than is shown. The runtime must see a whole key in order to remove it from a
# message, and shortens the message afterwards.
_MAX_LABEL = 512
MAX_WORDS = 65_536

_BLANKS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class _Written(float):
    """A number whose `str` is as it was written, so that `1.50` can be read as text."""

    __slots__ = ("_text",)
    _text: str

    def __new__(cls, text: str) -> Self:
        self = super().__new__(cls, text)
        self._text = text
        return self

    def __str__(self) -> str:
        return self._text


def _integer(text: str) -> float:
    """`-0` is the one integer that Python would write differently."""
    return _Written(text) if text == "-0" else int(text)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def parse(data: bytes | bytearray, *, constants: bool = False) -> Any:
    """Parse what msgspec will not: half a surrogate pair is kept, and bad UTF-8 is replaced.

    Returns `msgspec.UNSET` for whatever is not JSON, or is nested too deeply to read. With
    `constants`, NaN and Infinity count as JSON.
    """
    try:
        text = data.decode("utf-8-sig", "replace")
        return json.loads(text, parse_constant=None if constants else _refuse)
    except (ValueError, RecursionError):
        return msgspec.UNSET


def parse_frame(data: bytes) -> Any:
    """As `parse` with `constants`, for a document whose numbers may turn out to be text."""
    try:
        text = data.decode("utf-8-sig", "replace")
        return json.loads(text, parse_float=_Written, parse_int=_integer, parse_constant=_Written)
    except (ValueError, RecursionError):
        return msgspec.UNSET


def units_of(text: str) -> bytes:
    """UTF-16, in which a pair that was split between deltas equals the character it makes."""
    return text.encode("utf-16-le", "surrogatepass")


def valid_text(text: str) -> str:
    """Join the halves of surrogate pairs, and replace any half left over."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def bytes_of(piece: str) -> bytes:
    """A piece of text that may hold half a surrogate pair. `text_of` reads the joined pieces."""
    return piece.encode("utf-8", "surrogatepass")


def text_of(pieces: bytes | bytearray) -> str:
    return valid_text(pieces.decode("utf-8", "surrogatepass"))


def storable(value: Any, depth: int = _MAX_DEPTH) -> Any:
    """Parsed JSON with valid text. Raises `ValueError` if it is too deep, or not finite."""
    if isinstance(value, str):
        return valid_text(value)
    if depth < 0 or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError
    if isinstance(value, list):
        return [storable(item, depth - 1) for item in value]
    if isinstance(value, dict):
        return {valid_text(key): storable(item, depth - 1) for key, item in value.items()}
    return value


def one_line(text: str) -> str:
    """Valid text with nothing in it that a terminal or a log would act on."""
    return _BLANKS.sub(" ", valid_text(text[:MAX_WORDS])).strip()


def label_of(value: Any) -> str | None:
    """A name or an id that came as any type, or `None` if it cannot be one."""
    return one_line(value) or None if isinstance(value, str) and len(value) <= _MAX_LABEL else None


def pieces(text: str, limit: int) -> Iterator[str | bytes]:
    if limit < 4:
        # A character may be longer than the limit, so it is sent a byte at a time. Half a surrogate
        # pair has no UTF-8 form, so it is sent whole.
        for character in text:
            if "\ud800" <= character <= "\udfff":
                yield character
            else:
                yield from (bytes([byte]) for byte in character.encode())
        return
    data = text.encode("utf-8", "surrogatepass")
    start = 0
    while start < len(data):
        end = start + limit
        while end < len(data) and data[end] & 0xC0 == 0x80:
            end -= 1
        yield data[start:end].decode("utf-8", "surrogatepass")
        start = end


def seconds_of(value: Any) -> float | None:
    """`None` for whatever is not a possible length."""
    try:
        seconds: float = msgspec.convert(value, _Seconds, strict=False)
    except (msgspec.ValidationError, UnicodeError):
        return None
    return seconds
