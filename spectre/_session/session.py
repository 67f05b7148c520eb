"""The session: drives one epoch, and commits each step before it takes it.

    first demand -> intent -> exchange (-> retry -> intent -> ...) -> answer -> review -> outcome

Anything that stops it on the way is raised, and `endings` turns that into the epoch's ending.
"""

import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable
from typing import Concatenate, ParamSpec, TypeVar

import attrs
import trio

from spectre._budget.meter import Meter
from spectre._budget.progress import Progress as Mark
from spectre._request.compile import Compiled, compile_request
from spectre._request.spec import Spec
from spectre._request.targets import Itinerary
from spectre._sanitize import Incremental, Sanitizer
from spectre._session import receipted, retries
from spectre._session.answer import answer_of
from spectre._session.exchange import Exchange
from spectre._session.mailbox import CancelHalt, Halt
from spectre._session.outlet import Outlet
from spectre._session.progress import Progress
from spectre._session.reply import Reply
from spectre._session.tenure import Tenure
from spectre._session.timer import Timer, deadline_exceeded
from spectre._session.transcript import Transcript
from spectre._store import commands, format, runs
from spectre._store.database import StoreError, Tx
from spectre._store.records import (
    Cancel,
    Claim,
    Closing,
    Command,
    CommandPending,
    NewEpoch,
    Opened,
    Steer,
    Tail,
    Verdict,
)
from spectre._values import ending as endings
from spectre._values.attempt import Attempt
from spectre._values.ending import Ending
from spectre._values.errors import Dispatch, SpectreError
from spectre._values.events import EventKind, RemoteStatus
from spectre._values.request import Operation
from spectre._values.result import Result
from spectre._values.usage import NOTHING

_P = ParamSpec("_P")
_T = TypeVar("_T")

_BYPASS = Sanitizer(None, (), structured=False)
_log = logging.getLogger("spectre")


class Superseded(Halt):
    """The next epoch is committed. `successor` drives it."""

    def __init__(self, ending: Ending, successor: "Session", *, same_call: bool) -> None:
        self.ending = ending
        self.successor = successor
        self.same_call = same_call


class Session:
    def __init__(
        self,
        tenure: Tenure,
        spec: Spec,
        itinerary: Itinerary,
        compiled: Compiled,
        *,
        epoch: int,
        opened: Opened,
        outlet: Outlet | None,
    ) -> None:
        self.tenure = tenure
        self.spec = spec
        self.itinerary = itinerary
        self.compiled = compiled
        self.detached = outlet is None
        self.transcript = Transcript(tenure.claim.uid, epoch, spec, tenure.services.watches, outlet)
        self.answered: Closing | None = None
        self.handed_over: Ending | None = None
        self.passed_last: tuple[Attempt, ...] = ()
        self.drive: Callable[[Session], Awaitable[None]] = Session.begin
        self.prepare(opened)

    def prepare(self, opened: Opened, mark: Mark | None = None) -> None:
        """Set up for an attempt that the store has reserved."""
        self.opened = opened
        self.intent_stored = False
        self.reply = Reply(
            mark or Mark(Meter(opened.reservation)),
            opened.earlier,
            self.spec.limits,
            _BYPASS.incremental(),
            self.transcript,
        )
        self.exchange = Exchange(self.compiled, self.reply, self.tenure, self._save)
        self.progress = Progress(self.exchange, opened.attempt)

    def new_sanitizer(self) -> Incremental:
        return self.tenure.services.registry.review(self.spec).sanitizer.incremental()

    # The way to a Result.

    async def begin(self) -> None:
        await self.attend(self._wait_for_demand)
        while (error := await self._try()) is not None:
            await self._retry(error)
        await self.store_answer()

    async def _wait_for_demand(self) -> None:
        if (outlet := self.transcript.outlet) is not None and not outlet.claimed:
            timer = Timer(self.spec.limits, self.tenure.deadline)
            with timer.running():
                timer.expect("attach_timeout")
                await outlet.wait_for_claim()

    async def _try(self) -> SpectreError | None:
        if trio.current_time() >= self.tenure.deadline:
            raise deadline_exceeded()
        self.reply.sanitizer = self.new_sanitizer()
        self.exchange.compiled = self.compiled.capped(self.opened.reservation.cap)
        if self.tenure.receipts is not None and self.tenure.receipts.required:
            await self.commit(runs.announce)
            await self.attend(functools.partial(receipted.acknowledged, self.tenure))
        await self.commit(runs.dispatch)
        _log.debug("run %s: sending attempt %d", self.tenure.claim.uid, self.progress.attempt)
        self.intent_stored = True
        self.itinerary.set_out()
        try:
            await self.listen()
        except BaseException as error:
            if not isinstance(error, SpectreError) or isinstance(error, StoreError):
                self.itinerary.abstain()
                raise
            self.itinerary.report(error)
            return error
        self.itinerary.report(None)
        return None

    def listen(self) -> Awaitable[None]:
        return self.attend(self.exchange.run)

    async def _retry(self, error: SpectreError) -> None:
        """Reserve the next attempt and wait for its turn, or raise `error`."""
        spec, itinerary, closing = self.spec, self.itinerary, self.reply.closing(error)
        left = self.tenure.deadline - trio.current_time()
        onward = retries.onward(spec.retry, itinerary, self.compiled, error, closing.dispatch, left)
        for step in onward:
            compiled, delay = step
            terms = (compiled.quote(spec.duration), spec.budget, itinerary.passed)
            try:
                opened = await self.commit(runs.retry, self.opened.attempt, closing, *terms)
                break
            except StoreError:
                raise
            except SpectreError as refusal:
                itinerary.pass_over(refusal)
        else:
            self.passed_last = itinerary.passed
            raise error
        uid, model = self.tenure.claim.uid, compiled.target.address
        _log.info("run %s: retrying with %s in %.2f s after %s", uid, model, delay, error.code)
        if closing.hold:
            await self.exchange.stop_remote(spec.limits.shutdown_grace)
        self.compiled = compiled
        self.prepare(opened)
        await self.attend(functools.partial(trio.sleep, delay))

    async def store_answer(self) -> None:
        answer = answer_of(self.exchange, self.tenure.run_id, self.compiled.report)
        closing = self.reply.closing()
        text = Tail(0, bytes(self.transcript.text))
        await self.commit(
            runs.store_answer, format.encode(answer), text, closing.usage, answer.usage
        )
        await self.conclude(answer, closing)

    async def conclude(self, answer: Result, closing: Closing) -> None:
        self.answered = closing
        self.transcript.mark_answered(answer.usage)
        limits, review = self.spec.limits, self.tenure.services.registry.review(self.spec)

        async def approve() -> Result:
            with trio.move_on_after(limits.commit_timeout):
                return await review.approve(answer)
            raise SpectreError(
                "commit_timeout",
                f"a guard took over {limits.commit_timeout:g} s, so the answer was not approved: "
                "speed it up, or raise commit_timeout",
            )

        result = await self.tenure.mailbox.attend(approve, None, grace=limits.shutdown_grace)
        await self.finish(Ending(EventKind.RESULT, result=result), closing)

    async def finish(self, ending: Ending, closing: Closing) -> None:
        if (
            ending.remote_status is RemoteStatus.NOT_STARTED
            and closing.dispatch is Dispatch.UNKNOWN
        ):
            closing = Closing(Dispatch.NOT_SENT, NOTHING)
        text = bytes(self.transcript.text)
        if not self.intent_stored:
            self.itinerary.abstain()
        ending = await self.tenure.write(runs.finish, ending, text, closing, self.passed_last)
        self.transcript.end(ending)

    async def _save(self) -> None:
        store = self.tenure.services.store
        if store.durable and (point := self.progress.unsaved()) is not None:
            with contextlib.suppress(StoreError):
                if not await store.write(runs.checkpoint, {self.tenure.claim: point}):
                    self.progress.saved(point)

    # Commands.

    def attend(self, wait: Callable[[], Awaitable[_T]]) -> Awaitable[_T]:
        return self.tenure.mailbox.attend(wait, self._weigh)

    async def commit(
        self,
        operation: Callable[Concatenate[Tx, Claim, _P], _T],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> _T:
        while True:
            try:
                return await self.tenure.write(operation, *args, **kwargs)
            except CommandPending as pending:
                command = pending.command
            await self.obey(command)

    async def obey(self, command: Command) -> None:
        if isinstance(command, Cancel):
            raise CancelHalt(command.reason)
        await self._weigh(command)

    async def _weigh(self, steer: Steer) -> None:
        """Raise `Superseded` if the steer fits. Otherwise record why not, and change nothing."""
        tenure, text = self.tenure, bytes(self.transcript.text)
        if steer.id == tenure.steered_by:
            return
        closing = attrs.evolve(self.reply.closing(by_choice=True), error="superseded")
        ending = endings.superseded("the Run was steered", self._status_before_telling(closing))
        spec = self.spec.steered(text.decode(), steer.text)
        # Taken before the commit, which is when the caller can first learn the verdict.
        outlet = tenure.services.successors.pop(steer.id, None)
        try:
            if spec.request.operation is not Operation.GENERATE:
                raise SpectreError("invalid_request", "only a generation can be steered: cancel it")
            compiled = compile_request(spec.request, self.compiled.target)
            successor = NewEpoch(
                spec=format.encode(spec),
                quote=compiled.quote(spec.duration),
                budget=spec.budget,
                detached=steer.detached,
                token_digest=steer.token_digest,
            )
            done = await tenure.write(runs.steer, steer, ending, text, closing, successor)
        except StoreError:
            raise
        except SpectreError as refusal:
            done, verdict = None, Verdict(refusal=refusal)
            await tenure.write(lambda tx, claim: commands.decide(tx, claim.uid, steer.id, verdict))
        tenure.services.watches.announce(tenure.claim.uid)
        if done is not None:
            tenure.steered_by = steer.id
            ending, opened = done
            session = Session(
                tenure,
                spec,
                self.itinerary.asking(spec.request),
                compiled,
                epoch=self.transcript.epoch + 1,
                opened=opened,
                outlet=outlet,
            )
            if session.detached and not steer.detached:
                tenure.mailbox.stop(CancelHalt("the caller that steered it has gone"))
            raise Superseded(ending, session, same_call=False)

    def _status_before_telling(self, closing: Closing) -> RemoteStatus:
        if closing.dispatch is Dispatch.NOT_SENT:
            return RemoteStatus.NOT_STARTED
        outlives = self.compiled.target.outlives_connection
        return RemoteStatus.AMBIGUOUS if outlives else RemoteStatus.CLOSED
