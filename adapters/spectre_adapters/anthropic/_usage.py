"""Usage reports. Input is counted as uncached, read from the cache and written to it.

A later report may leave any of the three out.
"""

from typing import Any

from spectre_adapters._usage import IMPOSSIBLE, Count
from spectre_adapters.http import Counts, Reply, token_count, token_sum

_INPUTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class _Writes(Counts, gc=False):
    ephemeral_1h_input_tokens: Count = None


class _ServerTools(Counts, gc=False):
    """Fetching a page is free, and running code is billed by the hour."""

    web_search_requests: Count = None


class _Counts(Counts, gc=False):
    type: str | None = None
    input_tokens: Count = None
    cache_read_input_tokens: Count = None
    cache_creation_input_tokens: Count = None
    output_tokens: Count = None
    cache_creation: _Writes | None = None

    @property
    def written_for_an_hour(self) -> Count:
        return self.cache_creation.ephemeral_1h_input_tokens if self.cache_creation else None


class _OutputDetails(Counts, gc=False):
    thinking_tokens: Count = None


class Report(_Counts, gc=False):
    output_tokens_details: _OutputDetails | None = None
    iterations: list[_Counts | None] | None = None
    server_tool_use: _ServerTools | None = None
    service_tier: str | None = None
    speed: str | None = None

    def figure(self, name: str) -> int | None:
        """Compaction and advisors are billed, but counted only among the iterations."""
        stated = token_count(getattr(self, name))
        total = token_sum(*(getattr(iteration, name) for iteration in self._iterations()))
        return total if total > max(stated or 0, 0) or total == IMPOSSIBLE else stated

    def parts(self) -> dict[str, Count]:
        # An advisor's tokens are in the totals, but cost what its own model does.
        advice = sum(iteration.type == "advisor_message" for iteration in self._iterations())
        return {
            "cache_write_1h": self.figure("written_for_an_hour"),
            "web_search": (self.server_tool_use or _ServerTools()).web_search_requests,
            "advisor": advice,
        }

    def _iterations(self) -> list[_Counts]:
        return [iteration for iteration in self.iterations or () if iteration]


class Tally:
    def __init__(self) -> None:
        self._inputs: dict[str, int] = {}
        self._parts: dict[str, Count] = {}
        self._tier: str | None = None
        self._speed: str | None = None
        self._searches = 0
        self._running = 0

    def note_block(self, block: dict[str, Any], reply: Reply) -> None:
        """A search counts once it has begun. One that fails has no list of results, and is free."""
        match block:
            case {"type": "server_tool_use", "name": "web_search"}:
                self._running += 1
            case {"type": "web_search_tool_result"}:
                self._running = max(self._running - 1, 0)
                self._searches += isinstance(block.get("content"), list)
            case _:
                return
        reply.uses({"web_search": self._searches + self._running})

    def read(self, report: Report, reply: Reply) -> None:
        if self._running:  # The reply has ended without it, so it is left for the next request.
            self._running = 0
            reply.uses({"web_search": self._searches})
        inputs = {name: n for name in _INPUTS if (n := report.figure(name)) is not None}
        # Gateways send zeros for counts that they reported earlier.
        if any(inputs.values()):
            self._inputs |= inputs
        stated = report.parts()
        self._parts |= {name: count for name, count in stated.items() if count}
        self._tier, self._speed = report.service_tier or self._tier, report.speed or self._speed
        reply.usage(
            input_tokens=token_sum(*self._inputs.values()),
            output_tokens=report.figure("output_tokens"),
            cache_read_tokens=self._inputs.get("cache_read_input_tokens"),
            cache_write_tokens=self._inputs.get("cache_creation_input_tokens"),
            reasoning_tokens=(report.output_tokens_details or _OutputDetails()).thinking_tokens,
            parts=stated | self._parts,
            service_tier="fast" if self._speed == "fast" else self._tier or self._speed,
        )
