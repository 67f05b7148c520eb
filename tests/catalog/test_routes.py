import contextlib
import itertools

import pytest
import trio

import spectre
from spectre import CircuitBreaker, Model, Retry, Route, RouteTarget, Tier
from tests.support.fake import DONE, HANG, Fake, collect, raised, refusal, reset, settle, text_of

pytestmark = pytest.mark.mock_clock

OK = ["ok", DONE]
ONCE = Retry(max_attempts=1)
TOUCHY = CircuitBreaker(failure_threshold=2, recovery_window=30)


class Timed(Fake):
    def __init__(self, *scripts, **provider):
        super().__init__(*scripts, **provider)
        self.times = []

    def script_for(self, request):
        self.times.append(trio.current_time())
        return super().script_for(request)

    @property
    def waits(self):
        return [after - before for before, after in itertools.pairwise(self.times)]


def a(*scripts, **provider):
    return Timed(*scripts, name="a", **provider)


def b(*scripts, **provider):
    return Timed(*scripts, name="b", **provider)


@contextlib.asynccontextmanager
async def routed(*fakes, tiers=None, **policy):
    tiers = tiers or [Tier("only", [f"{fake.provider.name}/m" for fake in fakes])]
    providers = [fake.provider for fake in fakes]
    async with spectre.open_runtime(
        providers=providers, routes=[Route("r", tiers, **policy)]
    ) as runtime:
        yield runtime.instance()


def ask(user, **options):
    return user.generate("hi", route="r", **options)


def trace(outcome):
    return [(one.model[0], one.dispatch, one.error) for one in outcome.attempts]


@pytest.mark.parametrize(
    ("weights", "best"), [({}, "a/fast"), ({"weights": {"quality": 1}}, "a/good")]
)
async def test_scores_rank_within_a_tier_and_never_across_tiers(weights, best):
    first = [
        "a/plain",
        RouteTarget("a/good", score={"quality": 0.9}),
        RouteTarget("a/fast", score={"quality": 0.3, "speed": 0.9}),
    ]
    later = [RouteTarget("a/perfect", score={"quality": 1, "speed": 1})]
    async with routed(a(OK), tiers=[Tier("1", first), Tier("2", later)], **weights) as user:
        assert (await ask(user)).model == best


async def test_a_target_is_retried_and_then_left_and_the_result_has_the_trace():
    async with routed(a(refusal(503)), b(OK), retry=Retry(max_attempts=2)) as user:
        result = await ask(user)
        assert (await user.run(result.run_id).status()).model == result.model == "b/m"
    assert trace(result) == [*[("a", "refused", "provider_error")] * 2, ("b", "answered", None)]
    assert [one.number for one in result.attempts] == [1, 2, 3]


@pytest.mark.parametrize(
    ("first", "retry", "calls"),
    [
        (refusal(503), Retry(max_attempts=2, fallback_on_retry_exhausted=False), 2),
        (refusal(503), Retry(max_total_attempts=2), 2),
        (refusal(503), Retry(retryable=["rate_limit"]), 1),
        (refusal(400, retryable=False), Retry(), 1),
        ([reset()], Retry(), 1),
        (["seen", reset()], Retry(unknown=True), 1),
        (["<think>hidden", reset()], Retry(unknown=True), 1),
        (["seen", refusal(503)], Retry(unknown=True), 1),
    ],
)
async def test_these_failures_do_not_fall_back(first, retry, calls):
    one, two = a(first), b(OK)
    async with routed(one, two, retry=retry) as user:
        error = await raised(ask(user))
    assert (len(one.calls), len(error.attempts), two.calls) == (calls, calls, [])


async def test_an_unknown_attempt_falls_back_on_opt_in_and_stays_held():
    async with routed(a([HANG]), b(OK), retry=Retry(max_attempts=1, unknown=True)) as user:
        result = await ask(user)
    assert [(one.model, one.held) for one in result.attempts] == [("a/m", True), ("b/m", False)]


async def test_a_stream_shows_nothing_of_a_fallback():
    async with routed(a(refusal()), b(OK), retry=ONCE) as user:
        events = await collect(await user.stream("hi", route="r"))
    assert (text_of(events), {event.epoch for event in events}) == ("ok", {1})


@pytest.mark.parametrize(("multiplier", "waits"), [(3, [1, 3, 5, 5]), (1, [1, 1, 1, 1])])
async def test_waits_grow_to_their_ceiling(multiplier, waits):
    one = a(refusal())
    retry = Retry(
        max_attempts=5, initial_delay=1, max_delay=5, multiplier=multiplier, jitter="none"
    )
    async with routed(one, retry=retry) as user:
        await raised(ask(user))
    assert one.waits == pytest.approx(waits)


@pytest.mark.parametrize(("jitter", "least"), [("equal", 0.5), ("full", 0)])
async def test_jitter_spreads_waits_over_its_range(jitter, least):
    one = a(refusal())
    retry = Retry(max_attempts=60, initial_delay=1, multiplier=1, jitter=jitter)
    async with routed(
        one, retry=retry, circuit_breaker=CircuitBreaker(failure_threshold=99)
    ) as user:
        await raised(ask(user))
    assert least <= min(one.waits) < (least + 1) / 2 < max(one.waits) <= 1


async def test_a_long_retry_after_moves_on_at_once():
    one, two = a(refusal(retry_after=100)), b(OK)
    async with routed(one, two) as user:
        await ask(user)
    assert one.times == two.times


async def test_a_calls_retry_replaces_the_routes():
    one = a(refusal())
    async with routed(one, retry=ONCE) as user:
        await raised(ask(user, retry=Retry(max_attempts=4)))
    assert len(one.calls) == 4


@pytest.mark.parametrize(
    ("provider", "options", "code"),
    [
        (
            {"models": [Model("m", max_output_tokens=5)]},
            {"max_output_tokens": 6},
            "request_rejected",
        ),
        ({"models": [Model("m", tools=False)]}, {"tools": [spectre.Tool("t")]}, "request_rejected"),
        ({"models": [Model("m", lifecycle="retired")]}, {}, "request_rejected"),
        ({"api_key": "${env:UNSET_API_KEY}"}, {}, "missing_api_key"),
        ({"api_key": "${env:ID}.${env:SECRET}"}, {}, "invalid_api_key"),
        ({}, {"budget": spectre.Budget(cost=1)}, "price_required"),
    ],
)
async def test_a_target_that_cannot_take_the_call_is_passed_over(provider, options, code):
    one = a(OK, **provider)
    async with routed(one, b(OK, self_hosted=True), retry=Retry(max_total_attempts=1)) as user:
        result = await ask(user, **options)
    assert (trace(result), one.calls) == ([("a", "not_sent", code), ("b", "answered", None)], [])


async def test_a_fallback_passes_over_unfit_targets_too():
    unfit = b(OK, models=[Model("m", max_output_tokens=5)])
    async with routed(a(refusal()), unfit, Fake(OK, name="c"), retry=ONCE) as user:
        result = await ask(user, max_output_tokens=6)
    assert [step[:2] for step in trace(result)] == [
        ("a", "refused"),
        ("b", "not_sent"),
        ("c", "answered"),
    ]


async def test_an_error_traces_the_targets_passed_over_after_the_last_try():
    async with routed(a(refusal()), b(OK, api_key="${env:UNSET_API_KEY}"), retry=ONCE) as user:
        error = await raised(ask(user))
    assert trace(error) == [
        ("a", "refused", "provider_error"),
        ("b", "not_sent", "missing_api_key"),
    ]


async def test_with_no_fit_target_the_error_gives_each_reason():
    retired = a(OK, models=[Model("m", lifecycle="retired")])
    async with routed(retired, b(OK, api_key="${env:UNSET_API_KEY}")) as user:
        error = await raised(ask(user))
    assert (error.code, len(error.attempts)) == ("route_exhausted", 2)
    assert "retired" in error.message
    assert "UNSET_API_KEY" in error.message


async def test_a_key_function_that_raises_is_a_refusal_and_hides_its_words():
    def vault():
        raise OSError("token hunter2 expired")

    async with routed(a(OK, api_key=vault), b(OK)) as user:
        assert trace(await ask(user))[0] == ("a", "not_sent", "missing_api_key")
        error = await raised(user.generate("hi", model="a/m"))
    assert "OSError" in error.message
    assert "hunter2" not in error.message


@pytest.mark.parametrize("failure", [refusal(503), ["seen", reset()]], ids=["refused", "midway"])
async def test_a_circuit_opens_and_a_good_probe_closes_it(failure):
    one = a(failure, failure, OK)
    async with routed(one, b(OK), retry=ONCE, circuit_breaker=TOUCHY) as user:
        for _ in range(2):
            with contextlib.suppress(spectre.SpectreError):
                await ask(user)
        await trio.sleep(29)
        assert trace(await ask(user))[0] == ("a", "not_sent", "circuit_open")
        await trio.sleep(1)
        assert [(await ask(user)).model for _ in range(2)] == ["a/m", "a/m"]


async def test_only_transient_failures_in_a_row_count():
    one = a(refusal(), OK, refusal(), *[refusal(400, retryable=False)] * 3, OK)
    async with routed(one, retry=ONCE, circuit_breaker=TOUCHY) as user:
        for _ in range(6):
            with contextlib.suppress(spectre.SpectreError):
                await ask(user)
        assert (await ask(user)).text == "ok"


async def test_one_probe_at_a_time_and_a_bad_one_reopens_the_circuit():
    one = a(refusal(), refusal(), [5, reset()])
    async with routed(one, circuit_breaker=TOUCHY) as user:
        await raised(ask(user))
        assert len(one.calls) == 2
        await trio.sleep(30)
        probe = await user.start("hi", route="r")
        assert (await raised(ask(user))).code == "circuit_open"
        await raised(probe.result())
        await trio.sleep(29)
        error = await raised(ask(user))
    assert (error.code, error.retryable, len(one.calls)) == ("circuit_open", True, 3)


@pytest.mark.parametrize(
    "read",
    [True, False],
    ids=["sent", "unsent"],
)
async def test_a_cancelled_probe_makes_room_for_another(read):
    one = a(refusal(), refusal(), *[[HANG]] * read, OK)
    async with routed(one, circuit_breaker=TOUCHY) as user:
        await raised(ask(user))
        await trio.sleep(30)
        probe = await (user.start if read else user.stream)("hi", route="r")
        await settle()
        await probe.cancel()
        await settle()
        assert (await ask(user)).text == "ok"


async def test_a_circuit_is_per_profile_and_spares_direct_calls():
    one = a(refusal(), refusal(), OK, profiles={"other": "k"})
    targets = [RouteTarget("a/m", profile=name) for name in (None, "default", "other")]
    async with routed(one, tiers=[Tier("1", targets)], circuit_breaker=TOUCHY) as user:
        result = await ask(user)
        assert (await user.generate("hi", model="a/m")).text == "ok"
    assert [(step.profile, step.error) for step in result.attempts[2:]] == [
        (None, "circuit_open"),
        ("other", None),
    ]


async def test_a_steer_stays_with_the_target_that_was_answering():
    async with routed(a(refusal(), OK), b(["so ", HANG], OK), retry=ONCE) as user:
        run = await user.start("hi", route="r")
        await trio.sleep(1)
        await run.steer("shorter")
        assert (await run.result()).model == "b/m"


async def test_a_fallback_is_billed_at_its_own_prices():
    def priced(price):
        return [Model("m", prices=spectre.Prices(input=price, output=price))]

    answer = [
        "ok",
        spectre.adapter.ProviderUsage(spectre.Usage(input_tokens=7, output_tokens=3)),
        DONE,
    ]
    async with routed(a(refusal(), models=priced(1)), b(answer, models=priced(100_000))) as user:
        result = await ask(user)
        assert result.usage.cost == (await user.spending()).spent.cost == 1


async def test_a_route_that_names_nothing_is_refused_when_the_runtime_opens():
    with pytest.raises(spectre.SpectreError, match=r'route "r".*did you mean "model"'):
        async with routed(a(OK, models=["model"]), tiers=[Tier("1", ["a/modle"])]):
            pass
