"""A JSON Schema, cut down to the part of the standard that a vendor enforces.

A vendor refuses a schema with more. Objects are closed, and a constraint that is not enforced
moves into the description, where the model can read it.
"""

import graphlib
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from spectre import Decision, Disposition, Tool
from spectre_adapters._lowering import Json, json_text, tool_parameters

_ANNOTATIONS = frozenset({"$schema", "$id", "$comment", "default", "examples", "discriminator"})
_SHAPES = frozenset({"type", "$ref", "enum", "const", "anyOf", "allOf"})
_DEFINITIONS = ("$defs", "definitions")
_CHOICES = frozenset({"anyOf", "oneOf", "allOf"})

_T = TypeVar("_T")


class _InexpressibleError(Exception):
    """No schema within the subset would allow what this one asks for."""


@attrs.frozen
class SchemaSubset:
    """The part of JSON Schema that a vendor enforces. What is lost is added to `decisions`.

    `enforces` judges a keyword and its value. `finish` gives each subschema its last form, or
    `None` if it has none. `recursive` allows a schema to refer to itself, and `only_objects`
    demands an object at the top.
    """

    enforces: Callable[[str, Any], bool]
    finish: Callable[[Json], Json | None]
    recursive: bool
    only_objects: bool

    def output(self, schema: Json, decisions: list[Decision]) -> Json | None:
        """The schema of a reply, or `None` if none of it can be enforced."""
        enforced, lost = self._enforceable(schema)
        if lost:
            reason = f"the API cannot enforce {lost}, so the model is told and the reply is checked"
            decisions.append(Decision("output_schema.enforcement", Disposition.DROPPED, reason))
        return enforced

    def tool(self, tool: Tool, position: int, decisions: list[Decision]) -> Json | None:
        """The parameters of a strict tool, or `None` if it is not to be sent as one."""
        if not tool.strict:
            return None
        schema, place = tool_parameters(tool), f"tools[{position}].strict"
        enforced, lost = self._enforceable({"additionalProperties": False} | schema)
        if lost:
            reason = f"the API cannot enforce {lost}, so the model is only told"
            decisions.append(Decision(place, Disposition.DROPPED, reason))
        return enforced

    def _enforceable(self, schema: Json) -> tuple[Json | None, str]:
        described: set[str] = set()
        try:
            lowered = self._lower(schema, described)
            if (self.only_objects and lowered.get("type") != "object") or (
                not self.recursive and _is_recursive(lowered)
            ):
                raise _InexpressibleError
        except (_InexpressibleError, RecursionError):
            return None, "this schema"
        return lowered, ", ".join(sorted(described - _ANNOTATIONS))

    def _lower(self, schema: Any, described: set[str]) -> Json:
        if not isinstance(schema, dict) or "prefixItems" in schema:
            raise _InexpressibleError
        kept: Json = {}
        rest: Json = {}
        for keyword, value in schema.items():
            match keyword, value:
                case "properties" | "$defs" | "definitions", dict():
                    kept[keyword] = {name: self._lower(s, described) for name, s in value.items()}
                case "anyOf" | "oneOf" | "allOf", list():
                    options = [self._lower(inner, described) for inner in value]
                    kept["anyOf" if keyword == "oneOf" else keyword] = options
                case "items", _:
                    kept[keyword] = self._lower(value, described)
                case _ if self.enforces(keyword, value):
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
        if (finished := self.finish(kept)) is None:
            raise _InexpressibleError
        return finished


def without_top_choice(tool: Tool, position: int, decisions: list[Decision]) -> Tool:
    """The tool with one plain object as its schema, for a vendor that refuses a choice there.

    The object has the properties of every alternative, and its description states the choice.
    """
    if _CHOICES.isdisjoint(tool.parameters):
        return tool
    schema = tool_parameters(tool)
    choices = {keyword: value for keyword, value in schema.items() if keyword in _CHOICES}
    properties, required = _members(schema, schema, set())
    rule = f"The arguments must also satisfy: {json_text(choices)}"
    plain = {keyword: value for keyword, value in schema.items() if keyword not in _CHOICES}
    plain["properties"] = {
        name: forms[0] if len(forms) == 1 else {"anyOf": forms}
        for name, forms in properties.items()
    }
    plain["required"] = required
    plain["description"] = f"{schema.get('description', '')} {rule}".lstrip()
    reason = f"the API refuses {' and '.join(choices)} at the top, so the model is only told"
    decisions.append(Decision(f"tools[{position}].parameters", Disposition.DROPPED, reason))
    return attrs.evolve(tool, parameters=plain)


def _members(schema: Any, root: Json, seen: set[str]) -> tuple[dict[str, list[Any]], list[str]]:
    """The forms that each property may have, and the properties that are always required.

    A definition is followed only once, which bounds the work. `seen` holds those that have been.
    """
    if not isinstance(schema, dict):
        return {}, []
    own = _part(schema, "properties", dict)
    properties = {name: [form] for name, form in own.items()}
    required = [name for name in _part(schema, "required", list) if isinstance(name, str)]
    groups = [[one] for one in _part(schema, "allOf", list)]
    groups += _part(schema, "anyOf", list), _part(schema, "oneOf", list)
    if (reference := _part(schema, "$ref", str)) not in seen:
        seen.add(reference)
        section, _, name = reference.removeprefix("#/").partition("/")
        groups.append([_part(root, section, dict).get(name)] if section in _DEFINITIONS else [])
    for alternatives in filter(None, groups):
        found = [_members(one, root, seen) for one in alternatives]
        required += [name for name in found[0][1] if all(name in one[1] for one in found)]
        for theirs, _ in found:
            for name, forms in theirs.items():
                known = properties.setdefault(name, [])
                known += [form for form in forms if name not in own and form not in known]
    return properties, list(dict.fromkeys(required))


def _part(schema: Json, keyword: str, kind: type[_T]) -> _T:
    """A keyword's value, or an empty one if it is missing or of another type."""
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()


def _can_be_closed(schema: Json) -> bool:
    """Whether `additionalProperties: false` is safe to add.

    It is not for a mapping, or for an object that may have any properties.
    """
    properties, required = schema.get("properties", {}), schema.get("required", [])
    return (
        schema.get("additionalProperties", not properties) is False
        and "patternProperties" not in schema
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    )


def _is_recursive(schema: Json) -> bool:
    uses = {"#": _references(schema)}
    for keyword in _DEFINITIONS:
        for name, definition in schema.get(keyword, {}).items():
            uses[f"#/{keyword}/{name}"] = _references(definition)
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError:
        return True
    return False


def _references(schema: Json) -> set[str]:
    """What a lowered schema refers to. A reference into a definition counts as one to all of it."""
    found, unread = set(), [schema]
    while unread:
        one = unread.pop()
        if isinstance(reference := one.get("$ref"), str):
            steps = reference.split("/")
            found.add("/".join(steps[:3]) if steps[1:2] and steps[1] in _DEFINITIONS else "#")
        unread += [*one.get("properties", {}).values(), *one.get("anyOf", ())]
        unread += [*one.get("allOf", ()), *([one["items"]] if "items" in one else ())]
    return found
