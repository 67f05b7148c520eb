"""Going on with a Run whose owner went away. No branch here sends its request again.

| What was stored                | What happens                                       |
|--------------------------------|----------------------------------------------------|
| the answer                     | the commit is finished                             |
| a pending command              | it is obeyed first                                 |
| no intent to dispatch          | a started Run begins; a Stream's is interrupted    |
| a cursor, with `resume`        | a new epoch continues the same provider call       |
| a request id, with `reconcile` | the provider is asked until the call has an ending |
| anything else                  | interrupted if output was seen, else ambiguous     |
"""

import contextlib
import functools
from collections.abc import Sequence

import attrs
import trio

from spectre._budget.meter import Meter
from spectre._catalog.catalog import Target
from spectre._catalog.compile import Compiled, compile_request
from spectre._session import receipted
from spectre._session.endings import abandon
from spectre._session.exchange import bounds_of
from spectre._session.reply import Mark
from spectre._session.session import Session, Superseded
from spectre._session.spec import Spec
from spectre._session.tenure import Services, Tenure
from spectre._store import runs
from spectre._store.database import StoreError
from spectre._store.records import Checkpoint, Closing, Lane, Saved
from spectre._values import codec
from spectre._values import ending as endings
from spectre._values.errors import Dispatch, SpectreError
from spectre._values.events import RemoteStatus
from spectre._values.result import Result
from spectre._values.states import Phase
from spectre.adapter import (
    Capability,
    Descriptor,
    ProviderCompleted,
    ProviderEvent,
    ProviderFailed,
    ProviderUsage,
)

_CAUSE = "the Run's owner went away"
_FIRST_POLL, _SLOWEST_POLL = 0.25, 10.0


def recover(services: Services, saved: Saved, target: Target) -> Session:
    spec = codec.decode(Spec, saved.spec)
    deadline = trio.current_time() + saved.seconds_left
    tenure = Tenure(
        services,
        saved.claim,
        saved.key,
        saved.run_id,
        saved.receipts,
        deadline,
        spec.limits.commit_timeout,
    )
    fault = None
    try:
        compiled = compile_request(spec.request, target)
    except SpectreError as error:
        compiled, fault = Compiled(target, spec.request, Descriptor(body={}), ()), error
    session = _session(tenure, spec, compiled, saved, saved.epoch, _mark(saved))
    session.transcript.text += saved.lanes[Lane.TEXT]
    session.detached = saved.detached
    if saved.answer is not None:
        session.answered = Closing(Dispatch.ANSWERED, saved.usage)
    session.drive = functools.partial(_decide, saved=saved, fault=fault)
    return session


def _mark(saved: Saved) -> Mark:
    return codec.decode(Mark, saved.mark) if saved.mark else Mark(Meter(saved.opened.reservation))


def _session(
    tenure: Tenure, spec: Spec, compiled: Compiled, saved: Saved, epoch: int, mark: Mark
) -> Session:
    session = Session(
        tenure, spec, compiled, epoch=epoch, attempt=saved.attempt, opened=saved.opened, outlet=None
    )
    session.prepare(saved.attempt, saved.opened, mark)
    session.reply.sent = saved.phase is not Phase.PENDING
    return session


async def _decide(session: Session, *, saved: Saved, fault: SpectreError | None) -> None:
    if saved.receipts and saved.receipts.required and saved.command is None:
        # Old receipts go first, but a sink that is down does not cost an answer that is paid for.
        with contextlib.suppress(SpectreError):
            drain = functools.partial(receipted.acknowledged, session.tenure)
            await session.tenure.mailbox.attend(drain, None)
    if saved.answer is not None and session.answered is not None:
        await session.conclude(codec.decode(Result, saved.answer), session.answered)
        return
    if saved.command is not None:
        await session.obey(saved.command)
    if fault is not None:
        raise fault
    mark, capabilities = session.reply.mark, session.compiled.target.capabilities
    if saved.phase is Phase.PENDING and saved.detached:
        await session.begin()
    elif mark.cursor is not None and Capability.RESUME in capabilities:
        await _resume(session, saved)
    else:
        await _reconcile(session, saved)


async def _resume(session: Session, saved: Saved) -> None:
    successor = _successor(session, saved, _mark(saved))
    successor.reply.replay(saved.lanes[Lane.RAW], saved.lanes[Lane.REASONING])
    successor.drive = functools.partial(_listen, saved=saved)
    await _supersede(session, successor, successor.progress.checkpoint())


async def _listen(session: Session, *, saved: Saved) -> None:
    try:
        await session.listen()
    except StoreError:
        raise
    except SpectreError:
        if not session.exchange.unreachable:
            raise
        await _reconcile(session, saved)
    else:
        await session.store_answer()


async def _reconcile(session: Session, saved: Saved) -> None:
    events = await session.attend(lambda: _ask_until_known(session))
    if not events or not isinstance(events[-1], ProviderCompleted | ProviderFailed):
        await abandon(session, _CAUSE)
        return
    if isinstance(last := events[-1], ProviderFailed):
        for event in events:
            if isinstance(event, ProviderUsage):
                session.reply.mark.meter.report(event.usage)
        session.reply.last = last
        raise last.error
    mark = Mark(Meter(saved.opened.reservation), request_id=session.reply.mark.request_id)
    successor = _successor(session, saved, mark)
    successor.drive = functools.partial(_take_whole, events=events)
    # What was known stays stored, so that a second crash reconciles again.
    known, closing = attrs.evolve(session.reply.mark, cursor=None), session.reply.closing()
    point = Checkpoint(
        epoch=successor.transcript.epoch,
        attempt=saved.attempt,
        tails={},
        mark=codec.encode(known),
        dispatch=closing.dispatch,
        usage=closing.usage,
    )
    await _supersede(session, successor, point)


async def _ask_until_known(session: Session) -> Sequence[ProviderEvent] | None:
    target, request_id = session.compiled.target, session.reply.mark.request_id
    if request_id is None or Capability.RECONCILE not in target.capabilities:
        return None
    adapter, limits = target.source.adapter, session.spec.limits
    pause = _FIRST_POLL
    # Even past its deadline, a Run is worth one look: the answer is paid for.
    with trio.move_on_at(max(session.tenure.deadline, trio.current_time() + _SLOWEST_POLL)):
        while True:
            try:
                with trio.move_on_after(limits.open_timeout):
                    descriptor = session.compiled.descriptor
                    events = await adapter.reconcile(descriptor, bounds_of(limits), request_id)
                    if events is not None:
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


def _successor(session: Session, saved: Saved, mark: Mark) -> Session:
    epoch = session.transcript.epoch + 1
    successor = _session(session.tenure, session.spec, session.compiled, saved, epoch, mark)
    successor.reply.sanitizer = successor.new_sanitizer()
    return successor


async def _supersede(session: Session, successor: Session, point: Checkpoint) -> None:
    ending = endings.superseded("the Run was recovered", RemoteStatus.CLOSED)
    stored = await session.commit(runs.resume, ending, bytes(session.transcript.text), point)
    successor.progress.saved(point)
    raise Superseded(stored, successor, same_call=True)
