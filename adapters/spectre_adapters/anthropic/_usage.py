"""Usage reports, whose input comes in three shares that a later report may leave out."""

from spectre_adapters._usage import IMPOSSIBLE, Count
from spectre_adapters.http import Counts, Reply, token_count, token_sum

_INPUTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class _Counts(Counts, gc=False):
    input_tokens: Count = None
    cache_read_input_tokens: Count = None
    cache_creation_input_tokens: Count = None
    output_tokens: Count = None


class _OutputDetails(Counts, gc=False):
    thinking_tokens: Count = None


class Report(_Counts, gc=False):
    output_tokens_details: _OutputDetails | None = None
    iterations: list[_Counts] | None = None

    def figure(self, name: str) -> int | None:
        """Compaction and advisors are billed, but counted only among the iterations."""
        stated = token_count(getattr(self, name))
        total = token_sum(*(getattr(iteration, name) for iteration in self.iterations or ()))
        return total if total > max(stated or 0, 0) or total == IMPOSSIBLE else stated


class Tally:
    def __init__(self) -> None:
        self._inputs: dict[str, int] = {}

    def read(self, report: Report, reply: Reply) -> None:
        inputs = {name: n for name in _INPUTS if (n := report.figure(name)) is not None}
        # Gateways fill a report with zeros for what they said before.
        if any(inputs.values()):
            self._inputs |= inputs
        reply.usage(
            input_tokens=token_sum(*self._inputs.values()),
            output_tokens=report.figure("output_tokens"),
            cache_read_tokens=self._inputs.get("cache_read_input_tokens"),
            cache_write_tokens=self._inputs.get("cache_creation_input_tokens"),
            reasoning_tokens=(report.output_tokens_details or _OutputDetails()).thinking_tokens,
        )
