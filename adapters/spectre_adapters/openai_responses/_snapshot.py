"""Matches each entry of a response's final list with the item that was streamed.

The list may omit items, add ones that were never streamed, and change ids, so positions cannot be
trusted. An entry is matched by its id, then by its exact text, and then by its order.
"""

import json
from collections import defaultdict, deque

from spectre import Dispatch
from spectre_adapters._json import bytes_of, parse
from spectre_adapters._tool_calls import invalid_call
from spectre_adapters.http import protocol_error
from spectre_adapters.openai_responses._frames import Output, Part
from spectre_adapters.openai_responses._place import Item, Kind, measure


def text_of(kind: Kind, output: Output) -> str:
    """All that an item says: its text, its reasoning or its arguments."""
    if kind != "function_call":
        return joined(output.content) or joined(output.summary)
    arguments = output.arguments
    return json.dumps(arguments) if isinstance(arguments, dict) else arguments or ""


def joined(parts: list[Part] | None) -> str:
    return "".join(part.text or part.refusal or "" for part in parts or ())


def matched(kind: Kind, items: list[Item], outputs: list[Output]) -> list[Item | None]:
    """For each output its item, or `None` if it was not streamed. Raises if that is uncertain."""
    free = {item.number: item for item in items}
    alike: defaultdict[object, deque[Item]] = defaultdict(deque)
    for item in items:
        for key in {item.id, item.call_id, (item.name, item.size, item.checksum)} - {None}:
            alike[key].append(item)

    def take(key: object) -> Item | None:
        while alike[key]:
            if item := free.pop(alike[key].popleft().number, None):
                return item
        return None

    found = [take(output.call_id) or take(output.id) for output in outputs]
    for place, output in enumerate(outputs):
        found[place] = found[place] or take((output.name, *measure(text_of(kind, output))))
    one_for_one = found.count(None) == len(free)
    for place, output in enumerate(outputs):
        if found[place] is None:
            turns = (item for item in free.values() if item.name in (None, output.name))
            if (renamed := next(turns, None)) is not None:
                _check_renamed(renamed, text_of(kind, output), one_for_one=one_for_one)
                found[place] = free.pop(renamed.number)
    return found


def _check_renamed(item: Item, text: str, *, one_for_one: bool) -> None:
    """Raise if it is unclear whether an entry is a streamed item, corrected, or a second one."""
    if item.kind == "reasoning" or not text or item.rest(text) is not None:
        return
    if item.kind == "message":
        if not one_for_one:
            raise protocol_error("a final answer whose parts are not those that it streamed")
        return
    streamed, listed = (parse(bytes_of(each)) for each in ("".join(item.arguments), text))
    is_equal = isinstance(listed, dict) and listed == streamed
    if not is_equal and (item.settled or not one_for_one):
        raise invalid_call("a tool, and then listed another call in its place", Dispatch.UNKNOWN)
