"""Usage as people read it, and as JSON."""

import attrs

from spectre import Quality, Usage


def summary(usage: Usage, seconds: float) -> str:
    """Such as `12 tokens in, 40 out (estimated), $0.0003, 1.2 s`."""
    if usage.input_tokens is None and usage.output_tokens is None:
        tokens = "tokens unknown"
    else:
        tokens = f"{_count(usage.input_tokens)} tokens in, {_count(usage.output_tokens)} out"
    if usage.quality is Quality.ESTIMATED:
        tokens += " (estimated)"
    cost = [] if usage.cost is None else [f"${usage.cost.normalize():f}"]
    return ", ".join([tokens, *cost, f"{seconds:.1f} s"])


def as_json(usage: Usage) -> dict[str, object]:
    """The cost is a string, which keeps it exact."""
    return attrs.asdict(usage) | {"cost": None if usage.cost is None else f"{usage.cost:f}"}


def _count(tokens: int | None) -> str:
    return "?" if tokens is None else f"{tokens:,}"
