"""What SGLang's chat endpoint and its tokenizer need beyond a Chat Completions body."""

from collections.abc import Iterator, Sequence
from typing import Any

from spectre import Decision, Disposition, File, Message, Part, ToolResult
from spectre.adapter import Descriptor, Request
from spectre_adapters.sglang._settings import Settings

_MEDIA = ("audio/", "video/")


def extend(chat: Descriptor, request: Request, settings: Settings) -> Descriptor:
    body = chat.body | {"return_cached_tokens_details": True}
    if request.prefill:
        # Without this, the server would give the last turn to the user.
        body["continue_final_message"] = True
    if settings.cache_namespace is not None:
        body["cache_salt"] = settings.cache_namespace
    reason = "SGLang takes no documents: pass text, an Image, audio or video"
    documents = dict.fromkeys(_documents(request.messages, "messages"))
    decisions = (
        *(Decision(place, Disposition.REJECTED, reason) for place in documents),
        *(decision for decision in chat.decisions if decision.field not in documents),
    )
    return Descriptor(body=body, path="/v1/chat/completions", decisions=decisions)


def tokenize_body(descriptor: Descriptor) -> dict[str, Any] | None:
    """`None` for a prompt with media, whose true size the tokenizer does not know."""
    body = descriptor.body
    if any(isinstance(message.get("content"), list) for message in body["messages"]):
        return None
    # The server renders this as it would the call, so whatever a template may read stays in.
    return {name: body[name] for name in body if name not in ("stream", "stream_options")}


def _documents(items: Sequence[Message | Part], place: str) -> Iterator[str]:
    for position, item in enumerate(items):
        if isinstance(item, Message | ToolResult):
            yield from _documents(item.content, f"{place}[{position}].content")
        elif isinstance(item, File) and not (item.media_type or "").startswith(_MEDIA):
            yield f"{place}[{position}]"
