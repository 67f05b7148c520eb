"""A conversation as the AI SDK's `UIMessage`s, for a page that was just loaded. No I/O.

An answer is made by adding up the chunks that its stream would have had, as the SDK does.
"""

from collections.abc import Iterable, Iterator, Sequence

from spectre._values.conversation import Turn
from spectre._values.messages import Text
from spectre._values.status import has_outcome
from spectre._web import history
from spectre._web.disclosure import Disclosure
from spectre._web.formats import Json, attachment, said_by_user
from spectre._web.ui_message import UIMessage
from spectre._web.ui_request import answer_id, question_id


def messages(turns: Sequence[Turn], disclosure: Disclosure) -> Iterator[Json]:
    """Each finished turn's question and answer, and then the question of the live turn.

    Messages that are queued behind it are left out, because the SDK streams an answer to the end
    of its list, and sends only the decisions that it finds there. So is an edit that failed, which
    has the id of the message that was put back after it.
    """
    newest = {question_id(turn.run_id): turn for turn in turns}
    for turn in turns:
        if newest[question_id(turn.run_id)] is not turn:
            continue
        yield _question(turn)
        if not has_outcome(turn.status):
            return
        yield _answer(_chunks(turn, disclosure))


def _question(turn: Turn) -> Json:
    parts = [
        {"type": "text", "text": part.text}
        if isinstance(part, Text)
        else {"type": "data-attachment", "data": attachment(part)}
        for part in said_by_user(turn.prompt) or [Text("")]  # The SDK wants a part.
    ]
    return {"id": question_id(turn.run_id), "role": "user", "parts": parts}


def _chunks(turn: Turn, disclosure: Disclosure) -> Iterator[Json]:
    stream = UIMessage(
        disclosure, turn.run_id, message_id=answer_id(turn.run_id), after_step=0, reset_step=True
    )
    yield from stream.first_chunks()
    for event in history.replay(turn, reasoning=disclosure.reasoning):
        yield from stream.chunks(event)


def _answer(chunks: Iterable[Json]) -> Json:
    parts: list[Json] = []
    message: Json = {"role": "assistant", "metadata": {}, "parts": parts}
    written: dict[tuple[str, str], Json] = {}
    calls: dict[str, Json] = {}
    for chunk in chunks:
        message["metadata"] |= chunk.get("messageMetadata", {})
        match chunk["type"].split("-"):
            case ["start"]:
                message["id"] = chunk["messageId"]
            case ["start", "step"]:
                parts.append({"type": "step-start"})
            case ["reset", "step"]:
                while parts[-1]["type"] != "step-start":
                    parts.pop()
            case ["text" | "reasoning" as kind, "start"]:
                named = {"id": chunk["id"]} if kind == "reasoning" else {}
                parts.append({"type": kind, **named, "text": "", "state": "done"})
                written[kind, chunk["id"]] = parts[-1]
            case ["text" | "reasoning" as kind, "delta"]:
                written[kind, chunk["id"]]["text"] += chunk["delta"]
            case ["source", _]:
                parts.append(chunk)
            case ["tool", *_]:
                if (call_id := chunk["toolCallId"]) not in calls:
                    calls[call_id] = {"type": f"tool-{chunk['toolName']}"}
                    parts.append(calls[call_id])
                _update(calls[call_id], chunk)
    return message


def _update(call: Json, chunk: Json) -> None:
    if chunk["type"] == "tool-approval-request":
        # A finished turn has this chunk only before a denial. The SDK's validator wants that said.
        call["approval"] = {"id": chunk["approvalId"], "approved": False}
    else:
        call["state"] = chunk["type"].removeprefix("tool-")
        call |= {name: value for name, value in chunk.items() if name not in ("type", "toolName")}
