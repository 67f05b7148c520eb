"""Hosted tools: their definitions in a request, and their blocks in a reply and in a history."""

import json
import re
from collections.abc import Sequence
from typing import Any

from spectre import Decision, Disposition, Role
from spectre.adapter import Request
from spectre_adapters._json import parse
from spectre_adapters._lowering import Json, given
from spectre_adapters._search import NO_SEARCH, Uses, kind_of, most_uses
from spectre_adapters._traits import Traits
from spectre_adapters.http import Reply, Turn, own_tools

# Anthropic also defines tools that the caller must run, such as `bash`. Those are not among these.
_is_hosted = re.compile(
    r"(web_search|web_fetch|code_execution|advisor)_\d{8}|tool_search_tool_\w+|mcp_toolset"
).fullmatch
# Later versions also run code, and only recent models take them.
_SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def hosted_tools(
    request: Request, traits: Traits, decisions: list[Decision]
) -> tuple[list[Json], Uses]:
    """The definitions to send, and the most uses that they allow."""
    if request.web_search is None and not request.hosted_tools:
        return [], {}
    has_them = traits.hosted_tools is not None
    tools = own_tools(request, lambda one: has_them and _is_hosted(kind_of(one)), decisions)
    if search := request.web_search:
        domains = search.allowed_domains and list(search.allowed_domains)
        tools.append(given(_SEARCH | {"max_uses": search.max_uses, "allowed_domains": domains}))
        decisions += [] if has_them else [NO_SEARCH]
    names = [*(tool.name for tool in request.tools), *(tool.get("name") for tool in tools)]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        reason = f'a hosted tool and another tool are both named "{str(twice)[:64]}"'
        decisions.append(Decision("tools", Disposition.REJECTED, reason))
    bounds = [tool.get("max_uses") for tool in tools if kind_of(tool).startswith("web_search")]
    return tools, most_uses(bounds, has_others=len(bounds) < len(tools))


def unsendable(turns: Sequence[Turn], blocks: Sequence[Json]) -> set[int]:
    """The identities of those of a history's hosted `blocks` that the API would refuse.

    A call and its result go only together. The exception is a call that the provider has yet to
    run, because it paused the answer or first wanted the results of the caller's own tools.
    """
    last = turns[-1]
    if last.role is Role.ASSISTANT:
        unfinished = last.blocks
    elif len(turns) > 1 and all(block["type"] == "tool_result" for block in last.blocks):
        unfinished = turns[-2].blocks
    else:
        unfinished = []
    going_on = set(map(id, unfinished))
    called = {str(block.get("id")) for block in blocks if _is_call(block)}
    answered = {str(block.get("tool_use_id")) for block in blocks if _is_result(block)}

    def can_go(block: Json) -> bool:
        if _is_result(block):
            return str(block.get("tool_use_id")) in called
        if _is_call(block):
            return id(block) in going_on or str(block.get("id")) in answered
        return id(block) in going_on and last.role is Role.ASSISTANT

    return {id(block) for block in blocks if not can_go(block)}


def _is_call(block: Json) -> bool:
    return kind_of(block).endswith("_tool_use")


def _is_result(block: Json) -> bool:
    return kind_of(block).endswith("_tool_result")


class HostedBlocks:
    """Holds about `limit` bytes of a reply's blocks. Past that it keeps none."""

    def __init__(self, limit: int) -> None:
        self._left = limit
        self._blocks: dict[int, tuple[Json, dict[str, list[str]]]] = {}

    def start(self, key: int, block: Json) -> None:
        if self._fits(len(json.dumps(block))):
            self._blocks[key] = block, {}

    def extend(self, key: int, field: str, piece: str) -> None:
        if self._fits(len(piece)) and key in self._blocks:
            self._blocks[key][1].setdefault(field, []).append(piece)

    def keep(self, reply: Reply, *, is_paused: bool) -> None:
        """A block that is neither a call nor a result is needed only to go on from a pause."""
        for key, (block, fields) in self._blocks.items():
            if is_paused or _is_call(block) or _is_result(block):
                whole = {field: _value(field, "".join(pieces)) for field, pieces in fields.items()}
                reply.hosted(key, block | whole)

    def _fits(self, size: int) -> bool:
        self._left -= size
        if self._left < 0:
            self._blocks.clear()
        return self._left >= 0


def _value(field: str, text: str) -> Any:
    """The pieces of an `input` are JSON text."""
    if field != "input":
        return text
    value = parse(text.encode("utf-8", "replace"))
    return value if isinstance(value, dict) else {}
