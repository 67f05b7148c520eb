"""Cost, refusals, the queue and the counts of Runs, as the real SDK's reader collects them."""

import contextlib
import sqlite3
import subprocess
import sys
from decimal import Decimal

import pytest
import trio
from opentelemetry.sdk.metrics import MeterProvider

import spectre
from spectre import Limits, Rate
from spectre._store import counts
from spectre._store.database import StoreError
from spectre.testing import Refusal, ScriptedProvider, Stall
from tests.observing.test_telemetry import LOOK, Sdk, look, tokens

# A token costs a cent.
MODELS = [
    spectre.Model(name, prices=spectre.Prices(input="10000", output="10000")) for name in "mn"
]
ASK = {"model": "test/m", "max_output_tokens": 50}
ASKS_FIRST = spectre.tool(look, approval=True)


def script(*replies, **options):
    return ScriptedProvider(*replies, models=MODELS, **options)


def points(sdk, name):
    data = sdk.reader.get_metrics_data()
    return sdk.metrics().get(name, ()) if data else ()


def cost(sdk):
    found = points(sdk, "spectre.cost")
    return {one.attributes["gen_ai.request.model"]: round(one.value, 6) for one in found}


def refusals(sdk):
    names = ("spectre.stage", "error.type", "gen_ai.request.model")
    return {tuple(map(p.attributes.get, names)): p.value for p in points(sdk, "spectre.refusals")}


def gauge(sdk):
    return {one.attributes["spectre.state"]: one.value for one in points(sdk, "spectre.runs")}


async def until(run, kind):
    async with run.follow() as events:
        async for event in events:
            if event.kind == kind:
                return event
    pytest.fail(f"the Run ended without {kind}")


@pytest.mark.mock_clock
async def test_each_attempts_cost_and_refusal_goes_to_its_own_model():
    tiers = [spectre.Tier(name, [f"test/{name}"]) for name in "mn"]
    sdk, route = Sdk(), spectre.Route("both", tiers)
    provider = script([LOOK, tokens(10, 2)], Refusal(429), ["Seen", tokens(20, 3)])
    options = {"tools": [look], "retry": spectre.Retry(max_attempts=1)}
    async with spectre.open_runtime(
        providers=[provider], routes=[route], **options, **sdk.options
    ) as runtime:
        result = await runtime.instance().generate("Hi", route="both", tools=[look])
    assert (cost(sdk), result.usage.cost) == ({"m": 0.12, "n": 0.23}, Decimal("0.35"))
    assert refusals(sdk) == {("provider", "provider_rate_limited", "m"): 1}


@pytest.mark.parametrize(("ending", "expected"), [("approve", 0.35), ("cancel", 0.12)])
async def test_cost_is_counted_once_when_another_runtime_ends_a_waiting_run(
    tmp_path, ending, expected
):
    sdk, provider = Sdk(), script([LOOK, tokens(10, 2)], ["Seen", tokens(20, 3)])
    options = {"providers": [provider], "tools": [ASKS_FIRST], "store": tmp_path / "runs.db"}
    async with spectre.open_runtime(**options, **sdk.options) as runtime:
        run = await runtime.instance().start("Hi", tools=[ASKS_FIRST], run_id="r", **ASK)
        await until(run, "approval_needed")
    async with spectre.open_runtime(**options, **sdk.options) as runtime:
        run = runtime.instance().run("r")
        await (run.approve(LOOK.id) if ending == "approve" else run.cancel())
        await until(run, "result" if ending == "approve" else "cancelled")
        await run.cancel()
        spent = (await runtime.instance().spending()).spent.cost
    assert cost(sdk) == {"m": expected} == {"m": float(spent)}


async def test_cost_is_counted_once_across_a_hand_over(tmp_path):
    sdk = Sdk()
    provider = script([LOOK, tokens(10, 2)], ["Half of it ", Stall()], ["Seen", tokens(20, 3)])
    options = {"providers": [provider], "tools": [look], "store": tmp_path / "runs.db"}
    options |= {"retry": spectre.Retry(interrupted=True), **sdk.options}
    async with spectre.open_runtime(**options) as runtime:
        run = await runtime.instance().start("Hi", tools=[look], run_id="r", **ASK)
        await until(run, "delta")
    async with spectre.open_runtime(**options) as runtime:
        assert (await runtime.instance().run("r").result()).text == "Seen"
        spent = (await runtime.instance().spending()).spent.cost
    assert cost(sdk) == {"m": float(spent)}
    assert spent > Decimal("0.35")


@pytest.mark.mock_clock
async def test_a_steer_and_an_approval_that_times_out_are_counted_once():
    sdk, provider = Sdk(), script(["Half of it ", Stall()], [LOOK, tokens(10, 2)])
    async with spectre.open_runtime(
        providers=[provider], tools=[ASKS_FIRST], limits=Limits(approval_timeout=5), **sdk.options
    ) as runtime:
        run = await runtime.instance().start("Hi", tools=[ASKS_FIRST], **ASK)
        await until(run, "delta")
        await run.steer("Look instead")
        assert (await until(run, "failed")).error.code == "approval_timeout"
        spent = (await runtime.instance().spending()).spent.cost
    assert cost(sdk) == {"m": float(spent)}
    assert spent > Decimal("0.12")


@pytest.mark.mock_clock
async def test_refusals_at_admission_and_runs_that_are_stopped_are_counted():
    sdk, provider = Sdk(), script([LOOK, tokens(10, 2)], Stall(), rate=Rate(concurrent=1))
    limits = Limits(max_queued=1, queue_timeout=5)
    async with spectre.open_runtime(
        providers=[provider], tools=[look], limits=limits, **sdk.options
    ) as runtime:
        user = runtime.instance()
        for budget in (spectre.Budget(total_tokens=1), spectre.Budget(attempts=1)):
            with pytest.raises(spectre.SpectreError, match="budget"):
                await user.generate("Hi", tools=[look], budget=budget, **ASK)
        await user.start("Hi", **ASK)
        queued = await user.start("Hi", **ASK)
        with pytest.raises(spectre.SpectreError, match="queued"):
            await user.start("Hi", **ASK)
        await until(queued, "failed")
    assert refusals(sdk) == {
        ("admission", "budget_exhausted", None): 1,
        ("admission", "queue_full", None): 1,
        ("run", "budget_exhausted", "m"): 1,
        ("run", "queue_timeout", "m"): 1,
    }
    assert [one.sum for one in points(sdk, "spectre.queue.duration")] == [5]


@pytest.mark.mock_clock
async def test_a_repeated_run_id_is_not_a_refusal_and_costs_nothing_more():
    sdk = Sdk()
    async with spectre.open_runtime(
        providers=[script(["Hi", tokens(1, 1)])], **sdk.options
    ) as runtime:
        for _ in range(2):
            await runtime.instance().generate("Hi", run_id="r", **ASK)
    assert (cost(sdk), refusals(sdk)) == ({"m": 0.02}, {})


@pytest.mark.mock_clock
async def test_a_wait_is_a_span_with_the_labels_and_a_histogram_without_them():
    sdk, provider = Sdk(), script([Stall(7), "Hi"], LOOK, "Seen", rate=Rate(concurrent=1))
    async with spectre.open_runtime(providers=[provider], tools=[look], **sdk.options) as runtime:
        await runtime.instance().start("Hi", **ASK)
        user = runtime.instance("ada", labels={"tenant": "acme"})
        await user.generate("Hi", tools=[look], labels={"feature": "search"}, **ASK)
    assert ("queued", "invoke_agent") in sdk.tree()
    [wait], [point] = sdk.named("queued"), points(sdk, "spectre.queue.duration")
    labels = {"spectre.label.tenant": "acme", "spectre.label.feature": "search"}
    for span in (wait, *sdk.named("invoke_agent"), sdk.named("chat m")[-1]):
        assert dict(span.attributes).items() >= labels.items()
    assert (point.count, point.sum) == (1, pytest.approx(7, abs=0.1))
    assert point.attributes == {
        "gen_ai.provider.name": "test",
        "gen_ai.request.model": "m",
        "spectre.waits_for": "rate",
    }
    assert "acme" not in sdk.reader.get_metrics_data().to_json()


async def stand_still(runtime):
    """One Run is held, one waits for approval, one is running and two are queued."""
    user = runtime.instance()
    await until(await user.start("Hi", **ASK), "failed")
    await until(await user.start("Hi", tools=[ASKS_FIRST], **ASK), "approval_needed")
    return [await user.start("Hi", **ASK) for _ in range(3)]


def standing_still():
    provider = script(Refusal(504), LOOK, Stall(), rate=Rate(concurrent=1))
    return {"providers": [provider], "tools": [ASKS_FIRST]}


async def first_count(sdk):
    """It collects in another thread, as an exporter does."""
    with trio.fail_after(30):
        while not (seen := await trio.to_thread.run_sync(gauge, sdk)):  # noqa: ASYNC110
            await trio.sleep(0.01)
    return seen


async def test_a_call_whose_workers_lease_has_lapsed_counts_as_held(tmp_path):
    sdk, path = Sdk(), tmp_path / "runs.db"
    options = {"providers": [script(["Half of it ", Stall()])], "limits": Limits(lease=600)}
    async with spectre.open_runtime(store=path, **options, **sdk.options) as runtime:
        await until(await runtime.instance().start("Hi", **ASK), "delta")
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE leases SET expires_at = 0")
        assert await first_count(sdk) == {"queued": 0, "waiting": 0, "held": 1}


async def test_the_gauge_counts_the_whole_store(every_store, store_url):
    sdk, store = Sdk(), store_url
    async with spectre.open_runtime(store=store, **standing_still(), **sdk.options) as runtime:
        await stand_still(runtime)
        while not await runtime.runs(state="waiting"):
            await trio.lowlevel.checkpoint()
        assert await first_count(sdk) == {"queued": 2, "waiting": 1, "held": 1}
    assert gauge(sdk) == {}
    assert cost(sdk) == {}  # A held bill is not yet a cost.


@pytest.mark.mock_clock
async def test_the_store_is_asked_only_while_somebody_collects(monkeypatch):
    sdk, asked, count, is_down = Sdk(), [], counts.count, False

    async def counted(tx):
        asked.append(trio.current_time())
        if is_down:
            raise StoreError("store_unavailable", "it is down")
        return await count(tx)

    monkeypatch.setattr(counts, "count", counted)
    async with spectre.open_runtime(**standing_still(), **sdk.options) as runtime:
        *_, queued = await stand_still(runtime)
        await trio.sleep(1)
        assert asked == []
        gauge(sdk)
        await trio.sleep(1)
        assert gauge(sdk)["queued"] == 2
        await queued.cancel()
        await trio.sleep(10)
        assert (gauge(sdk)["queued"], len(asked)) == (1, 2)
        is_down = True
        await trio.sleep(10)
        assert gauge(sdk) == {}
        is_down = False
        await trio.sleep(3600)
        assert 2600 < trio.current_time() - asked[-1] < 2800
        assert gauge(sdk) == {}


@pytest.mark.mock_clock
async def test_a_later_runtime_takes_the_gauge_over_and_another_provider_has_its_own():
    sdk, zeros = Sdk(), {"queued": 0, "waiting": 0, "held": 0}
    async with spectre.open_runtime(**standing_still(), meter_provider=MeterProvider()) as other:
        await stand_still(other)
        for _ in range(2):
            async with spectre.open_runtime(**sdk.options):
                await trio.sleep(1)
                gauge(sdk)
                await trio.sleep(1)
                assert gauge(sdk) == zeros


LATE_PROVIDER = """
import sys, time
import spectre.sync

with spectre.sync.open_runtime():
    assert not [name for name in sys.modules if "telemetry" in name or "gauges" in name]

from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

reader = InMemoryMetricReader()
with spectre.sync.open_runtime():
    metrics.set_meter_provider(provider := MeterProvider([reader]))
with spectre.sync.open_runtime(meter_provider=provider):
    while not (data := reader.get_metrics_data()):
        time.sleep(0.01)
print(data.resource_metrics[0].scope_metrics[0].metrics[0].name)
"""


def test_nothing_is_loaded_without_opentelemetry_and_a_global_provider_may_come_late():
    command = [sys.executable, "-c", LATE_PROVIDER]
    assert subprocess.check_output(command, text=True, timeout=60) == "spectre.runs\n"
