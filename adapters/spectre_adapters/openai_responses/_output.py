"""A response's output items, passed on exactly once however the wire repeats them.

Where a final value disagrees with the deltas, it wins: a call's arguments are replaced, and the
whole text is stated again when the reply completes.
"""

import itertools
import json
import re
from typing import Any, get_args

from spectre_adapters._json import units_of
from spectre_adapters._room import Room
from spectre_adapters._tool_calls import is_placeholder
from spectre_adapters.http import Reply, protocol_error, read_as
from spectre_adapters.openai_responses._frames import Output
from spectre_adapters.openai_responses._place import Item, Kind, Place, check_count, spell
from spectre_adapters.openai_responses._snapshot import joined, matched, text_of
from spectre_adapters.openai_responses._traces import BREAK, COMMENTARY, VERBATIM

_KINDS = get_args(Kind)
_ENTRY_BYTES = 512
# The items that go back. An image does not, since the API would look it up among stored responses.
_is_hosted = re.compile(
    r"(web_search|file_search|x_search|code_interpreter|mcp)_call|mcp_list_tools|openrouter:\w+"
).fullmatch


class Outputs:
    """With `structured`, commentary counts as reasoning, since the text must be JSON alone."""

    def __init__(self, place: Place, reply: Reply, limit: int, *, structured: bool) -> None:
        self.cut_short = False
        self._place = place
        self._reply = reply
        self._room = Room(limit)  # for `_finals`
        self._structured = structured
        self._traced: set[int] = set()
        self._calls: dict[int, int] = {}  # an item's index among the calls
        # A message's last stated text, and its `size` then. A later delta outdates the text.
        self._finals: dict[int, tuple[str, int]] = {}
        self._order: list[Item] | None = None  # of the messages, if the final list has them all
        self._listed: list[Item] = []  # the items of the final list
        self._speaking: Item | None = None  # the message whose text was passed on last
        # Each hosted tool's item, with the number of other items that came before it.
        self._hosted: list[tuple[int, dict[str, Any]]] = []
        self._hosted_room = limit
        self._replayable: set[int] = set()  # the reasoning items that can be sent back
        for item in place.items:
            if item.kind == "reasoning" or (item.commentary and structured):
                # An empty trace keeps each one's position. Traces are too large for a cursor, so
                # after a resume their content comes from the final snapshot.
                reply.trace(item.number)
            elif item.kind == "function_call":
                arguments = "".join(item.arguments)
                index = self._call(item)
                reply.tool_call(id=item.call_id, index=index, name=item.name, arguments=arguments)
            elif item.size and self._is_shown(item):
                self._speaking = item

    def extend(self, item: Item, text: str) -> None:
        if item.settled:
            return
        if item.kind == "function_call":
            if not text:
                return
            self._reply.tool_call(index=self._call(item), arguments=text)
            item.arguments.append(text)
        elif item.kind == "reasoning" or (item.commentary and self._structured):
            self._reply.reasoning(text)
        else:
            if text and not item.size and _needs_break(self._speaking, item):
                item.after_break = True
                self._reply.text(BREAK)
            self._reply.text(text)
            self._speaking = item if text else self._speaking
        item.take(text)

    def end_part(self, item: Item, text: str, *, is_first: bool) -> None:
        """Take the final text of an item's first part. Later parts come with the finished item."""
        if item.kind == "function_call":
            self._settle(item, text)
        elif item.settled:
            return
        elif not is_first:
            self._finals.pop(item.number, None)
        # Where parts have no numbers, one that ends after more text is a later one.
        elif self._finals.get(item.number, ("", item.size))[1] == item.size:
            self._complete(item, text)

    def added(self, data: Any, index: int | None) -> None:
        if (kind := _kind(data)) is None:
            return
        output, place = read_as(data, Output), self._place
        item = place.named(kind, index, output.call_id or output.id)
        if item is None or (item.finished and kind != "reasoning"):
            item = place.add(kind, index, output.id)
        self._describe(item, output)
        if kind == "function_call" and not item.size:
            self.extend(item, text_of(kind, output))

    def done(self, data: Any, index: int | None) -> None:
        if (kind := _kind(data)) is None:
            self._keep_other(data, len(self._place.items))
            return
        output = read_as(data, Output)
        item = self._place.find(kind, index, output.call_id or output.id)
        # A call may have opened with nothing but its item's id.
        if item.name and output.call_id:
            item.call_id = output.call_id
        self._note(output)
        self._finish(item, output)

    def snapshot(self, listed: list[dict[str, Any]]) -> None:
        outputs: dict[Kind, list[Output]] = {kind: [] for kind in _KINDS}
        turns: list[tuple[Kind, Output]] = []
        if self._hosted and not all(map(_kind, listed)):  # The list wins over what was streamed.
            self._hosted, self._hosted_room = [], self._room.limit
        for data in listed:
            if (kind := _kind(data)) is None:
                self._keep_other(data, len(turns))
            else:
                outputs[kind].append(output := read_as(data, Output))
                turns.append((kind, output))
                self._note(output)
        check_count(len(turns))
        place = self._place
        messages = place.of("message")
        whole = "".join(joined(output.content) for output in outputs["message"])
        if whole and len(messages) != len(outputs["message"]) and spell(messages, whole):
            # The list has the text that was streamed, in more or fewer messages.
            del outputs["message"]
            for item in messages:
                item.differs = False
        found = {kind: iter(matched(kind, place.of(kind), each)) for kind, each in outputs.items()}
        order = []
        for kind, output in turns:
            if kind in found:
                item = next(found[kind]) or place.add(kind, None, output.id)
                self._finish(item, output)
                order.append(item)
        self._listed = order
        numbers = {item.number for item in order}
        listed_ids = {item.call_id for item in order if item.call_id}
        for item in place.of("function_call"):
            if item.number not in numbers and item.call_id in listed_ids:
                self._reply.restate_call(self._call(item), is_copy=True)
        if all(item.number in numbers for item in messages if item.size or item.differs):
            self._order = order

    def close(self) -> None:
        for item in self._place.of("function_call"):
            # A call with no name is refused when the calls are put together, and not lost.
            self._call(item)
        messages = self._place.of("message")
        shown = [item for item in self._order or messages if self._is_shown(item)]
        numbers = [item.number for item in shown]
        if any(item.differs for item in shown) or numbers != sorted(numbers):
            sizes = self._restate(shown)
        else:
            said = [item for item in shown if item.size]
            sizes = {item.number: item.size // 2 for item in said}
            for before, item in itertools.pairwise(said):
                sizes[before.number] += len(BREAK) * item.after_break
        self._lay_out(shown, sizes)

    def _restate(self, shown: list[Item]) -> dict[int, int]:
        """Returns each message's size in UTF-16 code units, by its number."""
        texts = {item.number: self._final_text(item) for item in shown}
        for before, item in itertools.pairwise(item for item in shown if texts[item.number]):
            texts[before.number] += BREAK * _needs_break(before, item)
        self._reply.restate_text("".join(texts.values()))
        return {number: len(units_of(text)) // 2 for number, text in texts.items()}

    def _lay_out(self, shown: list[Item], sizes: dict[int, int]) -> None:
        """The API wants each reasoning item back just before the item that followed it."""
        place, reply = self._place, self._reply
        order = self._listed or place.items
        if len(order) != len(place.items):
            traces = [item for item in place.items if item.number in self._traced]
            order = [*traces, *shown, *place.of("function_call")]
        hosted = self._hosted_to_replay(order) if self._hosted else {}
        for position, item in enumerate(order):
            if position in hosted:
                self._place_hosted(hosted[position])
            if item.kind == "function_call":
                reply.place("tool_call", self._call(item))
            elif item.number in self._traced:
                reply.place("reasoning", item.number)
            else:
                reply.place(item.phase or "text", sizes.get(item.number, 0))
        if len(order) in hosted:
            self._place_hosted(hosted[len(order)])

    def _hosted_to_replay(self, order: list[Item]) -> dict[int, dict[int, dict[str, Any]]]:
        """The items by their position and their trace's key.

        The API refuses one that comes back without the reasoning item that led to it.
        """
        hosted: dict[int, dict[int, dict[str, Any]]] = {}
        for number, (before, data) in enumerate(self._hosted, 1):
            position = min(before, len(order))
            last = order[position - 1] if position else None
            if last is None or last.kind != "reasoning" or last.number in self._replayable:
                hosted.setdefault(position, {})[-number] = data
        return hosted

    def _place_hosted(self, items: dict[int, dict[str, Any]]) -> None:
        for key, data in items.items():
            self._reply.hosted(key, data)
            self._reply.place("reasoning", key)

    def _is_shown(self, item: Item) -> bool:
        return item.kind == "message" and not (item.commentary and self._structured)

    def _final_text(self, item: Item) -> str:
        text, size = self._finals.get(item.number, ("", 0))
        if size != item.size or (item.differs and not text):
            raise protocol_error("text that its final answer contradicts but does not replace")
        return text

    def _call(self, item: Item) -> int:
        if item.number not in self._calls:
            self._calls[item.number] = self._reply.begin_call(item.index)
        return self._calls[item.number]

    def _complete(self, item: Item, whole: str) -> None:
        rest = item.rest(whole)
        # The missing end of a message cannot be streamed once the next message has begun.
        if rest and self._is_shown(item) and item is not self._speaking:
            later = self._place.items[item.number + 1 :]
            rest = None if any(other.size and self._is_shown(other) for other in later) else rest
        if rest:
            # A later final value may add to an earlier one.
            item.settled = False
            self.extend(item, rest)
        if item.kind == "function_call":
            item.arguments = [whole]
            self._reply.restate_call(self._call(item), arguments=whole)
        elif item.kind == "message":
            earlier = self._finals.get(item.number, ("", 0))[0]
            self._room.charge(reply=len(whole) - len(earlier))
            self._finals[item.number] = whole, item.size
            item.differs = rest is None

    def _settle(self, item: Item, whole: str) -> None:
        """An empty final value is a placeholder, and replaces nothing."""
        is_empty = is_placeholder(whole) if item.kind == "function_call" else not whole
        if whole and not (is_empty and item.arguments):
            self._complete(item, whole)
        item.settled = item.settled or not is_empty

    def _describe(self, item: Item, output: Output) -> None:
        item.commentary = item.commentary or output.phase == "commentary"
        item.final_answer = item.final_answer or output.phase == "final_answer"
        if item.kind == "function_call" and output.name:
            item.name = output.name
            item.call_id = item.call_id or output.call_id or output.id
            self._reply.restate_call(self._call(item), id=item.call_id, name=item.name)

    def _note(self, output: Output) -> None:
        self.cut_short = self.cut_short or output.status == "incomplete"
        for part in output.content or ():
            self._place.refused |= bool(part.refusal)
            if part.annotations:
                self._reply.detail("citations", part.annotations)

    def _finish(self, item: Item, output: Output) -> None:
        self._describe(item, output)
        item.finished = True
        text = text_of(item.kind, output)
        if item.kind != "reasoning":
            self._settle(item, text)
            if item.commentary and self._structured:
                self._trace(item, text, signature=COMMENTARY)
            return
        self._complete(item, text)
        signature = VERBATIM if joined(output.content) else None
        if signature or output.encrypted_content:
            self._replayable.add(item.number)
        self._trace(
            item, text, id=output.id, signature=signature, encrypted=output.encrypted_content
        )

    def _trace(self, item: Item, text: str, **labels: str | None) -> None:
        if item.number not in self._traced and (text or labels.get("encrypted")):
            self._traced.add(item.number)
            self._reply.trace(item.number, text, **labels)

    def _keep_other(self, data: dict[str, Any], position: int) -> None:
        id = data.get("id")
        is_image = data.get("type") == "image_generation_call" and bool(data.get("result"))
        self._reply.detail("media" if is_image else "blocks", data, id or None)
        if _is_hosted(str(data.get("type"))):
            self._hosted_room -= len(json.dumps(data)) + _ENTRY_BYTES
            if self._hosted_room >= 0:
                self._hosted.append((position, data))


def _needs_break(before: Item | None, item: Item) -> bool:
    return before is not None and (before.commentary or item.commentary)


def _kind(data: Any) -> Kind | None:
    """`None` for a hosted tool, which is the provider's to run, and for whatever is new."""
    kind: Kind = read_as(data, dict).get("type", "")
    return kind if kind in _KINDS else None
