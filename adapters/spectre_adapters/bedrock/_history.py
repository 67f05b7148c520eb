"""A conversation as Converse's messages."""

from typing import Any, TypeAlias

import msgspec

from spectre import File, Image, Part, Reasoning, Role, SpectreError, Text, ToolCall, ToolResult
from spectre.adapter import HOSTED, Request
from spectre_adapters.anthropic import ClaudeRules
from spectre_adapters.bedrock._families import Family
from spectre_adapters.bedrock._media import DocumentNames, form_of, source_of
from spectre_adapters.http import Turn, Turns, call_id, hosted_block

Json: TypeAlias = dict[str, Any]

IN_TEXT = "in_text"
"""The `id` of a trace that Nova wrote into its text, between `<thinking>` tags."""

_CALL_ID = "[A-Za-z0-9_-]{1,64}"
_NEEDS_TOOLS = "Bedrock takes calls and results only along with tools, so this was sent as text"


class History(Turns):
    """Without `has_tools`, earlier calls and their results are sent as plain text."""

    def __init__(self, request: Request, family: Family, *, has_tools: bool) -> None:
        self._family = family
        self._has_tools = has_tools
        self._has_hosted_tools = bool(request.web_search or request.hosted_tools)
        self._names = DocumentNames()
        super().__init__(request)

    def messages(self, claude: ClaudeRules | None, head: Json) -> list[Json]:
        """`head` is what comes before the messages, to which Claude may bind its thinking."""
        binding = claude and claude.binding(head)
        messages: list[Json] = []
        opens_with_answer = self.turns and self.turns[0].role is Role.ASSISTANT
        if opens_with_answer and not self._family.leading_assistant:
            messages.append({"role": "user", "content": [{"text": "(The conversation begins.)"}]})
        for turn in self.turns:
            if turn.role is Role.ASSISTANT:
                blocks = self._answer(turn.blocks, claude, binding)
                if claude and turn is self.turns[-1]:
                    self.trim_ending(blocks)
                turn = Turn(turn.role, blocks)
            for message in self._split(turn):
                messages.append(message)
                if binding:
                    binding.add(message)
        return messages

    def _answer(self, blocks: list[Json], claude: ClaudeRules | None, binding: Any) -> list[Json]:
        preceding, kept = ClaudeRules.preceding(binding), []
        if self._has_hosted_tools:
            blocks = self._without_lone_hosted(blocks)
        for block in blocks:
            if "text" in block:
                preceding.text(block["text"])
            elif "thoughts" in block:
                # If no sanitizer removed the thoughts, they are still in the text.
                if any(block["thoughts"] in other.get("text", "") for other in blocks):
                    continue
                block = {"text": block["thoughts"]}
            elif "trace" not in block:
                preceding.block("toolUse")
            elif claude and not preceding.takes_back(block["trace"].id):
                self.drop(block["place"], "what came before it has changed since")
                continue
            kept.append(block)
        while kept and "trace" in kept[-1]:
            self.drop(kept.pop()["place"], "Bedrock refuses a turn that ends in reasoning")
        return kept

    def _without_lone_hosted(self, blocks: list[Json]) -> list[Json]:
        ids = [block["hosted_id"] for block in blocks if "hosted_id" in block]
        kept = []
        for block in blocks:
            if "hosted_id" not in block or ids.count(block["hosted_id"]) > 1:
                kept.append(block)
            else:
                self.drop(block["place"], "a hosted tool's call and its result go only together")
        return kept

    def _split(self, turn: Turn) -> list[Json]:
        """Results come first, and in a turn of their own if the model takes nothing beside them."""
        results = [{"toolResult": one["toolResult"]} for one in turn.blocks if "toolResult" in one]
        others: list[Json] = []
        for block in turn.blocks:
            if "trace" in block:
                others.append(_reasoning(block["trace"]))
            else:
                others += block.get("told", [block])
        kinds = {kind for block in others for kind in block}
        if "document" in kinds and "text" not in kinds:
            others.append({"text": "See the attached document."})  # Bedrock demands some text.
        if results and others and (self._family.results_alone or kinds & {"document", "video"}):
            # Bedrock would merge two turns of the user's.
            turns = [("user", results), ("assistant", [{"text": "OK"}]), ("user", others)]
        else:
            turns = [(turn.role.value, results + others)]
        return [{"role": role, "content": content} for role, content in turns if content]

    def block(self, part: Part, place: str) -> Json | None:
        """A part as a Converse block, or as a placeholder that `messages` replaces.

        The placeholders are `trace`, `thoughts`, and `told`, which holds what must be sent outside
        a tool's result, or else a hosted tool's block.
        """
        match part:
            case Text() if part.text.isspace():
                self.drop(place, "Bedrock refuses text that is only white space")
            case Text():
                return {"text": part.text}
            case Image() | File():
                return self._media(part, place)
            case Reasoning() if part.id == IN_TEXT and self._family.is_nova:
                return {"thoughts": f"<thinking>{part.text}</thinking>"}
            case Reasoning() if part.id == HOSTED:
                return self._hosted(hosted_block(part), place)
            case Reasoning() if part.signature or part.encrypted:
                return {"trace": part, "place": place}
            case Reasoning():
                self.drop(place, "Bedrock takes back only reasoning that was signed")
            case ToolCall():
                return self._call(part, place)
            case ToolResult():
                return self._result(part, place)
            case _:
                self.reject(place, f"Bedrock cannot carry a {type(part).__name__}")
        return None

    def _hosted(self, block: Json, place: str) -> Json | None:
        match block:
            case {"toolUse": {"toolUseId": id}} | {"toolResult": {"toolUseId": id}}:
                if self._has_hosted_tools:
                    return {"told": [block], "hosted_id": id, "place": place}
                self.drop(place, "a hosted tool's block goes back only along with hosted tools")
            case _:
                self.drop(place, "Bedrock takes no block of another API's hosted tools")
        return None

    def _call(self, call: ToolCall, place: str) -> Json:
        if call.signature:
            self.drop(f"{place}.signature", "Bedrock takes no signature with a call")
        if not self._has_tools:
            self.drop(f"{place}.form", _NEEDS_TOOLS)
            return {"text": f"Tool call {call.id}: {call.name}({json_text(call.arguments)})"}
        id = call_id(call.id, _CALL_ID)
        return {"toolUse": {"toolUseId": id, "name": call.name, "input": call.arguments}}

    def _result(self, result: ToolResult, place: str) -> Json:
        content = self.blocks(result.content, place)
        if any(
            block.keys().isdisjoint({"text", "image", "document", "video"}) for block in content
        ):
            self.reject(place, "a tool result can hold only text, images, documents and videos")
        if not self._has_tools:
            self.drop(f"{place}.form", _NEEDS_TOOLS)
            verb = "failed" if result.is_error else "returned"
            return {"told": [{"text": f"Tool call {result.call_id} {verb}:"}, *content]}
        # Media that the model refuses inside a result follow it, as the user's.
        allowed = ("text", *self._family.result_media)
        if told := [block for block in content if block.keys().isdisjoint(allowed)]:
            content = [block for block in content if not block.keys().isdisjoint(allowed)]
            content.append({"text": "The files that the tool returned follow."})
            told.insert(0, {"text": f"Returned by tool call {call_id(result.call_id, _CALL_ID)}:"})
        block = {"toolUseId": call_id(result.call_id, _CALL_ID), "content": content}
        if result.is_error and self._family.result_status:
            # Claude refuses an error result with no content.
            block |= {"status": "error", "content": content or [{"text": "Error"}]}
        elif result.is_error:
            block["content"] = [{"text": "Error"}, *content]
        return {"toolResult": block, "told": told}

    def _media(self, media: Image | File, place: str) -> Json | None:
        if (source := source_of(media)) is None:
            self.reject(place, "Bedrock fetches only s3:// URLs, so pass the bytes as data=")
            return None
        if (form := form_of(media)) is None:
            self.reject(place, "Bedrock needs a media_type that it knows, such as image/png")
            return None
        kind, format = form
        block = {"format": format, "source": source}
        wanted = media.name if isinstance(media, File) else None
        if kind == "document":
            block["name"] = self._names.take(wanted)
        elif wanted:
            self.drop(f"{place}.name", "Bedrock takes a name only with a document")
        return {kind: block}


def _reasoning(trace: Reasoning) -> Json:
    if trace.encrypted:
        return {"reasoningContent": {"redactedContent": trace.encrypted}}
    signed = {"text": trace.text, "signature": trace.signature}
    return {"reasoningContent": {"reasoningText": signed}}


def json_text(value: Json) -> str:
    try:
        return msgspec.json.encode(value).decode()
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError):
        raise SpectreError(
            "invalid_request", "tool arguments and schemas must be plain JSON data: convert them"
        ) from None
