"""The fields of a request's body that are known to change its bill.

A reservation rests on a model's declared prices, one answer and its cap. These fields, in whatever
dialect, break one of the three. An extra budget for thinking can be counted. The others cannot, so
they are refused under a limit.
"""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from spectre._catalog.patch import Path, folded
from spectre._values import checks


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
_USUAL_TIERS = ("auto", "default", "standard", "standard_only", "on_demand", "flex", "unspecified")

# Each rule judges every value at or below its path.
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
    **dict.fromkeys(("service_tier", "servicetier"), _is_not(*_USUAL_TIERS)),
    **dict.fromkeys(("speed", "performanceconfig.latency"), _is_not("standard")),
    "guardrailconfig": _is_on,
    "inference_geo": _is_not("global"),
    "cache_control.ttl": _is_not("5m"),
    "prompt_cache_options.ttl": _is_not("30m"),
}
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
    """`more_tokens` and `other_prices` name fields. `thinking_tokens` may pass the cap."""

    more_tokens: tuple[str, ...] = ()
    other_prices: tuple[str, ...] = ()
    thinking_tokens: int = 0


def surcharges(leaves: Mapping[Path, Any], allowed: frozenset[str]) -> Surcharges:
    """`allowed` are the top-level fields that the deployment answers for itself."""
    leaves = {folded(path): value for path, value in leaves.items() if path[0] not in allowed}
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
    )


def _matching(leaves: Mapping[Path, Any], rules: _Rules) -> tuple[str, ...]:
    names = {
        path[0]: None
        for path, value in leaves.items()
        for rule in (rules.get(path[0]), rules.get(".".join(path[:2])))
        if rule is not None and rule(value)
    }
    return tuple(names)
