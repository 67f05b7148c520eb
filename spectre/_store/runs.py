"""An owner's writes to a Run, in the order in which its task makes them.

Each checks the claim, and each is safe to repeat: a connection can break between a commit and its
reply. A write that would send something, or settle the answer, yields to a pending command.
"""

from collections.abc import Mapping, Sequence

import attrs

from spectre._budget.reservation import Quote
from spectre._errors.error import UNBILLED, Dispatch, SpectreError
from spectre._store import (
    children,
    commands,
    entries,
    epochs,
    format,
    ledger,
    outbox,
    prompts,
    reserving,
    rows,
    statements,
    turns,
)
from spectre._store.database import Change
from spectre._store.records import (
    Cancel,
    Channel,
    Checkpoint,
    Claim,
    CommandPending,
    CutEpoch,
    Fenced,
    Line,
    NewEpoch,
    Opened,
    RunSummary,
    Steer,
    Tail,
    Verdict,
)
from spectre._store.rows import StoredRun
from spectre._store.tx import Tx
from spectre._values import ending as endings
from spectre._values.attempt import Attempt, Settlement
from spectre._values.ending import Ending
from spectre._values.events import EventKind, RemoteStatus
from spectre._values.money import Budget
from spectre._values.output import Shown
from spectre._values.rate import WaitsFor
from spectre._values.states import Phase, is_live, outcome_of
from spectre._values.text import pieces
from spectre._values.usage import NOTHING, Usage

# The most text that `end_as_stored` keeps, so that its one write fits on any store.
_MOST_SHOWN = 32_000_000
_STATUS_WITH_NO_OWNER = {
    Phase.PENDING: RemoteStatus.NOT_STARTED,
    Phase.DISPATCHED: RemoteStatus.AMBIGUOUS,
}


def erase(tx: Tx, run: StoredRun, *, with_ledger: bool) -> None:
    """Delete a Run, once `prompts.shorten` has deleted the pieces that only it used."""
    of_ledger = statements.SUM_UP_ATTEMPTS * with_ledger
    labels = [statements.DELETE_LABELS] if run.labels else []
    for statement in (
        statements.DELETE_CHUNKS,
        *statements.DELETE_OTHER_PARTS,
        *labels,
        *of_ledger,
    ):
        tx.add_to(run, statement)
    if run.has_budget:
        tx.add_to(run, statements.DELETE_BUDGET)
    if run.conversation is not None:
        turns.erase(tx, run)
    tx.delete(run)


def yield_to_command(run: StoredRun) -> StoredRun:
    if run.pending is not None:
        raise CommandPending(run.pending)
    return run


async def reserve_queued(
    tx: Tx,
    claim: Claim,
    quotes: Sequence[tuple[Quote, bool]],
    budget: Budget,
    called_by: Line | None,
) -> Opened:
    """Reserve the attempt that is queued, if there is room for it by now."""
    if (run := await tx.claimed(claim)).waits_for is None:
        return ledger.opened(run)
    opened = await reserving.reserve_queued(tx, yield_to_command(run), quotes, budget, called_by)
    await outbox.record(tx, run, claim.owner)
    return opened


async def record_start(tx: Tx, claim: Claim) -> None:
    """Record a required receipt before the intent to send.

    A crash in between then holds no bill.
    """
    await _record_start(tx, yield_to_command(await tx.claimed(claim)), claim)


async def _record_start(tx: Tx, run: StoredRun, claim: Claim) -> None:
    ledger.start(tx, run)
    await outbox.record(tx, run, claim.owner)


async def dispatch(tx: Tx, claim: Claim) -> None:
    """The intent to send. From here on, a crash never leads to a second request."""
    run = yield_to_command(await tx.claimed(claim))
    tx.move(run, Phase.DISPATCHED)
    ledger.note_intent(tx, run)
    if run.receipts is not None:
        await _record_start(tx, run, claim)


async def take_back_intent(tx: Tx, claim: Claim) -> None:
    """For a Run whose admission carried its intent, and that never had a task to send it."""
    run = await tx.run(rows.by_uid(claim.uid))
    if run is not None and run.honours(claim) and run.phase is Phase.DISPATCHED:
        tx.move(run, Phase.PENDING)
        ledger.note(tx, run, Dispatch.NOT_SENT, NOTHING)


async def retry(
    tx: Tx,
    claim: Claim,
    attempt: int,
    settlement: Settlement,
    quote: Quote,
    budget: Budget,
    passed: Sequence[Attempt],
    *,
    stands_by: WaitsFor | None,
) -> Opened:
    """Close `attempt`, and reserve the next one in the same epoch."""
    if (run := await tx.claimed(claim)).attempt > attempt:
        return ledger.opened(run)
    ledger.close_attempt(tx, yield_to_command(run), settlement)
    opened = await next_attempt(tx, run, quote, budget, passed, stands_by=stands_by)
    await outbox.record(tx, run, claim.owner)
    return opened


async def next_attempt(
    tx: Tx,
    run: StoredRun,
    quote: Quote,
    budget: Budget,
    passed: Sequence[Attempt] = (),
    cause: str | None = None,
    *,
    stands_by: WaitsFor | None = None,
) -> Opened:
    tx.move(run, Phase.PENDING)
    return await reserving.open_attempt(tx, run, quote, budget, passed, cause, stands_by=stands_by)


def checkpoint(claim: Claim, point: Checkpoint) -> Change:
    """The write for a checkpoint. It does not land if the Run has moved on or has a new owner."""
    change, uid = Change(), claim.uid
    place = {"uid": uid, "attempt": point.attempt}
    change.add(
        statements.STILL_STREAMING,
        uid,
        **place,
        owner=claim.owner,
        fence=claim.fence,
        epoch=point.epoch,
    )
    change.add(
        statements.SAVE_PROGRESS,
        uid,
        **place,
        dispatch=point.dispatch,
        usage=format.encode(point.usage),
        mark=point.progress,
        saved=point.number,
    )
    epochs.append(change, uid, point.tails)
    if claim.fence > 1 and point.tails:
        change.add(statements.CLEAR_ADOPTIONS, uid, uid=uid)
    return change


def tool_progress(claim: Claim, newest: Mapping[str, str]) -> Change:
    """The write for what some tool calls have last told of their progress, by their ids."""
    change, uid = Change(notices=[claim.uid]), claim.uid
    change.add(statements.STILL_OWNED, uid, uid=uid, owner=claim.owner, fence=claim.fence)
    for call_id, value in newest.items():
        told = {"call_id": call_id.encode(), "data": value.encode()}
        change.add(statements.SAVE_TOOL_PROGRESS, uid, uid=uid, **told)
    return change


def _save(tx: Tx, run: StoredRun, point: Checkpoint | None) -> None:
    place = (run.phase, run.epoch, run.attempt)
    if point is not None and place == (Phase.DISPATCHED, point.epoch, point.attempt):
        epochs.append(tx.change, run.uid, point.tails)
        ledger.note(tx, run, point.dispatch, point.usage, point.progress)


async def store_answer(
    tx: Tx,
    claim: Claim,
    phase: Phase,
    answer: bytes,
    shown: Shown,
    bill: Settlement,
    run_usage: Usage,
) -> None:
    """Store the provider's whole answer. Readers are told only once `phase` is `answered`."""
    run = yield_to_command(await tx.claimed(claim))
    if run.phase is phase:
        return
    if run.phase is Phase.DISPATCHED:
        tails = {Channel.TEXT: Tail(0, shown.text), Channel.THOUGHTS: Tail(0, shown.reasoning)}
        epochs.append(tx.change, run.uid, tails)
        ledger.note_answer(tx, run, bill)
    tx.move(run, phase)
    answered = format.encode(run_usage) if phase is Phase.ANSWERED else None
    tx.add_to(run, statements.STORE_ANSWER, epoch=run.epoch, answer=answer, answered=answered)


async def finish(
    tx: Tx,
    claim: Claim,
    ending: Ending,
    shown: Shown,
    settlement: Settlement,
    passed: Sequence[Attempt] = (),
) -> Ending:
    """The outcome and its settlement, together. `passed` are targets that could not take over."""
    run = await tx.last_known(claim)
    if run is not None and run.fence == claim.fence and not is_live(run.phase):
        return await epochs.ending_of(tx, run.uid, run.epoch)
    if run is None or not run.honours(claim):
        raise Fenced
    if ending.result is not None and run.phase is Phase.DISPATCHED:
        yield_to_command(run)  # This write also stands for `store_answer`.
    return await _end(tx, run, ending, shown, settlement, passed)


async def _end(
    tx: Tx,
    run: StoredRun,
    ending: Ending,
    shown: Shown,
    settlement: Settlement,
    passed: Sequence[Attempt] = (),
) -> Ending:
    # A cancel that was committed has already been reported as the outcome.
    if isinstance(run.pending, Cancel):
        ending = endings.cancelled(run.pending.reason, ending.remote_status)
    if run.conversation is not None:
        await turns.end(tx, run, ending, shown)
    commands.close(tx, run)
    if run.tools:
        tx.add_to(run, statements.DELETE_TOOL_PROGRESS)
    if run.has_children:
        await children.cancel_all(tx, run)
        await children.add_up(tx, [run])
    if ending.error is not None:
        ending.error.dispatch = settlement.dispatch
        settlement = attrs.evolve(settlement, error=ending.error.code)
    if run.current.standing not in rows.CLOSED:
        ledger.close_attempt(tx, run, settlement)
    ledger.pass_over(tx, run, passed)
    owner, run.owner, run.due_at = run.owner, None, None
    assert owner is not None
    is_new_answer = ending.result is not None and run.phase is Phase.DISPATCHED
    tx.move(run, outcome_of(ending.kind))
    is_fleeting = run.is_fleeting and ending.result is not None
    if is_fleeting and run.parent is not None:  # Its parent's usage needs its rows, but no vectors.
        assert ending.result is not None
        bare = attrs.evolve(ending, result=attrs.evolve(ending.result, vectors=()))
        await outbox.record(tx, run, owner, epochs.end(tx, run, bare, shown))
        return epochs.with_bill(run, ending)
    if is_fleeting and (run.prompt is None or await prompts.shorten(tx, run)):
        ending = epochs.with_bill(run, ending)
        await outbox.record(tx, run, owner, ending)
        erase(tx, run, with_ledger=True)
        return ending
    ending = epochs.end(tx, run, ending, shown, is_new_answer=is_new_answer)
    await outbox.record(tx, run, owner, ending)
    return ending


async def finish_as_stored(
    tx: Tx, claim: Claim, ending: Ending | None, known: tuple[Shown, Settlement] | None
) -> RunSummary:
    return await end_as_stored(tx, await tx.claimed(claim, checkpoints=True), ending, known)


async def end_as_stored(
    tx: Tx,
    run: StoredRun,
    ending: Ending | None = None,
    known: tuple[Shown, Settlement] | None = None,
) -> RunSummary:
    """End a Run that nobody drives: by default, as one that lost its owner.

    A stored answer has its bill. Any other call that was sent may have gone on, so it is held,
    unless its output and its bill are `known` from a task that had received some.
    """
    last = ledger.attempts(run.attempts)[-1]
    status = _STATUS_WITH_NO_OWNER.get(run.phase, RemoteStatus.CONFIRMED)
    in_doubt = [call for call in run.calls.cut_off if not run.calls.may_repeat(call)]
    if in_doubt and (ending is None or ending.kind is EventKind.FAILED):
        ending = endings.failed(endings.tool_in_doubt(in_doubt[0]))
    elif ending is None:
        ending = endings.orphaned(endings.OWNER_GONE, last.dispatch, status)
    ending = attrs.evolve(ending, remote_status=status)
    if known is None or known[1].dispatch is not Dispatch.ANSWERED:
        saved = await epochs.channels(tx, run.uid)
        # An owner that hands over a call which it had not sent yet says so.
        hold = run.phase is Phase.DISPATCHED and last.dispatch not in UNBILLED
        settlement = Settlement(last.dispatch, last.usage, hold=hold)
        known = Shown(saved[Channel.TEXT], saved[Channel.THOUGHTS]), settlement
    shown, settlement = known
    text, reasoning = (next(pieces(one, _MOST_SHOWN), b"") for one in (shown.text, shown.reasoning))
    known = Shown(bytes(text), bytes(reasoning), shown.withheld), settlement
    ending = await _end(tx, run, ending, *known)
    return RunSummary(
        key=run.instance,
        run_id=run.run_id,
        uid=run.uid,
        epoch=run.epoch,
        step=run.step,
        usage=ending.usage,
        ending=ending,
        labels=format.decode_labels(run.labels),
        is_child=run.parent is not None,
        in_conversation=run.conversation is not None,
    )


async def refuse_steer(tx: Tx, claim: Claim, command: Steer, refusal: SpectreError) -> None:
    await commands.withdraw(tx, claim.uid, command.id, Verdict(refusal=refusal))


async def steer(
    tx: Tx,
    claim: Claim,
    known: int,
    command: Steer,
    cut: CutEpoch,
    quote: Quote,
    budget: Budget,
) -> NewEpoch | None:
    """Settle the old attempt and reserve the new one, or raise and change nothing.

    Returns `None` if the command was withdrawn or overtaken.
    """
    if (run := await tx.claimed(claim)).pending != command:
        return await begun_before(tx, run, known, command)
    stands_by = run.waits_for if run.waits_for is WaitsFor.CONVERSATION else None
    ledger.close_attempt(tx, run, cut.settlement)
    ending = epochs.supersede(tx, run, cut.ending, cut.shown, command)
    entries.append(tx, run, cut.said)
    run.detached = command.detached
    opened = await next_attempt(tx, run, quote, budget, stands_by=stands_by)
    commands.decide(tx, run, command.id, Verdict(run.epoch))
    await outbox.record(tx, run, claim.owner, ending)
    return NewEpoch(ending, opened, await entries.since(tx, run, known))


async def begun_before(tx: Tx, run: StoredRun, known: int, command: Steer) -> NewEpoch | None:
    """The epoch that this steer began, if the write that began it is being repeated."""
    if (verdict := run.verdicts.get(command.id)) is None or verdict.epoch != run.epoch:
        return None
    ending = await epochs.ending_of(tx, run.uid, run.epoch - 1)
    return NewEpoch(ending, ledger.opened(run), await entries.since(tx, run, known))


async def start_again(
    tx: Tx,
    claim: Claim,
    known: int,
    epoch: int,
    cut: CutEpoch,
    quote: Quote,
    budget: Budget,
    passed: Sequence[Attempt],
    *,
    detached: bool,
    stands_by: WaitsFor | None,
) -> NewEpoch:
    """Settle an attempt that was cut off or rejected, and reserve another in a new epoch."""
    if (run := await tx.claimed(claim)).epoch != epoch:
        ending = await epochs.ending_of(tx, run.uid, epoch)
        return NewEpoch(ending, ledger.opened(run), await entries.since(tx, run, known))
    assert cut.ending.error is not None
    ledger.close_attempt(tx, yield_to_command(run), cut.settlement)
    ending = epochs.supersede(tx, run, cut.ending, cut.shown)
    entries.append(tx, run, cut.said)
    run.detached = detached
    opened = await next_attempt(
        tx, run, quote, budget, passed, cut.ending.error.reason, stands_by=stands_by
    )
    await outbox.record(tx, run, claim.owner, ending)
    return NewEpoch(ending, opened, await entries.since(tx, run, known))


async def note_remote_status(tx: Tx, claim: Claim, epoch: int, status: RemoteStatus) -> None:
    """Add the remote status to a steered epoch's ending, which was committed without it."""
    run = await tx.claimed(claim)
    ending = await epochs.ending_of(tx, claim.uid, epoch)
    assert ending.kind is EventKind.SUPERSEDED
    stored = format.encode(attrs.evolve(ending, remote_status=status, partial_text=""))
    tx.add_to(run, statements.AMEND_ENDING, epoch=epoch, ending=stored)


async def recover(
    tx: Tx, claim: Claim, epoch: int, shown: Shown, replayed: Checkpoint | None
) -> Ending:
    """Begin an epoch that needs no reader, with the same attempt and what it has `replayed`."""
    if (run := await tx.claimed(claim, checkpoints=True)).epoch != epoch:
        return await epochs.ending_of(tx, run.uid, epoch)
    ending = endings.superseded("the Run was recovered", RemoteStatus.CLOSED)
    ending = epochs.supersede(tx, yield_to_command(run), ending, shown)
    run.detached = True
    tx.move(run, run.phase, further=False)
    _save(tx, run, replayed)
    return ending


async def release(tx: Tx, claim: Claim, point: Checkpoint | None, *, blameless: bool) -> None:
    """Hand a Run over, without waiting for the lease to lapse."""
    run = await tx.claimed(claim, checkpoints=True)
    _save(tx, run, point)
    # An orderly shutdown is not the Run's fault, so it does not count towards `too_many_adoptions`.
    run.fruitless_adoptions = max(run.fruitless_adoptions - blameless, 0)
    run.owner = rows.RELEASED
    tx.save(run)
    tx.notify(run.uid)
