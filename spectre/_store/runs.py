"""An owner's writes to a Run, in the order in which its task makes them.

Each checks the claim, and each is safe to repeat: a connection can break between a commit and its
reply. A write that would send something, or settle the answer, yields to a pending command.
"""

from collections.abc import Mapping, Sequence

import attrs

from spectre._budget.reservation import Quote
from spectre._store import commands, epochs, format, jobs, leases, ledger, outbox, rows
from spectre._store.database import Tx
from spectre._store.records import (
    Cancel,
    Channel,
    Checkpoint,
    Claim,
    CommandPending,
    Fenced,
    Lease,
    NewEpoch,
    NewRun,
    Opened,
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
from spectre._values.money import Budget
from spectre._values.states import Phase, is_live, outcome_of
from spectre._values.usage import NOTHING, Usage

_STATUS_WITH_NO_OWNER = {
    Phase.PENDING: RemoteStatus.NOT_STARTED,
    Phase.DISPATCHED: RemoteStatus.AMBIGUOUS,
    Phase.ANSWERED: RemoteStatus.CONFIRMED,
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
            created_at, updated_at, receipts)
        VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 1, ?, ?, 1, ?, ?, ?, ?, ?, ?)""",
        *(new.uid, new.key, new.run_id, new.digest, quote.provider, quote.model, quote.profile),
        *(quote.operation.value, new.job and new.job.reuse_for, Phase.PENDING.value),
        *(len(new.passed) + 1, lease.owner, int(new.first.detached), int(new.sanitized)),
        *(tx.now + new.duration, tx.now, tx.now, new.receipts and format.encode(new.receipts)),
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


def _uncommanded(tx: Tx, claim: Claim) -> RunRow:
    run = rows.claimed(tx, claim)
    if run.commanded and (command := commands.pending(tx, run.uid)) is not None:
        raise CommandPending(command)
    return run


def record_start(tx: Tx, claim: Claim) -> None:
    """A required receipt goes ahead of the intent, so that waiting for the sink risks nothing."""
    run = _uncommanded(tx, claim)
    ledger.start(tx, run)
    outbox.record(tx, run, claim.owner)


def dispatch(tx: Tx, claim: Claim) -> None:
    """The intent to send. From here on, a crash never leads to a second request."""
    run = _uncommanded(tx, claim)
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
    run = _uncommanded(tx, claim)
    opened = _next_attempt(tx, run, settlement, quote, budget, passed)
    outbox.record(tx, run, claim.owner)
    return opened


def _next_attempt(
    tx: Tx,
    run: RunRow,
    settlement: Settlement,
    quote: Quote,
    budget: Budget,
    passed: Sequence[Attempt] = (),
) -> Opened:
    ledger.close_attempt(tx, run.uid, run.attempt, settlement)
    run.attempt += len(passed) + 1
    run.provider, run.model, run.profile = quote.provider, quote.model, quote.profile
    rows.move(tx, run, Phase.PENDING)
    ledger.pass_over(tx, run, passed)
    return ledger.open_attempt(tx, run, quote, budget)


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
    tx: Tx, claim: Claim, answer: bytes, text: Tail, usage: Usage, run_usage: Usage
) -> None:
    """Milestone 1."""
    run = _uncommanded(tx, claim)
    if run.phase is Phase.ANSWERED:
        return
    rows.move(tx, run, Phase.ANSWERED)
    epochs.append(tx, {run.uid: {Channel.TEXT: text}})
    ledger.note(tx, run, Dispatch.ANSWERED, usage)
    tx.run(
        "UPDATE epochs SET answer = ?, answered = ? WHERE uid = ? AND epoch = ?",
        *(answer, format.encode(run_usage), run.uid, run.epoch),
    )


def finish(
    tx: Tx,
    claim: Claim,
    ending: Ending,
    text: bytes,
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
    ledger.close_attempt(tx, run.uid, run.attempt, settlement)
    ledger.pass_over(tx, attrs.evolve(run, attempt=run.attempt + len(passed) + 1), passed)
    run.owner = None
    rows.move(tx, run, outcome_of(ending.kind))
    ending = epochs.end(tx, run, ending, text)
    outbox.record(tx, run, claim.owner)
    return ending


def finish_as_stored(tx: Tx, claim: Claim, error: SpectreError | None = None) -> Ending:
    """End a Run that nobody drives: with `error`, or else as one that lost its owner.

    A stored answer has its bill. Any other call that was sent may have gone on, so it is held.
    """
    run = rows.claimed(tx, claim)
    last = ledger.attempts(tx, run.uid)[-1]
    status = _STATUS_WITH_NO_OWNER[run.phase]
    if error is None:
        ending = endings.orphaned(endings.OWNER_GONE, last.dispatch, status)
    else:
        ending = Ending(EventKind.FAILED, error, status)
    settlement = Settlement(last.dispatch, last.usage, hold=run.phase is Phase.DISPATCHED)
    return finish(tx, claim, ending, epochs.read(tx, run.uid, Channel.TEXT), settlement)


def refuse_steer(tx: Tx, claim: Claim, command: Steer, refusal: SpectreError) -> None:
    commands.decide(tx, claim.uid, command.id, Verdict(refusal=refusal))


def steer(
    tx: Tx,
    claim: Claim,
    command: Steer,
    ending: Ending,
    text: bytes,
    settlement: Settlement,
    successor: NewEpoch,
) -> tuple[Ending, Opened] | None:
    """Settle the old attempt and reserve the new one, or raise and change nothing.

    Returns `None` if the command was withdrawn or overtaken.
    """
    run = rows.claimed(tx, claim)
    if (verdict := commands.verdict(tx, run.uid, command.id)) is not None:
        if verdict.epoch != run.epoch:
            return None
        stored = epochs.ending_of(tx, run.uid, run.epoch - 1)
        assert stored is not None
        return stored, ledger.opened(tx, run)
    old = attrs.evolve(run)
    run.epoch += 1
    run.detached = successor.detached
    opened = _next_attempt(tx, run, settlement, successor.quote, successor.budget)
    epochs.begin(tx, run, successor.spec, successor.token_digest)
    commands.decide(tx, run.uid, command.id, Verdict(run.epoch))
    ending = epochs.end(tx, old, ending, text)
    outbox.record(tx, run, claim.owner)
    return ending, opened


def note_remote_status(tx: Tx, claim: Claim, epoch: int, status: RemoteStatus) -> None:
    """A steer is committed before the provider hears of it, so this part comes later."""
    rows.claimed(tx, claim)
    ending = epochs.ending_of(tx, claim.uid, epoch)
    assert ending is not None
    assert ending.kind is EventKind.SUPERSEDED
    stored = format.encode(attrs.evolve(ending, remote_status=status, partial_text=""))
    tx.run("UPDATE epochs SET ending = ? WHERE uid = ? AND epoch = ?", stored, claim.uid, epoch)


def resume(tx: Tx, claim: Claim, ending: Ending, text: bytes, replayed: Checkpoint) -> Ending:
    """Begin an epoch that continues the same provider call, from what it has replayed."""
    if (run := rows.claimed(tx, claim)).epoch == replayed.epoch:
        stored = epochs.ending_of(tx, run.uid, run.epoch - 1)
        assert stored is not None
        return stored
    run = _uncommanded(tx, claim)
    ending = epochs.end(tx, run, ending, text)
    ((spec, token_digest),) = tx.all(
        "SELECT spec, token_digest FROM epochs WHERE uid = ? AND epoch = ?", run.uid, run.epoch
    )
    run.epoch += 1
    run.detached = True
    rows.move(tx, run, Phase.DISPATCHED, further=False)
    epochs.begin(tx, run, spec, token_digest)
    _save(tx, [(run, replayed)])
    return ending


def release(tx: Tx, claim: Claim, point: Checkpoint | None) -> None:
    """Hand a Run over, without waiting for the lease to lapse."""
    run = rows.claimed(tx, claim)
    if point is not None:
        _save(tx, [(run, point)])
    # An owner that leaves in good order was not stopped by this Run, so its turn does not count.
    tx.run(
        "UPDATE runs SET owner = ?, adoptions = ? WHERE uid = ?",
        *(rows.RELEASED, max(run.adoptions - 1, 0), run.uid),
    )
    tx.notify(run.uid)
