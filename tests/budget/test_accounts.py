"""Finding and settling held bills, and reporting what was spent."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest
import trio

import spectre
from spectre import Allowance, Amount, Model, Prices
from tests.support.cluster import open_cluster
from tests.support.fake import DONE, HANG, MODEL, Fake, open_lab, raised, refusal, usage

pytestmark = pytest.mark.mock_clock

PRICED = [Model("m", prices=Prices(input=1000, output=10_000)), Model("free")]
OK = ["ok", usage(10, 2), DONE]
DAY = 86_400


def bad_gateway():
    return refusal(502, dispatch=spectre.Dispatch.UNKNOWN)


async def fail(user, run_id, **options):
    """Holds $0.105."""
    return await raised(
        user.generate("hi", model=MODEL, max_output_tokens=10, run_id=run_id, **options)
    )


async def test_a_key_that_held_bills_lock_out_is_told_how_to_get_free():
    async with open_lab(bad_gateway(), bad_gateway(), OK, models=PRICED) as lab:
        await lab.user.set_allowance(Allowance(cost="0.25"))
        *_, refused = [await fail(lab.user, name) for name in "abc"]
        assert "hold $0.21, which is not spent" in refused.message
        assert "runs(held=True)" in refused.message
        await trio.sleep(DAY)
        assert await lab.user.runs() == []
        held = await lab.user.runs(held=True)
        assert {(run.id, run.state, run.attempts[0].held) for run in held} == {
            ("a", "failed", True),
            ("b", "failed", True),
        }
        for run in held:
            await lab.user.run(run.id).resolve(billed=False)
        assert (await lab.generate(max_output_tokens=10)).text == "ok"


async def test_held_bills_are_paged_in_order_whether_or_not_their_runs_were_pruned():
    async with open_cluster(Fake(OK, bad_gateway(), models=PRICED)) as cluster:
        runtime = (await cluster.worker()).runtime
        await runtime.instance("ada").generate("hi", model=MODEL)
        for number in range(70):
            await fail(runtime.instance("ada" if number % 2 else "bob"), str(number))
            await trio.sleep(1)
        await runtime.instance("bob").prune()
        first = await runtime.runs(held=True, limit=66)
        rest = await runtime.runs(held=True, before=first[-1].position)
        assert [int(run.id) for run in first + rest] == list(range(70))[::-1]
        assert {run.key for run in await runtime.instance("bob").runs(held=True)} == {"bob"}
        assert await runtime.runs(held=True, state="cancelled") == []

        assert await runtime.instance("bob").resolve_held(billed=False) == 35
        assert await runtime.resolve_held(billed=True) == 35
        assert (await runtime.resolve_held(billed=True), await runtime.runs(held=True)) == (0, [])
        spending = await runtime.spending()
    assert (spending.held.cost, spending.spent.cost) == (0, Decimal("0.03") + 35 * Decimal("0.105"))


async def test_resolving_in_bulk_spares_a_live_run_even_under_a_pruned_runs_id():
    scripts = bad_gateway(), bad_gateway(), [HANG]
    async with open_cluster(Fake(*scripts, models=PRICED)) as cluster:
        lab = await cluster.worker()
        await fail(lab.user, "a")
        await lab.user.prune()
        await lab.start(run_id="a", max_output_tokens=10, retry=spectre.Retry(unknown=True))
        await trio.sleep(5)
        assert await lab.user.resolve_held(billed=False) == 1
        assert [run.state for run in await lab.user.runs(held=True)] == ["running"]


async def test_a_report_keeps_exact_estimated_and_held_apart():
    scripts = OK, ["cut"], bad_gateway(), refusal(401, retryable=False), OK
    async with open_cluster(Fake(*scripts, models=PRICED)) as cluster:
        runtime = (await cluster.worker()).runtime
        ada, bob = runtime.instance("ada"), runtime.instance("bob")
        await ada.generate("hi", model=MODEL)
        for name in "abc":
            await fail(ada, name)
        await bob.generate("hi", model="lab/free")
        await ada.prune()
        cluster.tamper("UPDATE attempts SET day = '2020-02-01' WHERE instance = 'bob'")

        of_ada, of_bob = await runtime.spend_report()
        assert (of_ada.key, of_ada.model, of_ada.attempts) == ("ada", MODEL, 3)
        assert (of_ada.input_tokens, of_ada.output_tokens) == (15, 3)
        assert of_ada.exact == Amount(cost=Decimal("0.03"), total_tokens=12)
        assert of_ada.estimated == Amount(cost=Decimal("0.015"), total_tokens=6)
        assert of_ada.held == Amount(cost=Decimal("0.105"), total_tokens=15)
        assert (of_bob.day, of_bob.unpriced_attempts) == (date(2020, 2, 1), 1)

        [whole], spending = await runtime.spend_report(by=()), await runtime.spending()
        assert (whole.key, whole.model, whole.day, whole.held) == (None, None, None, spending.held)
        assert whole.exact.cost + whole.estimated.cost == spending.spent.cost

        async def keys(scope=runtime, by=("key",), **period):
            return [row.key for row in await scope.spend_report(by=by, **period)]

        assert await keys(by=["day", "key"]) == ["bob", "ada"]
        assert await keys(since="2020-02-01", until=date(2020, 2, 1)) == ["bob"]
        assert await keys(since=of_bob.day + timedelta(1)) == await keys(ada) == ["ada"]
        assert await keys(until="2020-01-31") == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"by": ["per user"]}, "some of key, model, day"),
        ({"since": "last week"}, "a day in UTC"),
        ({"until": datetime(2020, 1, 1, tzinfo=UTC)}, "a day in UTC"),
        ({"since": "2020-02-01", "until": "2020-01-01"}, "swap them"),
    ],
)
async def test_a_mistaken_report_is_refused(options, words):
    async with open_lab(OK) as lab:
        assert words in (await raised(lab.runtime.spend_report(**options))).message


async def test_the_call_of_a_killed_worker_is_found_and_resolved_with_no_heir():
    async with open_cluster(Fake([HANG], models=PRICED)) as cluster:
        killed, operator = await cluster.worker(), await cluster.worker()
        operator.engine.adoption.enabled = False
        await killed.start(run_id="a", max_output_tokens=10)
        await trio.sleep(1)
        await killed.crash()
        assert await operator.runtime.resolve_held(billed=False) == 0
        await trio.sleep(100)
        assert [run.id for run in await operator.user.runs(held=True)] == ["a"]
        assert await operator.runtime.resolve_held(billed=False) == 1
        assert (await operator.runtime.spending()).held.cost == 0
        assert (await operator.user.run("a").status()).state == "ambiguous"
