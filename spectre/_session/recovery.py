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

import attrs
import trio

from spectre._budget.meter import Meter
from spectre._budget.progress import Progress as Mark
from spectre._catalog.catalog import Binding, Catalog
from spectre._catalog.target import Target
from spectre._request.compile import Compiled, compile_request
from spectre._request.spec import Spec
from spectre._request.targets import Itinerary
from spectre._session import receipted, reconcile
from spectre._session.endings import abandon
from spectre._session.session import Session
from spectre._session.tenure import Services, Tenure
from spectre._store import format
from spectre._store.database import StoreError
from spectre._store.records import Closing, Lane, Saved
from spectre._values.errors import Dispatch, SpectreError
from spectre._values.result import Result
from spectre._values.states import Phase
from spectre.adapter import Capability, Descriptor

_CAUSE = "the Run's owner went away"


def recover(services: Services, catalog: Catalog, saved: Saved, target: Target) -> Session:
    spec = format.decode(Spec, saved.spec)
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
    compiled = attrs.evolve(compiled, input_tokens=spec.input_tokens)
    itinerary = _itinerary(catalog, spec, target)
    session = Session(
        tenure, spec, itinerary, compiled, epoch=saved.epoch, opened=saved.opened, outlet=None
    )
    session.prepare(saved.opened, _mark(saved))
    session.reply.sent = saved.phase is not Phase.PENDING
    session.transcript.text += saved.lanes[Lane.TEXT]
    session.detached = saved.detached
    if saved.answer is not None:
        session.answered = Closing(Dispatch.ANSWERED, saved.usage)
    session.drive = functools.partial(_decide, saved=saved, fault=fault)
    return session


def _itinerary(catalog: Catalog, spec: Spec, target: Target) -> Itinerary:
    """The rest of the Run's route, if this Runtime has one of that name with that target."""
    here = Binding(target.address, target.profile)
    if (route := catalog.routes.get(spec.route or "")) is not None:
        with contextlib.suppress(SpectreError, ValueError):
            choices = catalog.choices(route, spec.request.operation)
            return Itinerary(catalog, spec.request, route, choices, position=choices.index(here))
    return Itinerary(catalog, spec.request, None, [here], position=0)


def _mark(saved: Saved) -> Mark:
    return format.decode(Mark, saved.mark) if saved.mark else Mark(Meter(saved.opened.reservation))


async def _decide(session: Session, *, saved: Saved, fault: SpectreError | None) -> None:
    if saved.receipts and saved.receipts.required and saved.command is None:
        # Old receipts go first, but a sink that is down does not cost an answer that is paid for.
        with contextlib.suppress(SpectreError):
            drain = functools.partial(receipted.acknowledged, session.tenure)
            await session.tenure.mailbox.attend(drain, None)
    if saved.answer is not None and session.answered is not None:
        await session.conclude(format.decode(Result, saved.answer), session.answered)
        return
    if saved.command is not None:
        await session.obey(saved.command)
    if fault is not None:
        raise fault
    mark, capabilities = session.reply.mark, session.compiled.target.capabilities
    # There is no time left to listen, but the answer may be waiting whole.
    overdue = saved.seconds_left <= 0 and reconcile.is_possible(session)
    if saved.phase is Phase.PENDING and saved.detached:
        await session.begin()
    elif mark.cursor is not None and Capability.RESUME in capabilities and not overdue:
        await _resume(session, saved)
    else:
        await _reconcile(session)


async def _resume(session: Session, saved: Saved) -> None:
    successor = reconcile.continuation(session, _mark(saved))
    successor.reply.replay(saved.lanes[Lane.RAW], saved.lanes[Lane.REASONING])
    successor.drive = _listen
    await reconcile.supersede(session, successor, successor.progress.checkpoint())


async def _listen(session: Session) -> None:
    try:
        await session.listen()
    except StoreError:
        raise
    except SpectreError:
        if not session.exchange.unreachable:
            raise
        await _reconcile(session)
    else:
        await session.store_answer()


async def _reconcile(session: Session) -> None:
    await reconcile.settle(session)
    await abandon(session, _CAUSE)
