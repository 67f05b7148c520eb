"""The part of JSON Schema that OpenAI enforces in strict mode."""

from typing import Any

from spectre_adapters._lowering import Json
from spectre_adapters._schema import SchemaSubset

_REFUSED = frozenset(
    {"not", "if", "then", "else", "dependentRequired", "dependentSchemas", "discriminator"}
    | {"propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"}
    | {"contains", "minContains", "maxContains", "uniqueItems", "unevaluatedItems"}
    # These are normally lowered, and get here only if their values are malformed.
    | {"properties", "$defs", "definitions", "anyOf", "oneOf", "allOf"}
)
# A tuple, since the value looked up may be unhashable.
_FORMATS = ("date", "date-time", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")


def _is_enforced(keyword: str, value: Any) -> bool:
    return value in _FORMATS if keyword == "format" else keyword not in _REFUSED


def _finish(schema: Json) -> Json | None:
    """Every property is required, so a reply still fits the schema that the caller wrote."""
    if "properties" in schema:
        schema["required"] = list(schema["properties"])
    if schema.get("default", ...) is None:
        del schema["default"]
    # OpenAI takes neither `allOf` nor a `$ref` beside other keywords, but an `anyOf` with one
    # member means the same.
    parts = schema.pop("allOf", [])
    if "$ref" in schema and (parts or len(schema) > 1):
        parts.append({"$ref": schema.pop("$ref")})
    if len(parts) + ("anyOf" in schema) > 1:
        return None
    return schema | {"anyOf": parts} if parts else schema


STRICT = SchemaSubset(_is_enforced, _finish, recursive=True, only_objects=True)
