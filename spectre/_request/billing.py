"""The fields of a request's body that are known to change its bill.

A reservation assumes the model's declared prices, a single answer, and the output cap. Each field
listed here breaks one of those assumptions. An extra thinking budget can be added to the
reservation, and so can a service tier or a kind of token whose price is declared. So can the fees
of a hosted tool whose uses are bounded. The cost of the others cannot be bounded, so they are
refused when a spending limit applies.
"""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from spectre._budget.pricing import has_tier, tier_named
from spectre._catalog.patch import Path, folded
from spectre._errors import checks
from spectre._values.money import Prices
from spectre._values.request import Request


def _is_on(value: Any) -> bool:
    # An empty table turns on a search with its default settings.
    return value == {} or (bool(value) and value != "off")


def _has_paid_plugin(plugins: Any) -> bool:
    if not isinstance(plugins, list | tuple):
        return _is_on(plugins)
    return not all(
        isinstance(one, Mapping) and (one.get("id") in _FREE_PLUGINS or one.get("enabled") is False)
        for one in plugins
    )


def _is_several(value: Any) -> bool:
    return value not in (None, 1)


def _is_not(*usual: str) -> Callable[[Any], bool]:
    return lambda value: value is not None and str(value).lower() not in usual


# OpenRouter's plugins that only repair the reply or shorten the prompt.
_FREE_PLUGINS = ("response-healing", "context-compression")

# Maps a path in the body to a test, which is applied to every value at or below that path.
_Rules = Mapping[str, Callable[[Any], bool]]

_MORE_TOKENS: _Rules = {
    # Other models, and further answers.
    **dict.fromkeys(("fallbacks", "models", "preset", "use_beam_search"), _is_on),
    **dict.fromkeys(("best_of", "n_cmpl", "num_return_sequences"), _is_several),
    # Other names for the cap, and a predicted output, whose rejected tokens are billed.
    **dict.fromkeys(("max_new_tokens", "n_predict", "prediction"), _is_on),
    # Tools that the provider runs.
    **dict.fromkeys(("mcp_servers", "container", "compound_custom"), _is_on),
    **dict.fromkeys(("web_search_options", "enable_search"), _is_on),
    "plugins": _has_paid_plugin,
    # Any setting turns the search on, unless `surcharges` finds its mode off.
    "search_parameters": lambda value: value is not None,
    # Input that the estimate has not seen, and summaries of the input.
    **dict.fromkeys(("thread", "documents", "compaction"), _is_on),
    "context_management": lambda value: "compact" in str(value),
}
_OTHER_PRICES: _Rules = {
    "performanceconfig.latency": _is_not("standard"),
    "guardrailconfig": _is_on,
    "inference_geo": _is_not("global"),
    "cache_control.ttl": _is_not("5m", "1h"),
    "prompt_cache_options.ttl": _is_not("30m"),
}
_TIER_FIELDS = ("service_tier", "servicetier", "speed")
_THINKING_BUDGETS = frozenset(
    {
        "thinking_budget",
        "thinkingbudget",
        "budget_tokens",
        "reasoning_budget",
        "thinking_token_budget",
    }
)


@attrs.frozen
class Surcharges:
    """What a request's extra fields add to its bill.

    `more_tokens` names the fields that can raise the number of tokens without bound, and
    `other_prices` those that select prices that we cannot know. `thinking_tokens` is a budget that
    is billed on top of the output cap. `dearer` names the kinds of token that cost more than usual.
    `if_unpriced` pairs a field with the service tier or kind of token that it asks for, and matters
    only if the model has no price for that. `uses` is the most that each hosted tool can be used,
    and `needs_fees` names those of them that may not go unpriced.
    """

    more_tokens: tuple[str, ...] = ()
    other_prices: tuple[str, ...] = ()
    thinking_tokens: int = 0
    service_tier: str | None = None
    dearer: tuple[str, ...] = ()
    if_unpriced: tuple[tuple[str, str], ...] = ()
    uses: Mapping[str, int] = attrs.field(factory=dict, hash=False)
    needs_fees: tuple[str, ...] = ()

    def unpriced(self, prices: Prices | None) -> tuple[str, ...]:
        """The fields that ask for other prices than these."""
        fields = self.other_prices
        if self.needs_fees:
            fields += tuple(
                tool for tool in self.needs_fees if not prices or tool not in prices.fees
            )
        return fields + tuple(
            field
            for field, wanted in self.if_unpriced
            if prices is None
            or not (getattr(prices, wanted) if wanted in self.dearer else has_tier(prices, wanted))
        )


NO_SURCHARGES = Surcharges()


def surcharges(given: Mapping[Path, Any], allowed: frozenset[str]) -> Surcharges:
    """`allowed` names the top-level fields that the provider's `allow_unpriced` exempts."""
    if all(value is None for value in given.values()):
        return NO_SURCHARGES
    everything = {folded(path): value for path, value in given.items()}
    leaves = {folded(path): value for path, value in given.items() if path[0] not in allowed}
    tiers = {
        path: tier
        for path, value in everything.items()
        if path[0] in _TIER_FIELDS and (tier := tier_named(value))
    }
    kinds = [(path, kind) for path, value in everything.items() for kind in _kinds(path, value)]
    # Flex costs less than the standard tier, so it needs no price of its own.
    risky = [(path, tier) for path, tier in tiers.items() if tier != "flex"]
    risky += [(path, kind) for path, kind in kinds if kind == "cache_write_1h"]
    if leaves.get(("search_parameters", "mode")) == "off":
        leaves = {path: value for path, value in leaves.items() if path[0] != "search_parameters"}
    budgets = [
        int(value)
        for path, value in leaves.items()
        if path[-1] in _THINKING_BUDGETS and checks.is_number(value) and value > 0
    ]
    return Surcharges(
        _matching(leaves, _MORE_TOKENS),
        _matching(leaves, _OTHER_PRICES),
        min(max(budgets, default=0), checks.MAX_COUNT),
        service_tier=next(reversed(tiers.values()), None),
        dearer=tuple(kind for _, kind in kinds),
        if_unpriced=tuple((path[0], wanted) for path, wanted in risky if path in leaves),
    )


def with_hosted_tools(
    billed: Surcharges, request: Request, stated: Mapping[str, int | None], allowed: frozenset[str]
) -> Surcharges:
    """`stated` is the adapter's `most_uses`. A tool that it says nothing of has no bound."""
    most = dict(stated)
    if request.hosted_tools and not most:
        most["hosted_tools"] = None
    if request.web_search:
        most.setdefault("web_search", None)
    uses = {tool: min(count, checks.MAX_COUNT) for tool, count in most.items() if count is not None}
    unbounded = [tool for tool in most if tool not in uses and tool not in allowed]
    return attrs.evolve(
        billed,
        more_tokens=(*billed.more_tokens, *unbounded),
        uses=uses,
        needs_fees=tuple(tool for tool in uses if tool not in allowed),
    )


def _kinds(path: Path, value: Any) -> list[str]:
    """The dearer kinds of token that a field asks for."""
    if path[-2:] == ("cache_control", "ttl") and value == "1h":
        return ["cache_write_1h"]
    if path[-1] in ("modalities", "responsemodalities", "response_modalities"):
        return [f"output_{kind}" for kind in ("audio", "image") if kind in str(value).lower()]
    return []


def _matching(leaves: Mapping[Path, Any], rules: _Rules) -> tuple[str, ...]:
    names = {
        path[0]: None
        for path, value in leaves.items()
        for rule in (rules.get(path[0]), rules.get(".".join(path[:2])))
        if rule is not None and rule(value)
    }
    return tuple(names)
