"""Published prices, from the data that is bundled with the genai-prices package.

Only its data is used. It is turned into `Prices`, so that there is one way to make a bill, and an
attempt can keep the prices that it was admitted with.
"""

import functools
import re
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import attrs

from spectre._budget.pricing import tier_named
from spectre._catalog.source import Source
from spectre._errors import checks
from spectre._errors.error import SpectreError
from spectre._values.model import Model, ModelKind
from spectre._values.money import Prices, PriceTier

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

NAME = "genai-prices"

_MODELS_KEPT = 256
# The presets and apis that the package knows by another name.
_IDS = {
    "bedrock": "aws",
    "gemini": "google",
    "kimi": "moonshotai",
    "vertex": "google",
    "vertex-anthropic": "google",
    "vertex-gemini": "google",
}
_TOKENS = {
    "input_mtok": "input",
    "output_mtok": "output",
    "cache_read_mtok": "cache_read",
    "cache_write_mtok": "cache_write",
    "cache_write_1h_mtok": "cache_write_1h",
    "cache_audio_read_mtok": "cache_read_audio",
    "input_audio_mtok": "input_audio",
    "input_image_mtok": "input_image",
    "input_video_mtok": "input_video",
    "output_audio_mtok": "output_audio",
    "output_image_mtok": "output_image",
}
_FEES = {"web_searches_kcount": "web_search", "storage_searches_kcount": "file_search"}
# Any other kind of price could be part of every bill, so a model that has one counts as unknown.
_UNDERSTOOD = frozenset(
    {*_TOKENS, *_FEES, "audio_hours", "input_audio_hours"}
    | {"cache_image_read_mtok", "output_video_mtok"}
)


def price_list(name: object) -> "PriceList | None":
    if name is None:
        return None
    if name != NAME:
        raise checks.invalid("prices", f'"{NAME}"', name)
    try:
        from genai_prices.data import providers
    except ImportError:
        raise SpectreError(
            "missing_extra", f'prices="{NAME}" needs that package: install spectre-runtime[prices]'
        ) from None
    return PriceList(providers)


class PriceList:
    """Prices change with the date, and some with the hour, so each is kept for a minute."""

    def __init__(self, providers: "list[Provider]") -> None:
        self._providers = providers
        self._at = functools.lru_cache(_MODELS_KEPT)(self._look_up)

    def prices_of(self, source: Source, model: Model) -> Prices | None:
        minute = int(time.time() // 60)
        for name in _priced_as(model):
            if (prices := self._at(source, name, model.kind, minute)) is not None:
                return prices
        return None

    def _look_up(self, source: Source, name: str, kind: ModelKind, minute: int) -> Prices | None:
        provider = self._provider_of(source)
        info = provider.find_model(name, all_providers=self._providers) if provider else None
        if provider is None or info is None:
            return None
        now = datetime.fromtimestamp(minute * 60, UTC)
        listed = _listed(info, now, {})
        if not listed.keys() <= _UNDERSTOOD or not _is_enough(listed, kind):
            return None
        # The package may find the model under another provider, whose model this one resells. That
        # provider's service tiers do not apply here.
        own = any(info is model for model in provider.models)
        flat = functools.partial(_flat, audio_as_text=provider.id == "google")
        usual, tiers = flat(listed, 0), []
        by_tier: dict[str | None, dict[str, Any]] = {None: listed}
        by_tier.update(_service_tiers(info, now) if own else ())
        for tier, of_tier in by_tier.items():
            starts = {one.start for price in of_tier.values() for one in _steps(price)}
            tiers += [
                PriceTier(prices=flat(of_tier, (above or 0) + 1), above=above, service_tier=tier)
                for above in [*([None] if tier else []), *sorted(starts)]
            ]
        return attrs.evolve(usual, tiers=tuple(tiers))

    def _provider_of(self, source: Source) -> "Provider | None":
        """The package's entry for a provider. It is found by address, or else by name, which also
        works for a provider that is reached through a gateway.
        """
        for provider in self._providers:
            if source.base_url and re.match(provider.api_pattern, source.base_url):
                return provider
        by_id = {provider.id: provider for provider in self._providers}
        api = source.identity if source.base_url is None else ""
        return by_id.get(_IDS.get(source.name) or _IDS.get(api) or source.name)


def _priced_as(model: Model) -> tuple[str, ...]:
    """The names under which to look up a model's prices, best first.

    A model with a declared `family` is priced as that family. Its own name is tried first only if
    it contains the family's, since a variant such as "eu.anthropic.claude-opus-5" has its own
    prices.
    """
    if model.family is None or model.family == "none":
        return (model.name,)
    is_more_exact = model.family.lower() in model.name.lower()
    return (model.name, model.family) if is_more_exact else (model.family,)


def _listed(info: "ModelInfo", now: datetime, context: Any) -> dict[str, Any]:
    prices = vars(info.get_prices(now, context))
    return {key: price for key, price in prices.items() if price is not None}


def _is_enough(listed: Mapping[str, Any], kind: ModelKind) -> bool:
    """Whether these prices are enough to make a bill. A free model has none listed at all."""
    by_time = kind is ModelKind.TRANSCRIBE and "audio_hours" in listed
    return not listed or "input_mtok" in listed or by_time


def _service_tiers(info: "ModelInfo", now: datetime) -> Iterator[tuple[str, dict[str, Any]]]:
    for variant in info.price_variants or ():
        if variant.when.keys() in ({"service_tier"}, {"speed"}):
            [word] = variant.when.values()
            if tier := tier_named(word):
                yield tier, _listed(info, now, variant.when)


def _steps(price: Any) -> list[Any]:
    return [] if isinstance(price, Decimal) else sorted(price.tiers, key=lambda step: step.start)


def _flat(listed: Mapping[str, Any], input_tokens: int, *, audio_as_text: bool) -> Prices:
    """The prices that apply to an input of this size.

    `audio_as_text` is for Google, which lists a price for audio only where it differs from text.
    """
    at: dict[str, Decimal] = {}
    for key, price in listed.items():
        reached = [step.price for step in _steps(price) if input_tokens > step.start]
        at[key] = reached[-1] if reached else getattr(price, "base", price)
    fields: dict[str, Any] = {name: at[key] for key, name in _TOKENS.items() if key in at}
    if "audio_hours" in at:
        fields["audio_minute"] = at["audio_hours"] / 60
    if "input" in fields or not fields:
        fields = {"input": 0, "output": 0} | fields
    if audio_as_text and "input_audio" not in fields:
        fields["input_audio"] = fields.get("input")
        fields["cache_read_audio"] = fields.get("cache_read", fields.get("input"))
    return Prices(**fields, fees={tool: at[key] / 1000 for key, tool in _FEES.items() if key in at})
