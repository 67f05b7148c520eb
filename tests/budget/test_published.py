"""`prices="genai-prices"`, held to what that package itself computes."""

import sys
from datetime import UTC, datetime
from decimal import Decimal

import genai_prices
import pytest
from genai_prices.data import providers
from genai_prices.types import TieredPrices

import spectre
from spectre import Budget, Model, Prices, Provider, Usage
from spectre._budget.pricing import priced
from spectre._catalog import published
from spectre._catalog.presets import PRESETS
from spectre._catalog.source import Source
from spectre.testing import ScriptedProvider
from tests.support.fake import raised

NOW = datetime.now(UTC).replace(second=0, microsecond=0)
PRICES = published.PriceList(providers)
# Volcano Ark is not in the package, and the rest are self-hosted.
UNLISTED = {"ark", "llamacpp", "local", "ollama", "sglang", "vllm"}
# Each share of a bill, as Spectre and as the package count it.
SHARES = {
    "cache_read_mtok": ({"cache_read_tokens": 300}, {}, {"cache_read_tokens": 300}),
    "cache_write_mtok": ({"cache_write_tokens": 200}, {}, {"cache_write_tokens": 200}),
    "cache_write_1h_mtok": ({}, {"cache_write_1h": 50}, {"cache_write_1h_tokens": 50}),
    "input_audio_mtok": ({}, {"input_audio": 70}, {"input_audio_tokens": 70}),
    "input_image_mtok": ({}, {"input_image": 30}, {"input_image_tokens": 30}),
    "output_audio_mtok": ({}, {"output_audio": 20}, {"output_audio_tokens": 20}),
    "output_image_mtok": ({}, {"output_image": 10}, {"output_image_tokens": 10}),
    "web_searches_kcount": ({}, {"web_search": 2}, {"web_searches": 2}),
    "storage_searches_kcount": ({}, {"file_search": 3}, {"storage_searches": 3}),
}
# The package wants to be told how much of a cache is not text.
NO_OVERLAP = {"cache_audio_read_tokens": 0, "cache_image_read_tokens": 0}


def bills(listed):
    """For each length that matters, a usage of ours and the same usage as the package takes it."""
    tiered = [price for price in listed.values() if isinstance(price, TieredPrices)]
    starts = {tier.start for price in tiered for tier in price.tiers}
    for length in 1000, *starts, *(start + 1 for start in starts):
        ours = {"input_tokens": length, "output_tokens": 500}
        theirs, parts = dict(ours), {}
        yield dict(ours), dict(theirs)
        for key in SHARES.keys() & listed.keys():
            for counts, more in zip((ours, parts, theirs), SHARES[key], strict=True):
                counts.update(more)
        yield ours | {"parts": parts}, theirs | NO_OVERLAP


@pytest.mark.parametrize("preset", sorted(PRESETS.keys() - UNLISTED))
def test_every_model_of_a_preset_costs_what_the_package_says(preset):
    source = Source(Provider(preset), None)
    provider, compared = PRICES._provider_of(source), 0
    for name in (model.id for model in provider.models):
        if (info := provider.find_model(name, all_providers=providers)) is None:
            continue  # Its id is not a name that the provider takes.
        listed = published._listed(info, NOW, {})
        kind = (
            "transcribe" if "audio_hours" in listed and "input_mtok" not in listed else "generate"
        )
        prices = PRICES._look_up(source, name, spectre.ModelKind(kind), int(NOW.timestamp() // 60))
        if prices is None:
            assert listed.keys() - published._UNDERSTOOD, name
            continue
        contexts = [
            v.when for v in info.price_variants or () if {*v.when} & {"service_tier", "speed"}
        ]
        for context in {}, *contexts:
            tier = next((word for word in context.values() if word != "default"), None)
            cases = bills(published._listed(info, NOW, context))
            if kind == "transcribe":
                cases = [({"audio_seconds": 90}, {"audio_seconds": 90, "input_audio_seconds": 90})]
            for ours, theirs in cases:
                bill = priced(Usage(**ours, service_tier=tier), prices, speech=kind == "transcribe")
                right = info.calc_price(
                    genai_prices.Usage(**theirs),
                    provider,
                    genai_request_timestamp=NOW,
                    price_context=context,
                ).total_price
                assert abs(bill.cost - right) <= Decimal("1e-9"), (name, context, ours)
                assert bill.unpriced == (), (name, context, ours)
                compared += 1
    assert compared >= len(provider.models)


async def cost_of(name, model, usage, *, declared=(), **options):
    provider = ScriptedProvider(["a", usage], name=name, models=declared)
    async with spectre.open_runtime(providers=[provider], prices="genai-prices") as runtime:
        result = await runtime.instance().generate("hi", model=f"{name}/{model}", **options)
    return result.usage.cost


LONG = Usage(input_tokens=300_000, output_tokens=2000)


async def test_a_long_prompt_is_billed_in_its_tier():
    assert await cost_of("gemini", "gemini-3.1-pro-preview", LONG) == Decimal("1.236")


async def test_declared_prices_win():
    model = Model("gpt-4o", prices=Prices(input=1, output=0))
    assert await cost_of("openai", "gpt-4o", LONG, declared=[model]) == Decimal("0.3")


@pytest.mark.parametrize(("name", "model"), [("openai", "no-such-model"), ("lab", "gpt-4o")])
async def test_a_cost_limit_on_a_model_with_no_known_price_is_refused(name, model):
    assert await cost_of(name, model, LONG) is None
    error = await raised(cost_of(name, model, LONG, budget=Budget(cost=1)))
    assert (error.code, f"{name}/{model}" in error.message) == ("price_required", True)


@pytest.mark.parametrize(
    ("provider", "id"),
    [
        (Provider("openai", base_url="https://api.x.ai/v1"), "x-ai"),
        (Provider("openai", base_url="https://gateway.example/v1"), "openai"),
        (Provider("mine", api="anthropic", base_url="https://api.anthropic.com"), "anthropic"),
        (Provider("mine", api="bedrock"), "aws"),
    ],
)
def test_a_provider_is_known_by_its_address_and_then_by_its_name(provider, id):
    assert PRICES._provider_of(Source(provider, None)).id == id


async def test_a_missing_package_or_a_wrong_name_is_said_at_once(monkeypatch):
    async def opened(prices):
        async with spectre.open_runtime(prices=prices):
            pass

    assert '"genai-prices"' in (await raised(opened("litellm"))).message
    monkeypatch.setitem(sys.modules, "genai_prices.data", None)
    assert (await raised(opened("genai-prices"))).code == "missing_extra"


@pytest.mark.parametrize(
    ("name", "family", "priced_as"),
    [
        ("prod", "gpt-5.6-sol", "gpt-5.6-sol"),
        ("gpt-4o-mini", "gpt-5.6-sol", "gpt-5.6-sol"),
        ("my-gpt-4o-eu", "gpt-4o", "gpt-4o"),
        ("gpt-5.6-luna", "gpt-5.6", "gpt-5.6-luna"),
        ("gpt-4o-mini", "none", "gpt-4o-mini"),
    ],
)
def test_a_deployment_is_priced_as_its_family(name, family, priced_as):
    source = Source(Provider("azure", base_url="https://r.example/openai/v1"), None)
    expected = PRICES.prices_of(source, Model(priced_as))
    assert expected is not None
    assert PRICES.prices_of(source, Model(name, family=family)) == expected
    assert PRICES.prices_of(source, Model("gpt-4o-mini", family="unheard-of")) is None
