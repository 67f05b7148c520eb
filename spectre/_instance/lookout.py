"""Seeing a Run from any process: in memory while it is ours, and in the store otherwise."""

import math

import trio

from spectre._instance.adoption import adopt_soon
from spectre._instance.node import Node
from spectre._session.transcript import Transcript
from spectre._session.watches import Watch
from spectre._store import rows, views
from spectre._store.database import StoreError
from spectre._store.records import View
from spectre._values.ending import Ending
from spectre._values.events import EventKind

# With a checkpoint every half second, this keeps a follower under a second behind.
_POLL = 0.2
# While the store is announcing changes, polling is only for a lapsed lease or a lost notice.
_SLOW_POLL = 1.0


class Lookout:
    def __init__(self, node: Node, run_id: str, watch: Watch) -> None:
        self._node = node
        self._run_id = run_id
        self._watch = watch
        self._transcript: Transcript | None = None

    async def look(self, epoch: int | None, offset: int | None) -> View:
        """See an epoch, by default the newest. Waiting on an orphan is a reason to adopt it."""
        node, uid = self._node, self._watch.uid
        # A transcript is kept past its session, so that its ending is seen even at shutdown.
        tenure = node.tenures.get(uid)
        for transcript in (tenure and tenure.session.transcript, self._transcript):
            if transcript and transcript.current and _shows(transcript, epoch):
                self._transcript = transcript
                return transcript.view(offset)
        self._transcript = None
        if (view := await self._read(epoch, offset)) is None:
            raise rows.not_found(self._run_id)
        if view.orphan is not None and uid not in node.slots:
            adopt_soon(node, view.orphan)
        return view

    async def _read(self, epoch: int | None, offset: int | None) -> View | None:
        """Owners ride out a short outage of the store, so those who wait for them do too."""
        node = self._node
        give_up = trio.current_time() + node.limits.commit_timeout
        while True:
            node.check_open()
            try:
                return await node.store.read(views.view, self._watch.uid, epoch, offset)
            except StoreError as error:
                if not error.retryable or self._watch.closed or trio.current_time() >= give_up:
                    raise
            await self._watch.wait(_SLOW_POLL)

    async def wait(self) -> None:
        """Until there may be more to see."""
        told = trio.current_time() < self._node.heard_at + _SLOW_POLL
        poll = _SLOW_POLL if told else _POLL
        await self._watch.wait(poll if self._transcript is None else math.inf)

    async def ending(self, epoch: int | None) -> Ending:
        """How an epoch ends or, with `None`, how the Run does."""
        await trio.lowlevel.checkpoint()
        while True:
            ending = (await self.look(epoch, None)).ending
            if ending is not None and (epoch or ending.kind is not EventKind.SUPERSEDED):
                return ending
            await self.wait()


def _shows(transcript: Transcript, epoch: int | None) -> bool:
    if epoch is not None:
        return transcript.epoch == epoch
    return transcript.ending is None or transcript.ending.kind is not EventKind.SUPERSEDED
