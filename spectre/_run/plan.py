"""What a Run does next.

A Run's task is a loop: it asks `plan` for a move, makes that move, and asks again with what came
of it. `plan` is pure. All that it may know is in `Facts`, including the time that is left, the
jitter and the state of the circuit. A Run that nothing disturbs goes:

    RESERVED -> AWAIT_READER -> READY -> CALL -> REPLIED -> STORE_ANSWER -> ANSWER_STORED
             -> REVIEW -> APPROVED -> COMMIT

An adopted Run enters the same table at ADOPTED. Two rules hold throughout. A request is sent only
by CALL, and CALL follows only while the stored phase is `pending`, so nothing is sent twice. And
every path leads to one of the `LAST_MOVES`, after which the task exits.
"""

from collections.abc import Mapping
from enum import Enum, auto

import attrs

from spectre._values.errors import UNBILLED, Dispatch, SpectreError
from spectre._values.limits import Retry
from spectre._values.states import Phase


class Happened(Enum):
    RESERVED = auto()  # An admission or a steer has reserved an epoch's first attempt.
    READY = auto()  # The reader has come, or the wait before a retry is over.
    ADOPTED = auto()
    CAUGHT_UP = auto()  # What the last owner left undone, a command or receipts, is done.
    RESUMED = auto()  # A new epoch has replayed what was saved of the call.
    REPLIED = auto()  # The provider has completed its answer.
    CALL_FAILED = auto()
    RETRY_REFUSED = auto()  # The ledger has no room for another try of this target.
    ROUTE_EXHAUSTED = auto()
    NOT_RECONCILED = auto()  # The provider would not say how the call ended.
    ANSWER_STORED = auto()
    APPROVED = auto()
    # These can cut any move short.
    FAILED = auto()  # A limit, a guard or a bug. No other try could help.
    STEERED = auto()  # The next epoch is committed.
    CANCELLED = auto()
    CLOSING = auto()  # The Runtime is closing.
    FENCED = auto()  # Another Runtime owns the Run now.
    STORE_LOST = auto()  # The store has been away for all of `commit_timeout`.


class Move(Enum):
    AWAIT_READER = auto()
    CALL = auto()  # Commit the intent, send the request, and read the reply.
    RETRY = auto()
    FALL_BACK = auto()
    CATCH_UP = auto()
    RESUME = auto()
    LISTEN = auto()  # Read the rest of a resumed call.
    RECONCILE = auto()  # Ask the provider how the call ended.
    STORE_ANSWER = auto()
    REVIEW = auto()
    BEGIN_EPOCH = auto()
    COMMIT = auto()
    FAIL = auto()
    CANCEL = auto()
    INTERRUPT = auto()  # End a Run that no owner can go on with.
    HAND_OVER = auto()
    AWAIT_OUTCOME = auto()  # Pass the new owner's outcome on to the Stream.
    GIVE_UP = auto()  # Tell the Stream that no outcome could be committed.


LAST_MOVES = frozenset(
    {Move.FAIL, Move.CANCEL, Move.INTERRUPT, Move.HAND_OVER, Move.AWAIT_OUTCOME, Move.GIVE_UP}
)
"""If one of these crashes, the Run's supervisor takes over. A crash in any other is FAILED."""


@attrs.frozen(kw_only=True)
class Facts:
    """A Run as the plan sees it."""

    phase: Phase
    durable: bool  # The store outlives this process.
    detached: bool  # The epoch drains itself, so it needs no reader.
    awaits_reader: bool
    seconds_left: float

    # The current provider call.
    inherited: bool  # An earlier owner sent it.
    sent: bool
    dispatch: Dispatch
    resumable: bool  # It has a cursor, and its adapter can resume.
    reconcilable: bool  # It has a request id, and its adapter can reconcile.
    findable: bool  # It goes on without us, and another owner could find it.
    unreachable: bool  # The last try to resume it was refused.
    compiles: bool  # This Runtime's adapter takes the stored request.

    # Trying again.
    retry: Retry
    tries: int
    tries_here: int
    has_fallback: bool
    circuit_open: bool
    jitter: float  # From 0 to 1.


_ALWAYS: Mapping[Happened, Move] = {
    Happened.READY: Move.CALL,
    Happened.ADOPTED: Move.CATCH_UP,
    Happened.RESUMED: Move.LISTEN,
    Happened.REPLIED: Move.STORE_ANSWER,
    Happened.ANSWER_STORED: Move.REVIEW,
    Happened.APPROVED: Move.COMMIT,
    Happened.FAILED: Move.FAIL,
    Happened.STEERED: Move.BEGIN_EPOCH,
    Happened.CANCELLED: Move.CANCEL,
    Happened.FENCED: Move.AWAIT_OUTCOME,
    Happened.STORE_LOST: Move.GIVE_UP,
}
_SHORTEST_SHARE = {"none": 1.0, "equal": 0.5, "full": 0.0}


def plan(run: Facts, happened: Happened, error: SpectreError | None = None) -> Move:
    """`error` is the call's, once it has failed."""
    match happened:
        case Happened.RESERVED:
            return Move.AWAIT_READER if run.awaits_reader else Move.CALL
        case Happened.CAUGHT_UP:
            return _recover(run)
        case Happened.CALL_FAILED:
            assert error is not None
            return _try_again(run, error) or _stop_trying(run)
        case Happened.RETRY_REFUSED:
            return Move.FALL_BACK if _may_fall_back(run) else _stop_trying(run)
        case Happened.ROUTE_EXHAUSTED:
            return _stop_trying(run)
        case Happened.NOT_RECONCILED:
            return Move.INTERRUPT if run.inherited else Move.FAIL
        case Happened.CLOSING:
            return Move.HAND_OVER if run.durable and _another_could_go_on(run) else Move.INTERRUPT
    return _ALWAYS[happened]


def _recover(run: Facts) -> Move:
    if run.phase is Phase.ANSWERED:
        return Move.REVIEW
    if not run.compiles:
        return Move.FAIL
    if run.phase is Phase.PENDING:
        return Move.CALL if run.detached else Move.INTERRUPT
    # Past the deadline there is no time to listen, but the answer may be waiting whole.
    if run.resumable and (run.seconds_left > 0 or not run.reconcilable):
        return Move.RESUME
    return Move.RECONCILE if run.reconcilable else Move.INTERRUPT


def _another_could_go_on(run: Facts) -> bool:
    if run.phase is Phase.PENDING:
        return run.detached
    return run.phase is Phase.ANSWERED or (run.sent and run.findable)


def _try_again(run: Facts, error: SpectreError) -> Move | None:
    policy = run.retry
    if run.inherited or run.tries >= (policy.max_total_attempts or float("inf")):
        return None
    if not _is_transient(run, error):
        # A target that refuses for good before anything is sent says nothing about the next.
        local = run.dispatch is Dispatch.NOT_SENT and not error.retryable
        return Move.FALL_BACK if local and run.has_fallback else None
    wait = pause(run, error)
    too_long = wait >= run.seconds_left or (_may_fall_back(run) and wait > policy.max_delay)
    if run.tries_here < policy.max_attempts and not (too_long or run.circuit_open):
        return Move.RETRY
    return Move.FALL_BACK if _may_fall_back(run) else None


def _may_fall_back(run: Facts) -> bool:
    return run.has_fallback and run.retry.fallback_on_retry_exhausted


def _stop_trying(run: Facts) -> Move:
    if run.unreachable and run.reconcilable:
        return Move.RECONCILE
    return Move.INTERRUPT if run.unreachable and run.inherited else Move.FAIL


def _is_transient(run: Facts, error: SpectreError) -> bool:
    if error.status == 429 or error.code == "provider_rate_limited":
        kind = "rate_limit"
    elif error.status in (408, 504) or error.code.endswith("_timeout"):
        kind = "timeout"
    else:
        kind = "unavailable"
    free = run.dispatch in UNBILLED or (run.dispatch is Dispatch.UNKNOWN and run.retry.unknown)
    return free and error.retryable and kind in run.retry.retryable


def pause(run: Facts, error: SpectreError) -> float:
    """The seconds to wait before RETRY."""
    if error.retry_after is not None:
        return max(error.retry_after, 0)
    policy = run.retry
    longest = policy.initial_delay
    for _ in range(min(run.tries_here - 1, 1024)):
        longest *= policy.multiplier
    share = _SHORTEST_SHARE[policy.jitter]
    return min(longest, policy.max_delay) * (share + (1 - share) * run.jitter)
