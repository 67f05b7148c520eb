"""Every situation that a Run can be in, held to the rules that the plan must keep. No loop runs."""

import functools
import itertools

import attrs
import pytest

from spectre import Dispatch, Retry, SpectreError
from spectre._run.plan import LAST_MOVES, Facts, Happened, Move, pause, plan
from spectre._values.states import HAS_AN_ANSWER, Phase

BUSY = SpectreError("provider_error", "", status=503, retryable=True)
FINAL = SpectreError("provider_error", "", status=400)
TOO_HIGH = SpectreError("provider_error", "", status=400, field="max_output_tokens")
CUT = SpectreError("provider_truncated", "", retryable=True)
PAYS_AGAIN = (Move.CONTINUE, Move.START_ELSEWHERE, Move.START_AGAIN)
BOTH = (False, True)

QUIET = Facts(
    phase=Phase.DISPATCHED,
    durable=True,
    detached=True,
    wanted=True,
    adopted=False,
    awaits_reader=False,
    seconds_left=60,
    inherited=False,
    sent=True,
    dispatch=Dispatch.REFUSED,
    resumable=False,
    reconcilable=False,
    findable=False,
    unreachable=False,
    compiles=True,
    step=1,
    max_steps=25,
    goes_on=False,
    calls_due=False,
    calls_undecided=False,
    calls_in_doubt=False,
    hands_back=False,
    retry=Retry(),
    tries=1,
    tries_here=1,
    has_fallback=False,
    circuit_open=False,
    may_halve_cap=False,
    jitter=1,
    replayable=True,
    continuable=False,
    prefilled=False,
    queue=0,
)


def every(**choices):
    for values in itertools.product(*choices.values()):
        yield attrs.evolve(QUIET, **dict(zip(choices, values, strict=True)))


@functools.cache
def of_ownership():
    return [
        *every(
            phase=(Phase.PENDING, Phase.DISPATCHED, Phase.REVIEWING, Phase.ANSWERED),
            seconds_left=(-1, 60),
            **dict.fromkeys(("durable", "detached", "awaits_reader", "inherited", "sent"), BOTH),
            **dict.fromkeys(("resumable", "reconcilable", "findable", "compiles"), BOTH),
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
    calls = ("goes_on", "calls_due", "calls_undecided", "calls_in_doubt", "hands_back")
    return [
        *every(
            phase=[Phase.TOOLS],
            step=(1, 25),
            seconds_left=(-1, 60),
            **dict.fromkeys((*calls, "durable", "detached", "wanted"), BOTH),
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


def failures():
    for run in of_failure():
        for error in (BUSY, FINAL, TOO_HIGH):
            yield run, error, plan(run, Happened.CALL_FAILED, error)


def test_every_situation_has_a_move_and_every_move_a_situation():
    made = {
        plan(run, happened, error)
        for run in (*of_ownership(), *of_failure(), *of_steps(), *of_cuts())
        for happened in Happened
        for error in (BUSY, FINAL, TOO_HIGH)
    }
    assert made == set(Move)


def test_an_adopted_request_is_sent_only_if_no_intent_was_stored_and_somebody_wants_it():
    for run in of_ownership():
        sends = plan(run, Happened.CAUGHT_UP) is Move.CALL
        assert sends == (run.phase is Phase.PENDING and run.detached and run.compiles)


def test_a_stored_answer_is_always_reviewed():
    for run in of_ownership():
        assert (plan(run, Happened.CAUGHT_UP) is Move.REVIEW) == (run.phase in HAS_AN_ANSWER)


def test_a_rejected_answer_is_repaired_only_while_repairs_time_and_a_taker_are_left():
    for run in every(phase=HAS_AN_ANSWER, seconds_left=(-1, 60), wanted=BOTH, adopted=BOTH):
        able = run.phase is Phase.REVIEWING and run.seconds_left > 0
        move = Move.REPAIR if able and (run.wanted or not run.adopted) else Move.FAIL
        assert plan(run, Happened.REJECTED) is move


def test_a_call_that_can_be_continued_is_never_given_up():
    for run in of_ownership():
        if run.phase is Phase.DISPATCHED and run.compiles:
            move = plan(run, Happened.CAUGHT_UP)
            allowed = {Move.RESUME: run.resumable, Move.RECONCILE: run.reconcilable}
            assert allowed.get(move, move is Move.INTERRUPT and not any(allowed.values()))


def test_a_run_is_handed_over_only_if_its_next_owner_would_not_just_end_it():
    for run in of_ownership():
        move = plan(run, Happened.CLOSING)
        assert move in (Move.HAND_OVER, Move.INTERRUPT)
        if move is Move.HAND_OVER:
            there = attrs.evolve(run, inherited=True, compiles=True, reconcilable=run.findable)
            assert run.durable
            assert plan(there, Happened.CAUGHT_UP) not in LAST_MOVES


def test_nothing_that_may_be_billed_is_tried_again_unless_the_caller_said_so():
    for run, _, move in failures():
        assert move is not Move.HALVE_CAP or run.dispatch is Dispatch.REFUSED
        if move in (Move.RETRY, Move.FALL_BACK):
            assert not run.inherited
            assert run.tries < run.retry.max_total_attempts
            assert run.dispatch is not Dispatch.ANSWERED
            assert run.dispatch is not Dispatch.UNKNOWN or run.retry.unknown


def test_a_retry_fits_its_count_its_deadline_and_its_circuit():
    for run, error, move in failures():
        if move is Move.RETRY:
            assert error.retryable
            assert run.tries_here < run.retry.max_attempts
            assert pause(run, error) < run.seconds_left
            assert not run.circuit_open
        assert move is not Move.FALL_BACK or run.has_fallback


def test_a_run_that_has_run_out_of_targets_comes_to_an_end():
    for run in of_failure():
        move = plan(run, Happened.ROUTE_EXHAUSTED, BUSY)
        if move is Move.RECONCILE:
            move = plan(run, Happened.NOT_RECONCILED, BUSY)
        assert move in LAST_MOVES


@pytest.mark.parametrize(
    ("changes", "error", "move"),
    [
        ({}, BUSY, Move.RETRY),
        ({}, FINAL, Move.FAIL),
        ({"has_fallback": True}, FINAL, Move.FAIL),
        ({"has_fallback": True, "dispatch": Dispatch.NOT_SENT}, FINAL, Move.FALL_BACK),
        ({"has_fallback": True, "tries_here": 3}, BUSY, Move.FALL_BACK),
        ({"has_fallback": True, "circuit_open": True}, BUSY, Move.FALL_BACK),
        ({"retry": Retry(retryable=["timeout"])}, BUSY, Move.FAIL),
        ({"dispatch": Dispatch.UNKNOWN, "retry": Retry(unknown=True)}, BUSY, Move.RETRY),
        ({"unreachable": True, "reconcilable": True}, FINAL, Move.RECONCILE),
        ({"unreachable": True, "inherited": True}, FINAL, Move.INTERRUPT),
    ],
)
def test_what_follows_a_failed_call(changes, error, move):
    assert plan(attrs.evolve(QUIET, **changes), Happened.CALL_FAILED, error) is move


def test_waits_grow_to_their_bound_within_their_jitter():
    waits = [pause(run, BUSY) for run in every(tries_here=(1, 2, 9), jitter=(0, 1))]
    assert waits == [0.25, 0.5, 0.5, 1, 4, 8]
    assert pause(QUIET, SpectreError("provider_error", "", retry_after=30)) == 30


def test_no_tool_or_step_begins_while_a_call_is_in_doubt():
    for run in of_steps():
        for happened in (Happened.CALLS_MOVED, Happened.CAUGHT_UP, Happened.CLOSING):
            assert (plan(run, happened) is Move.END_IN_DOUBT) == run.calls_in_doubt


def test_a_step_follows_only_when_every_call_has_its_result_and_there_is_room():
    for run in of_steps():
        move = plan(run, Happened.CALLS_MOVED)
        if move in (Move.NEXT_STEP, Move.STORE_ANSWER):
            assert not run.calls_due
            assert not run.calls_undecided
            assert (move is Move.STORE_ANSWER) == run.hands_back
        if move in (Move.NEXT_STEP, Move.RUN_TOOLS, Move.WAIT):
            assert run.seconds_left > 0
            assert run.step < run.max_steps or run.hands_back
        assert move is not Move.WAIT or not run.calls_due


def test_a_turn_that_somebody_wants_is_handed_over_between_its_steps():
    for run in of_steps():
        if run.durable and not run.calls_in_doubt:
            assert (plan(run, Happened.CLOSING) is Move.HAND_OVER) == (run.detached or run.wanted)


def test_a_cut_answer_is_paid_for_again_only_at_the_callers_word_and_within_its_limits():
    for run in of_cuts():
        for happened, error in ((Happened.CAUGHT_UP, None), (Happened.CALL_FAILED, CUT)):
            if (move := plan(run, happened, error)) in PAYS_AGAIN:
                assert run.retry.interrupted
                assert run.replayable
                assert run.wanted or not run.inherited
                assert run.seconds_left > 0
                assert run.tries < run.retry.max_total_attempts
                assert run.tries_here < run.retry.max_attempts or move is Move.START_ELSEWHERE
                assert not (run.resumable and happened is Happened.CAUGHT_UP)


def test_a_cut_answer_takes_the_first_way_that_applies():
    lost = attrs.evolve(QUIET, retry=Retry(interrupted=True), inherited=True)
    ways = {"resumable": True, "reconcilable": True, "continuable": True, "has_fallback": True}
    moves = []
    for way in [*ways, None]:
        moves.append(plan(attrs.evolve(lost, **ways), Happened.CAUGHT_UP))
        ways.pop(way, None)
    assert moves == [Move.RESUME, Move.RECONCILE, *PAYS_AGAIN]
