"""Holding JSON to a schema. This file is also a program, so it imports nothing of Spectre.

jsonschema-rs does the work, since its patterns and `uniqueItems` take linear time. It does not
read every schema that Python's jsonschema does, such as draft 3 or a pattern with `\\Z`. Those go
to Python's, and only ever in a process of their own.
"""

import faulthandler
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jsonschema_rs

_SECONDS_TO_LOCATE = 1.0
_SMALL_PATTERN_BYTES = 1_000_000
_UNREADABLE = (ValueError, jsonschema_rs.ReferencingError)


class Fault(NamedTuple):
    """`kind` is `schema`, `json` or `reply`. No `detail` quotes the reply: errors are logged."""

    kind: str
    detail: str = ""


class NotLinear(Exception):
    """The schema takes more than the linear engine can do."""


class _Validator(NamedTuple):
    fits: Callable[[Any], bool]
    broken_rule: Callable[[Any], Any]


def faults(schema: dict[str, Any], text: str | None, *, linear: bool) -> Iterator[Fault]:
    """What is wrong with the schema or, if there is one, with the reply. The last says most."""
    try:
        validator = _compiled(schema, linear=linear)
    except _UNREADABLE:
        if linear:
            raise NotLinear from None
        if isinstance(validator := _interpreted(schema), Fault):  # type: ignore[assignment]
            yield validator
            return
    if text is None:
        return
    try:
        value = json.loads(text, parse_constant=_refuse)
        fits = validator.fits(value)
    except (ValueError, RecursionError):
        yield Fault("json")
        return
    if not fits:
        # Finding the rule can take far longer than finding that there is one.
        yield Fault("reply")
        yield Fault("reply", "/".join(map(str, validator.broken_rule(value))))


def _compiled(schema: dict[str, Any], *, linear: bool) -> _Validator:
    # With the engine's own syntax, `\w` is any letter, as it is in Python.
    patterns = (
        jsonschema_rs.RegexOptions(size_limit=_SMALL_PATTERN_BYTES, syntax="engine")
        if linear
        else jsonschema_rs.FancyRegexOptions(syntax="engine")
    )
    validator = jsonschema_rs.validator_for(
        schema, offline=True, validate_formats=False, pattern_options=patterns
    )

    def broken_rule(value: Any) -> Any:
        try:
            validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            return error.schema_path
        except ValueError:  # The value is too deep to be put in an error.
            pass
        return ()

    return _Validator(validator.is_valid, broken_rule)


def _interpreted(schema: dict[str, Any]) -> _Validator | Fault:
    import jsonschema
    import jsonschema_specifications
    import referencing.exceptions
    import referencing.jsonschema

    def follow_references(resolver: Any, resource: Any) -> None:
        resolver = resolver.in_subresource(resource)
        if isinstance(resource.contents, dict) and "$ref" in resource.contents:
            resolver.lookup(resource.contents["$ref"])
        for inner in resource.subresources():
            follow_references(resolver, inner)

    # This registry holds the drafts themselves, and fetches nothing.
    registry = jsonschema_specifications.REGISTRY
    try:
        kind = jsonschema.validators.validator_for(schema)
        kind.check_schema(schema)
        draft = referencing.jsonschema.specification_with(kind.META_SCHEMA["$schema"])
        root = draft.create_resource(schema)
        follow_references(registry.resolver_with_root(root), root)
    except jsonschema.SchemaError as error:
        return Fault("schema", error.message)
    except referencing.exceptions.Unresolvable as error:
        return Fault("schema", f'its $ref "{error.ref}" is not inside it, so inline the target')
    except (TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        return Fault("schema", f"it cannot be read ({error})")
    validator = kind(schema, registry=registry)
    return _Validator(
        validator.is_valid, lambda value: next(validator.iter_errors(value)).absolute_schema_path
    )


def _refuse(constant: str) -> None:
    raise ValueError(constant)


def _main() -> None:
    """Reads `[seconds, schema, text]`, and prints each fault. Exits by itself if time runs out."""
    seconds, schema, text = json.load(sys.stdin.buffer)
    # This timer needs no GIL, and outlives a parent that was killed.
    faulthandler.dump_traceback_later(seconds, exit=True)
    for fault in faults(schema, text, linear=False):
        print(json.dumps(fault), flush=True)
        faulthandler.dump_traceback_later(_SECONDS_TO_LOCATE, exit=True)


if __name__ == "__main__":
    _main()
