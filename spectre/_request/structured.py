"""Checks schemas, and a model's JSON against them, off the event loop and in bounded time.

A pattern can backtrack, and a recursive `$ref` can make a check exponential in the depth of a
reply. So every check runs in a thread, and stops itself at a deadline. A check first gets a short
deadline. If it misses that, it starts again in a separate set of threads for slow checks, so that
it delays no quick one. Each key may use only a share of either set.

The validator is imported late, since most programs never need it.
"""

import contextlib
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import trio

from spectre._errors.error import SpectreError
from spectre._schemas import shapes
from spectre._schemas.patterns import Deadline, OutOfTime
from spectre._threads import Threads

if TYPE_CHECKING:
    from spectre._schemas.validator import Fault

_T = TypeVar("_T")

_A_MOMENT = 0.1
_QUICK, _SLOW = Threads(32, for_a_key=4), Threads(32, for_a_key=4)


_MOST_REMEMBERED = 128
_checked: set[object] = set()  # the classes, and the JSON of the dicts, that were found to be good


def is_known(given: object) -> bool:
    """Whether `schema_for` has seen this before, and so has nothing slow to do."""
    return given is None or _identity(given) in _checked


def schema_for(given: object) -> dict[str, Any] | None:
    """What a caller gave as `output_schema`, as a JSON Schema that is known to be valid."""
    schema = shapes.output_schema(given)
    if schema is not None and not is_known(given):
        _check(schema)
        if len(_checked) >= _MOST_REMEMBERED:
            _checked.clear()
        _checked.add(_identity(given))
    return schema


def _identity(given: Any) -> object:
    try:
        return (json.dumps(given),) if isinstance(given, dict) else (hash(given), given)
    except (TypeError, ValueError, RecursionError):
        return object()


def _check(schema: dict[str, Any]) -> None:
    from spectre._schemas import validator

    try:
        problem = validator.schema_problem(json.loads(json.dumps(schema)))
    except (TypeError, ValueError, RecursionError) as error:
        problem = f"it is not JSON ({error})"
    if problem is not None:
        problem = f"output_schema is not a JSON Schema: {problem[:200]}"
        raise SpectreError("invalid_request", problem)


async def fault_in(text: str, schema: dict[str, Any], key: str, seconds: float) -> "Fault | None":
    def check() -> "Fault | None":
        from spectre._schemas import validator

        return validator.fault_in(text, schema)

    return await bounded(check, key, seconds)


async def bounded(check: Callable[[], _T], key: str, seconds: float) -> _T:
    """Call a check, perhaps twice, or raise `commit_timeout`. A cancel stops its thread too."""
    with trio.move_on_after(seconds):
        for threads, limit in ((_QUICK, min(_A_MOMENT, seconds)), (_SLOW, seconds)):
            deadline = Deadline(limit)
            try:
                with contextlib.suppress(OutOfTime):
                    return await threads.run(deadline.applied()(check), key=key)
            finally:
                deadline.expire()
    raise SpectreError(
        "commit_timeout",
        f"what the model wrote could not be checked against its schema in {seconds:g} s: simplify "
        "the schema, or raise commit_timeout",
    )
