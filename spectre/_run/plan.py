"""What a Run does next.

A Run's task is a loop: it asks `plan` for a move, makes that move, and asks again with the news of
what came of it. `plan` is pure. All that it may know is in that news and in `Facts`, including the
time that is left, the jitter and the state of the circuit. A Run that nothing disturbs goes:

    Reserved -> Call -> Replied -> CompleteAtOnce

An attempt that a rate or an allowance has no room for yet begins with one more move:

    Reserved -> AwaitRoom -> Reserved

A turn of a busy conversation is admitted without its history, and takes two before that. A call
that needs a summary takes only the second:

    Reserved -> AwaitEarlierTurns -> Reserved -> FitPrompt -> Reserved

An answer that could still be rejected, or take long to judge, is stored before that:

    Replied -> StoreAnswer -> AnswerStored -> Review -> Accepted -> Complete

An answer that asks for tools takes a loop from Replied back to Reserved. Each of these moves but
the last ends with CallsMoved:

    Replied -> StoreStep -> StartCalls -> AwaitCalls -> StoreResults -> NextStep -> Reserved

While repairs are left, an answer that its review rejects takes another:

    Review -> Rejected -> Repair -> Reserved

An adopted Run enters the same table at Adopted. Three rules hold throughout. A request is sent only
by Call, and Call follows only for an attempt that nobody has sent, so nothing is sent twice.
StartCalls never follows while a call is in doubt, so no tool runs twice by accident. And a call
that may have been billed is followed by another only if `Retry` or `repairs` says so.
"""

from typing import assert_never

import msgspec

from spectre._errors.error import UNBILLED, Dispatch, SpectreError
from spectre._request.targets import Way
from spectre._run import moves, news
from spectre._run.moves import Move, TryAgain
from spectre._run.news import News
from spectre._session.timer import deadline_exceeded
from spectre._values.ending import OWNER_GONE, tool_in_doubt
from spectre._values.limits import Retry
from spectre._values.messages import ToolCall
from spectre._values.rate import LONGEST_PAUSE
from spectre._values.states import HAS_AN_ANSWER, Phase

_BUSY = frozenset({408, 429, 500, 503, 529})
_CUTS = frozenset({"provider_truncated", "provider_stall_timeout", "provider_open_timeout"})
_SHORTEST_PAUSE = 0.1
_SHORTEST_SHARE = {"none": 1.0, "equal": 0.5, "full": 0.0}


class CallFacts(msgspec.Struct, frozen=True, kw_only=True):
    """The tool calls of the step that has just ended."""

    due: bool = False  # Some may run, and are not running yet.
    has_room: bool = True  # Fewer than `max_parallel_tools` are running.
    running: bool = False
    has_results: bool = False  # Some have ended, and their results are not stored.
    undecided: bool = False
    in_doubt: ToolCall | None = None  # It was cut off, and its tool is not idempotent.
    refusal: SpectreError | None = None  # The ledger has no room for a step that uses the results.
    hands_back: bool = False  # The step also has calls for the caller, so it is the last.


class Facts(msgspec.Struct, frozen=True, kw_only=True):
    """A Run as the plan sees it."""

    phase: Phase
    durable: bool  # The store outlives this process.
    detached: bool  # The epoch runs on without a reader.
    wanted: bool  # It was started or given a `run_id`, so somebody can ask for it again.
    adopted: bool  # This epoch was begun by an earlier owner.
    awaits_reader: bool
    queued: bool  # The attempt has no reservation yet.
    behind: bool  # An earlier turn of its conversation may not have ended.
    fitted: bool  # The request has its history, and any summary that it needs.
    seconds_left: float

    # The current provider call.
    inherited: bool  # An earlier owner sent it.
    sent: bool
    dispatch: Dispatch
    resumable: bool  # It has a cursor, and its adapter can resume.
    reconcilable: bool  # It has a request id, and its adapter can reconcile.
    findable: bool  # It keeps running after we hang up, and another owner could find it.
    unreachable: bool  # The last try to resume it was refused.
    rejection: SpectreError | None  # This Runtime's adapter does not take the stored request.

    # Steps and tools.
    step: int
    max_steps: int
    goes_on: bool  # The reply is paused, or has calls that are the Run's to answer.
    calls: CallFacts
    is_beyond_doubt: bool  # The reply is whole, and no schema, guard or extension has a say in it.

    # Trying again.
    retry: Retry
    tries: int
    tries_here: int
    has_rate: bool  # The model has a declared rate.
    requeues: int  # How often a 429 has sent this step back to the queue.
    seconds_to_queue: float  # What the budget's `duration` has left.
    has_fallback: bool
    circuit_open: bool
    may_halve_cap: bool  # The call had an output cap of Spectre's own, which is not yet tiny.
    may_shorten: bool  # The prompt was too long, and its window can leave out more.
    jitter: float  # From 0 to 1.
    replayable: bool  # The request can be sent again, which live audio cannot.
    continuable: bool  # The model takes a prefill, and the step has only plain text so far.
    prefilled: bool  # The current call is such a continuation.
    spread_seconds: float  # The time over which the Runs adopted with it should call again.


def plan(run: Facts, last: News) -> Move:
    if (run.calls.running or run.calls.has_results) and isinstance(last, news.Stop):
        stores = not isinstance(last, news.Fenced | news.StoreLost)
        return moves.StopCalls(last, may_finish=isinstance(last, news.Closing), stores=stores)
    match last:
        case news.Reserved():
            return _before_a_call(run)
        case news.Replied():
            if run.goes_on:
                return moves.StoreStep()
            return moves.CompleteAtOnce() if run.is_beyond_doubt else moves.StoreAnswer()
        case news.AnswerStored():
            return moves.Review()
        case news.Accepted(result):
            is_final = run.phase is not Phase.REVIEWING
            return moves.Complete(result) if is_final else moves.KeepAnswer(result)
        case news.Rejected(rejection):
            is_awaited = run.wanted or not run.adopted
            may_repair = run.phase is Phase.REVIEWING and run.seconds_left > 0 and is_awaited
            return moves.Repair(rejection) if may_repair else moves.Fail(rejection)
        case news.CallsMoved():
            return _between_steps(run)
        case news.CallFailed(error):
            return _try_again(run, error) or _ask_or_finish(run, error)
        case news.TryRefused():
            return _try_otherwise(run, last)
        case news.Adopted():
            return moves.CatchUp()
        case news.CaughtUp():
            return _recover(run)
        case news.Resumed():
            return moves.Listen()
        case news.NotReconciled(error):
            return _finish_cut(run, None) or _end(run, error)
        case news.CallHadFailed(error):
            return _finish_cut(run, error) or moves.Fail(error)
        case news.SteerApplied():
            return moves.BeginEpoch(last)
        case news.Failed(error):
            return _if_in_doubt(run) or moves.Fail(error)
        case news.Cancelled(reason):
            return moves.Cancel(reason)
        case news.Closing():
            if run.durable and not run.calls.in_doubt and _another_could_go_on(run):
                return moves.HandOver()
            return _if_in_doubt(run) or moves.Interrupt("the Runtime closed")
        case news.Fenced():
            return moves.AwaitOutcome()
        case news.StoreLost(error):
            return moves.GiveUp(error)
    assert_never(last)


def _before_a_call(run: Facts) -> Move:
    if run.behind:
        return moves.AwaitEarlierTurns()
    if run.queued and run.fitted:
        return moves.AwaitRoom()
    if run.awaits_reader:
        return moves.AwaitReader()
    return moves.Call() if run.fitted else moves.FitPrompt()


# Steps.


def _between_steps(run: Facts) -> Move:
    """Choose a move between steps. Running calls may finish before any ending chosen here."""
    calls = run.calls
    if calls.has_results:
        return moves.StoreResults()
    ending = _if_in_doubt(run) or _if_out_of_room(run)
    if calls.due and calls.has_room and ending is None:
        return moves.StartCalls()
    if calls.running:
        return moves.AwaitCalls()
    if ending is not None:
        return ending
    if calls.undecided:
        return moves.Wait()
    return moves.StoreAnswer() if calls.hands_back else moves.NextStep()


def _if_in_doubt(run: Facts) -> Move | None:
    call = run.calls.in_doubt
    return None if call is None else moves.Fail(tool_in_doubt(call))


def _if_out_of_room(run: Facts) -> Move | None:
    calls = run.calls
    if calls.refusal is not None:
        return moves.Fail(calls.refusal)
    if run.step >= run.max_steps and not calls.hands_back:
        problem = f"the model had not finished at step {run.step}: raise max_steps"
        return moves.Fail(SpectreError("too_many_steps", problem))
    is_done = calls.hands_back and not (calls.due or calls.undecided)
    return moves.Fail(deadline_exceeded()) if run.seconds_left <= 0 and not is_done else None


# A change of owner.


def _recover(run: Facts) -> Move:
    if run.phase in HAS_AN_ANSWER:
        return moves.Review()
    if (in_doubt := _if_in_doubt(run)) is not None:
        return in_doubt
    if run.rejection is not None:
        return moves.Fail(run.rejection)
    if run.phase is not Phase.DISPATCHED:
        if not run.detached:
            return moves.Detach() if _outlives_its_reader(run) else moves.Interrupt(OWNER_GONE)
        if run.phase is not Phase.PENDING:
            return _between_steps(run)
        return _before_a_call(run)
    # Past the deadline there is no time to stream, but the provider may have the whole answer.
    if run.resumable and (run.seconds_left > 0 or not run.reconcilable):
        return moves.Resume()
    if run.reconcilable:
        return moves.Reconcile(None)
    return _finish_cut(run, None) or moves.Interrupt(OWNER_GONE)


def _outlives_its_reader(run: Facts) -> bool:
    """Whether a Run with no request in flight goes on, though its caller went with its owner."""
    begun = run.phase is Phase.TOOLS or run.step > 1
    return run.wanted and (begun or (run.retry.interrupted and run.replayable))


def _another_could_go_on(run: Facts) -> bool:
    if run.phase in HAS_AN_ANSWER:
        return True
    if run.phase is not Phase.DISPATCHED:
        return run.detached or _outlives_its_reader(run)
    there = msgspec.structs.replace(run, inherited=True, circuit_open=False)
    return (run.sent and run.findable) or _finish_cut(there, None) is not None


# A call that failed before any output.


def _try_again(run: Facts, error: SpectreError) -> Move | None:
    if run.inherited:
        return None
    refused_cap = error.field == "max_output_tokens" and run.dispatch is Dispatch.REFUSED
    if refused_cap and run.may_halve_cap and not run.circuit_open:
        return TryAgain(Way.HALF_THE_CAP, error)
    if run.may_shorten and run.dispatch in UNBILLED and not run.circuit_open:
        return TryAgain(Way.SHORTER, error)
    if run.has_rate and run.dispatch is Dispatch.REFUSED and is_rate_limit(error):
        seconds = pause_in_the_queue(error, run.requeues)
        if _is_transient(run, error) and seconds < run.seconds_to_queue:
            return TryAgain(Way.BACK_IN_THE_QUEUE, error, seconds)
    if not _has_tries_left(run):
        return None
    elsewhere = TryAgain(Way.NEXT_TARGET, error)
    if run.prefilled and run.dispatch in UNBILLED and not error.retryable:
        if run.tries_here < run.retry.max_attempts:
            return TryAgain(Way.FROM_THE_START, error)
        return elsewhere if _may_fall_back(run) else None
    free = run.dispatch in UNBILLED or (run.dispatch is Dispatch.UNKNOWN and run.retry.unknown)
    if not (free and _is_transient(run, error)):
        # If this target failed for good before anything was sent, the next may still work.
        local = run.dispatch is Dispatch.NOT_SENT and not error.retryable
        # So may the next if this one's quota is spent, or if it asks not to be tried again.
        spent = free and not error.retryable and error.status in _BUSY and _may_fall_back(run)
        return elsewhere if (local or spent) and run.has_fallback else None
    if _may_fall_back(run) and pause(run, error) > run.retry.max_delay:
        return elsewhere
    if _may_repeat(run, error):
        return TryAgain(Way.AS_BEFORE, error, pause(run, error))
    return elsewhere if _may_fall_back(run) else None


def _ask_or_finish(run: Facts, error: SpectreError) -> Move:
    if run.unreachable and run.reconcilable:
        return moves.Reconcile(error)
    return _finish_cut(run, None if run.unreachable else error) or _end(run, error)


# An answer that was cut off.


def _finish_cut(run: Facts, error: SpectreError | None) -> Move | None:
    """The move that retries a cut answer, if any. No `error` means that the call was lost."""
    if not (run.retry.interrupted and run.replayable and _has_tries_left(run)):
        return None
    if (run.inherited and not run.wanted) or run.seconds_left <= 0:
        return None
    if error is not None and not _is_cut(run, error):
        return None
    if run.continuable and _may_repeat(run, error):
        return TryAgain(Way.THE_REST, error, pause(run, error), replaces_text=True)
    return _start_over(run, error)


def _start_over(run: Facts, error: SpectreError | None) -> Move | None:
    if _may_fall_back(run):
        return TryAgain(Way.NEXT_TARGET, error, _spread(run), replaces_text=True)
    if _may_repeat(run, error):
        return TryAgain(Way.FROM_THE_START, error, pause(run, error), replaces_text=True)
    return None


def _is_cut(run: Facts, error: SpectreError) -> bool:
    begun = run.inherited or run.dispatch is Dispatch.ANSWERED
    silent = run.dispatch is Dispatch.UNKNOWN and error.code in _CUTS
    return (begun or silent) and _is_transient(run, error)


def _end(run: Facts, error: SpectreError | None) -> Move:
    if error is None or (run.inherited and run.unreachable):
        return moves.Interrupt(OWNER_GONE)
    return moves.Fail(error)


# Another try that was refused.


def _try_otherwise(run: Facts, refused: news.TryRefused) -> Move:
    error = refused.error
    if refused.replaces_text:
        was_the_last_way = refused.way is Way.FROM_THE_START
        return (None if was_the_last_way else _start_over(run, error)) or _end(run, error)
    assert error is not None
    if run.has_fallback if refused.way is Way.NEXT_TARGET else _may_fall_back(run):
        return TryAgain(Way.NEXT_TARGET, error)
    return moves.Reconcile(error) if run.unreachable and run.reconcilable else moves.Fail(error)


# The rules of `Retry`.


def _has_tries_left(run: Facts) -> bool:
    most = run.retry.max_total_attempts
    return most is None or run.tries < most


def _may_repeat(run: Facts, error: SpectreError | None) -> bool:
    in_time = pause(run, error) < run.seconds_left
    return run.tries_here < run.retry.max_attempts and in_time and not run.circuit_open


def _may_fall_back(run: Facts) -> bool:
    return run.has_fallback and run.retry.fallback_on_retry_exhausted


def is_rate_limit(error: SpectreError) -> bool:
    """A 429 for a quota that is spent does not pass, and so is not one."""
    return error.retryable and (error.status == 429 or error.code == "provider_rate_limited")


def pause_in_the_queue(error: SpectreError, requeues: int) -> float:
    """The seconds for which a 429 pauses a model that has a declared rate."""
    if error.retry_after is None:
        return float(2 ** min(requeues, 3))
    return min(max(error.retry_after, _SHORTEST_PAUSE), LONGEST_PAUSE)


def _is_transient(run: Facts, error: SpectreError) -> bool:
    if is_rate_limit(error):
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
    return min(longest, policy.max_delay) * (share + (1 - share) * run.jitter) + _spread(run)


def _spread(run: Facts) -> float:
    """The wait that keeps a dead worker's Runs from all calling at once, whatever their target."""
    return min(run.spread_seconds, run.retry.max_delay) * run.jitter if run.inherited else 0
