"""Structured output: checking a schema, and holding a reply to it, in bounded time.

A validator holds the GIL, so a thread would not protect the event loop from it, and a recursive
`$ref` can make its time exponential in the depth of a reply. So a check is made here only when its
cost is known to be small, which is true of everyday schemas. Any other gets a process of its own,
which is ended when its time is up.

The validator is imported late, since most programs never need it.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
from typing import TYPE_CHECKING, Any

from spectre._threads import Threads
from spectre._values.errors import SpectreError
from spectre._values.result import Finish, Result

if TYPE_CHECKING:
    from spectre._request.validator import Fault

_SECONDS_FOR_A_SCHEMA = 5.0
# The time of a check grows with the schema's parts times the reply's length.
_MOST_PARTS = 2_000
_MOST_PARTS_TIMES_LENGTH = 10_000_000
_MOST_PATTERNS = 32
_MOST_DEPTH = 100
# These change what a reference means, or have a part checked more than once.
_UNPREDICTABLE = frozenset(
    {"$id", "$dynamicRef", "$recursiveRef", "unevaluatedItems", "unevaluatedProperties"}
)
_PROCESSES = Threads(8)


class _OutOfTime(Exception):
    pass


def check_schema(schema: dict[str, Any]) -> None:
    """Blocks, for a few seconds at the worst."""
    try:
        problem = _schema_problem(json.dumps(schema))
    except (TypeError, ValueError, RecursionError) as error:
        problem = f"it is not JSON ({error})"
    except _OutOfTime:
        problem = f"it took over {_SECONDS_FOR_A_SCHEMA:g} s to read, so simplify it"
    if problem is not None:
        raise SpectreError(
            "invalid_request", f"output_schema is not a JSON Schema: {problem[:200]}"
        )


def _schema_problem(text: str) -> str | None:
    schema = json.loads(text)
    with contextlib.suppress(_OutOfTime):
        return (fault := _fault_here(schema, None)) and fault.detail
    return _schema_problem_apart(text)


@functools.lru_cache(32)
def _schema_problem_apart(text: str) -> str | None:
    fault = _fault_apart(json.loads(text), None, _SECONDS_FOR_A_SCHEMA)
    return fault and fault.detail


async def check_reply(result: Result, schema: dict[str, Any], seconds: float) -> None:
    try:
        try:
            fault = _fault_here(schema, result.text)
        except _OutOfTime:
            fault = await _PROCESSES.run(_fault_apart, schema, result.text, seconds)
    except _OutOfTime:
        raise SpectreError(
            "commit_timeout",
            f"the reply could not be checked against output_schema in {seconds:g} s: simplify the "
            "schema, or raise commit_timeout",
        ) from None
    if fault is None:
        return
    if fault.kind == "json":
        cure = "raise max_output_tokens" if result.finish is Finish.LENGTH else "ask again"
        problem = f"the reply is not JSON (it ended with `{result.finish}`): {cure}"
    elif fault.kind == "schema":
        problem = f"output_schema is not a JSON Schema: {fault.detail[:200]}"
    else:
        problem = f"the reply breaks output_schema at #/{fault.detail}: ask again"
    raise SpectreError("invalid_output", problem)


def _fault_here(schema: dict[str, Any], text: str | None) -> "Fault | None":
    """Raises `_OutOfTime` at once, unless the check is sure to be quick."""
    from spectre._request import validator

    most = min(_MOST_PARTS, _MOST_PARTS_TIMES_LENGTH // (len(text or "") + 1))
    if _expands_to_at_most(schema, most):
        with contextlib.suppress(validator.NotLinear):
            return [None, *validator.faults(schema, text, linear=True)][-1]
    raise _OutOfTime


def _expands_to_at_most(schema: dict[str, Any], most: int) -> bool:
    """Whether the schema has no more parts than this, with each `$ref` written out."""
    todo: list[tuple[Any, int]] = [(schema, 0)]
    patterns = 0
    while todo:
        part, depth = todo.pop()
        inner: list[Any] = part if isinstance(part, list) else []
        if isinstance(part, dict):
            inner = [*part.values()]
            if part.keys() & _UNPREDICTABLE or isinstance(part.get("id"), str):
                return False
            patterns += isinstance(part.get("pattern"), str)
            if isinstance(keyed := part.get("patternProperties"), dict):
                patterns += len(keyed)
            if isinstance(reference := part.get("$ref"), str):
                if (target := _definition(schema, reference)) is None:
                    return False
                inner.append(target)
        most -= len(inner)
        if most < 0 or depth > _MOST_DEPTH or patterns > _MOST_PATTERNS:
            return False
        todo += [(one, depth + 1) for one in inner]
    return True


def _definition(schema: dict[str, Any], reference: str) -> object:
    match reference.split("/"):
        case ["#", "$defs" | "definitions" as table, name] if name.isidentifier():
            definitions = schema.get(table)
            return definitions.get(name) if isinstance(definitions, dict) else None
    return None


def _fault_apart(schema: dict[str, Any], text: str | None, seconds: float) -> "Fault | None":
    from spectre._request import validator

    # -P keeps the modules beside that file from hiding those of the same name.
    ended = subprocess.run(
        [sys.executable, "-P", validator.__file__],
        input=json.dumps([seconds, schema, text]).encode(),
        capture_output=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C is for the program, which decides what becomes of a Run.
    )
    if lines := ended.stdout.splitlines():
        return validator.Fault(*json.loads(lines[-1]))
    if ended.stderr.startswith(b"Timeout"):
        raise _OutOfTime
    if ended.returncode:
        raise SpectreError(
            "internal_error", f"the process that checks schemas exited with {ended.returncode}"
        )
    return None
