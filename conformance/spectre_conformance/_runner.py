"""Runs each check apart from the others, within a time, and reports each fault once.

A fault in an adapter would break many checks, and only one of them has the right advice. So a
check is not run once a check that it needs has failed, and an exception is reported only for the
first check that meets it.
"""

import contextlib
import ctypes
import functools
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

import attrs
import trio

from spectre import SpectreError
from spectre_conformance._bench import open_bench
from spectre_conformance._check import Breach, Check, Skip, SubjectFault, show
from spectre_conformance._checks import CHECKS, SINK_CHECKS
from spectre_conformance._report import Outcome, Report
from spectre_conformance._sink_bench import open_sink_bench
from spectre_conformance._subject import SinkSubject, Subject
from spectre_conformance._timer import TimeLimit

_GRACE = 1.0
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib")), str(Path(__file__).parent))
_SUBJECT_RULE = "The Subject's own functions work, and give what the provider would send."
_SUBJECT_FIX = "Correct the Subject. This says nothing about the adapter."


def run(subject: Subject | SinkSubject, *checks: str) -> Report:
    """Run the checks named, or else all. Blocks, and needs no event loop.

    Whatever the adapter or sink does is reported, never raised.
    """
    trial = Trial(subject, *checks)
    return Report(tuple(map(trial.outcome, checks or trial.family)))


@attrs.frozen
class _Finding:
    """A check's outcome. `origin` identifies the fault, if possible, so that it is
    reported once.
    """

    outcome: Outcome
    origin: str | None = None


class Trial:
    """Owns what has been found out about one subject. `chosen` are the checks to be reported."""

    def __init__(self, subject: Subject | SinkSubject, *chosen: str) -> None:
        self.subject = subject
        self.family: Mapping[str, Check[Any]]
        self._prepare: Callable[[TimeLimit], AbstractAsyncContextManager[Any]]
        if isinstance(subject, Subject):
            self.family, self._prepare = CHECKS, functools.partial(open_bench, subject)
        elif isinstance(subject, SinkSubject):
            self.family, self._prepare = SINK_CHECKS, lambda _: open_sink_bench(subject)
        else:
            raise SpectreError(
                "invalid_request",
                f"{show(subject)} is no subject: "
                "pass Subject(adapter, encode) or SinkSubject(sink)",
            )
        if unknown := [name for name in chosen if name not in self.family]:
            raise SpectreError(
                "invalid_request",
                f"there is no check {unknown[0]!r}: use one of {', '.join(self.family)}",
            )
        self._chosen = set(chosen or self.family)
        self._findings: dict[str, _Finding] = {}
        self._reporters: dict[str, str] = {}

    def outcome(self, name: str) -> Outcome:
        needs = self._needs(name)
        if cause := self._first_failure([need for need in needs if need in self._chosen]):
            return Outcome(name, "skipped", f"not checked until {self._reporter(cause)} passes")
        if (own := self._find(name).outcome).status != "failed":
            return own
        if (reporter := self._reporter(name)) != name:
            return Outcome(name, "skipped", f"not checked until {reporter} passes")
        return attrs.evolve(self._find(self._root(name)).outcome, check=name)

    def _root(self, failed: str) -> str:
        """The most basic failing check among this one and those it needs, whose advice is the right
        one. It may be a check that was not chosen.
        """
        return self._first_failure(self._needs(failed)) or failed

    def _reporter(self, failed: str) -> str:
        """The chosen check that reports this check's fault, which is the first to have met it."""
        root = self._root(failed)
        return self._reporters.setdefault(self._find(root).origin or root, failed)

    def _needs(self, name: str) -> list[str]:
        """All that a check presumes, however indirectly, the most basic first."""
        needed = {name}
        for check in reversed(list(self.family.values())):
            if check.name in needed:
                needed.update(check.needs)
        return [other for other in self.family if other in needed and other != name]

    def _first_failure(self, names: list[str]) -> str | None:
        return next((name for name in names if self._find(name).outcome.status == "failed"), None)

    def _find(self, name: str) -> _Finding:
        if name not in self._findings:
            self._findings[name] = _attempt(self.family[name], self._prepare, self.subject.timeout)
        return self._findings[name]


def _attempt(
    check: Check[Any],
    prepare: Callable[[TimeLimit], AbstractAsyncContextManager[Any]],
    seconds: float,
) -> _Finding:
    """In a thread, because code that blocks or spins is out of a cancel scope's reach."""
    timer, scope = TimeLimit(seconds), trio.CancelScope()
    tokens: list[trio.lowlevel.TrioToken] = []
    findings: list[_Finding] = []

    async def probe() -> None:
        tokens.append(trio.lowlevel.current_trio_token())
        with scope:
            async with prepare(timer) as prepared:
                await check.probe(prepared)

    def supervise() -> None:
        try:
            trio.run(probe, clock=timer.clock)
            findings.append(_Finding(Outcome(check.name, "passed")))
        except BaseException as error:  # noqa: BLE001 - the subject's code
            findings.append(_judge(check, error))

    thread = threading.Thread(target=supervise, name=f"conformance {check.name}", daemon=True)
    thread.start()
    while thread.is_alive() and timer.left > 0:
        thread.join(timer.left)
    if findings:
        return findings[0]
    late = f"code that was still busy or waiting after {seconds:g} s"
    with contextlib.suppress(trio.RunFinishedError):
        for token in tokens:
            token.run_sync_soon(scope.cancel)
    thread.join(min(seconds, _GRACE))
    frame = sys._current_frames().get(thread.ident or 0)
    if frame is None or not thread.is_alive():
        return _failed(check, late)
    place = _place(traceback.extract_stack(frame))
    # Left to spin, it would take the interpreter's time from every later check.
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
    )
    return _failed(check, f"{late}, in {place}", "Never block the event loop. ", place)


def _judge(check: Check[Any], error: BaseException) -> _Finding:
    notes = getattr(error, "__notes__", [])
    while isinstance(error, BaseExceptionGroup):
        error = next((e for e in error.exceptions if not isinstance(e, Skip)), error.exceptions[0])
        notes = [*getattr(error, "__notes__", []), *notes]
    if isinstance(error, Skip):
        return _Finding(Outcome(check.name, "skipped", str(error)))
    if isinstance(error, Breach):
        return _failed(check, ", ".join([str(error), *notes]))
    if isinstance(error, SubjectFault):
        found = f"{error} {_raised(error.__cause__)}" if error.__cause__ else str(error)
        blamed = attrs.evolve(check, rule=_SUBJECT_RULE, fix=_SUBJECT_FIX)
        return _failed(blamed, found, origin=found)
    found = ", ".join([_raised(error), *notes])
    origin = f"{type(error)} {_place(traceback.extract_tb(error.__traceback__))}"
    return _failed(check, found, "Deal with that exception first. ", origin)


def _raised(error: BaseException) -> str:
    return f"{show(error)} from {_place(traceback.extract_tb(error.__traceback__))}"


def _place(stack: traceback.StackSummary) -> str:
    """The innermost place in the author's code, or failing that in any."""
    own = [frame for frame in stack if not frame.filename.startswith(_LIBRARIES)]
    frame = (own or stack)[-1]
    return f"{frame.name} ({Path(frame.filename).name}:{frame.lineno})"


def _failed(check: Check[Any], found: str, first: str = "", origin: str | None = None) -> _Finding:
    detail = f"Rule:  {check.rule}\nFound: {found}\nFix:   {first}{check.fix}"
    return _Finding(Outcome(check.name, "failed", detail), origin)
