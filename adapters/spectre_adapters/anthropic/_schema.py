"""The part of JSON Schema that the Messages API enforces. It refuses a schema with more."""

from typing import Any

from spectre_adapters.http._lowering import Json, json_text

_PLAIN = frozenset({"type", "title", "description", "required", "$ref"})
_ANNOTATIONS = frozenset({"$schema", "$id", "$comment", "default", "examples", "discriminator"})
_SHAPES = frozenset({"type", "$ref", "enum", "const", "anyOf", "allOf"})
# A tuple, since the value looked up may be unhashable.
_FORMATS = (
    *("date", "date-time", "time", "duration"),
    *("email", "hostname", "uri", "ipv4", "ipv6", "uuid"),
)


class _InexpressibleError(Exception):
    pass


def enforceable(schema: Json) -> tuple[Json | None, list[str]]:
    """The schema as the API takes it, and the constraints that became descriptions.

    Objects are closed, as the API demands. The schema is `None` where that would rule out what
    it asks for, as with a mapping or a value of any type.
    """
    described: set[str] = set()
    try:
        return _lower(schema, described), sorted(described - _ANNOTATIONS)
    except (_InexpressibleError, RecursionError):
        return None, []


def _lower(schema: Any, described: set[str]) -> Json:
    if not isinstance(schema, dict) or "prefixItems" in schema:
        raise _InexpressibleError
    kept: Json = {}
    rest: Json = {}
    for keyword, value in schema.items():
        match keyword, value:
            case "properties" | "$defs" | "definitions", dict():
                kept[keyword] = {name: _lower(inner, described) for name, inner in value.items()}
            case "anyOf" | "oneOf" | "allOf", list():
                options = [_lower(inner, described) for inner in value]
                kept["anyOf" if keyword == "oneOf" else keyword] = options
            case "items", _:
                kept[keyword] = _lower(value, described)
            case _ if _is_enforced(keyword, value):
                kept[keyword] = value
            case _:
                rest[keyword] = value
    if _SHAPES.isdisjoint(kept):
        raise _InexpressibleError
    kind = schema.get("type")
    if "object" in (kind if isinstance(kind, list) else [kind]):
        if not _can_be_closed(schema):
            raise _InexpressibleError
        kept = {"properties": {}} | kept | {"additionalProperties": False}
    if rest:
        described.update(map(str, rest))
        kept["description"] = f"{kept.get('description', '')} {json_text(rest)}".lstrip()
    return kept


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


def _can_be_closed(schema: Json) -> bool:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    return (
        schema.get("additionalProperties", not properties) is False
        and "patternProperties" not in schema
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    )
