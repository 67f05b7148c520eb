"""Structured output: checking a schema, and holding a reply to it, in bounded time.

A pattern holds the GIL while it matches, so a thread would not protect the event loop from it, and
a recursive `$ref` can make a check exponential in the depth of a reply. So a check is made in a
thread only when its cost is known to be small. Any other goes to a worker process, which exits
when its time is up. Each key has only a share of the workers.

The validator is imported late, since most programs never need it.
"""

import atexit
import contextlib
import functools
import json
import os
import subprocess
import sys
import time
import weakref
from typing import TYPE_CHECKING, Any

import trio

from spectre._threads import Threads
from spectre._values.errors import SpectreError

if TYPE_CHECKING:
    from spectre._request.validator import Fault

# Without these, the time of a check grows only with the schema's parts times the reply's length.
_UNPREDICTABLE = frozenset(
    {
        *("pattern", "patternProperties", "uniqueItems", "$id", "$dynamicRef", "$recursiveRef"),
        *("unevaluatedItems", "unevaluatedProperties"),
    }
)
_MOST_PARTS = 2_000
_MOST_PARTS_TIMES_LENGTH = 2_000_000
_WORKERS_FOR_A_KEY = 4
_IDLE_WORKERS = 4

_HERE = Threads(4)
_APART = Threads(32)
_shares: weakref.WeakValueDictionary[object, trio.Semaphore] = weakref.WeakValueDictionary()
_idle: list[subprocess.Popen[bytes]] = []


def check_schema(schema: dict[str, Any]) -> None:
    try:
        problem = _schema_problem(json.dumps(schema))
    except (TypeError, ValueError, RecursionError) as error:
        problem = f"it is not JSON ({error})"
    if problem is not None:
        problem = f"output_schema is not a JSON Schema: {problem[:200]}"
        raise SpectreError("invalid_request", problem)


@functools.lru_cache(32)
def _schema_problem(text: str) -> str | None:
    from spectre._request import validator

    return validator.schema_problem(json.loads(text))


async def fault_in(text: str, schema: dict[str, Any], key: str, seconds: float) -> "Fault | None":
    with trio.move_on_after(seconds), contextlib.suppress(TimeoutError):
        if _is_cheap(schema, min(_MOST_PARTS, _MOST_PARTS_TIMES_LENGTH // (len(text) + 1))):
            return await _HERE.run(_fault_here, text, schema)
        whose = (trio.lowlevel.current_trio_token(), key)
        async with _shares.setdefault(whose, trio.Semaphore(_WORKERS_FOR_A_KEY)):
            return await _APART.run(_fault_apart, text, schema, seconds)
    raise SpectreError(
        "commit_timeout",
        f"the reply could not be checked against its schema in {seconds:g} s: simplify the schema, "
        "or raise commit_timeout",
    )


def _is_cheap(schema: dict[str, Any], most_parts: int) -> bool:
    """Whether it is predictable, and has no more parts than this with each `$ref` written out."""
    todo: list[Any] = [schema]
    while todo and most_parts >= 0:
        part = todo.pop()
        inner: list[Any] = part if isinstance(part, list) else []
        if isinstance(part, dict):
            if part.keys() & _UNPREDICTABLE or isinstance(part.get("id"), str):
                return False
            inner = [*part.values()]
            if isinstance(reference := part.get("$ref"), str):
                if (target := _definition(schema, reference)) is None:
                    return False
                inner.append(target)
        if (most_parts := most_parts - len(inner)) >= 0:
            todo += inner
    return most_parts >= 0


def _definition(schema: dict[str, Any], reference: str) -> object:
    match reference.split("/"):
        case ["#", "$defs" | "definitions" as table, name] if name.isidentifier():
            definitions = schema.get(table)
            return definitions.get(name) if isinstance(definitions, dict) else None
    return None


def _fault_here(text: str, schema: dict[str, Any]) -> "Fault | None":
    from spectre._request import validator

    return validator.fault_in(text, schema)


def _fault_apart(text: str, schema: dict[str, Any], seconds: float) -> "Fault | None":
    from spectre._request import validator

    worker, began, answer = _worker(validator.__file__), time.monotonic(), b""
    assert worker.stdin is not None
    assert worker.stdout is not None
    try:
        with contextlib.suppress(OSError):
            worker.stdin.write(json.dumps([seconds, text, schema]).encode() + b"\n")
            worker.stdin.flush()
            answer = worker.stdout.readline()
    finally:
        if answer and len(_idle) < _IDLE_WORKERS:
            _idle.append(worker)
        else:
            _dismiss(worker)
    if answer:
        return validator.Fault(*fault) if (fault := json.loads(answer)) else None
    if time.monotonic() - began >= seconds:
        raise TimeoutError
    problem = f"the process that checks schemas, run with {sys.executable}, ended with no answer"
    raise SpectreError("internal_error", problem)


def _worker(program: str) -> subprocess.Popen[bytes]:
    with contextlib.suppress(IndexError):
        while (worker := _idle.pop()).poll() is not None:  # as it is in a forked child
            _dismiss(worker)
        return worker
    return subprocess.Popen(
        [sys.executable, "-P", program],  # -P keeps the modules beside it from hiding others.
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # Ctrl-C is for the program, which decides what becomes of a Run.
    )


def _dismiss(worker: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError), worker:
        worker.kill()


@atexit.register
def _dismiss_all() -> None:
    while _idle:
        _dismiss(_idle.pop())
