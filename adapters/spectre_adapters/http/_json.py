"""JSON from a provider, which may be neither well formed nor valid text."""

import json
from typing import Any, NoReturn

import msgspec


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


def valid_text(text: str) -> str:
    """Join the halves of surrogate pairs, and replace any half left over."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
