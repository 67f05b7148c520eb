"""Seeing a Run from any process: in its log while it is ours, and in the store otherwise."""

from collections.abc import Callable
from typing import Self, TypeVar

import attrs
import trio

from spectre._control.retention import Retention
from spectre._errors.error import Dispatch
from spectre._instance.instances import Instances
from spectre._ownership.adoption import Adoption
from spectre._ownership.lifecycle import Lifecycle
from spectre._request.spec import Spec
from spectre._run.family import check_may_await_turn, tool_call
from spectre._run.log import OutputLog
from spectre._store import format, prompts, rows, views
from spectre._store.store import Store
from spectre._store.watches import Watch, Watches
from spectre._threads import by_size
from spectre._values.details import RunDetails, steps_of
from spectre._values.ending import Ending
from spectre._values.events import EventKind
from spectre._values.limits import Limits
from spectre._values.output import Excerpt, Position
from spectre._values.rate import WaitsFor
from spectre._values.states import Phase, RunState
from spectre._values.status import RunStatus
from spectre._values.turn import Logged

_T = TypeVar("_T")


@attrs.frozen
class Reading:
    """Finds Runs and their output. It owns nothing, and each `watch` is its caller's."""

    limits: Limits
    lifecycle: Lifecycle
    _store: Store
    _watches: Watches
    _instances: Instances
    _adoption: Adoption
    retention: Retention

    @property
    def durable(self) -> bool:
        return self._store.durable

    async def locate(self, key: str, run_id: str) -> tuple[str, bool]:
        """A Run's uid, and whether it has ended."""
        self.lifecycle.check_open()
        return await self._store.read(views.locate, key, run_id)

    async def check_may_await(self, key: str, run_id: str) -> None:
        """Raise if the caller is a tool, and the Run cannot end before that tool has returned."""
        if (under := tool_call.get()) is not None and under.family.holds_up:
            status = await self.status(key, run_id)
            if status.conversation is not None and status.waits_for is WaitsFor.CONVERSATION:
                check_may_await_turn(key, status.conversation)

    async def status(self, key: str, run_id: str) -> RunStatus:
        self.lifecycle.check_open()
        uid, status = await self._store.read(views.status, key, run_id)
        if status.state is not RunState.RUNNING or (run := self._instances.live.get(uid)) is None:
            return status
        # The meter is ahead of the last checkpoint.
        now, (*earlier, last) = run.snapshot(), status.attempts
        seen = (now.phase, now.opened.attempt, now.settlement.dispatch)
        if seen != (Phase.DISPATCHED, last.number, Dispatch.ANSWERED):
            return status
        last = attrs.evolve(last, dispatch=Dispatch.ANSWERED, usage=now.settlement.usage)
        attempts = (*earlier, last)
        return attrs.evolve(status, attempts=attempts, usage=now.usage)

    async def details(self, key: str, run_id: str) -> RunDetails:
        uid, _ = await self.locate(key, run_id)
        entries: list[Logged] = []
        with self.watch(uid, run_id) as run:
            while True:
                seen = await run.look(None, Position(len(entries), reasoning=0))
                entries += seen.entries
                if not seen.more:
                    break
        status, spec = await self.status(key, run_id), await self.spec_of(uid)
        messages = spec.request.messages if spec else ()
        return RunDetails(
            status=status,
            system=spec.request.system if spec else None,
            prompt=messages[: len(messages) - spec.added] if spec else None,
            steps=tuple(steps_of(status, entries, seen.shown, seen.step)),
        )

    async def spec_of(self, uid: str) -> Spec | None:
        if (run := self._instances.live.get(uid)) is not None:
            return run.snapshot().spec
        stored = await self._store.read(prompts.request_of, uid)
        return None if stored is None else await by_size(stored, format.decode, Spec, stored)

    async def has_epoch(self, uid: str, epoch: int) -> bool:
        return await self._store.read(views.has_epoch, uid, epoch)

    async def vouches(self, key: str, uid: str, epoch: int, token_digest: str) -> bool:
        self.lifecycle.check_open()
        return await self._store.read(views.vouches, key, uid, epoch, token_digest)

    async def is_recovery(self, uid: str, epoch: int) -> bool:
        return await self._store.read(views.is_recovery, uid, epoch)

    def watch(
        self, uid: str, run_id: str, *, most: int | None = None, text: bool = False
    ) -> "RunWatch":
        return RunWatch(self, run_id, self._watches.add(uid, most=most, text=text))

    def watch_line(self, line: str) -> Watch:
        return self._watches.add(line, most=self.limits.max_waiters)

    def live_log(self, uid: str) -> OutputLog | None:
        return run.log if (run := self._instances.live.get(uid)) else None

    async def stored(
        self, uid: str, epoch: int | None, position: Position | None
    ) -> Excerpt | None:
        """Read an excerpt from the store. If the Run has no owner, try to adopt it."""
        self.lifecycle.check_open()
        if (found := await self._store.read(views.excerpt, uid, epoch, position)) is None:
            return None
        excerpt, orphan = found
        if orphan is not None:
            self._adoption.consider(orphan)
        return excerpt


@attrs.define(eq=False)
class RunWatch:
    """One reader's subscription to one Run, for use in a `with` block."""

    _reading: Reading
    _run_id: str
    watch: Watch
    log: OutputLog | None = None
    """The live log that the last look was at, if it was not at the store."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.watch.close()

    async def look(self, epoch: int | None, position: Position | None) -> Excerpt:
        """See an epoch, by default the newest."""
        # A log is kept past its Run's task, so that its ending is seen even at shutdown.
        logs = (self._reading.live_log(self.watch.uid), self.log)
        self.log = next((log for log in logs if log and _shows(log, epoch)), None)
        self.watch.polls = self.log is None
        if self.log is not None:
            return self.log.excerpt(position)
        if (excerpt := await self._reading.stored(self.watch.uid, epoch, position)) is None:
            raise rows.not_found(self._run_id)
        # Only this process can decide a call that waits in the memory store.
        self.watch.polls = self._reading.durable or excerpt.waits_for is not WaitsFor.APPROVAL
        return excerpt

    async def until(
        self, epoch: int | None, position: Position | None, find: Callable[[Excerpt], _T | None]
    ) -> _T:
        async def look() -> _T | None:
            return find(await self.look(epoch, position))

        return await self.watch.until(look, self._reading.limits.commit_timeout)

    async def ending(self, epoch: int | None = None) -> Ending:
        """How an epoch ends or, by default, how the Run does."""
        await trio.lowlevel.checkpoint()
        return await self.until(epoch, None, lambda seen: seen.ending if epoch else seen.outcome)


def _shows(log: OutputLog, epoch: int | None) -> bool:
    replaced = log.ending is not None and log.ending.kind is EventKind.SUPERSEDED
    return log.authoritative and (not replaced if epoch is None else log.epoch == epoch)
