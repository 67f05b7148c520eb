"""A Run's commits and waits, which are the two places where it obeys a cancel or a steer."""

from collections.abc import Awaitable, Callable
from typing import Concatenate, ParamSpec, TypeVar

import attrs
import trio

from spectre._errors.error import SpectreError
from spectre._run import news
from spectre._run.live import LiveRun
from spectre._run.mailbox import Mailbox
from spectre._run.news import Interruption
from spectre._store import runs, steps
from spectre._store.database import StoreError
from spectre._store.records import Cancel, Claim, Command, CommandPending, CutEpoch, Fenced, Steer
from spectre._store.tx import Tx
from spectre._values import ending as endings
from spectre._values import turn
from spectre._values.messages import Message, Role
from spectre._values.output import Shown
from spectre._values.request import Operation
from spectre._values.states import Phase

_P = ParamSpec("_P")
_T = TypeVar("_T")

_RETRY_PAUSE = 0.25
_SECONDS_TO_HANG_UP = 5.0


@attrs.frozen
class Controls:
    """Commits and waits for one Run. A failure of the store is raised as an `Interruption`.

    So a `SpectreError` from a write is always a rule's refusal, such as a spent budget.
    """

    _run: LiveRun
    mailbox: Mailbox

    @property
    def seconds_to_hang_up(self) -> float:
        """How long a provider gets to hear that its call is over."""
        return self._run.spec.limits.shutdown_grace if self.mailbox.closing else _SECONDS_TO_HANG_UP

    def attend(self, wait: Callable[[], Awaitable[_T]]) -> Awaitable[_T]:
        """Wait, but stop at once for a cancel, a shutdown, a new owner or an accepted steer."""
        return self.mailbox.attend(wait, self._weigh)

    def attend_to_paid_work(self, work: Callable[[], Awaitable[_T]]) -> Awaitable[_T]:
        """Work on an answer that is paid for. If the Run must stop, this gets `shutdown_grace`."""
        return self.mailbox.attend(work, None, grace=self._run.spec.limits.shutdown_grace)

    async def commit(
        self,
        operation: Callable[Concatenate[Tx, Claim, _P], Awaitable[_T]],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> _T:
        """Make a write. If the store has a pending cancel or steer, that may be obeyed first.

        A paid answer is worth waiting for, so a short outage of the store is ridden out.
        """
        store, claim = self._run.services.store, self._run.assignment.claim
        give_up = trio.current_time() + self._run.spec.limits.commit_timeout
        while True:
            try:
                return await store.write(operation, claim, *args, **kwargs)
            except CommandPending as pending:
                await self.obey(pending.command)
            except Fenced:
                raise Interruption(news.Fenced()) from None
            except StoreError as error:
                await self._ride_out(error, give_up)

    async def read(self, reading: Callable[[], Awaitable[_T]]) -> _T:
        """Attend to a read of the store, and ride out a short outage as `commit` does."""
        give_up = trio.current_time() + self._run.spec.limits.commit_timeout
        while True:
            try:
                return await self.attend(reading)
            except StoreError as error:
                await self._ride_out(error, give_up)

    async def _ride_out(self, error: StoreError, give_up: float) -> None:
        late = trio.current_time() + _RETRY_PAUSE > give_up
        if late or self.mailbox.closing or not error.retryable:
            raise Interruption(news.StoreLost(error)) from None
        await trio.sleep(_RETRY_PAUSE)

    async def obey(self, command: Command) -> None:
        if isinstance(command, Cancel):
            raise Interruption(news.Cancelled(command.reason))
        await self._weigh(command)

    async def _weigh(self, steer: Steer) -> None:
        """Commit the steer and interrupt the move, or record why it does not fit.

        This may run beside the Run's task, so it changes nothing but the store.
        """
        run = self._run
        if steer.id == run.epoch.steer_id:
            return
        with run.log.freeze() as shown:
            try:
                steered = await self._commit_steer(steer, shown)
            except SpectreError as refusal:
                steered = None
                await self.commit(runs.refuse_steer, steer, refusal)
        run.services.watches.wake(run.assignment.claim.uid)
        if steered is not None:
            raise Interruption(steered)

    async def _commit_steer(self, steer: Steer, shown: Shown) -> news.SteerApplied | None:
        """`None` if the steer was withdrawn or overtaken."""
        run, spec, known = self._run, self._run.spec, len(self._run.turn.entries)
        if spec.request.operation is not Operation.GENERATE:
            raise SpectreError("invalid_request", "only a generation can be steered: cancel it")
        # Take the outlet before the commit, since the caller may learn of the new epoch right after
        # it.
        outlet = self.mailbox.take_outlet(steer.id)
        if run.attempt.phase is Phase.TOOLS:
            await run.size_after(Message(Role.USER, steer.text))
            epoch = await self.commit(steps.steer, known, steer)
            return news.SteerApplied(steer, epoch, outlet, None) if epoch else None
        # No guard will see the text that is cut off, so a conversation's history must not have it.
        private = bool(spec.guards) and run.assignment.address is not None
        said = turn.exchange(shown.text.decode(), turn.steer(steer.text), private=private)
        targets = await run.targets_after(*(one.message for one in said))
        await targets.compile_ahead()
        cut = CutEpoch(
            endings.superseded("the Run was steered", run.attempt.session.status_if_dropped()),
            shown,
            attrs.evolve(run.attempt.settlement(by_choice=True), error="superseded"),
            said,
        )
        epoch = await self.commit(runs.steer, known, steer, cut, targets.quote(), spec.budget)
        return news.SteerApplied(steer, epoch, outlet, targets) if epoch else None
