"""An owner's writes between the steps of a Run, in the order in which its task makes them.

Like those of `runs`, each checks the claim and is safe to repeat. Others may decide a call at any
time, so each is told how many entries are `known` to the owner, and returns the rest.
"""

from collections.abc import Sequence

import attrs

from spectre._budget.reservation import Quote
from spectre._store import commands, entries, epochs, format, ledger, outbox, rows, runs
from spectre._store.database import Tx
from spectre._store.records import Begun, Claim, Opened, Steer, Verdict
from spectre._store.rows import RunRow
from spectre._values import ending as endings
from spectre._values.attempt import Settlement
from spectre._values.events import RemoteStatus
from spectre._values.messages import Message, Role
from spectre._values.money import Budget
from spectre._values.output import Shown
from spectre._values.states import Phase
from spectre._values.turn import Item, Logged, Returned, Said, Started, denial


def store_step(
    tx: Tx, claim: Claim, known: int, items: Sequence[Item], settlement: Settlement
) -> tuple[Logged, ...]:
    """An answer that asks for tools, with its bill."""
    if rows.claimed(tx, claim).phase is Phase.DISPATCHED:
        run = runs.uncommanded(tx, claim)
        ledger.close_attempt(tx, run.uid, run.attempt, settlement)
        rows.move(tx, run, Phase.TOOLS)
        entries.append(tx, run, items)
        epochs.forget_chunks(tx, run.uid)
        outbox.record(tx, run, claim.owner)
    return entries.read(tx, claim.uid, known)


def start_calls(
    tx: Tx,
    claim: Claim,
    known: int,
    calls: Sequence[Started],
    next_step: tuple[Quote, Budget] | None,
) -> tuple[Logged, ...]:
    """The intent to run calls. Raises `budget_exhausted` if no step could use their results."""
    rows.claimed(tx, claim)
    if not any(logged.item == calls[0] for logged in entries.read(tx, claim.uid, known)):
        run = runs.uncommanded(tx, claim)
        if next_step is not None:
            ledger.reservation_for(tx, attrs.evolve(run, attempt=run.attempt + 1), *next_step)
        entries.append(tx, run, calls)
    return entries.read(tx, claim.uid, known)


def store_results(
    tx: Tx, claim: Claim, known: int, results: Sequence[Returned]
) -> tuple[Logged, ...]:
    """No command outranks this, since the calls have had their effect."""
    run = rows.claimed(tx, claim)
    stored = [format.encode(logged.item) for logged in entries.read(tx, claim.uid, known)]
    if format.encode(results[0]) not in stored:
        rows.move(tx, run, Phase.TOOLS)
        entries.append(tx, run, results)
    return entries.read(tx, claim.uid, known)


def wait(tx: Tx, claim: Claim, known: int, seconds: float) -> tuple[Logged, ...] | None:
    """Give the Run up until its calls are decided, unless they are by now.

    Returns `None` once the Run is no longer this owner's.
    """
    run = rows.by_uid(tx, claim.uid)
    if run is None or not run.honours(claim):
        return None
    run = runs.uncommanded(tx, claim)
    if not entries.turn_of(tx, run).undecided:
        return entries.read(tx, run.uid, known)
    run.owner = rows.WAITING
    rows.move(tx, run, Phase.WAITING)
    due_at = tx.now + seconds
    tx.run("UPDATE runs SET due_at = ?, paused_at = ? WHERE uid = ?", due_at, tx.now, run.uid)
    return None


def next_step(tx: Tx, claim: Claim, quote: Quote, budget: Budget) -> Opened:
    if (run := rows.claimed(tx, claim)).phase is Phase.PENDING:
        return ledger.opened(tx, run)
    run = runs.uncommanded(tx, claim)
    run.step += 1
    opened = runs.next_attempt(tx, run, quote, budget)
    outbox.record(tx, run, claim.owner)
    return opened


def steer(tx: Tx, claim: Claim, known: int, command: Steer) -> Begun | None:
    """Returns `None` if the command was withdrawn or overtaken."""
    run = rows.claimed(tx, claim)
    if (verdict := commands.verdict(tx, run.uid, command.id)) is None:
        apply_steer(tx, run, command)
    elif verdict.epoch != run.epoch:
        return None
    return runs.begun(tx, run, known)


def apply_steer(tx: Tx, run: RunRow, command: Steer) -> None:
    """The next step will follow it. It takes no text back, and denies the calls that wait."""
    undecided = entries.turn_of(tx, run).undecided
    ending = endings.superseded("the Run was steered", RemoteStatus.CONFIRMED)
    epochs.supersede(tx, run, ending, Shown(), steer=command)
    run.detached = command.detached
    rows.move(tx, run, run.phase)
    denials = [denial(call.id, "the user gave a new instruction") for call in undecided]
    entries.append(tx, run, [*denials, Said(Message(Role.USER, command.text))])
    commands.decide(tx, run.uid, command.id, Verdict(run.epoch))
