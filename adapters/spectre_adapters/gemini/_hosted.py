"""Hosted tools: their definitions in a request, and the order of a reply that may use them."""

import itertools

from spectre import Decision, Disposition
from spectre.adapter import Request
from spectre_adapters._json import units_of
from spectre_adapters._lowering import Json
from spectre_adapters._search import NO_DOMAINS, NO_MAX_USES, Uses, most_uses
from spectre_adapters._traits import Traits
from spectre_adapters.gemini._usage import Grounding
from spectre_adapters.http import Reply, own_tools

# The API takes each name in camel case or in snake case.
_SEARCHES = frozenset({"googlesearch", "googlesearchretrieval"})
_OTHERS = frozenset(
    {"codeexecution", "urlcontext", "filesearch", "googlemaps", "retrieval"}
    | {"enterprisewebsearch", "parallelaisearch", "exaaisearch"}
)


def hosted_tools(
    request: Request, traits: Traits, decisions: list[Decision]
) -> tuple[list[Json], Uses]:
    """The definitions to send, and the most uses that they allow."""
    if request.web_search is None and not request.hosted_tools:
        return [], {}
    tools = own_tools(request, lambda one: _names(one) <= _SEARCHES | _OTHERS, decisions)
    if search := request.web_search:
        tools.append({"googleSearch": {}})
        decisions += [NO_DOMAINS] if search.allowed_domains else []
        decisions += [NO_MAX_USES] if search.max_uses else []
    if request.tools and not traits.gemini_mixes_tools:
        reason = "this model cannot use a hosted tool beside functions"
        decisions.append(Decision("tools", Disposition.REJECTED, reason))
    names = {name for tool in tools for name in _names(tool)}
    bound = 1 if Grounding.of(request.model).by_prompt else None
    return tools, most_uses([bound] if names & _SEARCHES else [], has_others=bool(names & _OTHERS))


def _names(definition: Json) -> set[str]:
    return {name.replace("_", "").lower() for name in definition}


class Order:
    """Places each part of a reply, since a hosted tool's parts must go back where they were."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._keys = itertools.count(-1, -1)  # A thought's key is never negative.
        self._text_size = 0
        self._thought: int | None = None

    def text(self, text: str) -> None:
        self._text_size += len(units_of(text)) // 2

    def thought(self, key: int) -> None:
        if key != self._thought:
            self._thought = key
            self._place("reasoning", key)

    def call(self, index: int) -> None:
        self._place("tool_call", index)

    def signature(self, signature: str) -> None:
        self._place("reasoning", key := next(self._keys))
        self._reply.trace(key, signature=signature)

    def block(self, part: Json) -> None:
        self._place("reasoning", key := next(self._keys))
        self._reply.hosted(key, part)

    def end_text(self) -> None:
        if self._text_size:
            self._reply.place("text", self._text_size)
            self._text_size = 0

    def _place(self, kind: str, number: int) -> None:
        self.end_text()
        self._reply.place(kind, number)
