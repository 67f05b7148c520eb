"""Usage as people read it, and as JSON."""

from decimal import Decimal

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
    cost = [] if usage.cost is None else [dollars(usage.cost)]
    if usage.unpriced:
        cost.append(f"no price for {' or '.join(usage.unpriced)}")
    return ", ".join([tokens, *cost, f"{seconds:.1f} s"])


def total_tokens(usage: Usage) -> str:
    """One word, such as `52`, `~52` for an estimate, or `-`."""
    if usage.total_tokens is None:
        return "-"
    return f"{'~' if usage.quality is Quality.ESTIMATED else ''}{usage.total_tokens}"


def dollars(cost: Decimal | None) -> str:
    return "-" if cost is None else f"${exact(cost)}"


def left_out(unpriced: int) -> str:
    attempts = "1 attempt" if unpriced == 1 else f"{unpriced} attempts"
    return f"the cost spent leaves out {attempts} with no price"


def exact(cost: Decimal | None) -> str | None:
    """The cost as a string, because a JSON number would be rounded."""
    return None if cost is None else f"{cost.normalize():f}"


def as_json(usage: Usage) -> dict[str, object]:
    return attrs.asdict(usage) | {"cost": exact(usage.cost)}


def _count(tokens: int | None) -> str:
    return "?" if tokens is None else f"{tokens:,}"
