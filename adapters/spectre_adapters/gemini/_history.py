"""A conversation as `contents`."""

import attrs

from spectre import File, Image, Message, Part, Reasoning, Role, Text, ToolCall, ToolResult
from spectre.adapter import HOSTED, Request
from spectre_adapters._lowering import UNSIGNED_CALL, Json, base64_of, given, placed
from spectre_adapters.http import Turn, Turns, hosted_block

_SIGNATURE = "thoughtSignature"
_HOSTED_PARTS = frozenset({"toolCall", "toolResponse", "executableCode", "codeExecutionResult"})
CONTINUATION = "continuation"
"""The `id` of a trace that holds the token with which a paused answer goes on."""


def continued(request: Request) -> tuple[Request, str | None]:
    """The request without its paused answer, and that answer's latest token, if it has one.

    The token stands for all of the answer so far, which is therefore not sent.
    """
    end, token = len(request.messages), None
    while end and (found := _token_in(request.messages[end - 1])):
        end, token = end - 1, token or found
    return (attrs.evolve(request, messages=request.messages[:end]) if token else request), token


def _token_in(message: Message) -> str | None:
    if message.role is not Role.ASSISTANT:
        return None
    traces = (part for part in message.content if isinstance(part, Reasoning))
    return next((trace.encrypted for trace in traces if trace.id == CONTINUATION), None)


class History(Turns):
    def __init__(self, request: Request) -> None:
        self._names: dict[str, str] = {}
        self._has_hosted_tools = bool(request.web_search or request.hosted_tools)
        self.has_hosted_calls = False
        super().__init__(request)

    def contents(self) -> list[Json]:
        contents: list[Json] = []
        order: dict[str, int] = {}
        for turn in self.turns:
            if turn.role is Role.ASSISTANT:
                contents.append({"role": "model", "parts": _signed(turn.blocks)})
                calls = [part["functionCall"] for part in turn.blocks if "functionCall" in part]
                order = {call["id"]: position for position, call in enumerate(calls)}
            else:
                contents += _user_contents(turn, order)
        return contents

    def block(self, part: Part, place: str) -> Json | None:
        if isinstance(part, File) and part.name:
            self.drop(f"{place}.name", "Gemini takes no name with a file")
        match part:
            case Text():
                return {"text": part.text}
            case Image() | File() if part.url:
                return {"fileData": given({"fileUri": part.url, "mimeType": part.media_type})}
            case Image() | File():
                return {"inlineData": {"mimeType": part.media_type, "data": base64_of(part)}}
            case Reasoning() if part.id == CONTINUATION:
                pass  # This token is stale: the answer was continued.
            case Reasoning() if part.id == HOSTED:
                return self._hosted(hosted_block(part), place)
            case Reasoning() if part.text or part.signature:
                thought = True if part.text else None
                return given({"text": part.text, "thought": thought, _SIGNATURE: part.signature})
            case Reasoning():
                self.drop(place, "Gemini takes reasoning back only as text or a signature")
            case ToolCall():
                self._names[part.id] = part.name
                call = {"id": part.id, "name": part.name, "args": part.arguments}
                return given({"functionCall": call, _SIGNATURE: part.signature})
            case ToolResult() if part.call_id in self._names:
                return self._response(part, place)
            case ToolResult():
                self.reject(place, "Gemini needs the call that a result answers in an earlier turn")
            case _:
                self.reject(place, f"Gemini cannot carry a {type(part).__name__}")
        return None

    def _hosted(self, part: Json, place: str) -> Json | None:
        if part.keys().isdisjoint(_HOSTED_PARTS) or part.keys() - _HOSTED_PARTS - {_SIGNATURE}:
            self.reject(place, "the trace does not hold a hosted tool's part")
        elif not self._has_hosted_tools:
            self.drop(place, "a hosted tool's part goes back only in a request with hosted tools")
        else:
            self.has_hosted_calls |= "toolCall" in part
            return part
        return None

    def _response(self, result: ToolResult, place: str) -> Json:
        text, media = "", []
        for where, part in placed(result.content, place):
            if isinstance(part, Text):
                text += part.text
            elif isinstance(part, Image | File):
                media.append(self.block(part, where))
            else:
                self.reject(where, "a tool result can hold only text, images and files")
        response = {
            "id": result.call_id,
            "name": self._names[result.call_id],
            "response": {"error" if result.is_error else "output": text},
        }
        return {"functionResponse": response, "media": media}


def _user_contents(turn: Turn, order: dict[str, int]) -> list[Json]:
    """Responses stand alone and in the order of their calls, which older models match them by.

    Their media follow as the user's, since only some models take some media inside a response.
    """
    results = [block for block in turn.blocks if "functionResponse" in block]
    results.sort(key=lambda block: order.get(block["functionResponse"]["id"], len(order)))
    responses, others = [], []
    for result in results:
        response = result["functionResponse"]
        responses.append({"functionResponse": response})
        if result["media"]:
            others += [{"text": f"Returned by tool call {response['id']}:"}, *result["media"]]
    others += [block for block in turn.blocks if "functionResponse" not in block]
    return [{"role": "user", "parts": parts} for parts in (responses, others) if parts]


def _signed(blocks: list[Json]) -> list[Json]:
    """A model's turn, with each signature on the part that it came with."""
    parts: list[Json] = []
    for block in blocks:
        # The answer's signature is kept as a trace without text, just before the answer.
        if parts and parts[-1].get("text") == "" and block.keys() == {"text"}:
            parts[-1] = parts[-1] | block
        else:
            parts.append(dict(block))
    if first_call := next((part for part in parts if "functionCall" in part), None):
        first_call.setdefault(_SIGNATURE, UNSIGNED_CALL)
    return parts
