"""Saving what live Runs have received, so that followers elsewhere and a next owner can have it."""

import itertools
from collections.abc import Mapping

import attrs

from spectre._run.log import OutputLog
from spectre._session.session import Session
from spectre._store import format, runs
from spectre._store.records import Channel, Checkpoint, Claim, Tail
from spectre._store.store import Store


@attrs.define(eq=False)
class Backlog:
    """Tracks how much of one attempt's output, in one epoch, has been stored."""

    _session: Session
    _log: OutputLog
    _attempt: int
    last: Checkpoint | None = None
    _stored: dict[Channel, int] = attrs.Factory(lambda: dict.fromkeys(Channel, 0))

    def unsaved(self) -> Checkpoint | None:
        if not (self._log.authoritative and self._session.can_be_saved()):
            return None
        progress = format.encode(self._session.reply.progress)
        return None if self.last and progress == self.last.progress else self.checkpoint(progress)

    def checkpoint(self, progress: bytes) -> Checkpoint:
        reply = self._session.reply
        channels = {Channel.TEXT: self._log.text, Channel.THOUGHTS: self._log.reasoning}
        if self._session.can_resume:
            channels |= {Channel.RAW: reply.raw, Channel.REASONING: reply.reasoning}
        settlement = reply.settlement()
        return Checkpoint(
            epoch=self._log.epoch,
            attempt=self._attempt,
            tails={
                channel: Tail(start, bytes(data[start:]))
                for channel, data in channels.items()
                if len(data) > (start := self._stored[channel])
            },
            progress=progress,
            dispatch=settlement.dispatch,
            usage=settlement.usage,
        )

    def saved(self, point: Checkpoint) -> None:
        self.last = attrs.evolve(point, tails={})
        for channel, tail in point.tails.items():
            self._stored[channel] = max(self._stored[channel], tail.start + len(tail.data))


async def save(store: Store, backlogs: Mapping[Claim, Backlog]) -> bool:
    """Store, in one commit, whatever is unsaved. Returns whether all of it landed."""
    points = {claim: point for claim, one in backlogs.items() if (point := one.unsaved())}
    changes = [runs.checkpoint(claim, point) for claim, point in points.items()]
    landed = await store.commit(changes) if changes else []
    for claim in itertools.compress(points, landed):
        backlogs[claim].saved(points[claim])
    return all(landed)
