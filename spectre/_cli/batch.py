"""Running the jobs of a file in the foreground: results on stdout, and the rest on stderr."""

import json
import shlex
import sys
from collections import Counter
from decimal import Decimal

import attrs
import msgspec
import trio

from spectre import JobResult, Priority, Runtime, SpectreError, Usage
from spectre._api.engine import Engine
from spectre._cli import exits, figures, signals, stdout, terminal
from spectre._cli.exits import Exit
from spectre._cli.job_file import JobFile
from spectre._cli.progress import ProgressBar
from spectre._cli.setup import Setup
from spectre._jobs.batch import Batch, Outcome, Status
from spectre._jobs.runner import IdentifiedJob

_DRAIN_SECONDS = 0.25


def how_to_resolve(identified: IdentifiedJob) -> str:
    key = "" if identified.key == "default" else f" --key {shlex.quote(identified.key)}"
    return (
        "the job may have been billed, and has no answer: check the provider's records, then free "
        f"it with `spectre runs resolve {identified.run_id}{key} --billed` (or --not-billed), "
        "on the same store"
    )


@attrs.define
class _CostTotal:
    cost: Decimal = Decimal(0)
    unknown: int = 0

    def add(self, usage: Usage) -> None:
        self.cost += usage.cost or 0
        self.unknown += usage.cost is None

    def __str__(self) -> str:
        parts = [figures.dollars(self.cost)] if self.cost or not self.unknown else []
        if self.unknown:
            parts.append(f"an unknown sum on {_jobs(self.unknown)}")
        return " plus ".join(parts)


@attrs.define
class Foreground:
    _file: JobFile
    _key: str
    _concurrency: int
    _wait: float
    _retry_in_doubt: bool
    _labels: dict[str, str]
    _priority: Priority
    _as_json: bool
    _batch: Batch | None = None
    _progress: ProgressBar = attrs.Factory(ProgressBar)
    _writing: trio.Lock = attrs.Factory(trio.Lock)
    _counts: Counter[Status] = attrs.Factory(Counter)
    _spent: _CostTotal = attrs.Factory(_CostTotal)
    _avoided: _CostTotal = attrs.Factory(_CostTotal)
    _failures: set[Exit] = attrs.Factory(set)
    _stopped: Exit | None = None

    async def run(self, setup: Setup) -> Exit:
        failure = None
        token, everything = trio.lowlevel.current_trio_token(), trio.CancelScope()
        with signals.handled_by(lambda code: token.run_sync_soon(self._stop, code, everything)):
            try:
                with everything:
                    async with setup.open() as engine:
                        await self._work(engine)
            except SpectreError as error:
                failure = error
        if failure is not None:
            terminal.say(exits.explain(failure))
            self._stopped = exits.for_error(failure)
        if self._batch is not None:
            if self._counts.total() < len(self._file.lines):
                for outage in self._batch.outages:
                    terminal.say(exits.explain(outage))
                    self._stopped = self._stopped or Exit.UNAVAILABLE
            if self._file.is_batch and self._counts[Status.IN_DOUBT] and not self._retry_in_doubt:
                terminal.say("to pay for the jobs in doubt again, add --retry-in-doubt")
            terminal.aside(self._closing_line())
        if len(self._failures) > 1:
            return self._stopped or Exit.FAILED
        return self._stopped or next(iter(self._failures), Exit.OK)

    async def _work(self, engine: Engine) -> None:
        file = self._file
        batch = Batch(
            engine.jobs,
            engine.capacity,
            self._key,
            self._report,
            self._say,
            self._retry_in_doubt,
            self._labels,
            self._priority,
        )
        for line in file.lines:
            try:
                await batch.add(line)
            except SpectreError as error:
                file.blame(line.number, error)
                if exits.for_error(error) not in (Exit.USAGE, Exit.REJECTED):
                    break  # The next lines would wait for the same server, or lack the same key.
        file.raise_mistakes()
        # Adoption starts only here, so that a file with a mistake in it never spends anything.
        engine.adoption.enabled, self._batch = True, batch
        try:
            if file.is_batch:
                self._progress.start(len(file.lines))
            await batch.run(self._concurrency, self._wait)
            # Closing now would leave in doubt any Run that was adopted along the way. Those that
            # are only queued are handed over again.
            while not await Runtime(engine).drain(_DRAIN_SECONDS):
                if engine.capacity.queued == len(engine.capacity.in_use):
                    break
        finally:
            self._progress.stop()

    def _stop(self, code: Exit, everything: trio.CancelScope) -> None:
        self._stopped = code
        if self._batch is None or self._batch.stopping:
            everything.cancel()
        else:
            self._batch.stopping = True
            self._say("finishing what is under way: stop again to leave it in doubt")

    def _say(self, remark: str) -> None:
        with self._progress.hidden():
            terminal.say(remark)

    async def _report(self, outcome: Outcome) -> None:
        self._counts[outcome.status] += 1
        self._spent.add(outcome.usage)
        self._avoided.add(outcome.avoided_usage)
        ending, remark = outcome.ending, _remark(outcome)
        if outcome.status in (Status.IN_FLIGHT, Status.IN_DOUBT):
            self._failures.add(Exit.CONFLICT)
        elif isinstance(ending, SpectreError):
            self._failures.add(exits.for_error(ending))
        async with self._writing:
            if self._as_json:
                await self._print(json.dumps(_document(outcome, remark)))
            elif isinstance(ending, JobResult):
                await self._print(ending.result.text)
            elif outcome.status is Status.INCOMPLETE and ending.partial_text:
                await self._print(ending.partial_text)
            if remark:
                self._say(self._file.at(outcome.line.number, remark))
            self._progress.advance()

    async def _print(self, text: str) -> None:
        """A slow reader of stdout delays the next jobs, while those under way go on."""
        assert self._batch is not None
        if sys.stdout is None:
            return
        try:
            with self._progress.hidden(only_if=sys.stdout.isatty()):
                line = terminal.printable(text) + "\n"
                await trio.to_thread.run_sync(stdout.write, line, abandon_on_cancel=True)
        except stdout.Unwritable as unwritable:
            if not self._batch.stopping:
                self._batch.stopping, self._stopped = True, unwritable.report()

    def _closing_line(self) -> str:
        counts, whole = self._counts, len(self._file.lines)
        parts = [f"{counts[one]:,} {one.replace('_', ' ')}" for one in Status if counts[one]]
        if left := whole - counts.total():
            parts.append(f"{left:,} left")
        return f"{_jobs(whole)}: {', '.join(parts)}; spent {self._spent}, avoided {self._avoided}"


def _jobs(count: int) -> str:
    return "1 job" if count == 1 else f"{count:,} jobs"


def _remark(outcome: Outcome) -> str | None:
    ending = outcome.ending
    if isinstance(ending, JobResult):
        if outcome.status is not Status.INCOMPLETE:
            return None
        return (
            f"the answer is incomplete ({ending.result.finish}): change max_output_tokens or "
            "revision for another"
        )
    if outcome.identified is not None and outcome.in_doubt:
        cause = "" if ending.code == "job_in_flight" else f"{ending.code}; "
        if not outcome.identified.jobs.store.durable:
            return f"{cause}the job may have been billed, and with no --store nothing records that"
        return cause + how_to_resolve(outcome.identified)
    return exits.explain(ending)


def _document(outcome: Outcome, remark: str | None) -> dict[str, object]:
    ending, identified = outcome.ending, outcome.identified
    done = ending if isinstance(ending, JobResult) else None
    count, error = done.input_count if done else None, None
    if isinstance(ending, SpectreError):
        error = {"code": ending.code, "message": remark}
        if outcome.status is Status.INCOMPLETE:
            error |= {"reason": ending.reason, "partial_text": ending.partial_text}
    return {
        "line": outcome.line.number,
        "task": outcome.line.job.task,
        "status": outcome.status,
        "text": done and done.result.text,
        "finish": done and done.result.finish,
        "reused": done and done.reused,
        "expires_at": done and done.expires_at and done.expires_at.isoformat(),
        "fingerprint": identified and identified.fingerprint,
        "run_id": identified and identified.run_id,
        "usage": figures.as_json(outcome.usage),
        "avoided_usage": figures.as_json(outcome.avoided_usage),
        "input_count": count and {"tokens": count.tokens, "basis": count.basis},
        "measurement": ending.measurement and msgspec.to_builtins(ending.measurement),
        "response_id": done and done.result.response_id,
        "served_model": done and done.result.served_model,
        "error": error,
    }
