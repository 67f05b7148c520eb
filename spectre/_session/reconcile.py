"""Asking a provider how a call ended that can no longer be listened to."""

import contextlib
import functools
from collections.abc import Sequence
from typing import NoReturn

import attrs
import trio

from spectre._budget.meter import Meter
from spectre._budget.progress import Progress as Mark
from spectre._session.exchange import bounds_of
from spectre._session.session import Session, Superseded
from spectre._store import format, runs
from spectre._store.records import Checkpoint
from spectre._values import ending as endings
from spectre._values.errors import SpectreError
from spectre._values.events import RemoteStatus
from spectre._values.usage import Usage
from spectre.adapter import (
    Capability,
    ProviderCompleted,
    ProviderEvent,
    ProviderFailed,
    ProviderUsage,
)

_FIRST_POLL, _SLOWEST_POLL = 0.25, 10.0


async def settle(session: Session) -> None:
    """Raise the call's failure, or `Superseded` by an epoch that has its answer.

    Returns only if its ending cannot be learned.
    """
    session.exchange.unreachable = False
    events = await session.attend(lambda: _ask_until_known(session))
    if not events or not isinstance(events[-1], ProviderCompleted | ProviderFailed):
        return
    if isinstance(last := events[-1], ProviderFailed):
        for event in events:
            if isinstance(event, ProviderUsage):
                session.reply.mark.meter.report(event.usage)
        session.reply.last = last
        raise last.error
    mark = Mark(Meter(session.opened.reservation), request_id=session.reply.mark.request_id)
    successor = continuation(session, mark)
    successor.drive = functools.partial(_take_whole, events=events)
    # What was known stays stored, so that a second crash reconciles again.
    known, closing = attrs.evolve(session.reply.mark, cursor=None), session.reply.closing()
    point = Checkpoint(
        epoch=successor.transcript.epoch,
        attempt=session.opened.attempt,
        tails={},
        mark=format.encode(known),
        dispatch=closing.dispatch,
        usage=closing.usage,
    )
    await supersede(session, successor, point)


def is_possible(session: Session) -> bool:
    known = session.reply.mark.request_id is not None
    return known and Capability.RECONCILE in session.compiled.target.capabilities


async def final_usage(session: Session, seconds: float) -> Usage | None:
    """One look at a call that was told to stop, for the provider's own totals. Never raises."""
    events: Sequence[ProviderEvent] = ()
    if is_possible(session):
        with contextlib.suppress(Exception):
            events = await _ask(session, seconds) or ()
    meter = attrs.evolve(session.reply.mark.meter, reported_at=None)
    with contextlib.suppress(SpectreError):
        for event in events:
            if isinstance(event, ProviderUsage):
                meter.report(event.usage)
    return None if meter.reported_at is None else meter.final()


async def _ask(session: Session, seconds: float) -> Sequence[ProviderEvent] | None:
    target, request_id = session.compiled.target, session.reply.mark.request_id
    assert request_id is not None
    with trio.move_on_after(seconds), target.credential.in_use():
        bounds = bounds_of(session.spec.limits)
        return await target.adapter.reconcile(session.compiled.descriptor, bounds, request_id)
    return None


async def _ask_until_known(session: Session) -> Sequence[ProviderEvent] | None:
    if not is_possible(session):
        return None
    pause = _FIRST_POLL
    # Even past its deadline, a Run is worth one look: the answer is paid for.
    with trio.move_on_at(max(session.tenure.deadline, trio.current_time() + _SLOWEST_POLL)):
        while True:
            try:
                if (events := await _ask(session, session.spec.limits.open_timeout)) is not None:
                    return events
            except SpectreError as error:
                if not error.retryable:
                    return None
            await trio.sleep(pause)
            pause = min(pause * 2, _SLOWEST_POLL)
    return None


async def _take_whole(session: Session, *, events: Sequence[ProviderEvent]) -> None:
    step = session.spec.limits.max_events_per_item
    for start in range(0, len(events), step):
        if session.reply.last is None:
            session.reply.advance(events[start : start + step])
    await session.store_answer()


def continuation(session: Session, mark: Mark) -> Session:
    """The session of a next epoch that goes on with the same provider call."""
    successor = Session(
        session.tenure,
        session.spec,
        session.itinerary,
        session.compiled,
        epoch=session.transcript.epoch + 1,
        opened=session.opened,
        outlet=None,
    )
    successor.prepare(session.opened, mark)
    successor.reply.sent = True
    successor.reply.sanitizer = successor.new_sanitizer()
    return successor


async def supersede(session: Session, successor: Session, point: Checkpoint) -> NoReturn:
    ending = endings.superseded("the Run was recovered", RemoteStatus.CLOSED)
    stored = await session.commit(runs.resume, ending, bytes(session.transcript.text), point)
    successor.progress.saved(point)
    raise Superseded(stored, successor, same_call=True)
