"""Prices that are not flat: what is billed, what is reserved, and what is said to have no price."""

from decimal import Decimal

import pytest

import spectre
from spectre import Budget, File, Message, Model, Prices, PriceTier, Usage
from spectre.adapter import ProviderStarted
from tests.support.cluster import open_cluster
from tests.support.fake import DONE, HANG, Fake, open_lab, raised, refusal, settle, usage

pytestmark = pytest.mark.mock_clock

M = 1_000_000
FLAT = Prices(input=1, output=10)
RICH = Prices(
    input=1,
    output=10,
    cache_read="0.1",
    cache_write=2,
    cache_write_1h=3,
    cache_read_audio="0.5",
    input_audio=32,
    input_image=5,
    output_audio=64,
    audio_minute="0.6",
    fees={"web_search": "0.01"},
    tiers=[
        PriceTier(service_tier="priority", above=2 * M, prices=Prices(input=8)),
        PriceTier(service_tier="priority", prices=Prices(input=4, output=40)),
        PriceTier(service_tier="flex", prices=Prices(input="0.5")),
        PriceTier(above=2 * M, prices=Prices(input=2, output=15)),
    ],
)


async def billed(prices, report, **options):
    async with open_lab(["a", report, DONE], models=[Model("m", prices=prices)]) as lab:
        result = await lab.generate(**options)
        assert (await lab.user.spending()).spent.cost == result.usage.cost
        assert (await lab.user.runs())[0].usage == result.usage
    return result.usage


@pytest.mark.parametrize(
    ("report", "cost"),
    [
        (usage(2 * M, M), "12"),
        (usage(2 * M + 1, M), "19.000002"),
        (usage(3 * M, M, cache_read_tokens=2 * M), "17.2"),
        (usage(M, M, service_tier="priority"), "44"),
        (usage(3 * M, M, service_tier="PRIORITY"), "64"),
        (usage(M, M, service_tier="flex"), "10.5"),
        (usage(2 * M, M, parts={"input_audio": M}), "43"),
        (usage(2 * M, M, parts={"input_image": M, "output_audio": M // 2}), "43"),
        (usage(2 * M, M, parts={"input_video": M}), "12"),
        (usage(2 * M, M, cache_write_tokens=2 * M, parts={"cache_write_1h": M}), "15"),
        (usage(2 * M, M, cache_read_tokens=2 * M, parts={"cache_read_audio": M}), "10.6"),
        (usage(M, M, parts={"input_audio": 9 * M}), "42"),
        (usage(M, M, parts={"web_search": 3}), "11.03"),
        (usage(M, M, audio_seconds=30), "11.3"),
    ],
)
async def test_each_part_is_billed_once_at_its_own_price(report, cost):
    bill = await billed(RICH, report)
    assert (bill.cost, bill.quality, bill.unpriced) == (Decimal(cost), "provider", ())


@pytest.mark.parametrize(
    ("more", "name"),
    [
        ({"parts": {"input_audio": 5}}, "input_audio"),
        ({"parts": {"output_image": 5}}, "output_image"),
        ({"parts": {"cache_write_1h": 5}, "cache_write_tokens": 5}, "cache_write_1h"),
        ({"parts": {"web_search": 1}}, "web_search"),
        ({"audio_seconds": 4}, "audio_seconds"),
        ({"service_tier": "priority"}, "service_tier"),
    ],
)
async def test_a_part_with_no_price_is_named_and_the_bill_is_not_called_exact(more, name):
    bill = await billed(FLAT, usage(M, M, **more))
    assert (bill.cost, bill.quality, bill.unpriced) == (11, "estimated", (name,))


@pytest.mark.parametrize(
    ("served", "tier", "cost"), [(None, "priority", 44), ("default", None, 11)]
)
async def test_the_tier_that_was_served_wins_over_the_one_asked_for(served, tier, cost):
    bill = await billed(RICH, usage(M, M, service_tier=served), service_tier="priority")
    assert (bill.service_tier, bill.cost) == (tier, cost)


def taking_any_field(prices):
    return Fake([HANG], models=[Model("m", prices=prices)], reserved=frozenset())


RECORDING = Message("user", [File(data=bytes(64_000), media_type="audio/mpeg")])


@pytest.mark.parametrize(
    ("prompt", "options", "micro_dollars"),
    [
        ("hi", {}, 5 * 2 + 100 * 10),
        ("hi", {"service_tier": "priority"}, 5 * 4 + 100 * 40),
        ("hi", {"service_tier": "flex"}, 5 * 2 + 100 * 10),
        ("hi", {"json_set": {"cache_control.ttl": "1h"}}, 5 * 3 + 100 * 10),
        ("hi", {"json_set": {"modalities": ["text", "audio"]}}, 5 * 2 + 100 * 64),
        ([RECORDING], {}, 4 * 2 + 2000 * 32 + 8 * 10_000 + 100 * 10),
        pytest.param("x" * 8 * M, {}, (2 * M + 4) * 2 + 100 * 15, id="long"),
    ],
)
async def test_a_reservation_goes_by_the_same_prices(prompt, options, micro_dollars):
    async with open_lab(fake=taking_any_field(RICH)) as lab:
        await lab.start(prompt, max_output_tokens=100, budget=Budget(cost=10), **options)
        assert (await lab.user.spending()).held.cost * M == micro_dollars


@pytest.mark.parametrize(
    "options", [{"service_tier": "priority"}, {"json_set": {"cache_control.ttl": "1h"}}]
)
async def test_a_dearer_option_with_no_price_is_refused_under_a_cost_limit(options):
    async with open_lab(fake=taking_any_field(FLAT)) as lab:
        assert (await lab.failure(budget=Budget(cost=1), **options)).code == "price_required"


async def test_a_held_attempt_is_resolved_at_the_prices_that_it_was_admitted_with():
    async with open_cluster(Fake([HANG], models=[Model("m", prices=RICH)])) as cluster:
        owner = await cluster.worker()
        run = await owner.start()
        await settle()
        await owner.crash()
        cluster.fake.provider = Fake(models=[Model("m", prices=FLAT)]).provider
        user = (await cluster.worker()).user
        await raised(user.run(run.id).result())
        bill = Usage(input_tokens=3 * M, output_tokens=M, parts={"web_search": 1})
        await user.run(run.id).resolve(billed=bill)
        assert (await user.spending()).spent.cost == Decimal("21.01")


async def test_parts_add_up_over_the_attempts_of_a_run():
    search = usage(10, 2, parts={"web_search": 2})
    async with open_lab(
        ["a", search], ["b", search, DONE], models=[Model("m", prices=FLAT)]
    ) as lab:
        result = await lab.generate(retry=spectre.Retry(interrupted=True))
    assert (result.usage.parts, result.usage.unpriced) == ({"web_search": 4}, ("web_search",))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: PriceTier(prices=FLAT), "above= or service_tier="),
        (lambda: PriceTier(above=1, prices=RICH), "cannot have tiers"),
        (lambda: Prices(tiers=[FLAT]), "a list of PriceTier"),
        (lambda: Prices(fees={"web_search": -1}), "US dollars"),
        (lambda: Usage(parts={"web_search": -1}), "whole numbers"),
    ],
)
def test_a_mistaken_price_is_refused(make, words):
    with pytest.raises(spectre.SpectreError, match=words):
        make()


async def test_each_attempt_has_the_providers_names_for_it():
    started = ProviderStarted("resp-2", model="m-2026-01-01")
    async with open_lab(refusal(503, request_id="req-1"), [started, "a", DONE]) as lab:
        result = await lab.generate()
        [status] = await lab.user.runs()
    assert (result.response_id, result.served_model) == ("resp-2", "m-2026-01-01")
    assert [attempt.response_id for attempt in status.attempts] == ["req-1", "resp-2"]


async def test_the_names_of_a_call_outlive_its_owner():
    async with open_cluster(Fake([ProviderStarted("resp", model="m-1"), "a", HANG])) as cluster:
        owner = await cluster.worker()
        run = await owner.start()
        await raised(run.result(timeout=2))
        await owner.crash()
        [attempt] = (await raised((await cluster.worker()).user.run(run.id).result())).attempts
    assert (attempt.response_id, attempt.served_model) == ("resp", "m-1")


async def test_a_name_that_no_store_could_keep_spoils_no_answer():
    async with open_lab([ProviderStarted("a\0b", model="m" * 5000), "a", DONE]) as lab:
        result = await lab.generate()
    assert (result.text, result.response_id, result.served_model) == ("a", None, None)


async def test_a_service_tier_with_no_price_for_a_long_input_is_not_called_exact():
    bill = await billed(RICH, usage(3 * M, M, service_tier="flex"))
    assert (bill.quality, bill.unpriced) == ("estimated", ("service_tier",))


@pytest.mark.parametrize(
    ("prices", "micro_dollars", "quality"),
    [
        (Prices(input=1, output=10, input_audio=32), 1000 + 2000 * 32 + 10, "estimated"),
        (Prices(input=1, output=10, input_audio=1), 3000 + 10, "provider"),
    ],
)
async def test_audio_that_the_provider_does_not_count_apart(prices, micro_dollars, quality):
    bill = await billed(prices, usage(3000, 1), prompt=[RECORDING])
    assert (bill.cost * M, bill.quality) == (micro_dollars, quality)
