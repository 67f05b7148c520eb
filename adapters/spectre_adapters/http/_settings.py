"""A provider's `wire` settings, checked against what its dialect declares."""

import difflib
from typing import Annotated, Literal, TypeVar, get_args, get_origin

import msgspec

from spectre import SpectreError
from spectre.adapter import Endpoint

HeaderName = Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_-]+\Z")]

_S = TypeVar("_S", bound=msgspec.Struct)


def wire_settings(endpoint: Endpoint, settings: type[_S]) -> _S:
    """Read `endpoint.wire` into a struct, or raise `invalid_provider`."""
    kinds = {field.name: field.type for field in msgspec.structs.fields(settings)}
    values = {}
    for key, value in endpoint.wire.items():
        if key not in kinds:
            close = difflib.get_close_matches(str(key), kinds, n=1)
            cure = f'did you mean "{close[0]}"?' if close else f"use one of {', '.join(kinds)}"
            raise SpectreError(
                "invalid_provider",
                f'provider "{endpoint.name}" has no wire setting "{key}": '
                + (cure if kinds else "its adapter takes none"),
            )
        try:
            values[key] = msgspec.convert(value, kinds[key])
        except (msgspec.ValidationError, UnicodeError) as fault:
            cure = str(fault)
            if get_origin(kinds[key]) is Literal:
                cure = f"use one of {', '.join(map(repr, get_args(kinds[key])))}"
            raise SpectreError(
                "invalid_provider",
                f'provider "{endpoint.name}" has an invalid wire setting "{key}": {cure}',
            ) from None
    return settings(**values)
