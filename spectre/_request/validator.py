"""Holding JSON to a schema. This file is also a program, so it imports nothing of Spectre."""

import faulthandler
import json
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import jsonschema
import jsonschema_specifications
import referencing.exceptions
import referencing.jsonschema

# It holds the drafts themselves, and fetches nothing.
_REGISTRY = jsonschema_specifications.REGISTRY


class Fault(NamedTuple):
    """`rule` is the place in the schema, since errors are logged, or `None` if it is not JSON."""

    rule: str | None


def schema_problem(schema: dict[str, Any]) -> str | None:
    try:
        kind = jsonschema.validators.validator_for(schema)
        kind.check_schema(schema)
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


def _follow_references(resolver: Any, resource: Any) -> None:
    resolver = resolver.in_subresource(resource)
    _follow_chain(resolver, resource.contents)
    for inner in resource.subresources():
        _follow_references(resolver, inner)


def _follow_chain(resolver: Any, part: Any) -> None:
    if isinstance(part, dict) and "$ref" in part:
        target = resolver.lookup(part["$ref"])
        _follow_chain(target.resolver, target.contents)


def fault_in(text: str, schema: dict[str, Any], **keywords: Any) -> Fault | None:
    kind = jsonschema.validators.validator_for(schema)
    if keywords:
        kind = jsonschema.validators.extend(kind, keywords)  # type: ignore[no-untyped-call]
    try:
        value = json.loads(text, parse_constant=_refuse)
        error = next(kind(schema, registry=_REGISTRY).iter_errors(value), None)
    except (ValueError, RecursionError):
        return Fault(None)
    except referencing.exceptions.Unresolvable:
        return Fault("$ref")
    return None if error is None else Fault("/".join(map(str, error.absolute_schema_path)))


def _refuse(constant: str) -> None:
    raise ValueError(constant)


def _pattern(validator: Any, pattern: str, value: Any, _schema: Any) -> Iterator[Exception]:
    """`regex` reads Python's patterns, and is not exponential on everyday ones as `re` is."""
    import regex

    if validator.is_type(value, "string") and not regex.search(pattern, value):
        yield jsonschema.ValidationError("no match")


def _main() -> None:
    """Answers each line of `[seconds, text, schema]` with one line, or exits if time runs out."""
    for line in sys.stdin.buffer:
        seconds, text, schema = json.loads(line)
        # This timer needs no GIL, and outlives a parent that was killed.
        faulthandler.dump_traceback_later(seconds, exit=True)
        fault = fault_in(text, schema, pattern=_pattern)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(fault), flush=True)


if __name__ == "__main__":
    _main()
