"""Spectre's own output cap, and the bill of a call that is stopped."""

import pytest
import trio

import spectre
from spectre import Allowance, Budget, Model, Prices
from spectre.adapter import ProviderReasoning
from tests.support.fake import DONE, HANG, open_lab, raised, refusal, reset, usage

pytestmark = pytest.mark.mock_clock

OK = ["ok", usage(10, 2), DONE]
LARGE = [Model("m", max_output_tokens=128_000, prices=Prices(input=1, output=10))]


def caps(lab):
    return [call.request.max_output_tokens for call in lab.fake.calls]


@pytest.mark.parametrize(
    ("allowance", "options", "cap"),
    [
        (Allowance(total_tokens=1_000_000), {}, 32_768),
        (Allowance(total_tokens=100_000), {}, 25_000),
        (Allowance(total_tokens=10_000), {}, 4096),
        (Allowance(total_tokens=3000), {}, 2995),
        (Allowance(cost="0.4"), {}, 10_000),
        (Allowance(total_tokens=10_000), {"reasoning_effort": "2000"}, 6096),
        (Allowance(total_tokens=100_000), {"budget": Budget(total_tokens=505)}, 500),
    ],
)
async def test_a_call_takes_a_quarter_of_an_allowance(allowance, options, cap):
    async with open_lab(OK, models=LARGE) as lab:
        await lab.user.set_allowance(allowance)
        await lab.generate(**options)
    assert caps(lab) == [cap]


async def test_a_held_bill_lowers_the_cap_until_it_is_resolved():
    async with open_lab([reset()], OK) as lab:
        await lab.user.set_allowance(Allowance(total_tokens=6000))
        await lab.failure(run_id="lost")
        await lab.generate()
        await lab.user.run("lost").resolve(billed=False)
        await lab.generate()
    assert caps(lab) == [4096, 6000 - (5 + 4096) - 5, 4096]


def too_high():
    return refusal(400, retryable=False, field="max_output_tokens")


async def test_a_cap_that_the_provider_refuses_is_halved_and_uses_no_attempt():
    async with open_lab(too_high(), too_high(), OK) as lab:
        result = await lab.generate(
            budget=Budget(total_tokens=100_000, attempts=1), retry=spectre.Retry(max_attempts=1)
        )
    assert caps(lab) == [one.max_output_tokens for one in result.attempts] == [16_384, 8192, 4096]


async def test_halving_ends_and_never_touches_the_callers_cap():
    async with open_lab(too_high()) as lab:
        assert (await lab.failure(max_output_tokens=9000)).status == 400
        assert (await lab.failure(budget=Budget(total_tokens=2005))).status == 400
    assert caps(lab) == [9000, 2000, 1000, 500]


async def stopped(lab, after, **options):
    run = await lab.start(**options)
    await trio.sleep(after)
    await run.cancel()
    return (await raised(run.result())).usage


@pytest.mark.parametrize(
    ("script", "model", "options", "output_tokens"),
    [
        ([2, "word", HANG], {}, {}, 401),
        ([HANG], {}, {}, 2000),
        ([2, ProviderReasoning("hmm."), 3, "word", HANG], {}, {}, 402),
        ([usage(10, 1), 2, "word", HANG], {}, {}, 401),
        ([2, "word", HANG], {"reasoning_rate": 50}, {}, 101),
        ([2, "word", HANG], {"reasoning_rate": 10**6}, {}, 32_768),
        ([2, "word", HANG], {}, {"max_output_tokens": 300}, 300),
        ([2, "word", HANG], {"reasoning": "none"}, {}, 1),
        ([2, "word", HANG], {}, {"reasoning_effort": "none"}, 1),
        ([2, "word", usage(10, 30), HANG], {}, {}, 30),
    ],
)
async def test_a_stopped_call_pays_for_its_silence(script, model, options, output_tokens):
    models = [Model("m", prices=Prices(input=0, output=1_000_000), **model)]
    async with open_lab(script, models=models) as lab:
        bill = await stopped(lab, 10, **options)
        assert (await lab.user.spending()).spent.cost == bill.cost
    assert (bill.output_tokens, bill.cost) == (output_tokens, output_tokens)


async def test_a_cut_call_pays_for_its_silence_and_a_whole_one_only_its_totals():
    async with open_lab([2, "word", reset()], [2, *OK]) as lab:
        assert (await lab.failure()).usage.output_tokens == 401
        assert (await lab.generate()).usage.output_tokens == 2


@pytest.mark.parametrize("kind", ["cache_read", "cache_write"])
async def test_cached_tokens_with_no_price_make_the_cost_an_estimate(kind):
    script = ["ok", usage(1000, 2, **{f"{kind}_tokens": 900}), DONE]
    priced = Model("priced", prices=Prices(input=1, output=10, **{kind: 1}))
    async with open_lab(script, models=[*LARGE, priced]) as lab:
        guessed, exact = [(await lab.generate(model=f"lab/{m}")).usage for m in ("m", "priced")]
    assert (guessed.quality, guessed.unpriced) == ("estimated", (kind,))
    assert (exact.quality, exact.cost) == ("provider", guessed.cost)


@pytest.mark.sqlite_only
async def test_a_report_with_no_store_agrees_with_the_spending(monkeypatch):
    monkeypatch.setattr("spectre._control.retention._IDLE_KEYS_KEPT", 1)
    async with open_lab(refusal(), OK, models=LARGE) as lab:
        for key in ("ada", "bo", "bo"):
            await lab.runtime.instance(key).generate("hi", model="lab/m")
            await trio.sleep(100)
        assert await lab.runtime.runs() == []
        rows = await lab.runtime.spend_report(by=["key"])
        spent = (await lab.runtime.spending()).spent
    assert [(row.key, row.attempts, row.exact.total_tokens) for row in rows] == [
        (None, 1, 12),
        ("bo", 2, 24),
    ]
    assert sum(row.exact.cost for row in rows) == spent.cost > 0
