"""What of a reply has not been checkpointed yet."""

import attrs

from spectre._session.exchange import Exchange
from spectre._store import format
from spectre._store.records import Checkpoint, Lane, Tail


@attrs.define(eq=False)
class Progress:
    exchange: Exchange
    attempt: int
    unobserved: Checkpoint | None = None
    _stored: dict[Lane, int] = attrs.Factory(lambda: dict.fromkeys(Lane, 0))
    _stored_mark: bytes = b""

    def unsaved(self) -> Checkpoint | None:
        reply = self.exchange.reply
        # The cursor of a call that has ended would resume past its end.
        if not self.exchange.connected or reply.last or not self.exchange.settle_cursor():
            return None
        return None if format.encode(reply.mark) == self._stored_mark else self.checkpoint()

    def checkpoint(self) -> Checkpoint:
        reply = self.exchange.reply
        lanes = {Lane.TEXT: reply.transcript.text}
        if self.exchange.resumable:
            lanes |= {Lane.RAW: reply.raw, Lane.REASONING: reply.reasoning}
        closing = reply.closing()
        return Checkpoint(
            epoch=reply.transcript.epoch,
            attempt=self.attempt,
            tails={
                lane: Tail(start, bytes(data[start:]))
                for lane, data in lanes.items()
                if len(data) > (start := self._stored[lane])
            },
            mark=format.encode(reply.mark),
            dispatch=closing.dispatch,
            usage=closing.usage,
        )

    def saved(self, point: Checkpoint) -> None:
        self._stored_mark = point.mark
        self.unobserved = attrs.evolve(point, tails={})
        for lane, tail in point.tails.items():
            self._stored[lane] = max(self._stored[lane], tail.start + len(tail.data))
