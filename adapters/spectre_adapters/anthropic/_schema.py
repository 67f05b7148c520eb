"""The part of JSON Schema that the Messages API enforces."""

from typing import Any

from spectre_adapters._lowering import Json
from spectre_adapters._schema import SchemaSubset

_PLAIN = frozenset({"type", "title", "description", "required", "$ref"})
# A tuple, since the value looked up may be unhashable.
_FORMATS = (
    *("date", "date-time", "time", "duration"),
    *("email", "hostname", "uri", "ipv4", "ipv6", "uuid"),
)


def _is_enforced(keyword: str, value: Any) -> bool:
    match keyword:
        case "enum":
            return isinstance(value, list) and all(_is_enforced("const", item) for item in value)
        case "const":
            return not isinstance(value, dict | list)
        case "format":
            return value in _FORMATS
        case "minItems":
            return value in (0, 1)
        case "additionalProperties":
            return value is False
    return keyword in _PLAIN


def _finish(schema: Json) -> Json:
    # The API refuses a list of types beside `enum` or `const`, which imply the types anyway.
    if isinstance(schema.get("type"), list) and ("enum" in schema or "const" in schema):
        del schema["type"]
    return schema


ENFORCED = SchemaSubset(_is_enforced, _finish, recursive=False, only_objects=False)
