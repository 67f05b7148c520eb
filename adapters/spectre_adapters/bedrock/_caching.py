"""Cache points in a conversation. Bedrock caches a prompt only up to a point, and allows four."""

from spectre_adapters.bedrock._families import Family
from spectre_adapters.bedrock._history import Json

CACHE_POINT = {"cachePoint": {"type": "default"}}


def with_cache_points(messages: list[Json], family: Family) -> list[Json]:
    """The messages, with a point at the end of each of the last two that can take one.

    The earlier one is where the last request ended. Bedrock looks only about twenty blocks back
    from a point, so it would miss that request's entry after a step with many calls.
    """
    marked = list(messages)
    for position in [n for n, one in enumerate(messages) if _takes_point(one, family)][-2:]:
        content = [*messages[position]["content"], CACHE_POINT]
        marked[position] = {"role": "user", "content": content}
    return marked


def without_cache_point(message: Json) -> Json:
    *blocks, last = message["content"]
    return message | {"content": blocks} if "cachePoint" in last else message


def _takes_point(message: Json, family: Family) -> bool:
    if message["role"] != "user":
        return False
    match message["content"][-1]:
        case {"document": {"format": "pdf"}} | {"toolResult": _}:
            return family.is_claude
        case {"document": _} | {"video": _}:
            return False
    return True
