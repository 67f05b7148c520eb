"""Python types as JSON Schemas, and JSON as values of those types. msgspec does both.

A pydantic model is asked to describe and to check itself, so pydantic is never imported here.
"""

from typing import Any

import msgspec


def schema_of(kind: object) -> dict[str, Any]:
    """Raises `TypeError` if the type cannot be described."""
    foreign: dict[str, Any] = {}

    def describe(model: type) -> dict[str, Any]:
        if not hasattr(model, "model_json_schema"):
            raise TypeError(f"{getattr(model, '__name__', model)} has no form in JSON")
        schema: dict[str, Any] = model.model_json_schema()
        foreign.update(schema.pop("$defs", {}))
        return schema

    (root,), definitions = msgspec.json.schema_components([kind], schema_hook=describe)
    for name in definitions.keys() & foreign.keys():
        if _differ(definitions[name], foreign[name]):
            raise TypeError(f"two of its types are named {name}")
    definitions |= foreign
    # Vendors want an object at the top, not a reference to one.
    if (name := root.get("$ref", "").removeprefix("#/$defs/")) in definitions:
        root = definitions[name]
        if f'"#/$defs/{name}"'.encode() not in msgspec.json.encode(definitions):
            del definitions[name]
    return {**root, "$defs": definitions} if definitions else root


def _differ(ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    """One type that both libraries describe has the same fields or members in each."""
    return any(
        sorted(map(str, ours.get(key, ()))) != sorted(map(str, theirs.get(key, ())))
        for key in ("properties", "enum")
    )


def value_of(kind: Any, data: object) -> Any:
    """Raises `msgspec.ValidationError`, which says what is wrong and where."""
    return msgspec.convert(data, kind, dec_hook=lambda model, inner: model.model_validate(inner))


def as_json(value: object) -> str:
    """Raises `TypeError` if the value has no form in JSON."""

    def lower(model: Any) -> object:
        if not hasattr(model, "model_dump"):
            raise TypeError(f"a {type(model).__name__} has no form in JSON")
        return model.model_dump(mode="json")

    return msgspec.json.encode(value, enc_hook=lower).decode()
