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
from spectre._budget.meter import Meter
from spectre._budget.progress import Progress
from spectre._request.compile import Compiled
from spectre._request.spec import Spec
from spectre._request.targets import Targets
from spectre._run import checkpoint, plan
from spectre._run.checkpoint import Backlog
from spectre._run.log import OutputLog
from spectre._run.mailbox import Interruption, Mailbox, News
from spectre._run.outlet import End, Outlet
from spectre._run.plan import Happened, Move
from spectre._run.review import Registry
from spectre._run.writer import Writer
from spectre._sanitize import Incremental
from spectre._session.audio import AudioPipe
from spectre._session.reply import Reply
from spectre._session.session import Session, scrubbed
from spectre._session.timer import Timer, deadline_exceeded
from spectre._store import format, outbox, runs, views
from spectre._store.database import StoreError, Tx
from spectre._store.records import (
    Cancel,
    Channel,
    Claim,
    Command,
    CommandPending,
    NewEpoch,
    Opened,
    ReceiptPolicy,
    Saved,
    Steer,
    Tail,
)
from spectre._store.store import Store
from spectre._store.watches import Watches
from spectre._values import ending as endings
from spectre._values.attempt import Settlement
from spectre._values.crashes import crash, order_to_exit
from spectre._values.ending import Ending
from spectre._values.errors import Dispatch, SpectreError
from spectre._values.events import EventKind, RemoteStatus
from spectre._values.request import Operation
from spectre._values.result import Result
from spectre._values.states import Phase
from spectre._values.usage import NOTHING, Usage, total
from spectre.adapter import ProviderFailed

_P = ParamSpec("_P")
_T = TypeVar("_T")

_REMOTE_CANCEL_TIMEOUT = 5.0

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
    outlet: Outlet | None = None
    audio: AudioPipe | None = None
    saved: Saved | None = None


@attrs.frozen(kw_only=True)
class Snapshot:
    """A Run at one moment. `settlement` is what its attempt would be billed if it ended now."""

    key: str
    run_id: str
    uid: str
    epoch: int
    phase: Phase
    spec: Spec
    compiled: Compiled
    opened: Opened
    settlement: Settlement
    output_bytes: int
    request_id: str | None
    cursor: str | None
    ending: Ending | None

    @property
    def usage(self) -> Usage:
        return total((self.opened.earlier, self.settlement.usage))


@attrs.frozen
class _SteeredEpoch:
    """What a steer has committed: how the old epoch ended, and how the new one begins."""

    steer: Steer
    ending: Ending
    spec: Spec
    targets: Targets
    opened: Opened
    outlet: Outlet | None


class RunTask:
    """Owns one Run while this Runtime has it: its phase, epoch, attempt, session and log.

    `report` is told each time that an epoch ends here.
    """

    def __init__(
        self,
        assignment: Assignment,
        store: Store,
        watches: Watches,
        registry: Registry,
        report: Callable[["RunTask"], None],
    ) -> None:
        self.claim = assignment.claim
        self.mailbox = Mailbox()
        self._store = store
        self._watches = watches
        self._registry = registry
        self._report = report
        self._key, self._run_id = assignment.key, assignment.run_id
        self._receipts_required = assignment.receipts is not None and assignment.receipts.required
        self._deadline = assignment.deadline
        self._audio = assignment.audio
        self._spec, self._targets = assignment.spec, assignment.targets
        self._write = Writer(store, self.claim, self.mailbox, self._spec.limits.commit_timeout)
        self._detached = assignment.outlet is None
        self._last_steer: str | None = None
        self._answer: tuple[Result, Settlement] | None = None
        self._saved = saved = assignment.saved
        self.log = self._new_log(saved.epoch if saved else 1, assignment.outlet)
        self._begin_attempt(assignment.opened)
        if saved is not None:
            self._restore(saved)

    def _new_log(self, epoch: int, outlet: Outlet | None) -> OutputLog:
        wake = functools.partial(self._watches.wake, self.claim.uid)
        return OutputLog(epoch, self._spec, outlet, wake)

    def _begin_attempt(self, opened: Opened) -> None:
        self._opened, self._phase, self._inherited = opened, Phase.PENDING, False
        self._targets.reserved()
        self._session, self.backlog = self._new_session(self.log)

    def _new_session(
        self, log: OutputLog, progress: Progress | None = None
    ) -> tuple[Session, Backlog]:
        """With `progress`, a session for a call that was sent before."""
        opened, sent = self._opened, progress is not None
        progress = progress or Progress(Meter(opened.reservation))
        reply = Reply(progress, opened.earlier, self._spec.limits, log, sent=sent)
        session = Session(self._targets.current, reply, self._deadline, self._audio)
        return session, Backlog(session, log, opened.attempt)

    def _sanitizer(self, log: OutputLog) -> Incremental:
        on_reasoning = log.add_reasoning if self._spec.include_reasoning else None
        return self._registry.review(self._spec).sanitizer.incremental(on_reasoning)

    def _restore(self, saved: Saved) -> None:
        self._phase, self._detached = saved.phase, saved.detached
        self.log.text += saved.channels[Channel.TEXT]
        if saved.phase is not Phase.PENDING:
            self._inherited = True
            self._session, self.backlog = self._new_session(self.log, self._saved_progress())
        if saved.answer is not None:
            answer = format.decode(Result, saved.answer)
            self._answer = answer, Settlement(Dispatch.ANSWERED, saved.usage)

    def _saved_progress(self) -> Progress:
        stored = self._saved and self._saved.progress
        return (
            format.decode(Progress, stored) if stored else Progress(Meter(self._opened.reservation))
        )

    def snapshot(self) -> Snapshot:
        progress = self._session.reply.progress
        return Snapshot(
            key=self._key,
            run_id=self._run_id,
            uid=self.claim.uid,
            epoch=self.log.epoch,
            phase=self._phase,
            spec=self._spec,
            compiled=self._targets.current,
            opened=self._opened,
            settlement=self._settlement(),
            output_bytes=progress.meter.size,
            request_id=progress.request_id,
            cursor=progress.cursor,
            ending=self.log.ending,
        )

    # The loop.

    async def drive(self) -> None:
        """Return once the Run has ended or is no longer ours. Nothing is awaited after that.

        A Ctrl-C that landed here is raised then. So is a bug in one of the plan's last moves.
        """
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
                    news = News(Happened.CLOSING)
                else:
                    expected = isinstance(trouble, SpectreError)
                    news = News(Happened.FAILED, trouble if expected else crash(trouble))
        if order is not None:
            raise order

    def _facts(self, error: SpectreError | None) -> plan.Facts:
        session, targets, outlet = self._session, self._targets, self.log.outlet
        return plan.Facts(
            phase=self._phase,
            durable=self._store.durable,
            detached=self._detached,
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
            retry=self._spec.retry,
            tries=targets.tries,
            tries_here=targets.tries_here,
            has_fallback=targets.has_more,
            circuit_open=targets.circuit_open,
            jitter=0 if error is None else _jitter.random(),
        )

    def _make(self, move: Move, news: News, facts: plan.Facts) -> Awaitable[News | None]:
        match move:
            case Move.AWAIT_READER:
                return self._attend(self._await_reader)
            case Move.CALL:
                return self._call()
            case Move.RETRY:
                return self._retry(news.detail, plan.pause(facts, news.detail))
            case Move.FALL_BACK:
                return self._fall_back(news.detail)
            case Move.CATCH_UP:
                return self._catch_up()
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
            case Move.BEGIN_EPOCH:
                return self._begin_epoch(news.detail)
            case Move.COMMIT:
                return self._end(Ending(EventKind.RESULT, result=news.detail), self._settlement())
            case Move.FAIL:
                error = news.detail or self._targets.rejection
                assert error is not None
                return self._fail(error)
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
        with (timer := Timer(self._spec.limits, self._deadline)).running():
            timer.expect("attach_timeout")
            await self.log.outlet.wait_for_claim()
        return News(Happened.READY)

    async def _call(self) -> News:
        if trio.current_time() >= self._deadline:
            raise deadline_exceeded()
        targets, cap = self._targets, self._opened.reservation.cap
        sanitizer = self._sanitizer(self.log)
        self._session.prepare(sanitizer, await targets.capped(cap))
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
        answer, settlement = self._session.answer(self._run_id), self._settlement()
        text = Tail(0, bytes(self.log.text))
        stored = format.encode(answer)
        await self._commit(runs.store_answer, stored, text, settlement.usage, answer.usage)
        self._phase, self._answer = Phase.ANSWERED, (answer, settlement)
        return News(Happened.ANSWER_STORED)

    async def _review(self) -> News:
        assert self._answer is not None
        answer, _ = self._answer
        self.log.mark_answered(answer.usage)
        approve = functools.partial(self._registry.review(self._spec).approve, answer)
        grace = self._spec.limits.shutdown_grace
        return News(Happened.APPROVED, await self.mailbox.attend(approve, None, grace=grace))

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
        terms = (targets.candidate.quote(spec.duration), spec.budget, targets.passed)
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

    # Going on with a call that was sent before.

    async def _catch_up(self) -> News:
        assert self._saved is not None
        if self._saved.command is not None:
            await self._obey(self._saved.command)
        elif self._receipts_required:
            # Old receipts go first, but a sink that is down does not cost a paid answer.
            with contextlib.suppress(SpectreError):
                await self.mailbox.attend(self._await_receipts, None)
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
            raise last.error
        known = self._session.reply
        fresh = Progress(Meter(self._opened.reservation), request_id=known.progress.request_id)
        # What was known stays stored, so that a second crash reconciles again.
        known.progress.cursor = None
        await self._supersede(*self._continuation(fresh), known)
        await self._session.reply.take_whole(events)
        return News(Happened.REPLIED)

    def _continuation(self, progress: Progress) -> tuple[OutputLog, Session, Backlog]:
        log = self._new_log(self.log.epoch + 1, None)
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
        ending = endings.superseded("the Run was recovered", RemoteStatus.CLOSED)
        self._publish(await self._commit(runs.resume, ending, bytes(self.log.text), point))
        backlog.saved(point)
        self.log, self._session, self.backlog = log, session, backlog
        self._detached, self._saved = True, None

    # Commands.

    def _attend(self, wait: Callable[[], Awaitable[_T]]) -> Awaitable[_T]:
        return self.mailbox.attend(wait, self._weigh)

    async def _commit(
        self,
        operation: Callable[Concatenate[Tx, Claim, _P], _T],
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
        with self.log.freeze() as text:
            try:
                steered = await self._commit_steer(steer, text)
            except SpectreError as refusal:
                steered = None
                await self._write(runs.refuse_steer, steer, refusal)
        self._watches.wake(self.claim.uid)
        if steered is not None:
            raise Interruption(Happened.STEERED, steered)

    async def _commit_steer(self, steer: Steer, text: bytes) -> _SteeredEpoch | None:
        if self._spec.request.operation is not Operation.GENERATE:
            raise SpectreError("invalid_request", "only a generation can be steered: cancel it")
        settlement = attrs.evolve(self._settlement(by_choice=True), error="superseded")
        ending = endings.superseded("the Run was steered", self._session.status_if_dropped())
        spec = self._spec.steered(text.decode(), steer.text)
        targets = await self._targets.asking(spec.request)
        # Taken before the commit, which is when the caller can first learn the verdict.
        outlet = self.mailbox.take_outlet(steer.id)
        successor = NewEpoch(
            spec=await _threads.by_size(spec.request, format.encode, spec),
            quote=targets.candidate.quote(spec.duration),
            budget=spec.budget,
            detached=steer.detached,
            token_digest=steer.token_digest,
        )
        done = await self._write(runs.steer, steer, ending, text, settlement, successor)
        return done and _SteeredEpoch(steer, done[0], spec, targets, done[1], outlet)

    async def _begin_epoch(self, new: _SteeredEpoch) -> News:
        ending, settlement = new.ending, self._settlement(by_choice=True)
        status = await self._session.tell_to_stop(settlement, self._patience())
        if status is not ending.remote_status:
            ending = attrs.evolve(ending, remote_status=status)
            # The next write will meet the same trouble, and is the one to report it.
            with contextlib.suppress(Interruption):
                await self._write(runs.note_remote_status, self.log.epoch, status)
        self._publish(ending)
        self._spec, self._targets, self._last_steer = new.spec, new.targets, new.steer.id
        self._detached, self._saved = new.outlet is None, None
        self.log = self._new_log(self.log.epoch + 1, new.outlet)
        self._begin_attempt(new.opened)
        if self._detached and not new.steer.detached:
            self.mailbox.deliver(Cancel("the caller that steered it has gone"))
        return News(Happened.RESERVED)

    # Endings.

    def _settlement(
        self, error: SpectreError | None = None, *, by_choice: bool = False
    ) -> Settlement:
        if self._answer is not None:
            return self._answer[1]
        return self._session.reply.settlement(error, by_choice=by_choice)

    def _patience(self) -> float:
        return self._spec.limits.shutdown_grace if self.mailbox.closing else _REMOTE_CANCEL_TIMEOUT

    async def _stop_call(self, settlement: Settlement) -> tuple[RemoteStatus, Settlement]:
        if self._answer is not None:
            return RemoteStatus.CONFIRMED, settlement
        return await self._session.stop(settlement, self._patience())

    async def _fail(self, error: SpectreError) -> None:
        told = scrubbed(error, self._targets.current.target.credential)
        told.request_id = told.request_id or self._session.reply.progress.request_id
        status, settlement = await self._stop_call(self._settlement(error))
        await self._end(Ending(EventKind.FAILED, told, status), settlement)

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
        text, passed = bytes(self.log.text), self._targets.passed
        self._publish(await self._write(runs.finish, ending, text, settlement, passed))

    def _publish(self, ending: Ending) -> None:
        self.log.end(ending)
        self._report(self)

    async def _hand_over(self) -> None:
        await self._write(runs.release, self.backlog.unsaved())
        now = self.snapshot()
        error = SpectreError(
            "interrupted",
            "the Runtime closed, and handed the Run over: resume this stream, or follow the Run",
            dispatch=now.settlement.dispatch,
        )
        ending = Ending(EventKind.INTERRUPTED, error, RemoteStatus.CLOSED, usage=now.usage)
        self.log.disown(attrs.evolve(ending, partial_text=self.log.text.decode()))
        self._report(self)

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
