"""The observer lane: local, lossy, and idle until somebody listens."""

import hashlib
from collections import OrderedDict
from typing import Self

import trio

from spectre._budget.progress import Progress as Mark
from spectre._session.session import Session
from spectre._store import format
from spectre._values.errors import SpectreError
from spectre._values.events import EventKind
from spectre._values.observation import Observation, ObservationKind
from spectre._values.states import RunState, outcome_of, state_of
from spectre._values.usage import Usage, total

_KEPT = 256


class Observer:
    """An async iterator of observations, inside `async with`. It ends when the Runtime closes.

    It keeps the newest 256, with only the latest progress of each Run. `dropped` counts the rest.
    """

    def __init__(self, lane: "ObserverLane", key: str | None) -> None:
        self._dropped = 0
        self._lane = lane
        self._key = key
        self._entered = False
        self._kept: OrderedDict[object, Observation] = OrderedDict()
        self._readers = trio.lowlevel.ParkingLot()

    @property
    def dropped(self) -> int:
        return self._dropped

    async def __aenter__(self) -> Self:
        self._entered = True
        self._lane.observers.add(self)
        self._lane.joined.unpark_all()
        return self

    async def __aexit__(self, *_exception: object) -> None:
        self._leave()

    def _leave(self) -> None:
        self._lane.observers.discard(self)
        self._readers.unpark_all()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Observation:
        if not self._entered:
            raise SpectreError("invalid_request", "an Observer sees nothing outside `async with`")
        await trio.lowlevel.checkpoint()
        while not self._kept:
            if self not in self._lane.observers:
                raise StopAsyncIteration
            await self._readers.park()
        return self._kept.popitem(last=False)[1]

    def _offer(self, uid: str, observation: Observation) -> None:
        if self._key not in (None, observation.key):
            return
        place = (uid, observation.epoch, observation.kind)
        self._dropped += self._kept.pop(place, None) is not None
        self._kept[place] = observation
        if len(self._kept) > _KEPT:
            self._kept.popitem(last=False)
            self._dropped += 1
        self._readers.unpark_all()


class ObserverLane:
    def __init__(self) -> None:
        self.observers: set[Observer] = set()
        self.joined = trio.lowlevel.ParkingLot()

    def progress(self, session: Session) -> None:
        """Publish a session's last committed checkpoint, unless that was done before."""
        if (point := session.progress.unobserved) is not None:
            session.progress.unobserved = None
            usage = total((session.reply.earlier, point.usage))
            kind, mark = ObservationKind.PROGRESS_COMMITTED, format.decode(Mark, point.mark)
            self._publish(session, kind, RunState.RUNNING, usage, mark)

    def ending(self, session: Session) -> None:
        if not self.observers:
            return
        ending, mark = session.transcript.ending, session.reply.mark
        if ending is None:
            if session.handed_over is not None:
                kind, state = ObservationKind.STREAM_INTERRUPTED, RunState.RUNNING
                self._publish(session, kind, state, session.handed_over.usage, mark, "interrupted")
            return
        if ending.kind is EventKind.SUPERSEDED:
            kind, state = ObservationKind.ATTEMPT_SUPERSEDED, RunState.RUNNING
        else:
            kind, state = ObservationKind.TERMINAL_COMMITTED, state_of(outcome_of(ending.kind))
        code = ending.error.code if ending.error else None
        if state is RunState.INTERRUPTED:
            self._publish(
                session, ObservationKind.STREAM_INTERRUPTED, state, ending.usage, mark, code
            )
        self._publish(session, kind, state, ending.usage, mark, code)

    def _publish(
        self,
        session: Session,
        kind: ObservationKind,
        state: RunState,
        usage: Usage,
        mark: Mark,
        error: str | None = None,
    ) -> None:
        observation = Observation(
            kind=kind,
            key=session.tenure.key,
            run_id=session.tenure.run_id,
            epoch=session.transcript.epoch,
            state=state,
            usage=usage,
            output_bytes=mark.meter.size,
            request_id_digest=_digest(mark.request_id),
            cursor_digest=_digest(mark.cursor),
            error=error,
        )
        for observer in self.observers:
            observer._offer(session.tenure.claim.uid, observation)

    def close(self) -> None:
        for observer in list(self.observers):
            observer._leave()


def _digest(text: str | None) -> str | None:
    return None if text is None else hashlib.sha256(text.encode(errors="replace")).hexdigest()
