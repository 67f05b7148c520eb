"""The task of one live Run.

`drive` asks the plan for a move, makes it, and asks again. Each move is one method, here or in
one of the task's parts: `Queueing`, `ToolLoop`, `Retrying` and `Recovery`. It commits what it is
about to do before it does it, and returns the news. Whatever cuts a move short comes out of it as
an `Interruption`, so the plan hears of that too. No method chooses what follows it.

Only this task changes the Run's state. Other tasks send a message to `mailbox`, read `log`, or
take a `snapshot`.
"""

import contextlib
import functools
import logging
import random
from collections.abc import Awaitable, Mapping
from typing import assert_never

import attrs
import trio

from spectre._errors.crashes import crash, order_to_exit
from spectre._errors.error import Dispatch, SpectreError
from spectre._request.fitting import REPLACE_A_TURN, TOO_LONG, USE_A_WINDOW
from spectre._run import checkpoint, moves, news, plan
from spectre._run.checkpoint import Backlog
from spectre._run.controls import Controls
from spectre._run.family import tool_call
from spectre._run.live import Assignment, Epoch, LiveRun, Services
from spectre._run.log import OutputLog
from spectre._run.mailbox import Mailbox
from spectre._run.moves import Move
from spectre._run.news import Interruption, News
from spectre._run.outlet import End
from spectre._run.queueing import Queueing
from spectre._run.recovery import Recovery
from spectre._run.retrying import Retrying
from spectre._run.review import NotApproved, Rejection
from spectre._run.snapshot import Snapshot
from spectre._run.tool_loop import ToolLoop
from spectre._session import preflight
from spectre._session.session import scrubbed
from spectre._session.timer import Timer, deadline_exceeded
from spectre._store import format, runs, views
from spectre._store.database import StoreError
from spectre._store.records import Cancel
from spectre._values import ending as endings
from spectre._values.attempt import Settlement
from spectre._values.ending import Ending
from spectre._values.events import EventKind, RemoteStatus
from spectre._values.job import SERVER_CHANGED
from spectre._values.observation import ObservationKind
from spectre._values.request import Operation
from spectre._values.result import Finish, Result
from spectre._values.states import Phase
from spectre._values.usage import NOTHING
from spectre.adapter import ProviderCompleted

_WHOLE = (Finish.STOP, Finish.TOOL_CALLS)

# A program may seed `random` alike in every worker, and their retries would then coincide.
_jitter = random.SystemRandom()
_log = logging.getLogger("spectre")


class RunTask:
    """Drives one Run for as long as this Runtime has it."""

    __slots__ = (
        "_controls",
        "_handed_over",
        "_order_to_exit",
        "_queueing",
        "_retrying",
        "_run",
        "_tools",
        "claim",
        "mailbox",
    )

    def __init__(self, assignment: Assignment, services: Services) -> None:
        self.claim = assignment.claim
        self.mailbox = Mailbox()
        self._run = run = LiveRun(assignment, services)
        self._controls = Controls(run, self.mailbox)
        self._queueing = Queueing(run, self._controls)
        self._tools = ToolLoop(run, self._controls)
        self._retrying = Retrying(run, self._controls)
        self._handed_over = False
        self._order_to_exit: BaseException | None = None  # a Ctrl-C that landed in this task

    @property
    def log(self) -> OutputLog:
        return self._run.log

    @property
    def backlog(self) -> Backlog | None:
        """What a checkpoint could save, while a call is on the wire."""
        attempt = self._run.attempt
        return attempt.backlog if attempt.phase is Phase.DISPATCHED else None

    @property
    def tool_progress(self) -> Mapping[str, str]:
        """The newest from each tool call that is running, by its id."""
        return self._run.progress

    @property
    def gave_back(self) -> bool:
        """Whether the Run has not ended, and we have committed that it is no longer ours."""
        return self._handed_over or self._run.attempt.phase is Phase.WAITING

    @property
    def _recovery(self) -> Recovery:
        return Recovery(self._run, self._controls, self._tools)

    def snapshot(self) -> Snapshot:
        return self._run.snapshot()

    # The loop.

    async def drive(self) -> None:
        """Return once the Run has ended or is no longer ours. Nothing is awaited after that.

        A Ctrl-C that landed here is raised then. So is a bug in one of the plan's last moves.
        """
        last: News | None = news.Adopted() if self._run.epoch.adopted else news.Reserved()
        tool_call.set(None)  # What this Run's own guards call is no child of a tool that began it.
        with self._run.services.spans.run(self.snapshot):
            try:
                while last is not None:
                    last = await self._advance(last)
            finally:
                self._tools.end_span()
        if self._order_to_exit is not None:
            raise self._order_to_exit

    def _advance(self, last: News) -> Awaitable[News | None]:
        return self._try(plan.plan(self._facts(last), last))

    async def _try(self, move: Move) -> News | None:
        try:
            return await self._make(move)
        except Interruption as interruption:
            return interruption.news
        except BaseException as trouble:
            # If a tool's task crashes, its nursery cancels this one. The nursery must see that.
            is_ours = isinstance(trouble, trio.Cancelled) and self._tools.is_open
            if is_ours or isinstance(trouble, GeneratorExit) or isinstance(move, moves.Last):
                raise
            if (order := order_to_exit(trouble)) is None:
                return news.Failed(trouble if isinstance(trouble, SpectreError) else crash(trouble))
            self._order_to_exit = order
            self.mailbox.close()
            return news.Closing()

    def _facts(self, last: News) -> plan.Facts:
        run = self._run
        epoch, attempt, targets, spec = run.epoch, run.attempt, run.targets, run.spec
        session, outlet = attempt.session, epoch.log.outlet
        retrying = isinstance(last, news.Setback) or attempt.inherited
        error = last.error if isinstance(last, news.Setback) else None
        return plan.Facts(
            phase=attempt.phase,
            durable=run.services.store.durable,
            detached=epoch.detached,
            wanted=run.assignment.wanted,
            adopted=epoch.adopted,
            awaits_reader=outlet is not None and not outlet.claimed,
            queued=attempt.opened.waits_for is not None,
            behind=run.is_behind,
            fitted=attempt.is_fitted,
            seconds_left=run.seconds_left,
            inherited=attempt.inherited,
            sent=session.reply.sent,
            dispatch=session.reply.dispatch(error),
            resumable=session.can_resume and session.reply.progress.cursor is not None,
            reconcilable=session.can_reconcile,
            findable=session.can_be_found,
            unreachable=session.unreachable,
            rejection=targets.rejection,
            step=epoch.log.step,
            max_steps=spec.max_steps,
            goes_on=self._tools.goes_on(),
            calls=self._tools.facts(),
            is_beyond_doubt=isinstance(last, news.Replied) and self._is_beyond_doubt(),
            retry=spec.retry,
            tries=targets.tries,
            tries_here=targets.tries_here,
            has_rate=retrying and targets.current.target.rate is not None,
            requeues=targets.requeues,
            seconds_to_queue=run.latest_deadline - trio.current_time() if retrying else 0,
            has_fallback=targets.has_more,
            circuit_open=targets.circuit_open,
            may_halve_cap=retrying and self._retrying.may_halve_cap(),
            may_shorten=_is_too_long(error) and not attempt.inherited and bool(targets.shorter()),
            jitter=_jitter.random() if retrying else 0,
            replayable=spec.request.operation is not Operation.LISTEN,
            continuable=retrying and spec.retry.interrupted and bool(self._retrying.prefix()),
            prefilled=bool(targets.prefix),
            spread_seconds=run.assignment.spread_seconds,
        )

    def _is_beyond_doubt(self) -> bool:
        spec, last = self._run.spec, self._run.attempt.session.reply.last
        has_a_say = spec.guards or spec.extensions or spec.identity is not None
        if has_a_say or spec.request.output_schema is not None or self._tools.may_have_children:
            return False
        return isinstance(last, ProviderCompleted) and last.finish in _WHOLE

    def _make(self, move: Move) -> Awaitable[News | None]:
        match move:
            case moves.AwaitReader():
                return self._controls.attend(self._await_reader)
            case moves.Call():
                return self._call()
            case moves.CompleteAtOnce():
                return self._complete_at_once()
            case moves.StoreAnswer():
                return self._store_answer()
            case moves.Review():
                return self._review()
            case moves.Complete(result):
                ending = Ending(EventKind.RESULT, result=result)
                return self._end(ending, self._run.attempt.settlement())
            case moves.Repair(rejection):
                return self._retrying.repair(rejection)
            case moves.KeepAnswer(result):
                return self._keep_answer(result)
            case moves.StoreStep():
                return self._tools.store_step()
            case moves.StartCalls():
                return self._tools.start_calls() if self._tools.is_open else self._beside_calls()
            case moves.AwaitCalls():
                return self._tools.await_calls()
            case moves.StoreResults():
                return self._tools.store_results()
            case moves.StopCalls():
                return self._tools.stop_calls(move)
            case moves.Wait():
                return self._tools.wait()
            case moves.NextStep():
                return self._tools.next_step()
            case moves.AwaitRoom():
                return self._queueing.await_room()
            case moves.AwaitEarlierTurns():
                return self._queueing.await_earlier_turns()
            case moves.FitPrompt():
                return self._queueing.fit_prompt(self._tools.family)
            case moves.TryAgain():
                return self._retrying.try_again(move)
            case moves.BeginEpoch(steered):
                return self._follow_steer(steered)
            case moves.CatchUp():
                return self._recovery.catch_up()
            case moves.Detach():
                return self._recovery.detach()
            case moves.Resume():
                return self._recovery.resume()
            case moves.Listen():
                return self._listen()
            case moves.Reconcile(error):
                return self._recovery.reconcile(error)
            case moves.Fail(error):
                return self._fail(error)
            case moves.Cancel(reason):
                return self._cancel(reason)
            case moves.Interrupt(cause):
                return self._interrupt(cause)
            case moves.HandOver():
                return self._hand_over()
            case moves.AwaitOutcome():
                return self._await_outcome()
            case moves.GiveUp(error):
                return self._give_up(error)
        assert_never(move)

    async def _beside_calls(self) -> News | None:
        """Start some tool calls, and follow the plan from inside their nursery until they end."""
        async with self._tools.open():
            last = await self._try(moves.StartCalls())
            while last is not None and self._tools.is_busy:
                last = await self._advance(last)
        return last

    # From the first reader to the Result.

    async def _await_reader(self) -> News:
        run = self._run
        assert run.log.outlet is not None
        with Timer(run.spec.limits, run.deadline) as timer:
            timer.expect("attach_timeout")
            await run.log.outlet.wait_for_claim()
        return news.Reserved()

    async def _call(self) -> News:
        run, controls = self._run, self._controls
        attempt, targets = run.attempt, run.targets
        if run.seconds_left <= 0:
            raise deadline_exceeded()
        self._tools.begin_span()
        sanitizer = run.review().sanitizer.incremental(run.log.add_reasoning)
        compiled = await targets.capped(attempt.opened.reservation.sent_cap)
        attempt.session.prepare(sanitizer, compiled, targets.prefix, targets.take_key())
        # Fetch the key before committing the intent to send. Otherwise a crash during the fetch
        # would look as if the request may have been sent.
        try:
            fetch = attempt.session.fetch_key
            await (controls.attend(fetch) if compiled.target.credential.waits else fetch())
        except SpectreError as error:
            targets.count_try()
            targets.report(error)
            return news.CallFailed(error)
        if self._run.requires_receipts:
            await controls.commit(runs.record_start)
            await controls.attend(self._run.await_receipts)
        if attempt.phase is Phase.PENDING:
            await controls.commit(runs.dispatch)
        _log.debug("run %s: sending attempt %d", self.claim.uid, attempt.opened.attempt)
        attempt.phase = Phase.DISPATCHED
        targets.count_try()
        try:
            last = await self._listen()
        except BaseException:
            targets.abstain()
            raise
        failure = last.error if isinstance(last, news.CallFailed) else None
        targets.report(failure)
        if failure is not None:
            await self._queueing.share_pause(failure)
        return last

    async def _listen(self) -> News:
        try:
            session = self._run.attempt.session
            await self._controls.attend(functools.partial(session.run, self._save_now))
        except SpectreError as error:
            return news.CallFailed(error)
        return news.Replied()

    async def _save_now(self) -> None:
        if (store := self._run.services.store).durable:
            with contextlib.suppress(StoreError):
                await checkpoint.save(store, {self.claim: self._run.attempt.backlog})

    async def _complete_at_once(self) -> None:
        run = self._run
        result = await run.review().completed(self._tools.answer(), run.turn)
        terms = (run.log.shown, run.attempt.settlement(), run.targets.passed)
        ending = await self._controls.commit(
            runs.finish, Ending(EventKind.RESULT, result=result), *terms
        )
        self._tools.end_span()
        run.log.mark_answered(ending.usage)
        run.publish(ending)

    async def _store_answer(self) -> News:
        run = self._run
        # If the answer hands calls to the caller, our own calls from it have run already, so it
        # cannot be repaired.
        may_repair = self._retrying.repairs_left > 0 and run.attempt.phase is Phase.DISPATCHED
        answer = run.turn.last_answer or self._tools.answer()
        if run.spec.identity is not None and not await self._is_same_server():
            answer = attrs.evolve(answer, details={**answer.details, SERVER_CHANGED: True})
        await self._commit_answer(answer, Phase.REVIEWING if may_repair else Phase.ANSWERED)
        self._tools.end_span()
        return news.AnswerStored()

    async def _is_same_server(self) -> bool:
        """A job's answer belongs to its fingerprint only if the server has not changed."""
        run, target = self._run, self._run.targets.current.target
        ask = functools.partial(preflight.is_same_server, run.assignment.key, target, run.spec)
        # The answer is paid for, so it is stored before a reason to stop is heeded.
        with contextlib.suppress(Interruption):
            return await self._controls.attend_to_paid_work(ask)
        return False

    async def _commit_answer(self, answer: Result, phase: Phase) -> None:
        attempt, shown = self._run.attempt, self.log.shown
        stored, bill = format.encode(answer), attempt.settlement()
        await self._controls.commit(runs.store_answer, phase, stored, shown, bill, answer.usage)
        attempt.phase, attempt.answer, attempt.stored_bill = phase, answer, bill
        if phase is Phase.ANSWERED:
            self.log.mark_answered(answer.usage)

    async def _review(self) -> News:
        run, attempt = self._run, self._run.attempt
        assert attempt.answer is not None
        terms = (attempt.answer, run.turn, attempt.opened.reservation, run.assignment.key)
        try:
            approve = functools.partial(run.review().approve, *terms)
            return news.Accepted(await self._controls.attend_to_paid_work(approve))
        except NotApproved as verdict:
            if verdict.withheld:
                run.log.withhold()
            return (
                news.Rejected(verdict) if isinstance(verdict, Rejection) else news.Failed(verdict)
            )

    async def _keep_answer(self, result: Result) -> News:
        assert self._run.attempt.answer is not None
        await self._commit_answer(self._run.attempt.answer, Phase.ANSWERED)
        return news.Accepted(result)

    async def _follow_steer(self, steered: news.SteerApplied) -> News:
        run, new, outlet = self._run, steered.epoch, steered.outlet
        ending = new.superseded
        if steered.targets is not None:
            settlement = run.attempt.settlement(by_choice=True)
            status = await run.attempt.session.tell_to_stop(
                settlement, self._controls.seconds_to_hang_up
            )
            if status is not ending.remote_status:
                ending = attrs.evolve(ending, remote_status=status)
                # If this write fails, the next one will fail in the same way and report it.
                with contextlib.suppress(Interruption):
                    await self._controls.commit(runs.note_remote_status, run.log.epoch, status)
        streamed = outlet is not None
        epoch = Epoch(run.next_log(outlet), not streamed, streamed, steer_id=steered.steer.id)
        run.begin_epoch(epoch, ending, new.entries)
        if not (streamed or steered.steer.detached):
            self.mailbox.deliver(Cancel("the caller that steered it has gone"))
        if steered.targets is None:
            return news.CallsMoved()
        run.begin_attempt(steered.targets, new.opened)
        return news.Reserved()

    # Endings.

    async def _fail(self, error: SpectreError) -> None:
        attempt = self._run.attempt
        told = scrubbed(error, self._run.targets.current.target.credential)
        if (hint := self._hint_about_history(error)) is not None:
            told.message, told.hint = f"{told.message} ({hint})", hint
        told.request_id = told.request_id or attempt.session.reply.progress.request_id
        status, settlement = await attempt.stop(
            attempt.settlement(error), self._controls.seconds_to_hang_up
        )
        ending = attrs.evolve(endings.failed(told), remote_status=status)
        if isinstance(error, NotApproved):
            ending = attrs.evolve(ending, partial_text=error.partial_text, messages=error.messages)
        await self._end(ending, settlement)

    def _hint_about_history(self, error: SpectreError) -> str | None:
        spec, history = self._run.spec, self._run.targets.basis.history.messages
        if _is_too_long(error):
            has_a_past = history or len(spec.request.messages) > 1
            generates = spec.request.operation is Operation.GENERATE
            return USE_A_WINDOW if has_a_past and generates and spec.window is None else None
        if history and (error.status in (400, 422) or error.code == "request_rejected"):
            return REPLACE_A_TURN
        return None

    async def _cancel(self, reason: str) -> None:
        attempt = self._run.attempt
        status, settlement = await attempt.stop(
            attempt.settlement(by_choice=True), self._controls.seconds_to_hang_up
        )
        await self._end(endings.cancelled(reason, status), settlement)

    async def _interrupt(self, cause: str) -> None:
        attempt = self._run.attempt
        status, settlement = await attempt.stop(
            attempt.settlement(), self._controls.seconds_to_hang_up
        )
        await self._end(endings.orphaned(cause, settlement.dispatch, status), settlement)

    async def _end(self, ending: Ending, settlement: Settlement) -> None:
        run = self._run
        never_began = ending.remote_status is RemoteStatus.NOT_STARTED
        if never_began and settlement.dispatch is Dispatch.UNKNOWN:
            settlement = Settlement(Dispatch.NOT_SENT, NOTHING)
        if not run.attempt.session.reply.sent:
            run.targets.abstain()
        await self._tools.end_children()
        terms = (ending, run.log.shown, settlement, run.targets.passed)
        run.publish(await self._controls.commit(runs.finish, *terms))

    async def _hand_over(self) -> None:
        run, attempt = self._run, self._run.attempt
        point, reply = attempt.backlog.unsaved(), attempt.session.reply
        if attempt.phase is Phase.DISPATCHED and not reply.sent:
            # This checkpoint tells the next owner that the attempt has cost nothing.
            point = attempt.backlog.checkpoint(format.encode(reply.progress))
        await self._controls.commit(runs.release, point, blameless=self._order_to_exit is None)
        self._handed_over, now = True, run.snapshot()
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
            partial_text=run.log.text.decode(),
            step=now.step,
            messages=run.turn.messages(),
        )
        run.log.disown(ending)
        run.report(ObservationKind.STREAM_INTERRUPTED)

    async def _await_outcome(self) -> None:
        """Wait for the outcome that the Run's new owner commits, and give it to the Stream."""
        services, uid, log = self._run.services, self.claim.uid, self.log
        patience = self._run.spec.limits.commit_timeout
        end: End = SpectreError(
            "ownership_lost", "another Runtime took this Run over: follow the Run for its outcome"
        )

        async def look() -> End | None:
            if log.outlet is None or self.mailbox.closing:
                return end
            found = await services.store.read(views.excerpt, uid, log.epoch, None)
            return end if found is None else found[0].ending

        log.disown()
        with (
            services.watches.add(uid) as watch,
            trio.move_on_after(patience),
            contextlib.suppress(StoreError),
        ):
            end = await watch.until(look, patience)
        log.disown(end)

    async def _give_up(self, error: SpectreError) -> None:
        _log.error("run %s: no outcome was committed: %s", self.claim.uid, error)
        self.log.disown(error)


def _is_too_long(error: SpectreError | None) -> bool:
    return error is not None and TOO_LONG in (error.code, error.reason)
