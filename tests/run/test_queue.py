"""Runs that wait for a rate, a pause or an allowance."""

import contextlib
import contextvars

import pytest
import trio

import spectre
from spectre import Allowance, Budget, Limits, Model, Rate, Retry
from tests.support.cluster import open_cluster
from tests.support.fake import (
    DONE,
    HANG,
    MODEL,
    Fake,
    asks,
    collect,
    kinds,
    open_lab,
    raised,
    refusal,
    reset,
    settle,
    usage,
)

pytestmark = pytest.mark.mock_clock

OK = ["ok", usage(10, 2), DONE]
ONE_A_MINUTE = Rate(requests=1)


class Timed(Fake):
    """It notes when each request came."""

    def __init__(self, *scripts, **options):
        super().__init__(*scripts, **options)
        self.times = []

    def script_for(self, request):
        self.times.append(round(trio.current_time(), 6))
        return super().script_for(request)

    @property
    def prompts(self):
        return [call.request.messages[0].text for call in self.calls]

    def most_in(self, span):
        return max(sum(at <= other < at + span for other in self.times) for at in self.times)


async def results(runs):
    return [await run.result() for run in runs]


async def together(count, call):
    got = []

    async def one(number):
        got.append(await call(number))

    async with trio.open_nursery() as nursery:
        for number in range(count):
            nursery.start_soon(one, number)
    return got


# Rates.


async def test_a_burst_waits_for_the_rate_and_uses_nearly_all_of_it():
    fake = Timed(OK, rate=Rate(requests=60))
    async with open_lab(fake=fake) as lab:
        got = await together(300, lambda _: lab.generate())
    assert [len(result.attempts) for result in got] == [1] * 300
    assert fake.most_in(60) == 60
    assert fake.times[-1] - fake.times[0] < 4 * 60 * 1.05


async def test_a_rate_holds_across_workers_and_at_every_step():
    class Turns(Timed):
        def script_for(self, request):
            super().script_for(request)
            return OK if len(request.messages) > 1 else [usage(10, 2), asks("look")]

    async def look() -> str:
        return "seen"

    fake = Turns(OK, rate=Rate(requests=3, per=10))
    async with open_cluster(fake, tools=[look]) as cluster:
        workers = [await cluster.worker() for _ in range(3)]
        await results([await workers[n % 3].start(f"p{n}", tools=[look]) for n in range(9)])
        assert cluster.query("SELECT * FROM queue") == []
    assert (len(fake.calls), fake.most_in(10)) == (18, 3)
    # A turn that has begun goes before a new one.
    assert sorted(fake.prompts[3:6]) == ["p0", "p1", "p2"]


async def test_a_queued_run_holds_nothing_and_says_what_it_waits_for():
    async with open_lab(fake=Fake(OK, rate=ONE_A_MINUTE)) as lab:
        await lab.generate()
        run, stream = await lab.start(max_output_tokens=50), await lab.stream()
        status = await run.status()
        assert (status.state, status.waits_for, status.attempts) == ("queued", "rate", ())
        assert (await lab.user.spending()).held.total_tokens == 0
        assert [row.attempts for row in await lab.user.spend_report()] == [1]
        assert len(await lab.runtime.runs(state="queued")) == 2
        followed, read = await collect(run.follow()), await collect(stream)
        assert (await run.status()).waits_for is None
    for events in (followed, read):
        assert kinds(events)[:2] == ["queued", "delta"]
        assert events[0].waits_for == "rate"


async def test_a_follower_in_another_worker_is_told_once():
    async with open_cluster(Fake(OK, rate=ONE_A_MINUTE)) as cluster:
        owner, other = await cluster.worker(), await cluster.worker()
        await owner.generate()
        await owner.start(run_id="r")
        events = await collect(other.user.run("r").follow())
    assert kinds(events) == ["queued", "delta", "inference_completed", "result"]


@pytest.mark.parametrize(("options", "at_once"), [({}, 2), ({"max_output_tokens": 495}, 5)])
async def test_tokens_count_as_the_callers_cap_or_else_1024(options, at_once):
    fake = Timed([30, *OK], rate=Rate(tokens=2500))
    async with open_lab(fake=fake) as lab:
        await together(8, lambda _: lab.generate(**options))
    assert fake.most_in(30) == at_once
    assert fake.times[-1] - fake.times[0] < 91  # What they did not use was given back.


async def test_tokens_beyond_the_reservation_are_counted_too():
    fake = Timed(["ok", usage(10, 5000), DONE], rate=Rate(tokens=2500))
    async with open_lab(fake=fake) as lab:
        await lab.generate()
        await lab.generate()
    assert fake.most_in(60) == 1


async def test_a_call_that_is_larger_than_the_rate_goes_alone_and_is_not_overtaken():
    fake = Timed([1, "ok", usage(5, 300), DONE], rate=Rate(tokens=1000))
    async with open_lab(fake=fake) as lab:
        caps = (300, 5000, 300)
        await results([await lab.start(str(n), max_output_tokens=n) for n in caps])
    assert fake.prompts == ["300", "5000", "300"]
    assert fake.times[1] - fake.times[0] >= 60
    assert fake.times[2] - fake.times[1] >= 1


async def test_concurrent_calls_are_bounded_and_a_dead_workers_do_not_count():
    fake = Timed([HANG], [HANG], [5, *OK], rate=Rate(concurrent=2))
    async with open_cluster(fake) as cluster:
        doomed, other = await cluster.worker(), await cluster.worker()
        other.engine.adoption.enabled = False
        await doomed.start(), await doomed.start()
        runs = [await other.start() for _ in range(4)]
        await trio.sleep(30)
        assert len(fake.calls) == 2
        await doomed.crash()
        await results(runs)
    del fake.times[:2]
    assert fake.most_in(5) == 2


async def test_an_unsent_call_that_changes_owner_waits_for_its_place_again():
    fake = Timed([20, *OK], rate=Rate(concurrent=1))
    async with open_cluster(fake) as cluster:
        first, second = await cluster.worker(), await cluster.worker()
        second.engine.adoption.enabled = False
        await first.stream(run_id="r", retry=Retry(interrupted=True))
        await first.close()
        await second.start()
        second.engine.adoption.enabled = True
        await second.user.run("r").result()
    assert fake.times[1] - fake.times[0] >= 20


async def test_a_guard_may_call_the_model_that_it_guards():
    async def ask_again(result, **_):
        await lab.generate()

    fake = Fake(OK, rate=Rate(concurrent=1))
    async with open_lab(fake=fake, guards={"again": ask_again}) as lab:
        await lab.generate(guard="again")
    assert len(fake.calls) == 2


async def test_each_model_and_profile_has_its_own_rate_and_a_models_own_prevails():
    models = [Model("m"), Model("n"), Model("free", rate=Rate(requests=9))]
    fake = Timed(OK, rate=ONE_A_MINUTE, models=models, profiles={"other": "k"})
    async with open_lab(fake=fake) as lab:
        for options in [{}, {"model": "lab/n"}, {"profile": "other"}, *[{"model": "lab/free"}] * 3]:
            await lab.generate(**options)
    assert fake.most_in(1) == 6


async def test_a_stream_that_is_read_late_counts_from_when_it_is_sent():
    fake = Timed(OK, rate=Rate(requests=1, per=10))
    async with open_lab(fake=fake) as lab:
        stream, run = await lab.stream(), await lab.start()
        await trio.sleep(25)
        await stream.result(), await run.result()
    assert 10 <= fake.times[1] - fake.times[0] < 11


async def test_a_call_that_was_never_sent_gives_its_place_back():
    fake = Timed(OK, rate=ONE_A_MINUTE)
    async with open_lab(fake=fake) as lab:
        began, stream, run = trio.current_time(), await lab.stream(), await lab.start()
        await stream.cancel()
        await run.result()
        assert trio.current_time() - began < 1


# The order.


async def test_keys_take_turns_and_the_background_goes_last():
    fake = Timed(OK, rate=Rate(requests=1, per=1))
    async with open_cluster(fake) as cluster:
        one, two = await cluster.worker(), await cluster.worker()

        def start(worker, key, **options):
            return worker.runtime.instance(key).start(key, model=MODEL, **options)

        runs = [await start(one, "first"), await start(one, "batch", priority="background")]
        runs += [await start(one, "heavy") for _ in range(4)]
        runs += [await start(two, "light") for _ in range(2)]
        await results(runs)
    assert fake.prompts == [
        "first",
        *["heavy", "light", "heavy", "light", "heavy", "heavy"],
        "batch",
    ]


async def test_a_flood_of_new_keys_does_not_starve_a_key_with_a_backlog():
    fake = Timed(OK, rate=Rate(requests=1, per=1))
    async with open_lab(fake=fake) as lab:
        runs = [await lab.start("old") for _ in range(4)]
        for number in range(60):
            runs.append(await lab.runtime.instance(f"k{number}").start("new", model=MODEL))
            await trio.sleep(0.5)
        assert fake.prompts.count("old") == 4
        await results(runs)


async def test_a_dead_workers_runs_do_not_hold_the_line_up_while_its_lease_lasts():
    fake = Timed(OK, rate=Rate(requests=1, per=1))
    async with open_cluster(fake, limits=Limits(lease=30)) as cluster:
        doomed, other = await cluster.worker(), await cluster.worker()
        for number in range(20):
            await doomed.start("theirs", run_id=f"r{number}")
        await doomed.crash()
        began = trio.current_time()
        await other.generate()
        assert trio.current_time() - began < 4
        await results([other.user.run(f"r{number}") for number in range(1, 20)])
    assert fake.prompts.count("theirs") <= 20
    assert fake.most_in(1) == 1


async def test_a_dead_workers_backlog_does_not_overtake_a_light_key_when_it_is_adopted():
    fake = Timed(OK, rate=Rate(requests=1, per=1))
    async with open_cluster(fake) as cluster:
        doomed, other = await cluster.worker(), await cluster.worker()
        other.engine.adoption.enabled = False
        for number in range(60):
            await (doomed, other)[number % 2].start("heavy")
        await doomed.crash()
        await trio.sleep(20)
        light = await other.runtime.instance("light").start("light", model=MODEL)
        other.engine.adoption.enabled, before = True, len(fake.calls)
        other.engine.adoption.sweep_soon()
        await light.result()
        assert fake.prompts[before:].index("light") <= 1


# A queued Run is a Run.


@pytest.mark.parametrize("how", ["close", "crash"])
async def test_queued_runs_outlive_their_worker_and_keep_their_order(how):
    fake = Timed(OK, rate=ONE_A_MINUTE)
    async with open_cluster(fake) as cluster:
        first = await cluster.worker()
        await first.generate("p")
        for name in "abc":
            await first.start(name, run_id=name)
        await getattr(first, how)()
        heir = await cluster.worker()
        await results([heir.user.run(name) for name in "abc"])
    assert (fake.prompts, fake.most_in(60)) == (["p", "a", "b", "c"], 1)


@pytest.mark.parametrize("ticks", range(12))
async def test_a_run_that_queues_while_its_runtime_closes_is_handed_over(ticks):
    async with open_cluster(Fake(OK, rate=ONE_A_MINUTE)) as cluster:
        first = await cluster.worker()
        await first.generate()

        async def start():
            with contextlib.suppress(spectre.SpectreError):
                await first.start()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(start)
            for _ in range(ticks):
                await trio.lowlevel.checkpoint()
            await first.close()
        assert {state for (state,) in cluster.query("SELECT state FROM runs")} <= {
            *("completed", "queued")
        }


async def test_a_queued_run_is_cancelled_from_anywhere_and_the_next_moves_up():
    fake = Timed(OK, rate=ONE_A_MINUTE)
    async with open_cluster(fake) as cluster:
        owner, other = await cluster.worker(), await cluster.worker()
        await owner.generate("first")
        gone, next_one = await owner.start("gone", run_id="r"), await owner.start("next")
        await other.user.run("r").cancel()
        error = await raised(gone.result())
        assert (error.code, error.dispatch, error.usage.cost) == ("cancelled", "not_sent", 0)
        await next_one.result()
    assert fake.prompts == ["first", "next"]


async def test_a_queued_run_can_be_steered():
    fake = Timed(OK, rate=ONE_A_MINUTE)
    async with open_lab(fake=fake) as lab:
        await lab.generate()
        steered = await (await lab.stream()).steer("shorter")
        assert kinds(await collect(steered))[:2] == ["queued", "delta"]
    assert [turn.text for turn in fake.calls[1].request.messages] == ["hi", "shorter"]
    assert (len(fake.calls), fake.most_in(60)) == (2, 1)


async def test_a_queued_run_keeps_its_callers_context():
    who, seen = contextvars.ContextVar("who", default=None), []
    guards = {"note": lambda result, **_: seen.append(who.get())}
    async with open_lab(fake=Fake(OK, rate=ONE_A_MINUTE), guards=guards) as lab:
        runs = []
        for name in ("ada", "bob", "cy"):
            who.set(name)
            runs.append(await lab.start(guard="note"))
        await results(runs)
    assert seen == ["ada", "bob", "cy"]


@pytest.mark.parametrize(
    ("options", "code", "seconds"),
    [
        ({"limits": Limits(max_duration=10)}, None, 65),
        ({"limits": Limits(max_duration=3)}, "deadline_exceeded", 63),
        ({"budget": Budget(duration=20)}, "deadline_exceeded", 20),
        ({"budget": Budget(duration=62)}, "deadline_exceeded", 62),
        ({"limits": Limits(queue_timeout=30)}, "queue_timeout", 30),
    ],
)
async def test_which_clocks_run_in_the_queue(options, code, seconds):
    async with open_lab(fake=Fake(OK, [5, *OK], rate=ONE_A_MINUTE)) as lab:
        await lab.generate()
        began, last = trio.current_time(), (await lab.events(**options))[-1]
        assert (None if last.kind == "result" else last.error.code) == code
        assert seconds <= trio.current_time() - began < seconds + 1


async def test_queue_timeout_counts_all_waits_together_and_across_owners():
    async def look() -> str:
        return "seen"

    fake = Fake([usage(10, 2), asks("look")], rate=ONE_A_MINUTE)
    async with open_cluster(fake, tools=[look], limits=Limits(queue_timeout=100)) as cluster:
        first, began = await cluster.worker(), trio.current_time()
        await first.start(run_id="r", tools=[look])
        await trio.sleep(80)
        await first.close()
        error = await raised((await cluster.worker()).user.run("r").result())
        assert 100 <= trio.current_time() - began < 101
    assert (error.code, error.reason, len(fake.calls)) == ("queue_timeout", "rate", 2)


async def test_queued_runs_count_against_max_queued_and_not_against_the_streams():
    fake = Timed([5, *OK], rate=Rate(concurrent=1))
    async with open_lab(fake=fake, limits=Limits(max_streams=1, max_queued=3)) as lab:
        runs = await together(4, lambda _: lab.start())
        error = await raised(lab.start())
        assert (error.code, error.retryable) == ("stream_capacity_exhausted", True)
        await results(runs)
    async with open_lab(fake=fake, limits=Limits(max_queued=1)) as lab:
        runs = [await lab.start(), await lab.start()]
        assert (await raised(lab.start(run_id="r"))).code == "queue_full"
        assert (await raised(lab.user.run("r").status())).code == "run_not_found"
        await results(runs)


async def test_a_key_with_no_stream_free_does_not_hold_up_the_others():
    fake = Timed(*[OK] * 100, [HANG], rate=Rate(requests=100, per=10))
    async with open_lab(fake=fake, limits=Limits(max_streams_per_instance=1)) as lab:
        for _ in range(100):
            await lab.generate()
        for _ in range(150):
            await lab.start("stuck")
        await trio.sleep(11)
        await lab.runtime.instance("other").start("other", model=MODEL)
        await trio.sleep(3)
        assert fake.prompts[100:] == ["stuck", "other"]


# 429.


async def test_under_a_rate_a_429_pauses_every_worker_and_uses_no_attempt():
    fake = Timed(*[refusal(retry_after=7)] * 4, OK, rate=Rate(requests=100))
    async with open_cluster(fake) as cluster:
        one, two = await cluster.worker(), await cluster.worker()
        run = await one.start("refused", retry=Retry(max_attempts=1), budget=Budget(attempts=1))
        await trio.sleep(22)
        late = await two.start("late")
        assert (await late.status()).waits_for == "rate"
        result, _ = await results([run, late])
    assert [attempt.dispatch for attempt in result.attempts] == [*["refused"] * 4, "answered"]
    assert fake.times[-2] - fake.times[0] >= 28


async def test_a_provider_that_only_ever_answers_429_ends_in_queue_timeout():
    fake = Timed(refusal(), rate=Rate(requests=100))
    async with open_lab(fake=fake) as lab:
        assert (await lab.failure(limits=Limits(queue_timeout=60))).code == "queue_timeout"
    assert len(fake.calls) < 12


@pytest.mark.parametrize(
    ("error", "provider", "seconds"),
    [
        (refusal(retry_after=20), {}, 20),
        (refusal(retry_after=5000), {}, 60),
        (refusal(retry_after=20, retryable=False), {}, 0),
        (refusal(503, retry_after=20), {}, 0),
        (refusal(retry_after=20), {"api_key": lambda: "key"}, 0),
    ],
)
async def test_with_no_rate_a_429_pauses_the_model_for_its_retry_after(error, provider, seconds):
    fake = Timed(error, OK, **provider)
    async with open_cluster(fake) as cluster:
        one, two = await cluster.worker(), await cluster.worker()
        await one.failure(retry=Retry(max_attempts=1))
        await two.generate(model="lab/another")
        await two.generate()
    assert fake.times[1] - fake.times[0] < 1
    assert seconds <= fake.times[2] - fake.times[0] < seconds + 1


async def test_a_route_spills_before_it_waits_and_then_waits_for_every_target():
    models = [Model("m", rate=ONE_A_MINUTE), Model("n", rate=Rate(requests=1, per=10))]
    route = spectre.Route("r", [spectre.Tier("all", ["lab/m", "lab/n"])])
    async with open_lab(OK, models=models, routes=[route]) as lab:
        seen = [await lab.events(model=None, route="r") for _ in range(3)]
    assert [events[-1].result.model for events in seen] == ["lab/m", "lab/n", "lab/n"]
    assert ["queued" in kinds(events) for events in seen] == [False, False, True]
    passed, made = seen[1][-1].result.attempts
    assert (passed.model, passed.error, made.number) == ("lab/m", "queued", 2)


# Allowances.


async def test_a_call_waits_for_calls_in_flight_and_one_that_cannot_fit_does_not():
    fake = Timed([5, *OK])
    async with open_lab(fake=fake) as lab:
        await lab.runtime.set_allowance(Allowance(total_tokens=12_400))
        runs = [await lab.start() for _ in range(7)]
        assert (await runs[3].status()).waits_for == "allowance"
        too_large = await lab.failure(max_output_tokens=13_000)
        await results(runs)
    assert [call.request.max_output_tokens for call in fake.calls] == [4096] * 7
    assert (fake.most_in(5), too_large.code, too_large.retryable) == (3, "budget_exhausted", False)


@pytest.mark.parametrize("script", [[5, "ok", usage(5, 90), DONE], [5, reset()]])
async def test_queued_calls_are_refused_once_the_allowance_is_spent_or_held(script):
    async with open_lab(script) as lab:
        await lab.user.set_allowance(Allowance(total_tokens=150))
        began = trio.current_time()
        _, *queued = [await lab.start(max_output_tokens=90) for _ in range(4)]
        assert [(await raised(run.result())).code for run in queued] == ["budget_exhausted"] * 3
        assert trio.current_time() - began < 6


async def test_a_small_newcomer_does_not_jump_the_queue_for_an_allowance():
    fake = Timed([5, *OK])
    async with open_lab(fake=fake) as lab:
        await lab.user.set_allowance(Allowance(total_tokens=1000))
        await results([await lab.start(str(n), max_output_tokens=n) for n in (600, 900, 100)])
    assert fake.prompts == ["600", "900", "100"]


async def test_raising_an_allowance_lets_the_queue_go():
    async with open_lab([HANG]) as lab:
        await lab.user.set_allowance(Allowance(total_tokens=100))
        await lab.start(max_output_tokens=90), await lab.start(max_output_tokens=90)
        await lab.user.set_allowance(Allowance(total_tokens=200))
        await trio.sleep(0.1)
        assert len(lab.fake.calls) == 2


async def test_only_streams_that_nobody_reads_refuse_a_call():
    async def read(_):
        return await (await lab.stream(max_output_tokens=90)).result()

    async with open_lab([5, *OK]) as lab:
        await lab.user.set_allowance(Allowance(total_tokens=180))
        unread = await lab.stream(max_output_tokens=90)
        error = await lab.failure(max_output_tokens=90)
        assert (error.code, error.reason) == ("budget_exhausted", "unread_streams")
        await unread.cancel()
        assert len(await together(5, read)) == 5


async def test_a_rate_and_an_allowance_together_serve_everyone():
    fake = Timed([3, *OK], rate=Rate(requests=4, per=10))
    async with open_cluster(fake) as cluster:
        workers = [await cluster.worker(), await cluster.worker()]
        await workers[0].runtime.set_allowance(Allowance(total_tokens=2900))
        await together(40, lambda n: workers[n % 2].generate(max_output_tokens=1000))
        await settle()
        assert cluster.query("SELECT * FROM queue") == []
    assert (fake.most_in(10), fake.most_in(3)) == (4, 2)
    assert fake.times[-1] - fake.times[0] < 110


async def test_a_backlog_for_one_models_rate_does_not_hold_an_allowance_up():
    fake = Timed([1, *OK], models=[Model("m", rate=Rate(requests=2)), Model("fast")])
    async with open_lab(fake=fake) as lab:
        await lab.runtime.set_allowance(Allowance(total_tokens=9000))
        await together(12, lambda _: lab.start())
        await trio.sleep(5)
        with trio.fail_after(2):
            await lab.generate(model="lab/fast")


async def test_a_caller_never_waits_for_a_call_that_only_it_can_end():
    async def ask_again(result, **_):
        await lab.generate()

    long = [*["x", 0.001] * 200, usage(10, 200), DONE]
    async with open_lab(OK, OK, long, OK, [2, *OK], OK, guards={"again": ask_again}) as lab:
        await lab.user.set_allowance(Allowance(total_tokens=3000))
        with trio.fail_after(10):
            await lab.generate(guard="again")
            events = aiter(await lab.stream())
            await anext(events)
            await lab.generate()
            assert (await collect(events))[-1].kind == "result"
            await lab.start()
            unread = await lab.stream()
            await lab.generate()
            await unread.result()
        assert (await lab.user.spending()).held.total_tokens == 0


@pytest.mark.parametrize(
    ("error", "provider"),
    [(refusal(503, retry_after=20), {}), (refusal(retry_after=20), {"api_key": lambda: "key"})],
)
async def test_a_retry_that_backs_off_keeps_nobody_out(error, provider):
    fake = Timed(error, OK, error, rate=Rate(concurrent=1), **provider)
    async with open_lab(fake=fake) as lab:
        run = await lab.start(limits=Limits(queue_timeout=30))
        await trio.sleep(1)
        with trio.fail_after(1):
            await lab.generate()
        assert (await raised(run.result())).code == "queue_timeout"
    assert [round(at - fake.times[0]) for at in fake.times] == [0, 1, 20]


async def test_a_pause_may_be_longer_than_max_duration():
    fake = Fake(refusal(retry_after=40), OK, rate=Rate(requests=9))
    async with open_lab(fake=fake) as lab:
        assert (await lab.generate(limits=Limits(max_duration=30))).text == "ok"


async def test_a_route_spills_when_the_queue_is_full():
    models = [Model("m", rate=ONE_A_MINUTE), Model("n")]
    route = spectre.Route("r", [spectre.Tier("all", ["lab/m", "lab/n"])])
    async with open_lab(OK, models=models, routes=[route], limits=Limits(max_queued=1)) as lab:
        await lab.start(), await lab.start()
        assert (await lab.generate(model=None, route="r")).model == "lab/n"


@pytest.mark.parametrize("options", [{}, {"requests": 0}, {"tokens": 5, "per": 0}, {"tokens": 1.5}])
def test_a_rate_that_says_nothing_or_nonsense_is_refused(options):
    with pytest.raises(spectre.SpectreError, match=r"needs|must be"):
        Rate(**options)
