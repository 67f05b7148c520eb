"""Runs each check apart from the others, and within a time."""

import ctypes
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TypeVar

import trio

from spectre import SpectreError
from spectre_conformance._bench import open_bench
from spectre_conformance._check import Breach, Check, Skip, show
from spectre_conformance._checks import CHECKS, SINK_CHECKS
from spectre_conformance._report import Outcome, Report
from spectre_conformance._sink_bench import open_sink_bench
from spectre_conformance._subject import SinkSubject, Subject

_T = TypeVar("_T")
_GRACE = 1.0


def run(subject: Subject | SinkSubject, *checks: str) -> Report:
    """Run the checks named, or else all. Blocks, and needs no event loop.

    Whatever the adapter or sink does is reported, never raised.
    """
    if isinstance(subject, Subject):
        return _run(CHECKS, checks, lambda: open_bench(subject), subject.timeout)
    if isinstance(subject, SinkSubject):
        return _run(SINK_CHECKS, checks, lambda: open_sink_bench(subject), subject.timeout)
    raise SpectreError(
        "invalid_request",
        f"{show(subject)} is no subject: pass Subject(adapter, encode) or SinkSubject(sink)",
    )


def _run(
    family: Mapping[str, Check[_T]],
    names: Sequence[str],
    prepare: Callable[[], AbstractAsyncContextManager[_T]],
    seconds: float,
) -> Report:
    if unknown := [name for name in names if name not in family]:
        raise SpectreError(
            "invalid_request", f"there is no check {unknown[0]!r}: use one of {', '.join(family)}"
        )
    return Report(tuple(_attempt(family[name], prepare, seconds) for name in names or family))


def _attempt(
    check: Check[_T], prepare: Callable[[], AbstractAsyncContextManager[_T]], seconds: float
) -> Outcome:
    """In a thread, because code that blocks or spins is out of a cancel scope's reach."""
    late = _failed(check, f"code that was still busy or waiting after {seconds:g} s")
    outcomes: list[Outcome] = []

    async def probe() -> Outcome:
        with trio.move_on_after(seconds):
            async with prepare() as prepared:
                await check.probe(prepared)
            return Outcome(check.name, "passed")
        return late

    def supervise() -> None:
        try:
            outcomes.append(trio.run(probe))
        except BaseException as error:  # noqa: BLE001 - the subject's code
            outcomes.append(_judge(check, error))

    thread = threading.Thread(target=supervise, name=f"conformance {check.name}", daemon=True)
    thread.start()
    thread.join(seconds + min(seconds, _GRACE))
    if outcomes:
        return outcomes[0]
    # Left to spin, it would take the interpreter's time from every later check.
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
    )
    return late


def _judge(check: Check[_T], error: BaseException) -> Outcome:
    notes = getattr(error, "__notes__", [])
    while isinstance(error, BaseExceptionGroup):
        error = next((e for e in error.exceptions if not isinstance(e, Skip)), error.exceptions[0])
        notes = [*getattr(error, "__notes__", []), *notes]
    if isinstance(error, Skip):
        return Outcome(check.name, "skipped", str(error))
    if isinstance(error, Breach):
        return _failed(check, ", ".join([str(error), *notes]))
    frame = traceback.extract_tb(error.__traceback__)[-1]
    raised = f"{show(error)} from {frame.name} ({Path(frame.filename).name}:{frame.lineno})"
    return _failed(check, ", ".join([raised, *notes]), "Deal with that exception first. ")


def _failed(check: Check[_T], finding: str, first: str = "") -> Outcome:
    detail = f"Rule:  {check.rule}\nFound: {finding}\nFix:   {first}{check.fix}"
    return Outcome(check.name, "failed", detail)
