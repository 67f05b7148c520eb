"""A response's output items, passed on exactly once however the wire repeats them."""

import json
from typing import Any, get_args

from spectre_adapters.http import Reply
from spectre_adapters.openai_responses._frames import Output, Part, checked
from spectre_adapters.openai_responses._place import Item, Kind, Place
from spectre_adapters.openai_responses._traces import COMMENTARY, VERBATIM

_KINDS = get_args(Kind)


class Outputs:
    """With `structured`, commentary counts as reasoning, since the text must be JSON alone."""

    def __init__(self, place: Place, reply: Reply, *, structured: bool) -> None:
        self.cut_short = False
        self._place = place
        self._reply = reply
        self._structured = structured
        self._traced: set[int] = set()
        for item in place.items:
            if item.kind == "reasoning":
                # Keeps its turn. Traces are large, so the final snapshot brings them back.
                reply.trace(item.number)
            elif item.name:
                arguments = "".join(item.arguments)
                reply.tool_call(
                    id=item.call_id, index=item.number, name=item.name, arguments=arguments
                )

    def extend(self, item: Item, text: str) -> None:
        if item.kind == "function_call":
            # Until a call has a name, its arguments wait for the finished item.
            if not (item.name and text):
                return
            self._reply.tool_call(index=item.number, arguments=text)
            item.arguments.append(text)
        elif item.kind == "reasoning" or (item.commentary and self._structured):
            self._reply.reasoning(text)
        else:
            self._reply.text(text)
        item.take(text)

    def complete(self, item: Item, whole: str) -> None:
        self.extend(item, item.rest(whole))

    def added(self, data: Any, index: int | None) -> None:
        if (kind := _kind(data)) is not None:
            output, place = checked(data, Output), self._place
            known = place.named(kind, index, output.call_id or output.id)
            self._describe(known or place.add(kind, index, output.id), output)

    def done(self, data: Any, index: int | None) -> None:
        if (kind := _kind(data)) is not None:
            output = checked(data, Output)
            self._finish(self._place.find(kind, index, output.call_id or output.id), output)

    def snapshot(self, listed: list[dict[str, Any]]) -> None:
        """The final list. It may omit items or rename them, so its positions are no indexes."""
        place = self._place
        unmatched = {kind: place.of(kind) for kind in _KINDS}
        for data in listed:
            if (kind := _kind(data)) is None:
                continue
            output, items = checked(data, Output), unmatched[kind]
            id = output.call_id or output.id
            same = (n for n, item in enumerate(items) if id and id in (item.id, item.call_id))
            item = items.pop(next(same, 0)) if items else place.add(kind, None, output.id)
            self._finish(item, output)

    def close(self) -> None:
        for item in self._place.of("function_call"):
            if not item.name:
                # It is refused when the calls are put together, and so not lost in silence.
                self._reply.tool_call(id=f"unnamed_{item.number}", index=item.number)
        messages = self._place.of("message")
        if messages and not self._structured and all(item.commentary for item in messages):
            self._reply.trace(COMMENTARY, signature=COMMENTARY)

    def _describe(self, item: Item, output: Output) -> None:
        item.commentary = item.commentary or output.phase == "commentary"
        if item.kind == "function_call" and output.name and not item.name:
            item.call_id, item.name = output.call_id or output.id, output.name
            self._reply.tool_call(id=item.call_id, index=item.number, name=item.name)

    def _finish(self, item: Item, output: Output) -> None:
        self._describe(item, output)
        item.finished = True
        self.cut_short = self.cut_short or output.status == "incomplete"
        if item.kind == "message":
            self._place.refused |= any(part.refusal for part in output.content or ())
            self.complete(item, _text(output.content))
        elif item.kind == "reasoning":
            self._finish_reasoning(item, output)
        elif isinstance(output.arguments, dict):
            self.complete(item, json.dumps(output.arguments))
        else:
            self.complete(item, output.arguments or "")

    def _finish_reasoning(self, item: Item, output: Output) -> None:
        verbatim = _text(output.content)
        text = verbatim or _text(output.summary)
        self.complete(item, text)
        if item.number not in self._traced and (text or output.encrypted_content):
            self._traced.add(item.number)
            self._reply.trace(
                item.number,
                text,
                id=output.id,
                signature=VERBATIM if verbatim else None,
                encrypted=output.encrypted_content,
            )


def _kind(data: Any) -> Kind | None:
    """`None` for a hosted tool, which is the provider's to run, and for whatever is new."""
    kind: Kind = checked(data, dict).get("type", "")
    return kind if kind in _KINDS else None


def _text(parts: list[Part] | None) -> str:
    return "".join(part.text or part.refusal or "" for part in parts or ())
