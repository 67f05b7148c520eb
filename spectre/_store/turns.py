"""A Run's place in its conversation, and what its ending does to that."""

from enum import StrEnum

from spectre._store import edits, statements
from spectre._store.records import NEWER_MESSAGE, TurnAddress
from spectre._store.rows import StoredRun
from spectre._store.tx import Tx
from spectre._values.conversation import line_of
from spectre._values.ending import Ending
from spectre._values.events import EventKind
from spectre._values.output import Shown

# The provider took the message and answered it, though no text may be left to show that.
_WITHHELD = frozenset({"guard_rejected", "guard_failed", "sanitizer_failed"})


class TurnStanding(StrEnum):
    UNFINISHED = "unfinished"
    KEPT = "kept"
    LEFT_OUT = "left_out"  # It is listed, but later turns are not sent its messages.


def line(run: StoredRun) -> str:
    assert run.conversation is not None
    return line_of(run.instance, run.conversation)


async def address(tx: Tx, run: StoredRun) -> TurnAddress | None:
    if run.conversation is None:
        return None
    [(uid, number)] = await tx.all("SELECT conversation, number FROM turns WHERE uid = ?", run.uid)
    return TurnAddress(run.conversation, uid, number)


async def whose_turn(tx: Tx, conversation: str) -> str | None:
    """The uid of the first turn that has not ended. No turn can come before it any more."""
    found = await tx.all(
        """SELECT uid FROM turns WHERE conversation = ? AND standing = 'unfinished'
        ORDER BY number LIMIT 1""",
        conversation,
    )
    return str(found[0][0]) if found else None


async def end(tx: Tx, run: StoredRun, ending: Ending, shown: Shown) -> None:
    """In the write of its outcome, add a turn to the history and let the next one begin."""
    standing = TurnStanding.LEFT_OUT if _is_left_out(run, ending, shown) else TurnStanding.KEPT
    tx.change.add(statements.END_TURN, line(run), uid=run.uid, standing=standing.value)
    tx.notify_line(line(run))
    # A new message or a deletion that ends this turn has already said what the conversation holds.
    is_settled = any(step.statement is statements.UPDATE_CONVERSATION for step in tx.change.steps)
    if (standing is TurnStanding.LEFT_OUT or ending.kind is EventKind.CANCELLED) and not is_settled:
        await edits.undo_failed(tx, run, line(run), is_left_out=standing is TurnStanding.LEFT_OUT)


def _is_left_out(run: StoredRun, ending: Ending, shown: Shown) -> bool:
    """A message that was refused would be refused again, and fail every turn after it.

    A cancel of one that is still queued withdraws it, unless only a newer message asked for that.
    The caller of one that was interrupted before it was sent is told to ask again.
    """
    if not run.has_whole_prompt:
        return True
    if ending.kind is EventKind.CANCELLED:
        return not run.was_sent and run.waits_for is not None and run.pending != NEWER_MESSAGE
    if ending.kind is EventKind.INTERRUPTED:
        return not run.was_sent
    if ending.kind is not EventKind.FAILED or ending.error is None:
        return False
    has_output = shown.text or ending.partial_text or ending.error.code in _WITHHELD
    return not (has_output or run.step > 1 or run.calls.all)


def erase(tx: Tx, run: StoredRun) -> None:
    tx.change.add(statements.DELETE_TURN, line(run), uid=run.uid)
