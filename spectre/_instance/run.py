"""The durable handle on a Run: an address, good in any process on the same store."""

import attrs
import trio

from spectre._instance import control, waiting
from spectre._instance.follower import Follower
from spectre._instance.lookout import Lookout
from spectre._instance.node import Node
from spectre._store import housekeeping, views
from spectre._values import checks
from spectre._values.events import EventKind
from spectre._values.result import Result
from spectre._values.states import RunState
from spectre._values.status import RunStatus
from spectre._values.usage import Usage, total

# However short a timeout, the store gets this long to show an outcome that it already has.
_FIRST_LOOK = 1.0


class Run:
    """Its methods cross epochs, and raise `run_not_found` if this key has no such Run."""

    __slots__ = ("_id", "_key", "_node")

    def __init__(self, node: Node, key: str, run_id: str) -> None:
        self._node = node
        self._key = key
        self._id = checks.name("run_id", run_id)

    @property
    def id(self) -> str:
        return self._id

    def __repr__(self) -> str:
        return f"<spectre.Run id={self._id!r}>"

    async def _locate(self) -> str:
        self._node.check_open()
        return await self._node.store.read(views.locate, self._key, self._id)

    def follow(self, after: str | None = None) -> Follower:
        """The events after a `cursor`, or from the start of the newest epoch, up to the outcome."""
        self._node.check_open()
        return Follower(self._node, self._key, self._id, after)

    async def result(self, timeout: float | None = None) -> Result:
        """Wait for the outcome, and raise `SpectreError` unless it is a Result.

        A timeout, or cancelling the caller, ends only this wait.
        """
        node, seconds = self._node, waiting.seconds(timeout)
        deadline = trio.current_time() + seconds
        with waiting.at_most(seconds, floor=_FIRST_LOOK) as wait:
            uid = await self._locate()
            with node.watches.add(uid, seats=node.limits.max_waiters) as watch:
                lookout = Lookout(node, self._id, watch)
                ending = (await lookout.look(None, None)).ending
                if ending is None or ending.kind is EventKind.SUPERSEDED:
                    wait.deadline = deadline
                    ending = await lookout.ending(None)
        return ending.unwrap(self._id)

    async def cancel(self, reason: str = "the caller asked") -> None:
        """Idempotent. Does nothing once the answer is stored."""
        await control.cancel(self._node, self._key, self._id, await self._locate(), None, reason)

    async def steer(self, text: str, epoch: int | None = None) -> int:
        """Begin an epoch that also follows `text`, and return its number. It drains itself.

        With `epoch`, only that one is replaced. If the steer is refused, the Run goes on as it was
        and this raises.
        """
        if epoch is not None and not checks.is_count(epoch):
            raise checks.invalid("epoch", "a whole number", epoch)
        uid = await self._locate()
        begun, _ = await control.steer(self._node, self._key, self._id, uid, epoch, text)
        return begun

    async def status(self) -> RunStatus:
        """A look, which changes nothing and adopts nothing."""
        node = self._node
        node.check_open()
        uid, status = await node.store.read(views.status, self._key, self._id)
        if status.state is not RunState.RUNNING or uid not in node.tenures:
            return status
        # The meter is ahead of the last checkpoint.
        session, (*earlier, last) = node.tenures[uid].session, status.attempts
        if session.progress.attempt != last.number or not session.reply.has_output:
            return status
        live = session.answered or session.reply.closing()
        attempts = (*earlier, attrs.evolve(last, dispatch=live.dispatch, usage=live.usage))
        return attrs.evolve(status, attempts=attempts, usage=total(a.usage for a in attempts))

    async def resolve(self, *, billed: bool | Usage = True) -> None:
        """Settle the attempts whose bill was unknown: as reserved, as nothing, or as a `Usage`.

        Also ends a Run whose owner is gone and that nobody adopts. Raises `run_active` for one
        that is being driven.
        """
        if not isinstance(billed, bool | Usage):
            raise checks.invalid("billed", "True, False or a Usage", billed)
        self._node.check_open()
        await self._node.store.write(housekeeping.resolve, self._key, self._id, billed)

    async def delete(self) -> None:
        """Erase an ended Run's prompt and answer. What it spent stays in the ledger."""
        self._node.check_open()
        await self._node.store.write(housekeeping.delete, self._key, self._id)
