"""Values to and from the JSON that is stored. A field's name here is a stored format."""

from typing import Any, TypeVar

import msgspec

from spectre._values.errors import Dispatch, SpectreError
from spectre._values.messages import PARTS, Part

_T = TypeVar("_T")
_ERROR_FIELDS = ("code", "message", "dispatch", "retryable", "status", "request_id", "retry_after")


def _lower(value: object) -> object:
    if isinstance(value, SpectreError):
        return {field: getattr(value, field) for field in _ERROR_FIELDS}
    raise TypeError(f"a {type(value).__name__} is not JSON")


def _raise(kind: type, stored: Any) -> object:
    if kind is Part:
        return msgspec.convert(stored, PARTS[stored["kind"]], dec_hook=_raise)
    if kind is SpectreError:
        dispatch = stored.pop("dispatch")
        return SpectreError(**stored, dispatch=dispatch and Dispatch(dispatch))
    raise NotImplementedError(kind)


_encoder = msgspec.json.Encoder(enc_hook=_lower)


def encode(value: object) -> bytes:
    return _encoder.encode(value)


def canonical(value: object) -> bytes:
    """An encoding that does not depend on the order in which a dict was filled."""
    return msgspec.json.encode(value, enc_hook=_lower, order="deterministic")


def decode(kind: type[_T], stored: bytes) -> _T:
    return msgspec.json.decode(stored, type=kind, dec_hook=_raise)
