"""An owner's writes to a Run, in the order in which its task makes them.

Each checks the claim, and each is safe to repeat: a connection can break between a commit and its
reply. A write that would send something, or settle the answer, yields to a pending command.
"""

from collections.abc import Mapping, Sequence

import attrs

from spectre._budget.reservation import Quote
from spectre._store import commands, entries, epochs, format, jobs, leases, ledger, outbox, rows
from spectre._store.database import Tx
from spectre._store.records import (
    Begun,
    Cancel,
    Channel,
    Checkpoint,
    Claim,
    CommandPending,
    Cut,
    Fenced,
    Lease,
    NewEpoch,
    NewRun,
    Opened,
    Sighting,
    Steer,
    Tail,
    Verdict,
)
from spectre._store.rows import RunRow
from spectre._values import ending as endings
from spectre._values.attempt import Attempt, Settlement
from spectre._values.ending import Ending
from spectre._values.errors import Dispatch, SpectreError
from spectre._values.events import EventKind, RemoteStatus
from spectre._values.messages import Message
from spectre._values.money import Budget
from spectre._values.output import Position, Shown
from spectre._values.states import Phase, is_live, outcome_of
from spectre._values.turn import Said
from spectre._values.usage import NOTHING, Usage

_STATUS_WITH_NO_OWNER = {
    Phase.PENDING: RemoteStatus.NOT_STARTED,
    Phase.DISPATCHED: RemoteStatus.AMBIGUOUS,
}


def admit(tx: Tx, lease: Lease, new: NewRun, *, may_join: bool) -> Opened | None:
    """Create a Run with its first reservation, or return `None` for one that was joined."""
    if new.job is not None and new.job.replaces is not None:
        jobs.set_aside(tx, new.job.replaces, new.run_id)
    if join(tx, new.key, new.run_id, new.digest if may_join else None):
        return None
    outbox.check_room(tx, new.key, new.receipts)
    leases.extend(tx, lease)
    quote = new.first.quote
    tx.run(
        """INSERT INTO runs (uid, instance, run_id, digest, provider, model, profile, operation,
            reuse_for, phase, epoch, attempt, owner, fence, detached, sanitized, deadline,
            created_at, updated_at, receipts, wanted, tools)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 1, ?, ?, 1, ?, ?, ?, ?, ?, ?, ?, ?)""",
        *(new.uid, new.key, new.run_id, new.digest, quote.provider, quote.model, quote.profile),
        *(quote.operation.value, new.job and new.job.reuse_for, Phase.PENDING.value),
        *(len(new.passed) + 1, lease.owner, int(new.first.detached), int(new.sanitized)),
        *(tx.now + new.duration, tx.now, tx.now, new.receipts and format.encode(new.receipts)),
        *(int(new.wanted), " ".join(new.tools) or None),
    )
    run = rows.find(tx, new.key, new.run_id)
    epochs.begin(tx, run, new.first.spec, new.first.token_digest)
    ledger.pass_over(tx, run, new.passed)
    opened = ledger.open_attempt(tx, run, quote, new.first.budget)
    outbox.record(tx, run, lease.owner)
    return opened


def join(tx: Tx, key: str, run_id: str, digest: str | None) -> bool:
    """Whether the request with this digest already has a Run. Raises if its id is taken."""
    if (run := rows.by_address(tx, key, run_id)) is None:
        return False
    if run.digest != digest:
        clash = "with a different request" if digest else "and only its first caller can stream it"
        raise SpectreError(
            "run_exists",
            f'Run "{run_id}" exists {clash}: use a new run_id, or follow the Run',
            dispatch=Dispatch.NOT_SENT,
        )
    tx.run("UPDATE runs SET joined = 1 WHERE uid = ? AND joined = 0", run.uid)
    return True


def withdraw(tx: Tx, claim: Claim) -> bool:
    """Undo `admit` for a caller that has gone, unless another caller now counts on the Run."""
    run = rows.claimed(tx, claim)
    if run.joined:
        return False
    ledger.close_attempt(
        tx, run.uid, run.attempt, Settlement(Dispatch.NOT_SENT, NOTHING, "cancelled")
    )
    outbox.record(tx, run, claim.owner)
    rows.erase(tx, run.uid, ledger=True)
    return True


def uncommanded(tx: Tx, claim: Claim) -> RunRow:
    run = rows.claimed(tx, claim)
    if run.commanded and (command := commands.pending(tx, run.uid)) is not None:
        raise CommandPending(command)
    return run


def record_start(tx: Tx, claim: Claim) -> None:
    """A required receipt goes ahead of the intent, so that waiting for the sink risks nothing."""
    run = uncommanded(tx, claim)
    ledger.start(tx, run)
    outbox.record(tx, run, claim.owner)


def dispatch(tx: Tx, claim: Claim) -> None:
    """The intent to send. From here on, a crash never leads to a second request."""
    run = uncommanded(tx, claim)
    rows.move(tx, run, Phase.DISPATCHED)
    ledger.note(tx, run)
    if run.receipts is not None:
        record_start(tx, claim)


def retry(
    tx: Tx,
    claim: Claim,
    attempt: int,
    settlement: Settlement,
    quote: Quote,
    budget: Budget,
    passed: Sequence[Attempt],
) -> Opened:
    """Close `attempt`, and reserve the next one in the same epoch."""
    if (run := rows.claimed(tx, claim)).attempt > attempt:
        return ledger.opened(tx, run)
    run = uncommanded(tx, claim)
    ledger.close_attempt(tx, run.uid, run.attempt, settlement)
    opened = next_attempt(tx, run, quote, budget, passed)
    outbox.record(tx, run, claim.owner)
    return opened


def next_attempt(
    tx: Tx,
    run: RunRow,
    quote: Quote,
    budget: Budget,
    passed: Sequence[Attempt] = (),
    cause: str | None = None,
) -> Opened:
    run.attempt += len(passed) + 1
    run.provider, run.model, run.profile = quote.provider, quote.model, quote.profile
    rows.move(tx, run, Phase.PENDING)
    ledger.pass_over(tx, run, passed)
    return ledger.open_attempt(tx, run, quote, budget, cause)


def checkpoint(tx: Tx, progress: Mapping[Claim, Checkpoint]) -> list[Claim]:
    """Save many Runs at once. Returns the claims that are no longer good."""
    found = rows.by_uids(tx, [claim.uid for claim in progress])
    good = {c: run for c in progress if (run := found.get(c.uid)) and run.honours(c)}
    _save(tx, [(run, progress[claim]) for claim, run in good.items()])
    recovered = [(run.uid,) for c, run in good.items() if run.adoptions and progress[c].tails]
    tx.many("UPDATE runs SET adoptions = 0 WHERE uid = ?", recovered)
    return [claim for claim in progress if claim not in good]


def _save(tx: Tx, points: Sequence[tuple[RunRow, Checkpoint]]) -> None:
    due = [
        (run, point)
        for run, point in points
        if (run.phase, run.epoch, run.attempt) == (Phase.DISPATCHED, point.epoch, point.attempt)
    ]
    epochs.append(tx, {run.uid: point.tails for run, point in due})
    for run, point in due:
        ledger.note(tx, run, point.dispatch, point.usage, point.progress)


def store_answer(
    tx: Tx, claim: Claim, answer: bytes, shown: Shown, usage: Usage, run_usage: Usage
) -> None:
    """Milestone 1."""
    run = uncommanded(tx, claim)
    if run.phase is Phase.ANSWERED:
        return
    if run.phase is Phase.DISPATCHED:
        tails = {Channel.TEXT: Tail(0, shown.text), Channel.THOUGHTS: Tail(0, shown.reasoning)}
        epochs.append(tx, {run.uid: tails})
        ledger.note(tx, run, Dispatch.ANSWERED, usage)
    rows.move(tx, run, Phase.ANSWERED)
    tx.run(
        "UPDATE epochs SET answer = ?, answered = ? WHERE uid = ? AND epoch = ?",
        *(answer, format.encode(run_usage), run.uid, run.epoch),
    )


def finish(
    tx: Tx,
    claim: Claim,
    ending: Ending,
    shown: Shown,
    settlement: Settlement,
    passed: Sequence[Attempt] = (),
) -> Ending:
    """The outcome and its settlement, together. `passed` are targets that could not take over."""
    run = rows.by_uid(tx, claim.uid)
    if run is not None and run.fence == claim.fence and not is_live(run.phase):
        stored = epochs.ending_of(tx, run.uid, run.epoch)
        assert stored is not None
        return stored
    if run is None or not run.honours(claim):
        raise Fenced
    if run.commanded:
        # A cancel that was committed has already been reported as the outcome.
        if isinstance(command := commands.pending(tx, run.uid), Cancel):
            ending = endings.cancelled(command.reason, ending.remote_status)
        commands.close(tx, run.uid)
    if ending.error is not None:
        ending.error.dispatch = settlement.dispatch
        settlement = attrs.evolve(settlement, error=ending.error.code)
    ledger.close_attempt(tx, run.uid, run.attempt, settlement, if_open=True)
    ledger.pass_over(tx, attrs.evolve(run, attempt=run.attempt + len(passed) + 1), passed)
    run.owner = None
    rows.move(tx, run, outcome_of(ending.kind))
    ending = epochs.end(tx, run, ending, shown)
    outbox.record(tx, run, claim.owner)
    return ending


def finish_as_stored(
    tx: Tx,
    claim: Claim,
    ending: Ending | None = None,
    known: tuple[Shown, Settlement] | None = None,
) -> Sighting:
    """End a Run that nobody drives: by default, as one that lost its owner.

    A stored answer has its bill. Any other call that was sent may have gone on, so it is held,
    unless its output and its bill are `known` from a task that had received some.
    """
    run = rows.claimed(tx, claim)
    last, turn = ledger.attempts(tx, run.uid)[-1], entries.turn_of(tx, run)
    status = _STATUS_WITH_NO_OWNER.get(run.phase, RemoteStatus.CONFIRMED)
    if ending is not None:
        ending = attrs.evolve(ending, remote_status=status)
    elif unsafe := [call for call in turn.cut_off if not turn.may_repeat(call)]:
        ending = endings.tool_in_doubt(unsafe[0])
    else:
        ending = endings.orphaned(endings.OWNER_GONE, last.dispatch, status)
    settlement = Settlement(last.dispatch, last.usage, hold=run.phase is Phase.DISPATCHED)
    shown = epochs.shown(tx, run.uid, Position(0, 0, 0))
    if known is not None and known[1].dispatch is Dispatch.ANSWERED:
        shown, settlement = known
    ending = finish(tx, claim, ending, shown, settlement)
    return Sighting(
        key=run.key,
        run_id=run.run_id,
        uid=run.uid,
        epoch=run.epoch,
        step=run.step,
        usage=ending.usage,
        ending=ending,
    )


def refuse_steer(tx: Tx, claim: Claim, command: Steer, refusal: SpectreError) -> None:
    commands.decide(tx, claim.uid, command.id, Verdict(refusal=refusal))


def steer(
    tx: Tx,
    claim: Claim,
    known: int,
    command: Steer,
    cut: Cut,
    said: Sequence[Message],
    successor: NewEpoch,
) -> Begun | None:
    """Settle the old attempt and reserve the new one, or raise and change nothing.

    Returns `None` if the command was withdrawn or overtaken.
    """
    run = rows.claimed(tx, claim)
    if (verdict := commands.verdict(tx, run.uid, command.id)) is not None:
        return begun(tx, run, known) if verdict.epoch == run.epoch else None
    ledger.close_attempt(tx, run.uid, run.attempt, cut.settlement)
    epochs.supersede(tx, run, cut.ending, cut.shown, steer=command, spec=successor.spec)
    entries.append(tx, run, map(Said, said))
    run.detached = successor.detached
    next_attempt(tx, run, successor.quote, successor.budget)
    commands.decide(tx, run.uid, command.id, Verdict(run.epoch))
    outbox.record(tx, run, claim.owner)
    return begun(tx, run, known)


def begun(tx: Tx, run: RunRow, known: int) -> Begun:
    """The epoch that has just begun, as a first write and a repeat of it both report it."""
    return Begun(_superseded(tx, run), ledger.opened(tx, run), entries.read(tx, run.uid, known))


def start_again(
    tx: Tx,
    claim: Claim,
    epoch: int,
    cut: Cut,
    quote: Quote,
    budget: Budget,
    passed: Sequence[Attempt],
    *,
    detached: bool,
) -> tuple[Ending, Opened]:
    """Settle an attempt that was cut off, and reserve another in a new epoch, or raise."""
    if (run := rows.claimed(tx, claim)).epoch == epoch:
        run = uncommanded(tx, claim)
        assert cut.ending.error is not None
        ledger.close_attempt(tx, run.uid, run.attempt, cut.settlement)
        epochs.supersede(tx, run, cut.ending, cut.shown)
        run.detached = detached
        next_attempt(tx, run, quote, budget, passed, cut.ending.error.reason)
        outbox.record(tx, run, claim.owner)
    return _superseded(tx, run), ledger.opened(tx, run)


def _superseded(tx: Tx, run: RunRow) -> Ending:
    ending = epochs.ending_of(tx, run.uid, run.epoch - 1)
    assert ending is not None
    return ending


def note_remote_status(tx: Tx, claim: Claim, epoch: int, status: RemoteStatus) -> None:
    """A steer is committed before the provider hears of it, so this part comes later."""
    rows.claimed(tx, claim)
    ending = epochs.ending_of(tx, claim.uid, epoch)
    assert ending is not None
    assert ending.kind is EventKind.SUPERSEDED
    stored = format.encode(attrs.evolve(ending, remote_status=status, partial_text=""))
    tx.run("UPDATE epochs SET ending = ? WHERE uid = ? AND epoch = ?", stored, claim.uid, epoch)


def recover(tx: Tx, claim: Claim, epoch: int, shown: Shown, replayed: Checkpoint | None) -> Ending:
    """Begin an epoch that drains itself, with the same attempt and what it has `replayed`."""
    if (run := rows.claimed(tx, claim)).epoch == epoch:
        run = uncommanded(tx, claim)
        ending = endings.superseded("the Run was recovered", RemoteStatus.CLOSED)
        epochs.supersede(tx, run, ending, shown)
        run.detached = True
        rows.move(tx, run, run.phase, further=False)
        _save(tx, [(run, replayed)] if replayed else [])
    return _superseded(tx, run)


def release(tx: Tx, claim: Claim, point: Checkpoint | None, *, blameless: bool) -> None:
    """Hand a Run over, without waiting for the lease to lapse."""
    run = rows.claimed(tx, claim)
    if point is not None:
        _save(tx, [(run, point)])
    # If the Run is not why its owner leaves, that owner's turn does not count against it.
    tx.run(
        "UPDATE runs SET owner = ?, adoptions = ? WHERE uid = ?",
        *(rows.RELEASED, max(run.adoptions - blameless, 0), run.uid),
    )
    tx.notify(run.uid)
