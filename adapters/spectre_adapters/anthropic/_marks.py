"""Cache marks in a conversation. Claude caches a prompt only up to a mark, and takes four."""

from spectre_adapters._lowering import Json

MARK = {"cache_control": {"type": "ephemeral"}}


def with_marks(turns: list[Json]) -> list[Json]:
    """The turns, with a mark at the end of each of the user's last two.

    The earlier one is where the last request ended. Claude looks only about twenty blocks back
    from a mark, so it could miss that request's entry after a step with many calls.
    """
    marked = list(turns)
    for position in [n for n, turn in enumerate(turns) if turn["role"] == "user"][-2:]:
        *blocks, last = turns[position]["content"]
        marked[position] = {"role": "user", "content": [*blocks, last | MARK]}
    return marked


def unmarked(turns: list[Json]) -> list[Json]:
    return [_unmarked(turn) if "cache_control" in turn["content"][-1] else turn for turn in turns]


def _unmarked(turn: Json) -> Json:
    *blocks, last = turn["content"]
    plain = {name: value for name, value in last.items() if name not in MARK}
    return turn | {"content": [*blocks, plain]}
