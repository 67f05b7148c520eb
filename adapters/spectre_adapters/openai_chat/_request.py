"""A request as a Chat Completions body."""

from spectre import (
    Decision,
    Disposition,
    File,
    Image,
    Message,
    Model,
    Part,
    Reasoning,
    Role,
    Text,
    Tool,
    ToolCall,
    ToolResult,
)
from spectre.adapter import Descriptor, Request
from spectre_adapters._openai.caching import caching
from spectre_adapters.http._lowering import (
    Json,
    base64_of,
    data_url,
    file_name,
    given,
    json_text,
    marked,
    placed,
    schema_rule,
)
from spectre_adapters.openai_chat._details import replay
from spectre_adapters.openai_chat._settings import Settings
from spectre_adapters.openai_chat._upstream import routing

_AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}


def compile_request(request: Request, settings: Settings, model: Model | None) -> Descriptor:
    history, cache = _History(settings), caching(request, settings, model)
    if system := _system(request, settings, cache.mark):
        history.messages.append({"role": "system", "content": system})
    for position, message in enumerate(request.messages):
        history.add(message, f"messages[{position}]")
    history.show_attachments()
    decisions = [*history.decisions, *cache.decisions]
    if request.top_k is not None and not settings.top_k:
        reason = 'top_k is an extension: omit it, or set wire={"top_k": True} if this server has it'
        decisions.append(Decision("top_k", Disposition.REJECTED, reason))
    body = {
        "model": request.model,
        "messages": history.messages,
        "stream": True,
        "stream_options": {"include_usage": True} if settings.stream_usage else None,
        settings.max_tokens_field: request.max_output_tokens,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "top_k": request.top_k if settings.top_k else None,
        settings.seed_field: request.seed,
        "stop": list(request.stop) or None,
        "tools": [_tool(tool) for tool in request.tools] or None,
        "tool_choice": _tool_choice(request.tool_choice),
        "response_format": _response_format(request.output_schema, settings),
        "reasoning_effort": request.reasoning_effort,
        "store": None if settings.store == "omit" else settings.store,
        "provider": routing(settings),
        **cache.fields,
    }
    return Descriptor(body=given(body), path="/chat/completions", decisions=tuple(decisions))


def _system(request: Request, settings: Settings, mark: Json) -> str | list[Json]:
    texts = [request.system] if request.system else []
    if request.output_schema is not None and settings.structured_output == "json_object":
        texts.append(schema_rule(request.output_schema))
    return marked(texts, mark) if mark else "\n\n".join(texts)


def _tool(tool: Tool) -> Json:
    function: Json = {"name": tool.name, "parameters": tool.parameters}
    if tool.description:
        function["description"] = tool.description
    return {"type": "function", "function": function}


def _tool_choice(choice: str | None) -> str | Json | None:
    if choice in (None, "auto", "none", "required"):
        return choice
    return {"type": "function", "function": {"name": choice}}


def _response_format(schema: Json | None, settings: Settings) -> Json | None:
    if schema is None:
        return None
    if settings.structured_output == "json_object":
        return {"type": "json_object"}
    strict = {"strict": True} if settings.structured_output == "strict" else {}
    return {"type": "json_schema", "json_schema": {"name": "output", "schema": schema, **strict}}


class _History:
    """Messages in the wire's form, and what could not be put in it."""

    def __init__(self, settings: Settings) -> None:
        self.messages: list[Json] = []
        self.decisions: list[Decision] = []
        self._settings = settings
        self._attachments: list[Json] = []

    def add(self, message: Message, place: str) -> None:
        parts = placed(message.content, place)
        if message.role is Role.TOOL:
            for where, part in parts:
                assert isinstance(part, ToolResult)
                self._add_result(part, where)
            return
        self.show_attachments()
        if message.role is Role.ASSISTANT:
            self._add_assistant(message.text, parts)
        elif all(isinstance(part, Text) for part in message.content):
            # Every server takes a string, and some take nothing else.
            self.messages.append({"role": message.role.value, "content": message.text})
        else:
            content = [block for where, part in parts if (block := self._block(part, where))]
            self.messages.append({"role": message.role.value, "content": content})

    def show_attachments(self) -> None:
        """Tool messages hold only text and must be adjacent, so their media follow as a user's."""
        if self._attachments:
            self.messages.append({"role": "user", "content": self._attachments})
            self._attachments = []

    def _add_result(self, result: ToolResult, place: str) -> None:
        text = "".join(part.text for part in result.content if isinstance(part, Text))
        media = [
            block
            for where, part in placed(result.content, place)
            if not isinstance(part, Text) and (block := self._block(part, where))
        ]
        if media:
            label = {"type": "text", "text": f"Returned by tool call {result.call_id}:"}
            self._attachments += [label, *media]
            text = text or "The result is attached below."
        # The wire has no flag for a failure, so the model is told in words.
        content = f"Error: {text}" if result.is_error else text
        self.messages.append({"role": "tool", "tool_call_id": result.call_id, "content": content})

    def _add_assistant(self, text: str, parts: list[tuple[str, Part]]) -> None:
        message: Json = {"role": "assistant", "content": text}
        field = self._settings.reasoning_field
        for where, part in parts:
            if isinstance(part, ToolCall):
                message.setdefault("tool_calls", []).append(self._call(part, where))
                message["content"] = text or None
            elif not isinstance(part, Reasoning):
                continue
            elif (block := replay(part)) is not None:
                message.setdefault("reasoning_details", []).append(block)
            elif field and part.text:
                message[field] = message.get(field, "") + part.text
            else:
                reason = "this server takes no such reasoning back (see the wire's reasoning_field)"
                self.decisions.append(Decision(where, Disposition.DROPPED, reason))
        self.messages.append(message)

    def _call(self, call: ToolCall, place: str) -> Json:
        function = {"name": call.name, "arguments": json_text(call.arguments)}
        lowered: Json = {"id": call.id, "type": "function", "function": function}
        if call.signature and self._settings.tool_signatures:
            lowered["extra_content"] = {"google": {"thought_signature": call.signature}}
        elif call.signature:
            reason = "this server takes no signatures back (see the wire's tool_signatures)"
            self.decisions.append(Decision(f"{place}.signature", Disposition.DROPPED, reason))
        return lowered

    def _block(self, part: Part, place: str) -> Json | None:
        match part:
            case Text():
                return {"type": "text", "text": part.text}
            case Image():
                return {"type": "image_url", "image_url": {"url": part.url or data_url(part)}}
            case File(data=None):
                reason = "Chat Completions cannot fetch a file from a URL: pass its bytes as data="
            case File(media_type=str(kind)) if kind in _AUDIO_FORMATS:
                audio = {"data": base64_of(part), "format": _AUDIO_FORMATS[kind]}
                return {"type": "input_audio", "input_audio": audio}
            case File(media_type=str(kind)) if kind.startswith("audio/"):
                reason = "Chat Completions takes audio as WAV or MP3 only: convert it"
            case File():
                file = {"filename": file_name(part), "file_data": data_url(part)}
                return {"type": "file", "file": file}
            case _:
                reason = f"Chat Completions cannot carry a {type(part).__name__} here: remove it"
        self.decisions.append(Decision(place, Disposition.REJECTED, reason))
        return None
