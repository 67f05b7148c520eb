"""What dialects share in lowering `WebSearch`, and in saying how often a tool can be used."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from spectre import Decision, Disposition
from spectre_adapters._lowering import Json

Uses: TypeAlias = dict[str, int | None]
"""For `Descriptor.most_uses`."""

NO_SEARCH = Decision("web_search", Disposition.REJECTED, "this provider has no web search")
NO_DOMAINS = Decision(
    "web_search.allowed_domains", Disposition.REJECTED, "this search cannot be held to domains"
)
NO_MAX_USES = Decision(
    "web_search.max_uses", Disposition.DROPPED, "this search cannot be held to a number of uses"
)


def kind_of(definition: Json) -> str:
    kind = definition.get("type")
    return kind if isinstance(kind, str) else ""


def most_uses(searches: Iterable[Any], *, has_others: bool) -> Uses:
    """`searches` has the bound of each search tool. One that is not a count is no bound."""
    uses: Uses = {"hosted_tools": None} if has_others else {}
    if bounds := list(searches):
        is_bounded = all(type(bound) is int and bound > 0 for bound in bounds)
        uses["web_search"] = sum(bounds) if is_bounded else None
    return uses
