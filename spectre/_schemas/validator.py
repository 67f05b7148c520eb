"""Holding JSON to a schema, under the deadline that the caller has applied.

jsonschema does the work. It looks at the deadline at each step into a subschema, and those of its
keywords that match with `re`, or take quadratic time, are replaced here.
"""

import functools
import itertools
import json
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import attrs
import jsonschema
import jsonschema_specifications
import referencing.exceptions
import referencing.jsonschema
import regex
from jsonschema import ValidationError

from spectre._schemas.formats import FORMATS
from spectre._schemas.patterns import is_multiple, matches, time_left

# It holds the drafts themselves, and fetches nothing.
_REGISTRY = jsonschema_specifications.REGISTRY
_MOST_ERRORS = 5

_PATTERNS_COMPILE = jsonschema.FormatChecker(())
_PATTERNS_COMPILE.checks("regex", regex.error)(
    lambda pattern: not isinstance(pattern, str) or bool(regex.compile(pattern))
)

_Errors = Iterator[ValidationError]


class Fault(NamedTuple):
    """`rule` is the place in the schema, or `None` if the text is not JSON.

    `details` can quote the text, so they are for the model that wrote it, and never for a log.
    """

    rule: str | None
    details: str


def schema_problem(schema: dict[str, Any]) -> str | None:
    try:
        kind = _draft_of(schema)
        kind.check_schema(schema, format_checker=_PATTERNS_COMPILE)
        draft = referencing.jsonschema.specification_with(kind.META_SCHEMA["$schema"])
        root = draft.create_resource(schema)
        _follow_references(_REGISTRY.resolver_with_root(root), root)
    except jsonschema.SchemaError as error:
        return error.message
    except referencing.exceptions.Unresolvable as error:
        return f'its $ref to "{error.ref}" leads to nothing inside it, so inline the target'
    except RecursionError:
        return "it is nested too deep, or has a $ref that leads only to itself"
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        return f"it cannot be read ({error})"
    return None


def _draft_of(schema: dict[str, Any]) -> Any:
    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)


def _follow_references(resolver: Any, resource: Any) -> None:
    resolver = resolver.in_subresource(resource)
    _follow_chain(resolver, resource.contents)
    for inner in resource.subresources():
        _follow_references(resolver, inner)


def _follow_chain(resolver: Any, part: Any) -> None:
    if isinstance(part, dict) and "$ref" in part:
        target = resolver.lookup(part["$ref"])
        _follow_chain(target.resolver, target.contents)


def fault_in(text: str, schema: dict[str, Any]) -> Fault | None:
    """Raises `OutOfTime`."""
    try:
        value = json.loads(text, parse_constant=_refuse)
        found = _bounded(_draft_of(schema))(schema, registry=_REGISTRY).iter_errors(value)
        errors = list(itertools.islice(found, _MOST_ERRORS))
    except (ValueError, RecursionError) as error:
        return Fault(None, f"It is not valid JSON: {_brief(str(error))}")
    except referencing.exceptions.Unresolvable:
        return Fault("$ref", "It does not fit the schema.")
    if not errors:
        return None
    closest = (jsonschema.exceptions.best_match([error]) for error in errors)
    details = "\n".join(_brief(f"At {one.json_path}: {one.message}") for one in closest)
    return Fault("/".join(map(str, errors[0].absolute_schema_path)), details)


def _brief(text: str) -> str:
    """A message begins with the place and the value, and ends with the rule."""
    short = text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
    return short.encode(errors="replace").decode()


def _refuse(constant: str) -> None:
    raise ValueError(constant)


@functools.cache
def _bounded(draft: Any) -> Any:
    """A draft's validator class, with our keywords and the deadline."""
    ours = {name: check for name, check in _KEYWORDS.items() if name in draft.VALIDATORS}
    if theirs := draft.VALIDATORS.get("unevaluatedItems"):
        ours["unevaluatedItems"] = lambda validator, rule, value, schema: theirs(
            validator, rule, _Timed(value) if isinstance(value, list) else value, schema
        )
    kind = jsonschema.validators.extend(draft, ours)  # type: ignore[no-untyped-call]
    evolve = kind.evolve

    def step(validator: Any, **changes: Any) -> Any:
        time_left()
        if type(new := evolve(validator, **changes)) is kind:
            return new
        # For a subschema that names its `$schema`, jsonschema goes back to a class of its own.
        fields = (field for field in attrs.fields(type(new)) if field.init)
        other: Any = type(new)
        return _bounded(other)(**{field.alias: getattr(new, field.name) for field in fields})

    kind.evolve = step
    return kind


class _Timed(list[Any]):
    """A list that looks at the deadline as it is read."""

    def __iter__(self) -> Iterator[Any]:
        for item in super().__iter__():
            time_left()
            yield item


def _format(_validator: Any, name: str, value: Any, _schema: Any) -> _Errors:
    if isinstance(value, str) and name in FORMATS and not FORMATS[name](value):
        yield ValidationError(f"{value!r} is not in the format {name!r}")


def _pattern(_validator: Any, pattern: str, value: Any, _schema: Any) -> _Errors:
    if isinstance(value, str) and not matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(validator: Any, step: float, value: Any, _schema: Any) -> _Errors:
    if validator.is_type(value, "number") and not is_multiple(step, value):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _unique_items(_validator: Any, unique: bool, value: Any, _schema: Any) -> _Errors:
    if unique and isinstance(value, list) and len(set(map(_identity, value))) < len(value):
        yield ValidationError(f"{value!r} has items that are equal")


def _identity(value: Any) -> Hashable:
    """Equal for equal JSON. Numbers become text, whose hashes a model cannot make collide."""
    time_left()
    if isinstance(value, dict):
        return frozenset((name, _identity(inner)) for name, inner in value.items())
    if isinstance(value, list):
        return tuple(map(_identity, value))
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _pattern_properties(validator: Any, rules: Any, value: Any, _schema: Any) -> _Errors:
    for (pattern, rule), name in itertools.product(rules.items(), _names(value)):
        if matches(pattern, name):
            yield from validator.descend(value[name], rule, path=name, schema_path=pattern)


def _additional_properties(validator: Any, rule: Any, value: Any, schema: Any) -> _Errors:
    others = (name for name in _names(value) if not _declares(schema, name))
    return _hold(validator, rule, value, others)


def _unevaluated_properties(validator: Any, rule: Any, value: Any, schema: Any) -> _Errors:
    if not _names(value):
        return
    parts = list(_applied(validator, value))
    if "additionalProperties" in schema or any(
        part.keys() & {"additionalProperties", "unevaluatedProperties"} for part in parts[1:]
    ):
        return
    others = (name for name in value if not any(_declares(part, name) for part in parts))
    yield from _hold(validator, rule, value, others)


def _names(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _declares(schema: Any, name: str) -> bool:
    patterns = schema.get("patternProperties", ())
    return name in schema.get("properties", ()) or any(matches(one, name) for one in patterns)


def _hold(validator: Any, rule: Any, value: Any, names: Iterator[str]) -> _Errors:
    for name in names:
        if rule is False:
            yield ValidationError(f"the property {name!r} is not allowed")
        else:
            yield from validator.descend(value[name], rule, path=name)


def _applied(validator: Any, value: Any) -> Iterator[dict[str, Any]]:
    """A validator's schema, and each one under it that applies to the same value and passes."""
    if not isinstance(schema := validator.schema, dict):
        return
    yield schema
    resolver = validator._resolver
    inner = [rule for word in ("allOf", "anyOf", "oneOf") for rule in schema.get(word, ())]
    inner += [rule for name, rule in schema.get("dependentSchemas", {}).items() if name in value]
    if "if" in schema:
        holds = validator.evolve(schema=schema["if"]).is_valid(value)
        inner += [schema["if"], schema.get("then" if holds else "else", True)]
    targets = [resolver.lookup(schema[word]) for word in ("$ref", "$dynamicRef") if word in schema]
    if "$recursiveRef" in schema:
        targets.append(referencing.jsonschema.lookup_recursive_ref(resolver))
    validators = [validator.evolve(schema=rule) for rule in inner]
    validators += [validator.evolve(schema=to.contents, _resolver=to.resolver) for to in targets]
    for one in validators:
        if one.is_valid(value):
            yield from _applied(one, value)


_KEYWORDS: dict[str, Any] = {
    "additionalProperties": _additional_properties,
    "divisibleBy": _multiple_of,
    "format": _format,
    "multipleOf": _multiple_of,
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "unevaluatedProperties": _unevaluated_properties,
    "uniqueItems": _unique_items,
}
