"""Nova's hosted tools: their definitions in a request, and their blocks in a reply."""

from typing import Any

import msgspec

from spectre import Decision, Disposition
from spectre.adapter import Request
from spectre_adapters.bedrock._families import Family
from spectre_adapters.bedrock._history import Json
from spectre_adapters.http import own_tools

_SEARCH = {"systemTool": {"name": "nova_grounding"}}
_NO_SEARCH = Decision(
    "web_search", Disposition.REJECTED, "on Bedrock, only Nova Premier and Nova 2 can search"
)
_NO_DOMAINS = Decision(
    "web_search.allowed_domains", Disposition.REJECTED, "this search cannot be held to domains"
)
_NO_MAX_USES = Decision(
    "web_search.max_uses", Disposition.DROPPED, "this search cannot be held to a number of uses"
)


def hosted_tools(
    request: Request, family: Family, decisions: list[Decision]
) -> tuple[list[Json], dict[str, None]]:
    """The definitions to send, and their `most_uses`, of which Converse can bound none."""
    if request.web_search is None and not request.hosted_tools:
        return [], {}
    tools = own_tools(request, lambda one: one.keys() == {"systemTool"}, decisions)
    if search := request.web_search:
        tools.append(_SEARCH)
        decisions += [] if family.searches else [_NO_SEARCH]
        decisions += [_NO_DOMAINS] if search.allowed_domains else []
        decisions += [_NO_MAX_USES] if search.max_uses else []
    return tools, dict.fromkeys("web_search" if one == _SEARCH else "hosted_tools" for one in tools)


def names_in(body: Json) -> list[Any]:
    """The names of the hosted tools that a request declares."""
    tools = body["toolConfig"]["tools"] if "toolConfig" in body else ()
    return [tool["systemTool"].get("name") for tool in tools if "systemTool" in tool]


class HostedBlocks:
    """Puts calls and results together from their events. It holds about `limit` bytes of them."""

    def __init__(self, limit: int) -> None:
        self._left = limit
        self._open: dict[int | None, tuple[Json, list[Any]]] = {}

    def start(self, index: int | None, start: Json) -> None:
        if isinstance(start.get("toolUse") or start.get("toolResult"), dict) and self._fits(start):
            self._open[index] = start, []

    def extend(self, index: int | None, delta: Json) -> None:
        if index in self._open and self._fits(delta):
            match delta:
                case {"toolUse": {"input": str(piece)}}:
                    self._open[index][1].append(piece)
                case {"toolResult": list(content)}:
                    self._open[index][1].extend(content)

    def stop(self, index: int | None) -> Json | None:
        """The whole block, in the form that a request has it."""
        if index not in self._open:
            return None
        start, pieces = self._open.pop(index)
        if not start.get("toolUse"):
            return {"toolResult": start["toolResult"] | {"content": pieces}}
        try:
            arguments = msgspec.json.decode("".join(map(str, pieces)), type=Json)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            arguments = {}
        return {"toolUse": start["toolUse"] | {"input": arguments}}

    def _fits(self, event: Json) -> bool:
        self._left -= len(repr(event))
        if self._left < 0:
            self._open.clear()
        return self._left >= 0
