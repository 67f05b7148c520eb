"""A provider's `wire` settings, checked against what its dialect declares."""

import difflib
from types import NoneType, UnionType
from typing import Literal, TypeVar, Union, get_args, get_origin

import msgspec

from spectre import SpectreError
from spectre.adapter import Endpoint
from spectre_adapters._lowering import HeaderName

_S = TypeVar("_S", bound=msgspec.Struct)

# The runtime takes these out before an adapter sees them, but a misspelt one gets this far.
_RUNTIME_SETTINGS = ("allow_unpriced", "extra_body", "metadata_envelope", "reasoning_scope")


def wire_settings(endpoint: Endpoint, settings: type[_S]) -> _S:
    """Read `endpoint.wire` into a struct, or raise `invalid_provider`."""
    kinds = {field.name: field.type for field in msgspec.structs.fields(settings)}
    values = {}
    for key, value in endpoint.wire.items():
        if key not in kinds:
            close = difflib.get_close_matches(str(key), [*kinds, *_RUNTIME_SETTINGS], n=1)
            cure = f'did you mean "{close[0]}"?' if close else f"use one of {', '.join(kinds)}"
            raise SpectreError(
                "invalid_provider",
                f'provider "{endpoint.name}" has no wire setting "{key}": '
                + (cure if kinds or close else "its adapter takes none"),
                field=f"wire.{key}",
            )
        try:
            values[key] = msgspec.convert(value, kinds[key])
        except (msgspec.ValidationError, UnicodeError) as fault:
            cure = _cure(kinds[key]) or str(fault)
            raise SpectreError(
                "invalid_provider",
                f'provider "{endpoint.name}" has an invalid wire setting "{key}": {cure}',
                field=f"wire.{key}",
            ) from None
    return settings(**values)


def _cure(kind: object) -> str | None:
    if kind is HeaderName:
        return 'use the name of a header, such as "api-key"'
    if get_origin(kind) is tuple and (choices := _choices(get_args(kind)[0])):
        return f"use a list with some of {choices}"
    return f"use one of {choices}" if (choices := _choices(kind)) else None


def _choices(kind: object) -> str | None:
    """The values of a type that has only a few."""
    values: list[object] = []
    for member in get_args(kind) if get_origin(kind) in (Union, UnionType) else [kind]:
        if get_origin(member) is Literal:
            values += get_args(member)
        elif member is bool:
            values += True, False
        elif member is not NoneType:
            return None
    return ", ".join(
        repr(v) if isinstance(v, str) else str(v).lower() for v in values if v is not None
    )
