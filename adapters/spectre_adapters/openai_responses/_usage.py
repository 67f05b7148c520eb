"""What a response is billed for: its tokens, and its uses of hosted tools."""

import zlib
from collections import Counter
from typing import Any

from spectre_adapters._openai.usage import TokenDetails, token_parts
from spectre_adapters._usage import Count, output_within
from spectre_adapters.http import Reply, token_count
from spectre_adapters.openai_responses._frames import Response, Usage

_MAX_USES = 1024
_XAI_TOOLS = {
    "web_search_calls": "web_search",
    "x_search_calls": "x_search",
    "code_interpreter_calls": "code_execution",
    "file_search_calls": "file_search",
    "document_search_calls": "document_search",
    "image_generation_calls": "image_generation",
}


class Uses:
    """The output items that have a fee. One that is stated twice counts once.

    `seen` has each one's tool and checksum. `running` has those of the items that have begun, by
    position, until their ends say whether they have a fee. A cursor holds both, so a resumed stream
    counts on.
    """

    def __init__(self, seen: list[tuple[str, int]], running: dict[str, tuple[str, int]]) -> None:
        self._seen = seen
        self._running = running

    def begin(self, item: Any, position: int | None) -> None:
        if len(self._running) < _MAX_USES and (entry := _entry(item, position)):
            self._running[str(position)] = entry

    def add(self, item: Any, position: int | None) -> None:
        self._running.pop(str(position), None)
        entry = _entry(item, position)
        if entry and entry not in self._seen and len(self._seen) < _MAX_USES:
            self._seen.append(entry)

    def counts(self) -> Counter[str]:
        return Counter(sorted(tool for tool, _ in {*self._seen, *self._running.values()}))

    def end(self) -> None:
        """The response's own list tells what came of those that were still running."""
        self._running.clear()


def _entry(item: Any, position: int | None) -> tuple[str, int] | None:
    if (use := _use_of(item)) is None:
        return None
    tool, label = use
    name = label if label and isinstance(label, str) else position
    return tool, zlib.crc32(ascii(name).encode())


def _use_of(item: Any) -> tuple[str, Any] | None:
    """The tool's name, and what tells this use from another."""
    match item:
        case {"status": "failed"}:
            return None
        case {"type": "web_search_call", "action": {"type": str(action)}} if action != "search":
            return None  # Opening a page and looking in it are free.
        case {"type": "web_search_call" | "file_search_call" | "image_generation_call" as kind}:
            return kind.removesuffix("_call"), item.get("id")
        case {"type": "openrouter:web_search"}:
            return "web_search", item.get("id")
        case {"type": "x_search_call"}:
            return "x_search", item.get("id")
        # Code is billed by the container, however often it runs there.
        case {"type": "code_interpreter_call"}:
            return "code_execution", item.get("container_id") or item.get("id")
        case {"type": "shell_call", "environment": {"container_id": str(container)}}:
            return "code_execution", container
    return None


def read_usage(response: Response, streamed: Uses, reply: Reply) -> int:
    """Returns the output tokens, or 0 if they are unknown."""
    usage = response.usage or Usage()
    prompt = usage.input_tokens_details or TokenDetails()
    output = usage.output_tokens_details or TokenDetails()
    read, written = prompt.cached_tokens, prompt.cache_write_tokens
    tokens = token_parts(prompt, output, usage.input_tokens, read, written)
    streamed.end()
    reply.uses(streamed.counts())
    reply.usage(
        input_tokens=usage.input_tokens,
        output_tokens=output_within(usage.total_tokens, usage.input_tokens, usage.output_tokens),
        cache_read_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=output.reasoning_tokens,
        parts=tokens | _billed_uses(response, usage, streamed),
        service_tier=response.service_tier,
    )
    return max(token_count(usage.output_tokens) or 0, 0)


def _billed_uses(response: Response, usage: Usage, streamed: Uses) -> dict[str, Count]:
    """The provider's own count wins over a count of the items."""
    listed = Uses([], {})
    for position, item in enumerate(response.output or ()):
        listed.add(item, position)
    # The final list may omit items or rename them.
    uses: dict[str, Count] = dict(listed.counts() | streamed.counts())
    stated = usage.server_side_tool_usage_details or {}
    uses |= {tool: stated[key] for key, tool in _XAI_TOOLS.items() if stated.get(key) is not None}
    match response.tool_usage:
        case {"web_search": {"num_requests": searches}} if searches is not None:
            uses["web_search"] = searches
    return uses
