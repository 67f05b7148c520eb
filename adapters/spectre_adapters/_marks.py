"""Cache marks in a conversation. Claude caches a prompt only up to a mark, and allows four marks.

They have the same form in the Messages API and in OpenRouter's Chat Completions.
"""

import itertools
from typing import Any

from spectre_adapters._lowering import Json

MARK = {"cache_control": {"type": "ephemeral"}}
_INPUTS = ("user", "tool")


def with_marks(turns: list[Json]) -> list[Json]:
    """The turns, with a mark at the end of each of the last two inputs that the model was given.

    The earlier one is where the last request ended. Claude looks only about twenty blocks back
    from a mark, so it could miss that request's entry after a step with many calls.
    """
    # An empty text takes no mark.
    places = [n for n, turn in enumerate(turns) if turn["content"] or turn["role"] not in _INPUTS]
    runs = itertools.groupby(places, lambda n: turns[n]["role"] in _INPUTS)
    marked = list(turns)
    for place in [max(run) for is_input, run in runs if is_input][-2:]:
        content = turns[place]["content"]
        *blocks, last = [{"type": "text", "text": content}] if isinstance(content, str) else content
        marked[place] = turns[place] | {"content": [*blocks, last | MARK]}
    return marked


def with_one_kind_of_mark(body: Any) -> Any:
    """The body without the marks in its turns, if the caller's extra fields mark the history.

    The API would refuse the caller's mark beside marks with another lifetime.
    """
    if not (isinstance(body, dict) and body.keys() >= {"cache_control", "messages"}):
        return body
    return body | {"messages": unmarked(body["messages"])}


def unmarked(turns: list[Json]) -> list[Json]:
    return [_unmarked(turn) for turn in turns]


def _unmarked(turn: Json) -> Json:
    if turn["role"] not in _INPUTS or not (turn["content"] and isinstance(turn["content"], list)):
        return turn
    *blocks, last = turn["content"]
    plain = {name: value for name, value in last.items() if name not in MARK}
    return turn | {"content": [*blocks, plain]}
