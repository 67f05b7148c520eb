"""Holding JSON to a schema. This file is also a program, so it imports nothing of Spectre."""

import faulthandler
import itertools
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
_MOST_ERRORS = 5


class Fault(NamedTuple):
    """`rule` is the place in the schema, or `None` if the text is not JSON.

    `details` can quote the text, so they are for the model that wrote it, and never for a log.
    """

    rule: str | None
    details: str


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
        found = kind(schema, registry=_REGISTRY).iter_errors(value)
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


def _pattern(validator: Any, pattern: str, value: Any, _schema: Any) -> Iterator[Exception]:
    """`regex` reads Python's patterns, and is not exponential on everyday ones as `re` is."""
    import regex

    if validator.is_type(value, "string") and not regex.search(pattern, value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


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
