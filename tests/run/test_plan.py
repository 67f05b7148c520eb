"""Every situation that a Run can be in, held to the rules that the plan must keep. No loop runs."""

import functools
import itertools
import typing

import pytest
from msgspec.structs import replace

from spectre import Dispatch, Retry, SpectreError, ToolCall
from spectre._request.targets import Way
from spectre._run import moves, news
from spectre._run.plan import CallFacts, Facts, pause, plan
from spectre._values.states import HAS_AN_ANSWER, Phase

BUSY = SpectreError("provider_error", "", status=503, retryable=True)
FINAL = SpectreError("provider_error", "", status=400)
TOO_HIGH = SpectreError("provider_error", "", status=400, field="max_output_tokens")
CUT = SpectreError("provider_truncated", "", retryable=True)
CALL = ToolCall("c1", "refund", {})
BOTH = (False, True)

QUIET = Facts(
    phase=Phase.DISPATCHED,
    durable=True,
    detached=True,
    wanted=True,
    adopted=False,
    awaits_reader=False,
    queued=False,
    behind=False,
    fitted=True,
    seconds_left=60,
    inherited=False,
    sent=True,
    dispatch=Dispatch.REFUSED,
    resumable=False,
    reconcilable=False,
    findable=False,
    unreachable=False,
    rejection=None,
    step=1,
    max_steps=25,
    goes_on=False,
    calls=CallFacts(),
    is_beyond_doubt=False,
    retry=Retry(),
    tries=1,
    tries_here=1,
    has_rate=False,
    requeues=0,
    seconds_to_queue=60,
    has_fallback=False,
    circuit_open=False,
    may_halve_cap=False,
    may_shorten=False,
    jitter=1,
    replayable=True,
    continuable=False,
    prefilled=False,
    spread_seconds=0,
)
STOPS = [
    news.Failed(FINAL),
    news.Cancelled("stop"),
    news.Closing(),
    news.Fenced(),
    news.StoreLost(FINAL),
]
ALL_NEWS = [
    *STOPS,
    *(kind() for kind in (news.Reserved, news.Adopted, news.CaughtUp, news.Resumed, news.Replied)),
    *(news.CallFailed(error) for error in (BUSY, FINAL, TOO_HIGH)),
    *(news.TryRefused(way, BUSY, replaces) for way in Way for replaces in BOTH),
    news.NotReconciled(BUSY),
    news.CallHadFailed(BUSY),
    news.CallsMoved(),
    news.AnswerStored(),
    news.Accepted(None),
    news.Rejected(FINAL),
    news.SteerApplied(None, None, None, None),
]


def name(move):
    """A move's class or, for another try, its way."""
    return move.way if isinstance(move, moves.TryAgain) else type(move)


def every(**choices):
    for values in itertools.product(*choices.values()):
        yield replace(QUIET, **dict(zip(choices, values, strict=True)))


@functools.cache
def of_ownership():
    return [
        *every(
            phase=(Phase.PENDING, Phase.DISPATCHED, Phase.REVIEWING, Phase.ANSWERED),
            seconds_left=(-1, 60),
            **dict.fromkeys(("durable", "detached", "awaits_reader", "inherited", "sent"), BOTH),
            **dict.fromkeys(("resumable", "reconcilable", "findable"), BOTH),
            rejection=(None, FINAL),
        )
    ]


@functools.cache
def of_failure():
    return [
        *every(
            dispatch=Dispatch,
            seconds_left=(0.1, 60),
            tries_here=(1, 3),
            tries=(3, 4),
            retry=[
                Retry(unknown=unknown, fallback_on_retry_exhausted=falls, max_total_attempts=4)
                for unknown in BOTH
                for falls in BOTH
            ],
            **dict.fromkeys(("inherited", "unreachable", "reconcilable"), BOTH),
            **dict.fromkeys(("has_fallback", "circuit_open", "may_halve_cap"), BOTH),
        )
    ]


@functools.cache
def of_steps():
    flags = ("due", "has_room", "running", "has_results", "undecided", "hands_back")
    calls = [
        CallFacts(**dict(zip(flags, values, strict=True)), in_doubt=in_doubt, refusal=refusal)
        for values in itertools.product(BOTH, repeat=len(flags))
        for in_doubt, refusal in ((None, None), (CALL, None), (None, FINAL))
    ]
    return [
        *every(
            phase=[Phase.TOOLS],
            step=(1, 25),
            seconds_left=(-1, 60),
            calls=calls,
            **dict.fromkeys(("durable", "detached", "wanted"), BOTH),
        )
    ]


@functools.cache
def of_cuts():
    return [
        *every(
            retry=[Retry(interrupted=on, max_total_attempts=4) for on in BOTH],
            dispatch=(Dispatch.REFUSED, Dispatch.UNKNOWN, Dispatch.ANSWERED),
            seconds_left=(-1, 60),
            tries_here=(1, 3),
            tries=(3, 4),
            **dict.fromkeys(("inherited", "wanted", "replayable", "has_fallback"), BOTH),
            **dict.fromkeys(("continuable", "prefilled", "resumable"), BOTH),
        )
    ]


def at_rest():
    return [run for run in of_steps() if not (run.calls.running or run.calls.has_results)]


def failures():
    for run in of_failure():
        for error in (BUSY, FINAL, TOO_HIGH):
            yield run, error, plan(run, news.CallFailed(error))


def test_every_situation_has_a_move_and_every_move_a_situation():
    assert set(map(type, ALL_NEWS)) == set(typing.get_args(news.News))
    runs = (*of_ownership(), *of_failure(), *of_steps(), *of_cuts())
    runs += (*every(goes_on=BOTH, is_beyond_doubt=BOTH, queued=BOTH, behind=BOTH, fitted=BOTH),)
    made = {type(plan(run, last)) for run in runs for last in ALL_NEWS}
    assert made == set(typing.get_args(moves.Move))


def test_an_adopted_request_is_sent_only_if_no_intent_was_stored_and_somebody_wants_it():
    for run in of_ownership():
        sends = name(plan(run, news.CaughtUp())) is moves.Call
        is_wanted = run.detached and not run.awaits_reader
        assert sends == (run.phase is Phase.PENDING and is_wanted and not run.rejection)


def test_a_queued_attempt_is_never_sent():
    for run in of_ownership():
        for last in (news.Reserved(), news.CaughtUp()):
            for wait in ({"queued": True}, {"behind": True}, {"fitted": False}):
                assert name(plan(replace(run, **wait), last)) is not moves.Call


def test_a_stored_answer_is_always_reviewed():
    for run in of_ownership():
        assert (name(plan(run, news.CaughtUp())) is moves.Review) == (run.phase in HAS_AN_ANSWER)


def test_a_rejected_answer_is_repaired_only_while_repairs_time_and_a_taker_are_left():
    for run in every(phase=HAS_AN_ANSWER, seconds_left=(-1, 60), wanted=BOTH, adopted=BOTH):
        able = run.phase is Phase.REVIEWING and run.seconds_left > 0
        move = moves.Repair if able and (run.wanted or not run.adopted) else moves.Fail
        assert plan(run, news.Rejected(FINAL)) == move(FINAL)


def test_a_call_that_can_be_continued_is_never_given_up():
    for run in of_ownership():
        if run.phase is Phase.DISPATCHED and not run.rejection:
            move = name(plan(run, news.CaughtUp()))
            allowed = {moves.Resume: run.resumable, moves.Reconcile: run.reconcilable}
            assert allowed.get(move, move is moves.Interrupt and not any(allowed.values()))


def test_a_run_is_handed_over_only_if_its_next_owner_would_not_just_end_it():
    for run in of_ownership():
        move = name(plan(run, news.Closing()))
        assert move in (moves.HandOver, moves.Interrupt)
        if move is moves.HandOver:
            there = replace(run, inherited=True, rejection=None, reconcilable=run.findable)
            assert run.durable
            assert not isinstance(plan(there, news.CaughtUp()), moves.Last)


def test_nothing_that_may_be_billed_is_tried_again_unless_the_caller_said_so():
    for run, _, move in failures():
        assert name(move) is not Way.HALF_THE_CAP or run.dispatch is Dispatch.REFUSED
        if name(move) in (Way.AS_BEFORE, Way.NEXT_TARGET):
            assert not run.inherited
            assert run.tries < run.retry.max_total_attempts
            assert run.dispatch is not Dispatch.ANSWERED
            assert run.dispatch is not Dispatch.UNKNOWN or run.retry.unknown


def test_a_retry_fits_its_count_its_deadline_and_its_circuit():
    for run, error, move in failures():
        if name(move) is Way.AS_BEFORE:
            assert error.retryable
            assert run.tries_here < run.retry.max_attempts
            assert move.pause == pause(run, error) < run.seconds_left
            assert not run.circuit_open
        assert name(move) is not Way.NEXT_TARGET or run.has_fallback


def test_a_run_that_has_run_out_of_targets_comes_to_an_end():
    for run in of_failure():
        if not run.has_fallback:
            move = plan(run, news.TryRefused(Way.NEXT_TARGET, BUSY, replaces_text=False))
            if name(move) is moves.Reconcile:
                move = plan(run, news.NotReconciled(BUSY))
            assert isinstance(move, moves.Last)


@pytest.mark.parametrize(
    ("changes", "error", "move"),
    [
        ({}, BUSY, Way.AS_BEFORE),
        ({}, FINAL, moves.Fail),
        ({"has_fallback": True}, FINAL, moves.Fail),
        ({"has_fallback": True, "dispatch": Dispatch.NOT_SENT}, FINAL, Way.NEXT_TARGET),
        ({"has_fallback": True, "tries_here": 3}, BUSY, Way.NEXT_TARGET),
        ({"has_fallback": True, "circuit_open": True}, BUSY, Way.NEXT_TARGET),
        ({"retry": Retry(retryable=["timeout"])}, BUSY, moves.Fail),
        ({"dispatch": Dispatch.UNKNOWN, "retry": Retry(unknown=True)}, BUSY, Way.AS_BEFORE),
        ({"unreachable": True, "reconcilable": True}, FINAL, moves.Reconcile),
        ({"unreachable": True, "inherited": True}, FINAL, moves.Interrupt),
    ],
)
def test_what_follows_a_failed_call(changes, error, move):
    assert name(plan(replace(QUIET, **changes), news.CallFailed(error))) is move


def test_waits_grow_to_their_bound_within_their_jitter():
    waits = [pause(run, BUSY) for run in every(tries_here=(1, 2, 9), jitter=(0, 1))]
    assert waits == [0.25, 0.5, 0.5, 1, 4, 8]
    assert pause(QUIET, SpectreError("provider_error", "", retry_after=30)) == 30


def test_no_tool_or_step_begins_while_a_call_is_in_doubt():
    for run in at_rest():
        for last in (news.CallsMoved(), news.CaughtUp(), news.Closing()):
            move = plan(run, last)
            in_doubt = name(move) is moves.Fail and move.error.code == "tool_in_doubt"
            assert in_doubt == bool(run.calls.in_doubt)


def test_a_run_never_ends_or_goes_on_past_a_call_that_is_running_or_a_result_that_is_not_stored():
    for run in of_steps():
        if run.calls.running or run.calls.has_results:
            move = name(plan(run, news.CallsMoved()))
            assert move in (moves.StartCalls, moves.AwaitCalls, moves.StoreResults)
            assert move is not moves.StartCalls or not (run.calls.in_doubt or run.calls.refusal)
            assert [plan(run, stop).cause for stop in STOPS] == STOPS


def test_a_step_follows_only_when_every_call_has_its_result_and_there_is_room():
    for run in at_rest():
        if not run.calls.has_room:  # Only calls that are running can take the room.
            continue
        move = name(plan(run, news.CallsMoved()))
        if move in (moves.NextStep, moves.StoreAnswer):
            assert not run.calls.due
            assert not run.calls.undecided
            assert (move is moves.StoreAnswer) == run.calls.hands_back
        if move in (moves.NextStep, moves.StartCalls, moves.Wait):
            assert run.seconds_left > 0
            assert run.step < run.max_steps or run.calls.hands_back
        assert move is not moves.Wait or not run.calls.due


def test_a_turn_that_somebody_wants_is_handed_over_between_its_steps():
    for run in at_rest():
        if run.durable and not run.calls.in_doubt:
            hands_over = name(plan(run, news.Closing())) is moves.HandOver
            assert hands_over == (run.detached or run.wanted)


def test_a_cut_answer_is_paid_for_again_only_at_the_callers_word_and_within_its_limits():
    for run in of_cuts():
        for last in (news.CaughtUp(), news.CallFailed(CUT)):
            if isinstance(move := plan(run, last), moves.TryAgain) and move.replaces_text:
                assert run.retry.interrupted
                assert run.replayable
                assert run.wanted or not run.inherited
                assert run.seconds_left > 0
                assert run.tries < run.retry.max_total_attempts
                assert run.tries_here < run.retry.max_attempts or move.way is Way.NEXT_TARGET
                assert not (run.resumable and isinstance(last, news.CaughtUp))


def test_a_cut_answer_takes_the_first_way_that_applies():
    lost = replace(QUIET, retry=Retry(interrupted=True), inherited=True)
    ways = {"resumable": True, "reconcilable": True, "continuable": True, "has_fallback": True}
    made = []
    for way in [*ways, None]:
        made.append(name(plan(replace(lost, **ways), news.CaughtUp())))
        ways.pop(way, None)
    paying = [Way.THE_REST, Way.NEXT_TARGET, Way.FROM_THE_START]
    assert made == [moves.Resume, moves.Reconcile, *paying]
