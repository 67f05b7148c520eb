"""The task of one live Run.

`drive` asks the plan for a move, makes it, and asks again. Each move is one method, which commits
what it is about to do before it does it, and returns what happened. Whatever cuts a move short
comes out of it as an `Interruption`, so the plan hears of that too. No method here chooses what
follows it.

Only this task changes the Run's state. Other tasks send a message to `mailbox`, read `log`, or
take a `snapshot`.
"""

import contextlib
import functools
import logging
import random
from collections.abc import Awaitable, Callable
from typing import Concatenate, ParamSpec, TypeVar, assert_never

import attrs
import trio

from spectre import _threads
from spectre._budget import estimate
from spectre._budget.meter import Meter
from spectre._budget.progress import Progress
from spectre._budget.reservation import Quote
from spectre._catalog.credential import CallKey
from spectre._request.functions import ToolContext
from spectre._request.spec import Spec
from spectre._request.targets import Targets
from spectre._run import checkpoint, plan, tools, vetting
from spectre._run.checkpoint import Backlog
from spectre._run.log import OutputLog
from spectre._run.mailbox import Interruption, Mailbox, News
from spectre._run.outlet import End, Outlet
from spectre._run.plan import Happened, Move
from spectre._run.review import NotApproved, Registry, Rejection
from spectre._run.snapshot import Snapshot
from spectre._run.spans import Spans
from spectre._run.tools import ToolRunner
from spectre._run.writer import Writer
from spectre._sanitize import Incremental
from spectre._session import preflight
from spectre._session.audio import AudioPipe
from spectre._session.reply import Reply
from spectre._session.seam import whole_words
from spectre._session.session import Session, scrubbed
from spectre._session.timer import Timer, deadline_exceeded
from spectre._store import format, outbox, runs, steps, views
from spectre._store.database import StoreError
from spectre._store.records import (
    REPAIR,
    Begun,
    Cancel,
    Channel,
    Claim,
    Command,
    CommandPending,
    Cut,
    Opened,
    ReceiptPolicy,
    Saved,
    Steer,
)
from spectre._store.store import Store
from spectre._store.tx import Tx
from spectre._store.watches import Watches
from spectre._values import ending as endings
from spectre._values.attempt import Settlement
from spectre._values.crashes import crash, order_to_exit
from spectre._values.ending import Ending
from spectre._values.errors import Dispatch, SpectreError
from spectre._values.events import EventKind, RemoteStatus
from spectre._values.job import SERVER_CHANGED
from spectre._values.messages import Message, Role, ToolCall
from spectre._values.observation import ObservationKind
from spectre._values.output import Shown
from spectre._values.request import Operation
from spectre._values.result import Finish, Result
from spectre._values.states import HAS_AN_ANSWER, Phase
from spectre._values.turn import Returned, Said, Started, StepEnded, Turn
from spectre._values.usage import NOTHING, total
from spectre.adapter import ProviderCompleted, ProviderFailed

_P = ParamSpec("_P")
_T = TypeVar("_T")

_REMOTE_CANCEL_TIMEOUT = 5.0
_WHOLE = (Finish.TOOL_CALLS, Finish.STOP, Finish.PAUSE)
_LEAST_CAP_TO_HALVE = 512

# Jitter must not be lost to a program that seeds `random` alike in every worker.
_jitter = random.SystemRandom()
_log = logging.getLogger("spectre")


@attrs.frozen(kw_only=True)
class Assignment:
    """A Run that this Runtime has just admitted or, with `saved`, adopted."""

    claim: Claim
    key: str
    run_id: str
    receipts: ReceiptPolicy | None
    deadline: float
    spec: Spec
    targets: Targets
    opened: Opened
    wanted: bool
    streamed: bool = False
    """Its caller holds a Stream, and so must ask for any later epoch's."""
    queue: float = 0
    outlet: Outlet | None = None
    audio: AudioPipe | None = None
    saved: Saved | None = None


@attrs.frozen
class _Steered:
    """What a steer has committed. Between steps it has no `targets`, since it makes no call."""

    steer: Steer
    begun: Begun
    outlet: Outlet | None
    spec: Spec
    targets: Targets | None


class RunTask:
    """Owns one Run while this Runtime has it: its phase, epoch, step, attempt, session and log.

    `report` is told of each commit that observers may see. With no kind, it is of an ending.
    """

    __slots__ = (
        "_answer",
        "_audio",
        "_deadline",
        "_detached",
        "_inherited",
        "_key",
        "_last_steer",
        "_opened",
        "_phase",
        "_queue",
        "_receipts_required",
        "_registry",
        "_repairs_left",
        "_report",
        "_run_id",
        "_saved",
        "_session",
        "_spans",
        "_spec",
        "_step_span",
        "_stopped_its_owner",
        "_store",
        "_stored_bill",
        "_streamed",
        "_targets",
        "_turn",
        "_wanted",
        "_watches",
        "_write",
        "backlog",
        "claim",
        "gave_back",
        "log",
        "mailbox",
    )

    def __init__(
        self,
        assignment: Assignment,
        store: Store,
        watches: Watches,
        registry: Registry,
        spans: Spans,
        report: Callable[[Snapshot, ObservationKind | None], None],
    ) -> None:
        self.claim = assignment.claim
        self.mailbox = Mailbox()
        self.gave_back = False
        """Whether the store knows that the Run is live, and no longer ours."""
        self._store = store
        self._watches = watches
        self._registry = registry
        self._spans = spans
        self._step_span: contextlib.ExitStack | None = None
        self._report = report
        self._key, self._run_id = assignment.key, assignment.run_id
        self._receipts_required = assignment.receipts is not None and assignment.receipts.required
        self._deadline = assignment.deadline
        self._audio = assignment.audio
        self._wanted, self._streamed = assignment.wanted, assignment.streamed
        self._queue = assignment.queue
        self._spec, self._targets = assignment.spec, assignment.targets
        self._write = Writer(store, self.claim, self.mailbox, self._spec.limits.commit_timeout)
        self._detached = assignment.outlet is None
        self._stopped_its_owner = False
        self._last_steer: str | None = None
        self._answer: Result | None = None
        self._saved = saved = assignment.saved
        self._repairs_left = self._spec.repairs - (saved.repairs if saved else 0)
        self._turn = Turn(saved.entries if saved else ())
        epoch, step = (saved.epoch, saved.step) if saved else (1, 1)
        self.log = self._new_log(epoch, step, assignment.outlet)
        self._begin_attempt(assignment.opened)
        if saved is not None:
            self._restore(saved)

    def _new_log(self, epoch: int, step: int, outlet: Outlet | None) -> OutputLog:
        wake = functools.partial(self._watches.wake, self.claim.uid)
        return OutputLog(epoch, step, self._turn, self._spec, outlet, wake)

    def _next_log(self, outlet: Outlet | None = None) -> OutputLog:
        return self._new_log(self.log.epoch + 1, self.log.step, outlet)

    def _begin_attempt(self, opened: Opened) -> None:
        self._opened, self._phase, self._inherited = opened, Phase.PENDING, False
        self._stored_bill: Settlement | None = None  # once the attempt's whole answer is stored
        self._targets.reserved()
        self._session, self.backlog = self._new_session(self.log)

    def _new_session(
        self, log: OutputLog, progress: Progress | None = None
    ) -> tuple[Session, Backlog]:
        """With `progress`, a session for a call that was sent before."""
        opened, sent = self._opened, progress is not None
        progress = progress or Progress(Meter(opened.reservation))
        reply = Reply(progress, opened.earlier, self._spec.limits, log, sent=sent)
        compiled = self._targets.current
        key = CallKey(compiled.target.credential, self._key)
        session = Session(compiled, key, reply, self._deadline, self._audio)
        return session, Backlog(session, log, opened.attempt)

    def _sanitizer(self, log: OutputLog) -> Incremental:
        return self._registry.review(self._spec).sanitizer.incremental(log.add_reasoning)

    def _restore(self, saved: Saved) -> None:
        self._phase, self._detached = saved.phase, saved.detached
        self._inherited = saved.phase is Phase.DISPATCHED
        self.log.text += saved.channels[Channel.TEXT]
        self.log.reasoning += saved.channels[Channel.THOUGHTS]
        if self._spec.retry.interrupted:
            self._targets.tries = len(saved.tried)
            self._targets.tries_here = saved.tried.count(saved.opened.reservation.quote.model)
        if saved.dispatch is not Dispatch.NOT_SENT:
            self._session, self.backlog = self._new_session(self.log, self._saved_progress())
        if saved.phase in (Phase.TOOLS, *HAS_AN_ANSWER):
            self._stored_bill = Settlement(Dispatch.ANSWERED, saved.usage)
        if saved.answer is not None:
            self._answer = format.decode(Result, saved.answer)

    def _saved_progress(self) -> Progress:
        if self._saved is not None and self._saved.progress:
            return format.decode(Progress, self._saved.progress)
        return Progress(Meter(self._opened.reservation))

    @property
    def streaming(self) -> bool:
        """Only then is there anything for a checkpoint to save."""
        return self._phase is Phase.DISPATCHED

    def snapshot(self) -> Snapshot:
        reply, settlement, ending = self._session.reply, self._settlement(), self.log.ending
        return Snapshot(
            key=self._key,
            run_id=self._run_id,
            uid=self.claim.uid,
            epoch=self.log.epoch,
            step=self.log.step,
            usage=ending.usage if ending else total((self._opened.earlier, settlement.usage)),
            ending=ending,
            output_bytes=reply.progress.meter.size,
            request_id=reply.progress.request_id,
            cursor=reply.progress.cursor,
            phase=self._phase,
            spec=self._spec,
            compiled=self._targets.current,
            opened=self._opened,
            settlement=settlement,
            finish=reply.last.finish if isinstance(reply.last, ProviderCompleted) else None,
        )

    # The loop.

    async def drive(self) -> None:
        """Return once the Run has ended or is no longer ours. Nothing is awaited after that.

        A Ctrl-C that landed here is raised then. So is a bug in one of the plan's last moves.
        """
        with self._spans.run(self.snapshot):
            try:
                await self._follow_plan()
            finally:
                self._end_step_span()

    async def _follow_plan(self) -> None:
        news: News | None = News(Happened.ADOPTED if self._saved else Happened.RESERVED)
        order = None
        while news is not None:
            error = news.detail if isinstance(news.detail, SpectreError) else None
            facts = self._facts(error)
            move = plan.plan(facts, news.happened, error)
            try:
                news = await self._make(move, news, facts)
            except Interruption as interruption:
                news = interruption.news
            except BaseException as trouble:
                if move in plan.LAST_MOVES or isinstance(trouble, GeneratorExit):
                    raise
                if (order := order_to_exit(trouble)) is not None:
                    self.mailbox.close()
                    self._stopped_its_owner = True
                    news = News(Happened.CLOSING)
                else:
                    expected = isinstance(trouble, SpectreError)
                    news = News(Happened.FAILED, trouble if expected else crash(trouble))
        if order is not None:
            raise order

    def _facts(self, error: SpectreError | None) -> plan.Facts:
        session, targets, outlet = self._session, self._targets, self.log.outlet
        turn, spec = self._turn, self._spec
        between = self._phase is Phase.TOOLS
        retrying = error is not None or self._inherited
        return plan.Facts(
            phase=self._phase,
            durable=self._store.durable,
            detached=self._detached,
            wanted=self._wanted,
            adopted=self._saved is not None,
            awaits_reader=outlet is not None and not outlet.claimed,
            seconds_left=self._deadline - trio.current_time(),
            inherited=self._inherited,
            sent=session.reply.sent,
            dispatch=session.reply.dispatch(error),
            resumable=session.can_resume and session.reply.progress.cursor is not None,
            reconcilable=session.can_reconcile,
            findable=session.can_be_found,
            unreachable=session.unreachable,
            compiles=targets.rejection is None,
            step=self.log.step,
            max_steps=spec.max_steps,
            goes_on=self._goes_on(),
            calls_due=between and bool(turn.due),
            calls_undecided=between and bool(turn.undecided),
            calls_in_doubt=between and bool(self._in_doubt()),
            hands_back=between and turn.last_answer is not None,
            retry=spec.retry,
            tries=targets.tries,
            tries_here=targets.tries_here,
            has_fallback=targets.has_more,
            circuit_open=targets.circuit_open,
            may_halve_cap=spec.request.max_output_tokens is None
            and (self._opened.reservation.sent_cap or 0) >= _LEAST_CAP_TO_HALVE,
            jitter=_jitter.random() if retrying else 0,
            replayable=spec.request.operation is not Operation.LISTEN,
            continuable=retrying and spec.retry.interrupted and bool(self._prefix()),
            prefilled=bool(targets.prefix),
            queue=self._queue,
        )

    def _make(self, move: Move, news: News, facts: plan.Facts) -> Awaitable[News | None]:
        match move:
            case Move.AWAIT_READER:
                return self._attend(self._await_reader)
            case Move.CALL:
                return self._call()
            case Move.RETRY:
                return self._retry(news.detail, plan.pause(facts, news.detail))
            case Move.HALVE_CAP:
                self._targets.lower_cap((self._opened.reservation.sent_cap or 0) // 2)
                return self._retry(news.detail, 0)
            case Move.FALL_BACK:
                return self._fall_back(news.detail)
            case Move.DROP_PREFILL:
                self._targets.start_over()
                return self._retry(news.detail, 0)
            case Move.CONTINUE:
                return self._continue(news.detail, plan.pause(facts, news.detail))
            case Move.START_ELSEWHERE:
                return self._start_elsewhere(news.detail, plan.spread(facts))
            case Move.START_AGAIN:
                return self._start_again(news.detail, plan.pause(facts, news.detail))
            case Move.STORE_STEP:
                return self._store_step()
            case Move.RUN_TOOLS:
                return self._run_tools()
            case Move.WAIT:
                return self._wait()
            case Move.NEXT_STEP:
                return self._next_step()
            case Move.CATCH_UP:
                return self._catch_up()
            case Move.DETACH:
                return self._detach()
            case Move.RESUME:
                return self._resume()
            case Move.LISTEN:
                return self._listen()
            case Move.RECONCILE:
                return self._reconcile(news.detail)
            case Move.STORE_ANSWER:
                return self._store_answer()
            case Move.REVIEW:
                return self._review()
            case Move.REPAIR:
                return self._repair(news.detail)
            case Move.KEEP_ANSWER:
                return self._keep_answer(news.detail)
            case Move.BEGIN_EPOCH:
                return self._begin_epoch(news.detail)
            case Move.COMMIT:
                return self._end(Ending(EventKind.RESULT, result=news.detail), self._settlement())
            case Move.FAIL:
                error = news.detail or self._targets.rejection
                assert error is not None
                return self._fail(error)
            case Move.OUT_OF_STEPS:
                problem = f"the model had not finished at step {facts.step}: raise max_steps"
                return self._fail(SpectreError("too_many_steps", problem))
            case Move.OUT_OF_TIME:
                return self._fail(deadline_exceeded())
            case Move.END_IN_DOUBT:
                return self._end(endings.tool_in_doubt(self._in_doubt()[0]), self._settlement())
            case Move.CANCEL:
                return self._cancel(news.detail)
            case Move.INTERRUPT:
                return self._interrupt(closing=news.happened is Happened.CLOSING)
            case Move.HAND_OVER:
                return self._hand_over()
            case Move.AWAIT_OUTCOME:
                return self._await_outcome()
            case Move.GIVE_UP:
                return self._give_up(news.detail)
        assert_never(move)

    # From the first demand to the Result.

    async def _await_reader(self) -> News:
        assert self.log.outlet is not None
        with Timer(self._spec.limits, self._deadline) as timer:
            timer.expect("attach_timeout")
            await self.log.outlet.wait_for_claim()
        return News(Happened.READY)

    async def _call(self) -> News:
        if trio.current_time() >= self._deadline:
            raise deadline_exceeded()
        targets, cap = self._targets, self._opened.reservation.sent_cap
        self._begin_step_span()
        sanitizer = self._sanitizer(self.log)
        compiled = await targets.capped(cap)
        self._session.prepare(sanitizer, compiled, targets.prefix, targets.take_key())
        if self._receipts_required:
            await self._commit(runs.record_start)
            await self._attend(self._await_receipts)
        await self._commit(runs.dispatch)
        _log.debug("run %s: sending attempt %d", self.claim.uid, self._opened.attempt)
        self._phase = Phase.DISPATCHED
        targets.dispatched()
        try:
            news = await self._listen()
        except BaseException:
            targets.abstain()
            raise
        targets.report(news.detail)
        return news

    async def _listen(self) -> News:
        try:
            await self._attend(functools.partial(self._session.run, self._save_now))
        except SpectreError as error:
            return News(Happened.CALL_FAILED, error)
        return News(Happened.REPLIED)

    async def _save_now(self) -> None:
        if self._store.durable:
            with contextlib.suppress(StoreError):
                await checkpoint.save(self._store, {self.claim: self.backlog})

    async def _await_receipts(self) -> None:
        """Return once the sink has every receipt of this Run so far."""
        problem = (
            "this Run requires receipts, and the Runtime that adopted it has no sink: give every "
            "Runtime the same receipts="
        )
        if self._registry.has_sink:
            uid, patience = self.claim.uid, self._spec.limits.commit_timeout
            with (
                self._watches.add(uid) as watch,
                trio.move_on_at(min(self._deadline, trio.current_time() + patience)),
                contextlib.suppress(StoreError),
            ):
                await watch.until(lambda: self._store.read(outbox.is_delivered, uid), patience)
                return
            problem = (
                "the sink did not acknowledge a required receipt, so nothing was sent: check the "
                "sink"
            )
        raise SpectreError("receipt_unacknowledged", problem)

    async def _store_answer(self) -> News:
        # An answer that ends a step has had its other calls run, so it cannot be sent back.
        may_repair = self._repairs_left > 0 and self._phase is Phase.DISPATCHED
        answer = self._turn.last_answer or self._reply()
        if self._spec.identity is not None:
            answer = await self._vouch_for(answer)
        await self._commit_answer(answer, Phase.REVIEWING if may_repair else Phase.ANSWERED)
        self._end_step_span()
        return News(Happened.ANSWER_STORED)

    async def _vouch_for(self, answer: Result) -> Result:
        """A job's answer belongs to its fingerprint only if the server is still the same."""
        ask = functools.partial(
            preflight.is_same_server, self._key, self._targets.current.target, self._spec
        )
        # The answer is paid for, so it is stored before a reason to stop is heeded.
        with contextlib.suppress(Interruption):
            if await self.mailbox.attend(ask, None, grace=self._spec.limits.shutdown_grace):
                return answer
        return attrs.evolve(answer, details={**answer.details, SERVER_CHANGED: True})

    async def _commit_answer(self, answer: Result, phase: Phase) -> None:
        stored, bill = format.encode(answer), self._settlement()
        await self._commit(runs.store_answer, phase, stored, self.log.shown, bill, answer.usage)
        self._phase, self._answer, self._stored_bill = phase, answer, bill

    def _reply(self) -> Result:
        answer = self._session.answer(self._run_id)
        if answer.finish is Finish.PAUSE and answer.tool_calls:
            answer = attrs.evolve(answer, finish=Finish.TOOL_CALLS)
        if not self._spec.tools:
            return answer
        calls = tools.with_unique_ids(answer.tool_calls, self._spec.request.messages)
        if answer.finish not in _WHOLE:  # The answer was cut short, so none of ours will be run.
            calls = tuple(filter(self._is_callers, calls))
        return attrs.evolve(answer, tool_calls=calls)

    async def _review(self) -> News:
        assert self._answer is not None
        if self._phase is Phase.ANSWERED:
            self.log.mark_answered(self._answer.usage)
        review, grace = self._registry.review(self._spec), self._spec.limits.shutdown_grace
        approve = functools.partial(
            review.approve, self._answer, self._turn, self._opened.reservation, self._key
        )
        try:
            return News(Happened.APPROVED, await self.mailbox.attend(approve, None, grace=grace))
        except NotApproved as verdict:
            if verdict.withheld:
                self.log.withhold()
            return News(
                Happened.REJECTED if isinstance(verdict, Rejection) else Happened.FAILED, verdict
            )

    async def _keep_answer(self, result: Result) -> News:
        assert self._answer is not None
        await self._commit_answer(self._answer, Phase.ANSWERED)
        self.log.mark_answered(self._answer.usage)
        return News(Happened.APPROVED, result)

    async def _repair(self, rejection: Rejection) -> News:
        said = _exchange(rejection.answer, rejection.feedback, private=rejection.withheld)
        spec = self._spec.after((*self._turn.to_send(), *(one.message for one in said)))
        cut = Cut(
            endings.superseded("the answer was rejected", RemoteStatus.CONFIRMED, REPAIR),
            self.log.shown,
            attrs.evolve(self._settlement(), error=rejection.code),
            said,
        )
        try:
            await self._replace_epoch(cut, spec, await self._targets.asking(spec.request))
        except SpectreError as refusal:
            problem = f"{rejection.message}. It could not be repaired, because {refusal.message}"
            raise SpectreError(rejection.code, problem, reason=refusal.code) from None
        self._answer, self._repairs_left = None, self._repairs_left - 1
        self.mailbox.check()
        return News(Happened.RESERVED)

    # Steps and tools.

    def _is_callers(self, call: ToolCall) -> bool:
        declared = any(tool.name == call.name for tool in self._spec.request.tools)
        return declared and call.name not in self._spec.tools

    def _goes_on(self) -> bool:
        last = self._session.reply.last
        if not isinstance(last, ProviderCompleted) or last.finish not in _WHOLE:
            return False
        if not last.tool_calls:
            return last.finish is Finish.PAUSE
        return bool(self._spec.tools) and not all(map(self._is_callers, last.tool_calls))

    def _in_doubt(self) -> list[ToolCall]:
        """A call may run again only if its tool was idempotent then, and still is."""
        turn, known = self._turn, self._registry.tools
        return [c for c in turn.cut_off if not (turn.may_repeat(c) and known[c.name].idempotent)]

    def _begin_step_span(self) -> None:
        if self._spec.tools and self._step_span is None:
            self._step_span = contextlib.ExitStack()
            self._step_span.enter_context(self._spans.step(self.snapshot))

    def _end_step_span(self) -> None:
        if (span := self._step_span) is not None:
            self._step_span = None
            span.close()

    async def _store_step(self) -> News:
        spec, answer, settlement = self._spec, self._reply(), self._settlement()
        review = self._registry.review(spec)
        clean = await review.sanitized(answer)
        if review.sanitizer.streamable:
            self.log.complete_text(clean.text)
        message = clean.message
        theirs = tuple(filter(self._is_callers, answer.tool_calls))
        ours = [call for call in answer.tool_calls if not self._is_callers(call)]
        last = attrs.evolve(answer, tool_calls=theirs, finish=Finish.TOOL_CALLS) if theirs else None
        ended = StepEnded(
            message,
            self.log.text.decode(),
            self.log.reasoning.decode(),
            last,
            "" if answer.tool_calls else answer.text,
        )
        may_ask = bool(theirs) or self.log.step < spec.max_steps
        items = await vetting.vet(ours, spec, self._registry.tools, self._key, may_ask=may_ask)
        known = len(self._turn.entries)
        self.log.extend(await self._commit(steps.store_step, known, [ended, *items], settlement))
        self._phase, self._stored_bill = Phase.TOOLS, settlement
        self._end_step_span()
        self._report(self.snapshot(), ObservationKind.STEP_COMMITTED)
        return News(Happened.CALLS_MOVED)

    async def _run_tools(self) -> News:
        """Run the calls that are due. Whatever stops this, the results so far are committed."""
        limits = self._spec.limits
        async with tools.open_runner(self._deadline, limits.max_tool_result_bytes) as runner:
            try:
                await self._tend(runner)
            except Interruption as interruption:
                if (happened := interruption.news.happened) is Happened.CLOSING:
                    await runner.wait_for_all(limits.shutdown_grace)
                if happened in (Happened.CLOSING, Happened.CANCELLED):
                    await self._store_results(runner)
                raise
        return News(Happened.CALLS_MOVED)

    async def _tend(self, runner: ToolRunner) -> None:
        refusal = None
        while True:
            try:
                await self._store_results(runner)
                if refusal is None and not runner.any_cut_off:
                    await self._start_calls(runner)
                if runner.idle:
                    break
                await self._attend(runner.wait)
            except SpectreError as error:  # The budget's. Calls that have begun may finish.
                refusal = error
            except Interruption as interruption:
                if interruption.news.happened is not Happened.STEERED:
                    raise
                await self._begin_epoch(interruption.news.detail)
        if refusal is not None:
            raise refusal

    async def _start_calls(self, runner: ToolRunner) -> None:
        spec, known = self._spec, self._registry.tools
        room = spec.limits.max_parallel_tools - len(runner.running)
        if not (calls := [call for call in self._turn.due if not runner.has(call)][:room]):
            return
        intents = [Started(call.id, known[call.name].idempotent) for call in calls]
        needs = None if self._turn.last_answer else (await self._next_quote(), spec.budget)
        self.mailbox.check()
        stored = await self._commit(steps.start_calls, len(self._turn.entries), intents, needs)
        self.log.extend(stored)
        for call in calls:
            key = format.digest(self.claim.uid, call.id)[:32]
            context = ToolContext(key=self._key, run_id=self._run_id, idempotency_key=key)
            runner.start(call, known[call.name], context, self._spans.tool(call))

    async def _next_quote(self) -> Quote:
        """The least that the next step could reserve, whatever the calls' results."""
        request = self._spec.after(self._turn.to_send()).request
        tokens = await _threads.by_size(request, estimate.input_tokens, request)
        quote = self._targets.current.quote(self._spec.duration)
        return attrs.evolve(quote, input_tokens=tokens)

    async def _store_results(self, runner: ToolRunner) -> None:
        while results := [Returned(result) for result in runner.take()]:
            known = len(self._turn.entries)
            self.log.extend(await self._write(steps.store_results, known, results))

    async def _wait(self) -> News | None:
        known, seconds = len(self._turn.entries), self._spec.limits.approval_timeout
        if (decided := await self._commit(steps.wait, known, seconds)) is not None:
            self.log.extend(decided)
            return News(Happened.CALLS_MOVED)
        self._phase, self.gave_back = Phase.WAITING, True
        self.log.disown()
        self._report(self.snapshot(), ObservationKind.WAITING_COMMITTED)
        return None

    async def _next_step(self) -> News:
        spec = self._spec.after(self._turn.to_send())
        targets = await self._targets.asking(spec.request)
        quote = targets.quote(spec.duration)
        opened = await self._commit(steps.next_step, quote, spec.budget)
        self._spec, self._targets = spec, targets
        self.log.begin_step(self.log.step + 1)
        self._begin_attempt(opened)
        # A closing Runtime leaves the step to the next owner, which costs nothing while unsent.
        self.mailbox.check()
        return News(Happened.RESERVED)

    # Trying again.

    async def _retry(self, error: SpectreError, pause: float) -> News:
        self._targets.admit()
        return await self._reserve_next(error, pause) or News(Happened.RETRY_REFUSED, error)

    async def _fall_back(self, error: SpectreError) -> News:
        while self._targets.advance() is not None:
            if (news := await self._reserve_next(error, 0)) is not None:
                return news
        return News(Happened.ROUTE_EXHAUSTED, error)

    async def _reserve_next(self, error: SpectreError, pause: float) -> News | None:
        """Settle the failed attempt and wait for the next, unless the ledger refuses that."""
        spec, targets, settlement = self._spec, self._targets, self._settlement(error)
        terms = (targets.quote(spec.duration), spec.budget, targets.passed)
        try:
            opened = await self._commit(runs.retry, self._opened.attempt, settlement, *terms)
        except SpectreError as refusal:
            targets.pass_over(refusal)
            return None
        failed = self._session
        self._begin_attempt(opened)
        uid, model = self.claim.uid, targets.current.target.address
        _log.info("run %s: retrying with %s in %.2f s after %s", uid, model, pause, error.code)
        if settlement.hold:
            await failed.cancel(spec.limits.shutdown_grace)
        await self._attend(functools.partial(trio.sleep, pause))
        return News(Happened.READY)

    # Finishing an answer that was cut off.

    def _prefix(self) -> str:
        """The text from which the current target could go on, if it could."""
        target, spec = self._targets.current.target, self._spec
        plain = not (self.log.reasoning or self._session.reply.progress.argument_bytes)
        # A call that is resumed or reconciled later would come back without its beginning.
        if not (target.model.prefill and plain) or target.outlives_connection:
            return ""
        # The text is sanitized again with its continuation, which these might not leave as it is.
        changes = spec.extensions or (spec.markup and spec.markup.starts_hidden)
        if changes or spec.request.output_schema is not None:
            return ""
        generates = spec.request.operation is Operation.GENERATE
        return (whole_words(self.log.text.decode()) or self._targets.prefix) if generates else ""

    async def _continue(self, error: SpectreError | None, pause: float) -> News:
        if await self._targets.continue_from(self._prefix()):
            self._targets.admit()
            news = await self._replace_cut(error, pause)
            if news is not None:
                return news
        return News(Happened.CANNOT_CONTINUE, error)

    async def _start_elsewhere(self, error: SpectreError | None, pause: float) -> News:
        targets, tries_here = self._targets, self._targets.tries_here
        while targets.advance() is not None:
            if (news := await self._replace_cut(error, pause)) is not None:
                return news
        targets.stay(tries_here)
        return News(Happened.NOWHERE_ELSE, error)

    async def _start_again(self, error: SpectreError | None, pause: float) -> News:
        self._targets.start_over()
        self._targets.admit()
        return await self._replace_cut(error, pause) or News(Happened.CANNOT_START_AGAIN, error)

    async def _replace_cut(self, error: SpectreError | None, pause: float) -> News | None:
        """Settle the attempt and begin an epoch with another, unless the ledger refuses that."""
        status, settlement = await self._stop_call(self._settlement(error))
        if not self._inherited:
            cause = "provider_cut"
        else:
            cause = "runtime_closed" if self._saved and self._saved.handed_over else "owner_lost"
        cut = Cut(
            endings.superseded("the answer was cut off", status, cause),
            self.log.shown,
            attrs.evolve(settlement, error=settlement.error or "interrupted"),
        )
        try:
            await self._replace_epoch(cut, self._spec, self._targets)
        except SpectreError as refusal:
            self._targets.pass_over(refusal)
            return None
        _log.info("run %s: trying again in %.2f s after %s", self.claim.uid, pause, cause)
        await self._attend(functools.partial(trio.sleep, pause))
        return News(Happened.RESERVED)

    async def _replace_epoch(self, cut: Cut, spec: Spec, targets: Targets) -> None:
        """Commit an epoch that nobody asked for, with its first attempt, or raise the refusal."""
        old, known = self.log.outlet, len(self._turn.entries)
        outlet = old.successor() if old is not None and self._streamed else None
        # A `generate` goes on by itself, but another owner should not unless it has a `run_id`.
        detached = outlet is None and (self._wanted or self._detached)
        terms = (targets.quote(spec.duration), spec.budget, targets.passed)
        begun = await self._commit(
            runs.start_again, known, self.log.epoch, cut, *terms, detached=detached
        )
        if old is not None:
            old.sequel = outlet
        self._publish(begun.superseded)
        self._spec, self._targets = spec, targets
        self.log, self._detached, self._saved = self._next_log(outlet), detached, None
        self.log.extend(begun.entries)
        self._begin_attempt(begun.opened)

    # Going on with a call that was sent before.

    async def _catch_up(self) -> News:
        assert self._saved is not None
        if self._inherited:
            self._begin_step_span()
        if self._saved.command is not None:
            await self._obey(self._saved.command)
        elif self._receipts_required:
            # Old receipts go first, but a sink that is down does not cost a paid answer.
            with contextlib.suppress(SpectreError):
                await self.mailbox.attend(self._await_receipts, None)
        return News(Happened.CAUGHT_UP)

    async def _detach(self) -> News:
        self._publish(await self._commit(runs.recover, self.log.epoch, self.log.shown, None))
        self.log, self._detached = self._next_log(), True
        if self._phase is Phase.PENDING:
            self._begin_attempt(self._opened)
        return News(Happened.CAUGHT_UP)

    async def _resume(self) -> News:
        assert self._saved is not None
        log, session, backlog = self._continuation(self._saved_progress())
        channels = self._saved.channels
        await session.reply.replay(channels[Channel.RAW], channels[Channel.REASONING])
        await self._supersede(log, session, backlog, session.reply)
        return News(Happened.RESUMED)

    async def _reconcile(self, error: SpectreError | None) -> News:
        events = await self._attend(self._session.reconcile)
        if not events:
            return News(Happened.NOT_RECONCILED, error)
        if isinstance(last := events[-1], ProviderFailed):
            return News(Happened.CALL_HAD_FAILED, last.error)
        known = self._session.reply
        fresh = Progress(Meter(self._opened.reservation), request_id=known.progress.request_id)
        # What was known stays stored, so that a second crash reconciles again.
        known.progress.cursor = None
        await self._supersede(*self._continuation(fresh), known)
        await self._session.reply.take_whole(events)
        return News(Happened.REPLIED)

    def _continuation(self, progress: Progress) -> tuple[OutputLog, Session, Backlog]:
        log = self._next_log()
        session, backlog = self._new_session(log, progress)
        session.prepare(self._sanitizer(log))
        return log, session, backlog

    async def _supersede(
        self, log: OutputLog, session: Session, backlog: Backlog, known: Reply
    ) -> None:
        """Commit the next epoch of the same provider call, with what is `known` of its bill."""
        bill = known.settlement()
        point = backlog.checkpoint(format.encode(known.progress))
        point = attrs.evolve(point, dispatch=bill.dispatch, usage=bill.usage)
        self._publish(await self._commit(runs.recover, self.log.epoch, self.log.shown, point))
        backlog.saved(point)
        self.log, self._session, self.backlog = log, session, backlog
        self._detached = True

    # Commands.

    def _attend(self, wait: Callable[[], Awaitable[_T]]) -> Awaitable[_T]:
        return self.mailbox.attend(wait, self._weigh)

    async def _commit(
        self,
        operation: Callable[Concatenate[Tx, Claim, _P], Awaitable[_T]],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> _T:
        """A write that yields to a pending command."""
        while True:
            try:
                return await self._write(operation, *args, **kwargs)
            except CommandPending as pending:
                command = pending.command
            await self._obey(command)

    async def _obey(self, command: Command) -> None:
        if isinstance(command, Cancel):
            raise Interruption(Happened.CANCELLED, command.reason)
        await self._weigh(command)

    async def _weigh(self, steer: Steer) -> None:
        """Commit the steer and interrupt the move, or record why it does not fit.

        This may run beside the Run's task, so it changes nothing but the store.
        """
        if steer.id == self._last_steer:
            return
        with self.log.freeze() as shown:
            try:
                steered = await self._commit_steer(steer, shown)
            except SpectreError as refusal:
                steered = None
                await self._write(runs.refuse_steer, steer, refusal)
        self._watches.wake(self.claim.uid)
        if steered is not None:
            raise Interruption(Happened.STEERED, steered)

    async def _commit_steer(self, steer: Steer, shown: Shown) -> _Steered | None:
        spec, known = self._spec, len(self._turn.entries)
        if spec.request.operation is not Operation.GENERATE:
            raise SpectreError("invalid_request", "only a generation can be steered: cancel it")
        # Taken before the commit, which is when the caller can first learn the verdict.
        outlet = self.mailbox.take_outlet(steer.id)
        if self._phase is Phase.TOOLS:
            begun = await self._write(steps.steer, known, steer)
            return _Steered(steer, begun, outlet, spec, None) if begun else None
        said = _exchange(shown.text.decode(), steer.text)
        spec = spec.after((*self._turn.to_send(), *(one.message for one in said)))
        targets = await self._targets.asking(spec.request)
        cut = Cut(
            endings.superseded("the Run was steered", self._session.status_if_dropped()),
            shown,
            attrs.evolve(self._settlement(by_choice=True), error="superseded"),
            said,
        )
        quote = targets.quote(spec.duration)
        begun = await self._write(runs.steer, known, steer, cut, quote, spec.budget)
        return _Steered(steer, begun, outlet, spec, targets) if begun else None

    async def _begin_epoch(self, new: _Steered) -> News:
        ending, epoch = new.begun.superseded, self.log.epoch
        if new.targets is not None:
            settlement = self._settlement(by_choice=True)
            status = await self._session.tell_to_stop(settlement, self._patience())
            if status is not ending.remote_status:
                ending = attrs.evolve(ending, remote_status=status)
                # The next write will meet the same trouble, and is the one to report it.
                with contextlib.suppress(Interruption):
                    await self._write(runs.note_remote_status, epoch, status)
        self.log.extend(logged for logged in new.begun.entries if logged.epoch <= epoch)
        self._publish(ending)
        self._spec, self._last_steer, self._saved = new.spec, new.steer.id, None
        self._detached, self._streamed = new.outlet is None, new.outlet is not None
        self.log = self._next_log(new.outlet)
        self.log.extend(logged for logged in new.begun.entries if logged.epoch > epoch)
        if self._detached and not new.steer.detached:
            self.mailbox.deliver(Cancel("the caller that steered it has gone"))
        if new.targets is None:
            return News(Happened.CALLS_MOVED)
        self._targets = new.targets
        self._begin_attempt(new.begun.opened)
        return News(Happened.RESERVED)

    # Endings.

    def _settlement(
        self, error: SpectreError | None = None, *, by_choice: bool = False
    ) -> Settlement:
        return self._stored_bill or self._session.reply.settlement(error, by_choice=by_choice)

    def _patience(self) -> float:
        return self._spec.limits.shutdown_grace if self.mailbox.closing else _REMOTE_CANCEL_TIMEOUT

    async def _stop_call(self, settlement: Settlement) -> tuple[RemoteStatus, Settlement]:
        if self._stored_bill is not None:
            return RemoteStatus.CONFIRMED, settlement
        return await self._session.stop(settlement, self._patience())

    async def _fail(self, error: SpectreError) -> None:
        told = scrubbed(error, self._targets.current.target.credential)
        told.request_id = told.request_id or self._session.reply.progress.request_id
        status, settlement = await self._stop_call(self._settlement(error))
        ending = Ending(EventKind.FAILED, told, status)
        if isinstance(error, NotApproved):
            ending = attrs.evolve(ending, partial_text=error.partial_text, messages=error.messages)
        await self._end(ending, settlement)

    async def _cancel(self, reason: str) -> None:
        status, settlement = await self._stop_call(self._settlement(by_choice=True))
        await self._end(endings.cancelled(reason, status), settlement)

    async def _interrupt(self, *, closing: bool) -> None:
        cause = "the Runtime closed" if closing else endings.OWNER_GONE
        status, settlement = await self._stop_call(self._settlement())
        await self._end(endings.orphaned(cause, settlement.dispatch, status), settlement)

    async def _end(self, ending: Ending, settlement: Settlement) -> None:
        never_began = ending.remote_status is RemoteStatus.NOT_STARTED
        if never_began and settlement.dispatch is Dispatch.UNKNOWN:
            settlement = Settlement(Dispatch.NOT_SENT, NOTHING)
        if self._phase is Phase.PENDING:
            self._targets.abstain()
        shown, passed = self.log.shown, self._targets.passed
        self._publish(await self._write(runs.finish, ending, shown, settlement, passed))

    def _publish(self, ending: Ending) -> None:
        self.log.end(ending)
        self._report(self.snapshot(), None)

    async def _hand_over(self) -> None:
        point, reply = self.backlog.unsaved(), self._session.reply
        if self._phase is Phase.DISPATCHED and not reply.sent:
            point = self.backlog.checkpoint(format.encode(reply.progress))  # So it costs nothing.
        await self._write(runs.release, point, blameless=not self._stopped_its_owner)
        self.gave_back, now = True, self.snapshot()
        error = SpectreError(
            "interrupted",
            "the Runtime closed, and handed the Run over: resume this stream, or follow the Run",
            dispatch=now.settlement.dispatch,
        )
        ending = Ending(
            EventKind.INTERRUPTED,
            error,
            RemoteStatus.CLOSED,
            usage=now.usage,
            partial_text=self.log.text.decode(),
            step=now.step,
            messages=self._turn.messages(),
        )
        self.log.disown(ending)
        self._report(now, ObservationKind.STREAM_INTERRUPTED)

    async def _await_outcome(self) -> None:
        """Another owner has the Run. Its word is the outcome, so the Stream waits for that."""
        uid, log, patience = self.claim.uid, self.log, self._spec.limits.commit_timeout
        end: End = SpectreError(
            "ownership_lost", "another Runtime took this Run over: follow the Run for its outcome"
        )

        async def look() -> End | None:
            if log.outlet is None or self.mailbox.closing:
                return end
            found = await self._store.read(views.excerpt, uid, log.epoch, None)
            return end if found is None else found[0].ending

        log.disown()
        with (
            self._watches.add(uid) as watch,
            trio.move_on_after(patience),
            contextlib.suppress(StoreError),
        ):
            end = await watch.until(look, patience)
        log.disown(end)

    async def _give_up(self, error: StoreError) -> None:
        _log.error("run %s: no outcome was committed: %s", self.claim.uid, error)
        self.log.disown(error)


def _exchange(answer: str, reply: str, *, private: bool = False) -> list[Said]:
    """Vendors refuse an empty turn, so an answer with no text is left out."""
    said = [Message(Role.ASSISTANT, answer)] if answer.strip() else []
    return [Said(message, private) for message in (*said, Message(Role.USER, reply))]
