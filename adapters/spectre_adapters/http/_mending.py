"""Reading a frame whose values have odd types, where only one meaning is possible.

Only a frame that failed to decode comes here, so the token path pays nothing for it.
"""

import contextlib
import functools
import json
from typing import Any

import msgspec
from msgspec import inspect

from spectre_adapters.http._counts import Counts

# The fields that carry a model's tokens. In any other, `false` or `0` stands for nothing.
_TOKEN_FIELDS = frozenset({"content", "text", "delta", "thinking", "arguments", "partial_json"})

_type_info = functools.lru_cache(maxsize=64)(inspect.type_info)


class _Misfit(Exception):
    """No reading of the value has the type."""


def mended(document: Any, shape: Any) -> Any:
    """The document as a `shape`. Raises as `msgspec.convert` does, with the place of the fault."""
    with contextlib.suppress(_Misfit):
        document = _mend(document, _type_info(shape))
    return msgspec.convert(document, shape)


def _mend(value: Any, info: inspect.Type, *, is_token: bool = False) -> Any:
    kinds = info.types if isinstance(info, inspect.UnionType) else (info,)
    by_class = {type(kind): kind for kind in kinds}
    if value is None or inspect.AnyType in by_class:
        return value
    structs = [kind for kind in kinds if isinstance(kind, inspect.StructType)]
    items = by_class.get(inspect.ListType)
    if isinstance(value, dict):
        for struct in structs:
            if struct.tag_field is None or value.get(struct.tag_field) == struct.tag:
                return _mend_fields(value, struct)
        if inspect.DictType in by_class:
            return value
        if isinstance(items, inspect.ListType) and value and inspect.StrType not in by_class:
            return [_mend(value, items.item_type)]
    if isinstance(value, list) and isinstance(items, inspect.ListType):
        return [_mend(item, items.item_type) for item in value if item is not None]
    if inspect.StrType in by_class and (is_token or value or value == ""):
        return {} if value == [] and inspect.DictType in by_class else _as_text(value)
    if isinstance(value, bool) and inspect.BoolType in by_class:
        return value
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if inspect.FloatType in by_class and not isinstance(value, bool):
            return float(value)
        if inspect.IntType in by_class and not isinstance(value, bool) and float(value) % 1 == 0:
            return int(value)
    # Some languages write every empty value alike.
    if not value or any(issubclass(struct.cls, Counts) for struct in structs):
        return None
    raise _Misfit


def _mend_fields(value: dict[str, Any], struct: inspect.StructType) -> dict[str, Any]:
    # msgspec refuses a key with half a surrogate pair, though no field has such a name.
    result = {key: item for key, item in value.items() if key.isprintable()}
    for field in struct.fields:
        if (name := field.encode_name) in value:
            try:
                result[name] = _mend(value[name], field.type, is_token=name in _TOKEN_FIELDS)
            except _Misfit:
                if not issubclass(struct.cls, Counts):
                    raise
                del result[name]
    return result


def _as_text(value: Any) -> str:
    """Some servers parse each token as JSON, so that `7` and `true` lose their quotes."""
    match value:
        case str():
            return value
        case {"text": str(text)} if value.get("type") in (None, "text", "output_text"):
            return text
        case bool():
            return json.dumps(value)
        case int() | float():
            return str(value)
    raise _Misfit
