"""The supervision boundary of a session: whatever stops it, its epoch ends exactly once."""

import contextlib
import logging
import traceback

import attrs
import trio

from spectre._catalog.credential import Credential
from spectre._session import reconcile
from spectre._session.mailbox import CancelHalt, InterruptHalt
from spectre._session.session import Session, Superseded
from spectre._store import runs, views
from spectre._store.database import StoreError
from spectre._store.records import Closing, Fenced
from spectre._values import ending as endings
from spectre._values.ending import Ending
from spectre._values.errors import UNBILLED, Dispatch, SpectreError
from spectre._values.events import EventKind, RemoteStatus
from spectre._values.text import valid
from spectre._values.usage import total
from spectre.adapter import ProviderCompleted, ProviderFailed

_REMOTE_CANCEL_TIMEOUT = 5.0
_LONGEST_MESSAGE = 2000
_POLL = 0.2

_log = logging.getLogger("spectre")


async def supervise(session: Session) -> Session | None:
    """Run a session to its end. Returns the next epoch's, if there is one."""
    try:
        return await _conclude(session)
    except Fenced:
        await _report_stored_ending(session)
    except StoreError as error:
        _log.error("run %s: no outcome was committed: %s", session.tenure.claim.uid, error)
        session.transcript.retire(error)
    except Exception as error:  # noqa: BLE001 - one Run's crash is no other's
        session.transcript.retire(crash(error))
    return None


async def _conclude(session: Session) -> Session | None:
    try:
        await _drive(session)
    except Superseded as superseded:
        await _give_way(session, superseded)
        return superseded.successor
    except CancelHalt as cancel:
        closing = session.answered or session.reply.closing(by_choice=True)
        status, closing = await _stop_and_bill(session, closing)
        await session.finish(endings.cancelled(cancel.reason, status), closing)
    except InterruptHalt:
        await _leave(session)
    except (Fenced, StoreError, GeneratorExit):
        raise
    except BaseException as error:  # noqa: BLE001 - an adapter's bug, or ours, fails only this Run
        if (order := _order_to_exit(error)) is not None:
            session.tenure.services.abort(order)
            await _leave(session)
        else:
            await _fail(session, error if isinstance(error, SpectreError) else crash(error))
    return None


async def _drive(session: Session) -> None:
    try:
        await session.drive(session)
    except SpectreError as error:
        if session.exchange.unreachable and not isinstance(error, StoreError):
            await reconcile.settle(session)
        raise


def _order_to_exit(error: BaseException) -> BaseException | None:
    """Ctrl-C lands in whichever task is running, but is meant for the whole program."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(_order_to_exit, error.exceptions)), None)
    return error if isinstance(error, KeyboardInterrupt | SystemExit) else None


def crash(error: BaseException) -> SpectreError:
    # The exception's own message may quote a prompt or a key, so only the frames are logged.
    name, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    _log.error("unexpected %s\n%s", name, frames)
    return SpectreError(
        "internal_error",
        f'an adapter or Spectre itself raised {name}: see the "spectre" log for where',
    )


def scrubbed(error: SpectreError, credential: Credential) -> SpectreError:
    """An adapter's error, fit to be stored and shown."""
    return SpectreError(
        error.code,
        credential.scrub(valid(error.message))[:_LONGEST_MESSAGE],
        retryable=error.retryable,
        status=error.status,
        request_id=error.request_id,
        retry_after=error.retry_after,
    )


async def _fail(session: Session, error: SpectreError) -> None:
    closing = session.answered or session.reply.closing(error)
    told = scrubbed(error, session.compiled.target.credential)
    told.request_id = told.request_id or session.reply.mark.request_id
    status, closing = await _stop_and_bill(session, closing)
    await session.finish(Ending(EventKind.FAILED, told, status), closing)


async def _stop_and_bill(session: Session, closing: Closing) -> tuple[RemoteStatus, Closing]:
    """A call that outlives its connection may have got much further than we had read."""
    status = await _tell_provider(session, closing)
    ahead = session.compiled.target.outlives_connection and session.reply.last is None
    if not ahead or session.answered or status is RemoteStatus.NOT_STARTED:
        return status, closing
    if (usage := await reconcile.final_usage(session, _patience(session))) is not None:
        return status, attrs.evolve(closing, usage=usage, hold=False)
    return status, attrs.evolve(closing, hold=closing.hold or status is RemoteStatus.AMBIGUOUS)


def _patience(session: Session) -> float:
    hurried = session.tenure.services.closing
    return session.spec.limits.shutdown_grace if hurried else _REMOTE_CANCEL_TIMEOUT


async def _tell_provider(session: Session, closing: Closing) -> RemoteStatus:
    if closing.dispatch in UNBILLED:
        return RemoteStatus.NOT_STARTED
    last = session.reply.last
    # A decoder marks the failures that are its own verdict, not the provider's word.
    said_so = isinstance(last, ProviderFailed) and last.error.dispatch is None
    if session.answered or said_so or isinstance(last, ProviderCompleted):
        return RemoteStatus.CONFIRMED
    return await session.exchange.stop_remote(_patience(session))


async def _give_way(session: Session, superseded: Superseded) -> None:
    ending = superseded.ending
    if not superseded.same_call:
        status = await _tell_provider(session, session.reply.closing(by_choice=True))
        if status is not ending.remote_status:
            ending = attrs.evolve(ending, remote_status=status)
            # The successor will meet the same trouble, and is the one to report it.
            with contextlib.suppress(Fenced, StoreError):
                await session.tenure.write(
                    runs.note_remote_status, session.transcript.epoch, status
                )
    session.transcript.end(ending)


async def _leave(session: Session) -> None:
    """Hand the Run over if another owner could go on with it, and end it otherwise."""
    services, reply = session.tenure.services, session.reply
    cause = "the Runtime closed" if services.closing else "the Instance's supervisor crashed"
    closing = session.answered or reply.closing()
    if reply.sent:
        known = reply.mark.request_id or reply.mark.cursor
        can_go_on = bool(known) and session.compiled.target.outlives_connection
    else:
        can_go_on = session.detached and not session.intent_stored
    somebody_can = services.store.durable or not services.closing
    if not ((session.answered or can_go_on) and somebody_can):
        await abandon(session, cause)
        return
    await session.tenure.write(runs.release, session.progress.unsaved())
    error = SpectreError(
        "interrupted",
        f"{cause}, and handed the Run over: resume this stream, or follow the Run",
        dispatch=closing.dispatch,
    )
    session.handed_over = Ending(
        EventKind.INTERRUPTED,
        error,
        RemoteStatus.CLOSED,
        usage=total((reply.earlier, closing.usage)),
        partial_text=session.transcript.text.decode(),
    )
    session.transcript.retire(session.handed_over)


async def abandon(session: Session, cause: str) -> None:
    """End a Run that no owner can go on with."""
    closing = session.answered or session.reply.closing()
    status, closing = await _stop_and_bill(session, closing)
    silent = closing.dispatch is Dispatch.UNKNOWN and status is not RemoteStatus.NOT_STARTED
    await session.finish(endings.orphaned(cause, silent=silent, remote_status=status), closing)


async def _report_stored_ending(session: Session) -> None:
    """Another owner has the Run. Its word is the outcome, so the Stream waits for that."""
    tenure, transcript = session.tenure, session.transcript
    transcript.retire()
    with trio.move_on_after(tenure.commit_timeout):
        while transcript.outlet is not None and not tenure.services.closing:
            with contextlib.suppress(StoreError):
                store = tenure.services.store
                view = await store.read(views.view, tenure.claim.uid, transcript.epoch, None)
                if view is None:
                    break
                if view.ending is not None:
                    transcript.retire(view.ending)
                    return
            await trio.sleep(_POLL)
    transcript.retire(
        SpectreError(
            "ownership_lost", "another Runtime took this Run over: follow the Run for its outcome"
        )
    )
