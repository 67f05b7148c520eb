"""Structured output. jsonschema is imported late, since most programs never need it."""

import json
from typing import Any

from spectre._values.errors import SpectreError
from spectre._values.result import Finish, Result


def check_schema(schema: dict[str, Any]) -> None:
    import jsonschema

    try:
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        raise SpectreError(
            "invalid_request", f"output_schema is not a JSON Schema: {error.message[:200]}"
        ) from None


def check_reply(result: Result, schema: dict[str, Any]) -> None:
    import jsonschema
    import referencing.exceptions

    # An empty registry: a `$ref` to a URL is never fetched.
    validator = jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())
    try:
        error = next(validator.iter_errors(json.loads(result.text, parse_constant=_refuse)), None)
    except (ValueError, RecursionError):
        cure = "raise max_output_tokens" if result.finish is Finish.LENGTH else "ask again"
        raise SpectreError(
            "invalid_output", f"the reply is not JSON (it ended with `{result.finish}`): {cure}"
        ) from None
    except referencing.exceptions.Unresolvable:
        raise SpectreError(
            "invalid_output", "output_schema has a $ref that is not inside it: inline the target"
        ) from None
    if error is not None:
        # The place in the schema, not the value: error messages are logged.
        rule = "/".join(map(str, error.absolute_schema_path))
        raise SpectreError(
            "invalid_output", f"the reply breaks output_schema at #/{rule}: ask again"
        )


def _refuse(constant: str) -> None:
    raise ValueError(constant)
