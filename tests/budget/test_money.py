from decimal import Decimal

import pytest
import trio

import spectre
from spectre import Allowance, Amount, Budget, Model, Prices, Usage
from spectre.adapter import Capability, ProviderFailed
from tests.support.cluster import open_cluster
from tests.support.fake import (
    DONE,
    HANG,
    MODEL,
    PULL,
    RECONCILABLE,
    STARTED,
    Fake,
    open_lab,
    raised,
    refusal,
    reset,
    settle,
    usage,
)

pytestmark = pytest.mark.mock_clock

# A dollar per thousand input tokens, and ten per thousand output. "hi" is estimated at 5 tokens.
PRICED = [Model("m", prices=Prices(input=1000, output=10_000))]
OK = ["ok", usage(10, 2), DONE]


async def test_each_kind_of_token_has_its_price():
    prices = Prices(input="2.50", output=10, cache_read=0.25, cache_write=Decimal("3.125"))
    report = usage(1000, 100, cache_read_tokens=600, cache_write_tokens=200, reasoning_tokens=40)
    async with open_lab(["a", report, DONE], models=[Model("m", prices=prices)]) as lab:
        result = await lab.generate()
        assert (await lab.user.spending()).spent == Amount(
            cost=result.usage.cost, total_tokens=1100
        )
    assert str(result.usage.cost) == "0.002275"


async def test_without_prices_the_cost_is_unknown_and_said_to_be():
    async with open_lab(OK) as lab:
        assert (await lab.generate()).usage.cost is None
        assert (await lab.user.spending()).unpriced_attempts == 1


@pytest.mark.parametrize("price", [-1, "-0.01", float("nan"), "NaN", "inf", "cheap", True])
def test_a_price_must_be_a_finite_amount(price):
    with pytest.raises(spectre.SpectreError, match="finite amount of US dollars"):
        Prices(input=price, output=1)


async def test_a_cost_limit_needs_prices():
    async with open_lab(OK) as lab:
        assert (await lab.failure(budget=Budget(cost=1))).code == "price_required"
        await lab.runtime.set_allowance(Allowance(cost=1))
        assert "lab/m has no prices" in (await lab.failure()).message
        assert lab.fake.calls == []


async def test_a_provider_that_states_its_cost_needs_no_prices():
    scripts = (
        ["a", usage(3, 1, cost="0.25"), DONE],
        ["a", usage(3, 1, cost="0.9"), "b", DONE],
        ["a"],
    )
    async with open_lab(*scripts, capabilities=PULL | {Capability.COST_USAGE}) as lab:
        await lab.user.set_allowance(Allowance(cost=2))
        assert (await lab.generate()).usage.cost == Decimal("0.25")
        assert (await lab.failure(budget=Budget(cost="0.5"))).code == "budget_exceeded"
        cut = await lab.failure(budget=Budget(cost="0.5"))
        assert (cut.usage.cost, cut.attempts[0].held) == (None, True)
        assert (await lab.user.spending()).remaining.cost == Decimal("0.35")


@pytest.mark.parametrize(
    ("options", "most", "cap"),
    [
        ({}, None, None),
        ({"budget": Budget(attempts=1)}, None, None),
        ({"budget": Budget(cost=1000)}, None, 16_384),
        ({"budget": Budget(cost=1000)}, 128_000, 32_768),
        ({"budget": Budget(cost=1000)}, 100, 100),
        ({"budget": Budget(cost="0.5")}, None, 49),
        ({"budget": Budget(total_tokens=25)}, None, 20),
        ({"budget": Budget(output_tokens=7)}, None, 7),
        ({"budget": Budget(cost=1000), "max_output_tokens": 9000}, None, 9000),
    ],
)
async def test_the_cap_that_is_sent(options, most, cap):
    async with open_lab(
        OK, models=[Model("m", prices=PRICED[0].prices, max_output_tokens=most)]
    ) as lab:
        result = await lab.generate(**options)
    assert lab.fake.calls[0].request.max_output_tokens == cap
    assert result.attempts[0].max_output_tokens == cap


@pytest.mark.parametrize(
    "budget",
    [
        Budget(cost="1.004"),
        Budget(output_tokens=99),
        Budget(total_tokens=104),
        Budget(input_tokens=4),
        Budget(attempts=0),
    ],
)
async def test_a_callers_cap_is_refused_rather_than_lowered(budget):
    async with open_lab(OK, models=PRICED) as lab:
        error = await raised(lab.stream(budget=budget, max_output_tokens=100))
        assert (await lab.user.spending()).held == Amount(cost=0, total_tokens=0)
        await lab.generate(budget=Budget(cost="1.005", total_tokens=105), max_output_tokens=100)
    assert (error.code, error.dispatch) == ("budget_exhausted", "not_sent")


@pytest.mark.parametrize(
    ("script", "kept"),
    [
        (["word "] * 50, 50),
        (["x" * 700] * 3, 700),
        (["a", usage(5, 11), "b"], 1),
    ],
    ids=["deltas and bytes", "bytes alone", "its own counters"],
)
async def test_a_provider_that_ignores_its_cap_is_cut(script, kept):
    async with open_lab([*script, DONE]) as lab:
        error = await lab.failure(budget=Budget(output_tokens=10))
    assert (error.code, len(error.partial_text)) == ("budget_exceeded", kept)


@pytest.mark.parametrize(
    "deltas", [["x" * 19] * 10, ["x" * 190], ["x"] * 40], ids=["long tokens", "merged", "split"]
)
async def test_an_honest_reply_that_fits_its_cap_is_not_cut(deltas):
    async with open_lab([usage(50, 0), *deltas, usage(50, 10), DONE]) as lab:
        result = await lab.generate(budget=Budget(output_tokens=10))
    assert result.usage == Usage(input_tokens=50, output_tokens=10)


async def test_hidden_reasoning_past_the_reservation_is_billed_in_full():
    async with open_lab(["a", usage(5, 900, reasoning_tokens=899), DONE], models=PRICED) as lab:
        await lab.user.set_allowance(Allowance(cost=1))
        assert (await lab.generate()).usage.cost == Decimal("9.005")
        assert (await lab.user.spending()).remaining.cost == 0
        assert (await lab.failure()).code == "budget_exhausted"


async def test_running_usage_never_falls_and_the_final_totals_are_the_bill():
    script = [
        usage(30, 0),
        "abcd",
        usage(30, 1),
        "x" * 36,
        usage(20, 2),
        "y",
        usage(20, 12),
        "z",
        [usage(20, 4), DONE],
    ]
    async with open_lab(script) as lab:
        events = await lab.events()
    running = [
        (e.usage.input_tokens, e.usage.output_tokens, e.usage.quality)
        for e in events
        if e.kind == "usage"
    ]
    assert running == [
        (30, 0, "provider"),
        (30, 1, "provider"),
        (30, 10, "estimated"),
        (30, 12, "estimated"),
    ]
    assert events[-1].result.usage == Usage(input_tokens=20, output_tokens=4)


@pytest.mark.parametrize(
    "script",
    [[usage(9, 1), "12345678", DONE], ["12345678", usage(9, 0), DONE]],
    ids=["stale", "zero"],
)
async def test_a_count_that_misses_the_output_is_not_passed_off_as_the_bill(script):
    async with open_lab(script) as lab:
        assert (await lab.generate()).usage == Usage(
            input_tokens=9, output_tokens=2, quality="estimated"
        )


@pytest.mark.parametrize("ending", ["cancel", "steer", "fail", "close"])
async def test_every_ending_has_its_tokens_and_cost(ending):
    script = [usage(10, 0), "12345678", 5, ProviderFailed(refusal(500))]
    async with open_cluster(Fake(script, [HANG], models=PRICED)) as cluster:
        worker, onlooker = await cluster.worker(), await cluster.worker(providers=[])
        stream = await worker.stream()
        async for event in stream:
            if event.kind == "delta" and ending != "fail":
                await {
                    "cancel": stream.cancel,
                    "steer": lambda: stream.steer("x"),
                    "close": worker.close,
                }[ending]()
        assert (await onlooker.user.spending()).spent.cost == Decimal("0.03")
    assert event.usage == Usage(input_tokens=10, output_tokens=2, cost="0.03", quality="estimated")


async def test_refusals_cost_nothing_and_use_up_no_attempts():
    async with open_lab(refusal(400, retryable=False), refusal(429), OK, models=PRICED) as lab:
        await lab.user.set_allowance(Allowance(cost=1))
        assert (await lab.failure()).usage.cost == 0
        assert (await lab.user.spending()).remaining.cost == 1
        assert (await lab.generate(budget=Budget(attempts=1))).usage.cost == Decimal("0.03")


async def test_a_budget_covers_held_attempts_and_steers():
    async with open_lab([reset()], ["x" * 40, HANG], OK, retry=spectre.Retry(unknown=True)) as lab:
        error = await lab.failure(budget=Budget(output_tokens=30))
        assert (error.code, len(lab.fake.calls)) == ("provider_truncated", 1)
        run = await lab.start(budget=Budget(output_tokens=30))
        await settle()
        await run.steer("Shorter")
        await run.result()
    assert [call.request.max_output_tokens for call in lab.fake.calls[1:]] == [30, 20]


@pytest.mark.parametrize(
    ("billed", "cost"),
    [
        (True, "0.105"),
        (False, "0"),
        (Usage(input_tokens=10, output_tokens=1), "0.02"),
        (Usage(cost=7), "7"),
    ],
)
async def test_a_crash_neither_frees_nor_doubles_a_reservation_until_it_is_resolved(billed, cost):
    async with open_cluster(Fake([HANG], models=PRICED)) as cluster:
        owner = await cluster.worker()
        await owner.start(run_id="r", max_output_tokens=10)
        await settle()
        await owner.crash()
        user = (await cluster.worker()).user
        assert (await raised(user.run("r").result())).kind == "ambiguous"
        spending = await user.spending()
        assert (spending.spent.cost, spending.held.cost) == (0, Decimal("0.105"))
        await user.run("r").resolve(billed=billed)
        await user.run("r").resolve(billed=True)
        spending = await user.spending()
        assert (spending.spent.cost, spending.held.cost) == (Decimal(cost), 0)


async def test_a_keys_own_allowance_replaces_the_default_and_the_stores_binds_all():
    async with open_lab(OK) as lab:
        runtime = lab.runtime

        async def calls_that_fit(key):
            for made in range(10):
                try:
                    await runtime.instance(key).generate("hi", model=MODEL, max_output_tokens=7)
                except spectre.SpectreError as error:
                    return made, error.message.partition(" has ")[0]
            return None

        await runtime.set_default_allowance(Allowance(total_tokens=12, per="day"))
        await runtime.set_allowance(Allowance(total_tokens=60))
        await runtime.instance("vip").set_allowance(Allowance(total_tokens=24, per="month"))
        await runtime.instance("whale").set_allowance(Allowance(total_tokens=999))
        assert await calls_that_fit("store") == (1, "this key's allowance for the day")
        assert await calls_that_fit("vip") == (2, "this key's allowance for the month")
        assert await calls_that_fit("whale") == (2, "the store's allowance")
        await runtime.set_allowance(None)
        assert await calls_that_fit("whale") is None


async def test_an_attempt_settles_in_the_period_of_its_reservation():
    trio.lowlevel.current_clock().jump(86_390)
    async with open_cluster(Fake([20, *OK])) as cluster:
        worker = await cluster.worker()
        await worker.user.set_allowance(Allowance(total_tokens=12, per="day"))
        await worker.generate()
        today, month = await worker.user.spending(), await worker.user.spending("month")
    assert (today.per, today.spent.total_tokens, today.remaining.total_tokens) == ("day", 0, 12)
    assert (month.spent.total_tokens, month.remaining.total_tokens) == (12, None)


async def test_spending_outlives_the_memory_stores_retention():
    async with open_lab(OK) as lab:
        await lab.generate()
        await trio.sleep(100)
        assert (await lab.user.runs(), (await lab.user.spending()).spent.total_tokens) == ([], 12)


@pytest.mark.sqlite_only
async def test_the_work_of_a_call_does_not_grow_with_the_ledger():
    async with open_cluster(Fake(OK)) as cluster:
        worker = await cluster.worker()
        await worker.user.set_allowance(Allowance(total_tokens=10**9))

        async def instructions():
            steps = []
            cluster.database._connection.set_progress_handler(lambda: steps.append(1), 1)
            await worker.generate()
            cluster.database._connection.set_progress_handler(None, 1)
            return len(steps)

        await worker.generate()
        early = await instructions()
        for _ in range(200):
            await worker.generate()
        assert await instructions() < early * 1.1


def test_a_model_needs_every_price_of_its_bill():
    with pytest.raises(spectre.SpectreError, match="must have input and output"):
        Model("m", prices=Prices(output=1))


async def test_a_refusal_says_how_much_is_only_held():
    async with open_lab([reset()], OK, models=PRICED) as lab:
        await lab.user.set_allowance(Allowance(cost="1.5"))
        await lab.failure(max_output_tokens=100)
        assert "await `resolve` hold $1.005" in (await lab.failure(max_output_tokens=100)).message


async def test_impossible_usage_is_estimated_and_an_impossible_cap_is_refused_by_name():
    async with open_lab(["a", usage(10**15, 1), DONE], models=PRICED) as lab:
        result = await lab.generate()
        assert (result.text, result.usage.quality) == ("a", "estimated")
        assert result.usage.input_tokens < 100
        assert "max_output_tokens" in (await lab.failure(max_output_tokens=10**15)).message
        assert (await lab.user.spending()).held.cost == 0


@pytest.mark.parametrize(
    ("remote", "totals", "spent", "held"),
    [
        ("confirmed", [usage(10, 90), DONE], "0.91", 0),
        ("ambiguous", [usage(10, 90), DONE], "0.91", 0),
        ("confirmed", None, "0.015", 0),
        ("ambiguous", None, 0, "1.005"),
    ],
)
async def test_a_background_call_is_billed_for_more_than_was_read(remote, totals, spent, held):
    async def answer():
        return spectre.RemoteStatus(remote)

    fake = Fake([STARTED, "a", HANG], capabilities=RECONCILABLE, models=PRICED)
    fake.on_cancel, fake.reconciliations = answer, [totals]
    async with open_lab(fake=fake) as lab:
        run = await lab.start(max_output_tokens=100)
        await settle()
        await run.cancel()
        spending = await lab.user.spending()
    assert (spending.spent.cost, spending.held.cost) == (Decimal(spent), Decimal(held))
