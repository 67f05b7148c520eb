"""What a Run does next.

A Run's task is a loop: it asks `plan` for a move, makes that move, and asks again with what came
of it. `plan` is pure. All that it may know is in `Facts`, including the time that is left, the
jitter and the state of the circuit. A Run that nothing disturbs goes:

    RESERVED -> AWAIT_READER -> READY -> CALL -> REPLIED -> STORE_ANSWER -> ANSWER_STORED
             -> REVIEW -> APPROVED -> COMMIT

An answer that asks for tools takes a loop from REPLIED back to CALL:

    REPLIED -> STORE_STEP -> CALLS_MOVED -> RUN_TOOLS -> CALLS_MOVED -> NEXT_STEP -> READY

While repairs are left, an answer that its review rejects takes another:

    REVIEW -> REJECTED -> REPAIR -> RESERVED

An adopted Run enters the same table at ADOPTED. Three rules hold throughout. A request is sent
only by CALL, and CALL follows only while the stored phase is `pending`, so nothing is sent twice.
RUN_TOOLS never follows while a call is in doubt, so no tool runs twice by accident. And a call
that may have been billed is followed by another only if `Retry` or `repairs` says so.
"""

from collections.abc import Mapping
from enum import Enum, auto

import attrs

from spectre._values.errors import UNBILLED, Dispatch, SpectreError
from spectre._values.limits import Retry
from spectre._values.states import HAS_AN_ANSWER, Phase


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
    CALL_HAD_FAILED = auto()  # That is what the provider said, when it was asked.
    CANNOT_CONTINUE = auto()
    NOWHERE_ELSE = auto()
    CANNOT_START_AGAIN = auto()
    CALLS_MOVED = auto()  # A step's tool calls are stored, or some have results or decisions.
    ANSWER_STORED = auto()
    APPROVED = auto()
    REJECTED = auto()  # The answer breaks the schema, or a guard will not have it.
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
    HALVE_CAP = auto()
    FALL_BACK = auto()
    CONTINUE = auto()  # Ask the same target for the rest of an answer that was cut off.
    DROP_PREFILL = auto()  # It refused that, so ask it for a whole one.
    START_ELSEWHERE = auto()  # Ask the route's next target for a whole one.
    START_AGAIN = auto()
    STORE_STEP = auto()
    RUN_TOOLS = auto()
    WAIT = auto()  # Give the Run up until its calls are approved or denied.
    NEXT_STEP = auto()
    CATCH_UP = auto()
    DETACH = auto()  # Begin an epoch that needs no reader.
    RESUME = auto()
    LISTEN = auto()  # Read the rest of a resumed call.
    RECONCILE = auto()  # Ask the provider how the call ended.
    STORE_ANSWER = auto()
    REVIEW = auto()
    REPAIR = auto()  # Send a rejected answer back, with the reason.
    KEEP_ANSWER = auto()  # Commit that no repair will replace it.
    BEGIN_EPOCH = auto()
    COMMIT = auto()
    FAIL = auto()
    OUT_OF_STEPS = auto()
    OUT_OF_TIME = auto()
    END_IN_DOUBT = auto()
    CANCEL = auto()
    INTERRUPT = auto()  # End a Run that no owner can go on with.
    HAND_OVER = auto()
    AWAIT_OUTCOME = auto()  # Pass the new owner's outcome on to the Stream.
    GIVE_UP = auto()  # Tell the Stream that no outcome could be committed.


LAST_MOVES = frozenset(
    {
        *(Move.FAIL, Move.OUT_OF_STEPS, Move.OUT_OF_TIME, Move.END_IN_DOUBT, Move.CANCEL),
        *(Move.INTERRUPT, Move.HAND_OVER, Move.AWAIT_OUTCOME, Move.GIVE_UP),
    }
)
"""If one of these crashes, the Run's supervisor takes over. A crash in any other is FAILED."""


@attrs.frozen(kw_only=True)
class Facts:
    """A Run as the plan sees it."""

    phase: Phase
    durable: bool  # The store outlives this process.
    detached: bool  # The epoch drains itself, so it needs no reader.
    wanted: bool  # It was started or given a `run_id`, so somebody can ask for it again.
    adopted: bool  # This epoch was begun by an earlier owner.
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

    # Steps and tools.
    step: int
    max_steps: int
    goes_on: bool  # The reply is paused, or has calls that are the Run's to answer.
    calls_due: bool
    calls_undecided: bool
    calls_in_doubt: bool  # A call was cut off, and its tool is not idempotent.
    hands_back: bool  # The step also has calls for the caller, so it is the last.

    # Trying again.
    retry: Retry
    tries: int
    tries_here: int
    has_fallback: bool
    circuit_open: bool
    may_halve_cap: bool  # The call had an output cap of Spectre's own, which is not yet tiny.
    jitter: float  # From 0 to 1.
    replayable: bool  # The request can be sent again, which live audio cannot.
    continuable: bool  # The model takes a prefill, and the step has only plain text so far.
    prefilled: bool  # The current call is such a continuation.
    queue: float  # The seconds over which the Runs that were adopted with it should be spread.


_ALWAYS: Mapping[Happened, Move] = {
    Happened.READY: Move.CALL,
    Happened.ADOPTED: Move.CATCH_UP,
    Happened.RESUMED: Move.LISTEN,
    Happened.ANSWER_STORED: Move.REVIEW,
    Happened.FAILED: Move.FAIL,
    Happened.STEERED: Move.BEGIN_EPOCH,
    Happened.CANCELLED: Move.CANCEL,
    Happened.FENCED: Move.AWAIT_OUTCOME,
    Happened.STORE_LOST: Move.GIVE_UP,
}
_BUSY = frozenset({408, 429, 500, 503, 529})
_CUTS = frozenset({"provider_truncated", "provider_stall_timeout", "provider_open_timeout"})
_SHORTEST_SHARE = {"none": 1.0, "equal": 0.5, "full": 0.0}


def plan(run: Facts, happened: Happened, error: SpectreError | None = None) -> Move:
    """`error` is the call's once it has failed, or the review's."""
    match happened:
        case Happened.RESERVED:
            return Move.AWAIT_READER if run.awaits_reader else Move.CALL
        case Happened.REPLIED:
            return Move.STORE_STEP if run.goes_on else Move.STORE_ANSWER
        case Happened.APPROVED:
            return Move.KEEP_ANSWER if run.phase is Phase.REVIEWING else Move.COMMIT
        case Happened.REJECTED:
            has_a_taker = run.wanted or not run.adopted
            may_repair = run.phase is Phase.REVIEWING and run.seconds_left > 0 and has_a_taker
            return Move.REPAIR if may_repair else Move.FAIL
        case Happened.CALLS_MOVED:
            return _between_steps(run)
        case Happened.CAUGHT_UP:
            return _recover(run)
        case Happened.CALL_FAILED:
            assert error is not None
            return _try_again(run, error) or _ask_or_finish(run, error)
        case Happened.RETRY_REFUSED:
            return Move.FALL_BACK if _may_fall_back(run) else _ask_or_end(run)
        case Happened.ROUTE_EXHAUSTED:
            return _ask_or_end(run)
        case Happened.NOT_RECONCILED:
            return _finish_cut(run, None) or _end(run, error)
        case Happened.CALL_HAD_FAILED:
            return _finish_cut(run, error) or Move.FAIL
        case Happened.CANNOT_CONTINUE:
            return Move.START_ELSEWHERE if _may_fall_back(run) else Move.START_AGAIN
        case Happened.NOWHERE_ELSE:
            return Move.START_AGAIN if _may_repeat(run, error) else _end(run, error)
        case Happened.CANNOT_START_AGAIN:
            return _end(run, error)
        case Happened.CLOSING:
            if run.calls_in_doubt:
                return Move.END_IN_DOUBT
            return Move.HAND_OVER if run.durable and _another_could_go_on(run) else Move.INTERRUPT
    return _ALWAYS[happened]


# Steps.


def _between_steps(run: Facts) -> Move:
    if run.calls_in_doubt:
        return Move.END_IN_DOUBT
    if run.step >= run.max_steps and not run.hands_back:
        return Move.OUT_OF_STEPS
    if run.hands_back and not (run.calls_due or run.calls_undecided):
        return Move.STORE_ANSWER
    if run.seconds_left <= 0:
        return Move.OUT_OF_TIME
    if run.calls_due:
        return Move.RUN_TOOLS
    return Move.WAIT if run.calls_undecided else Move.NEXT_STEP


# A change of owner.


def _recover(run: Facts) -> Move:
    if run.phase in HAS_AN_ANSWER:
        return Move.REVIEW
    if run.calls_in_doubt:
        return Move.END_IN_DOUBT
    if not run.compiles:
        return Move.FAIL
    if run.phase is not Phase.DISPATCHED:
        if not run.detached:
            return Move.DETACH if _outlives_its_reader(run) else Move.INTERRUPT
        return Move.CALL if run.phase is Phase.PENDING else _between_steps(run)
    # Past the deadline there is no time to listen, but the answer may be waiting whole.
    if run.resumable and (run.seconds_left > 0 or not run.reconcilable):
        return Move.RESUME
    return Move.RECONCILE if run.reconcilable else _finish_cut(run, None) or Move.INTERRUPT


def _outlives_its_reader(run: Facts) -> bool:
    """For a Run with nothing on the wire, whose Stream or `generate` has gone with its owner."""
    begun = run.phase is Phase.TOOLS or run.step > 1
    return run.wanted and (begun or (run.retry.interrupted and run.replayable))


def _another_could_go_on(run: Facts) -> bool:
    if run.phase in HAS_AN_ANSWER:
        return True
    if run.phase is not Phase.DISPATCHED:
        return run.detached or _outlives_its_reader(run)
    there = attrs.evolve(run, inherited=True, circuit_open=False)
    return (run.sent and run.findable) or _finish_cut(there, None) is not None


# An answer that was cut off.


def _finish_cut(run: Facts, error: SpectreError | None) -> Move | None:
    """With no `error`, the call was simply lost, with its owner or with its connection."""
    if not (run.retry.interrupted and run.replayable and _has_tries_left(run)):
        return None
    if (run.inherited and not run.wanted) or run.seconds_left <= 0:
        return None
    if error is not None and not _is_cut(run, error):
        return None
    if run.continuable and _may_repeat(run, error):
        return Move.CONTINUE
    if _may_fall_back(run):
        return Move.START_ELSEWHERE
    return Move.START_AGAIN if _may_repeat(run, error) else None


def _is_cut(run: Facts, error: SpectreError) -> bool:
    begun = run.inherited or run.dispatch is Dispatch.ANSWERED
    silent = run.dispatch is Dispatch.UNKNOWN and error.code in _CUTS
    return (begun or silent) and _may_pass(run, error)


def _end(run: Facts, error: SpectreError | None = None) -> Move:
    lost = run.inherited and (error is None or run.unreachable)
    return Move.INTERRUPT if lost else Move.FAIL


# A call that failed.


def _try_again(run: Facts, error: SpectreError) -> Move | None:
    """For a call that gave no output."""
    refused_cap = error.field == "max_output_tokens" and run.dispatch is Dispatch.REFUSED
    if refused_cap and run.may_halve_cap and not (run.inherited or run.circuit_open):
        return Move.HALVE_CAP
    if run.inherited or not _has_tries_left(run):
        return None
    if run.prefilled and run.dispatch in UNBILLED and not error.retryable:
        if run.tries_here < run.retry.max_attempts:
            return Move.DROP_PREFILL
        return Move.FALL_BACK if _may_fall_back(run) else None
    free = run.dispatch in UNBILLED or (run.dispatch is Dispatch.UNKNOWN and run.retry.unknown)
    if not (free and _may_pass(run, error)):
        # A target that refuses for good before anything is sent says nothing about the next.
        local = run.dispatch is Dispatch.NOT_SENT and not error.retryable
        # Nor does one whose quota is spent, or that asks not to be tried again.
        spent = free and not error.retryable and error.status in _BUSY and _may_fall_back(run)
        return Move.FALL_BACK if (local or spent) and run.has_fallback else None
    if _may_fall_back(run) and pause(run, error) > run.retry.max_delay:
        return Move.FALL_BACK
    if _may_repeat(run, error):
        return Move.RETRY
    return Move.FALL_BACK if _may_fall_back(run) else None


def _ask_or_finish(run: Facts, error: SpectreError) -> Move:
    if run.unreachable and run.reconcilable:
        return Move.RECONCILE
    return _finish_cut(run, None if run.unreachable else error) or _end(run, error)


def _ask_or_end(run: Facts) -> Move:
    return Move.RECONCILE if run.unreachable and run.reconcilable else Move.FAIL


def _has_tries_left(run: Facts) -> bool:
    most = run.retry.max_total_attempts
    return most is None or run.tries < most


def _may_repeat(run: Facts, error: SpectreError | None) -> bool:
    in_time = pause(run, error) < run.seconds_left
    return run.tries_here < run.retry.max_attempts and in_time and not run.circuit_open


def _may_fall_back(run: Facts) -> bool:
    return run.has_fallback and run.retry.fallback_on_retry_exhausted


def _may_pass(run: Facts, error: SpectreError) -> bool:
    if error.status == 429 or error.code == "provider_rate_limited":
        kind = "rate_limit"
    elif error.status in (408, 504, 522, 524) or error.code.endswith("_timeout"):
        kind = "timeout"
    else:
        kind = "unavailable"
    return error.retryable and kind in run.retry.retryable


def pause(run: Facts, error: SpectreError | None) -> float:
    """The seconds to wait before the same target is called again."""
    if error is not None and error.retry_after is not None:
        return max(error.retry_after, 0)
    policy = run.retry
    longest = policy.initial_delay
    for _ in range(min(run.tries_here - 1, 1024)):
        longest *= policy.multiplier
    share = _SHORTEST_SHARE[policy.jitter]
    return min(longest, policy.max_delay) * (share + (1 - share) * run.jitter) + spread(run)


def spread(run: Facts) -> float:
    """The wait that keeps a dead worker's Runs from all calling at once, whatever their target."""
    return min(run.queue, run.retry.max_delay) * run.jitter if run.inherited else 0
