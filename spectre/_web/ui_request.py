"""Reading what `useChat` posts. No I/O.

The SDK posts all the messages that its page has. Only one of them is read: the user's new message,
or the answer in which they have decided some calls. The history is the store's.

A turn's Run has the id of the user's message. The SDK keeps that id through an edit or a
regeneration, so the Runs that replace the first are named `ID~` and a digest of their request's id.
"""

import contextlib
import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import attrs

from spectre._errors import checks
from spectre._errors.error import SpectreError
from spectre._values.messages import File, Image, Message, Part, Role, Text, from_base64
from spectre._values.text import valid
from spectre._web.disclosure import BadRequest

_LATER_VERSION = re.compile(r"(.+)~[0-9a-f]{16}", re.DOTALL)
_LONGEST_ID = 256  # This leaves room in a Run's id for the version.
_DATA_URL = re.compile(r"(?a)data:([\w.+-]{1,127}/[\w.+-]{1,127})(?:;[\w=.-]{1,64}){0,4};base64,")


def question_id(run_id: str) -> str:
    """The id of the user's message in a turn."""
    return found[1] if (found := _LATER_VERSION.fullmatch(run_id)) else run_id


def answer_id(run_id: str) -> str:
    """The SDK replaces a message of the same id, and a Run's id is often that of the question."""
    return f"answer-{run_id}"


def version(message_id: str, request_id: str) -> str:
    return f"{message_id}~{hashlib.sha256(request_id.encode()).hexdigest()[:16]}"


@attrs.frozen
class Ask:
    id: str
    message: Message


@attrs.frozen
class Edit:
    id: str
    message: Message
    request_id: str | None


@attrs.frozen
class Regenerate:
    """A request to answer a question again.

    The SDK also sends one to retry a request that failed. Its question may then never have been
    stored, so `message` has the page's copy of it.

    `named` is the message that the page asked to regenerate, or `None` for its last one.
    """

    id: str
    message: Message | None
    named: str | None
    request_id: str | None


@attrs.frozen
class Approval:
    approved: bool
    reason: str


@attrs.frozen
class ToolOutput:
    value: Any
    is_error: bool


@attrs.frozen
class Decide:
    """What the page holds for each call of a Run that waited at `step`, by the call's id."""

    run_id: str
    step: int
    decisions: Mapping[str, Approval | ToolOutput]


Wanted: TypeAlias = Ask | Edit | Regenerate | Decide


@contextlib.contextmanager
def blaming_the_page() -> Iterator[None]:
    try:
        yield
    except SpectreError as error:
        raise BadRequest(error.code, error.message) from None


@blaming_the_page()
def read(body: object) -> tuple[str, Wanted]:
    """The chat's id, and what the page wants."""
    if not isinstance(body, dict):
        raise checks.invalid("the request's body", "a JSON object", body)
    chat_id = checks.name("id", body.get("id"))
    messages, named = body.get("messages"), body.get("messageId")
    if not (isinstance(messages, list) and messages):
        raise checks.invalid("messages", "a list of one or more messages", messages)
    if not isinstance(named, str | None):
        raise checks.invalid("messageId", "a string", named)
    if (request_id := body.get("requestId")) is not None:
        checks.name("requestId", request_id)
    trigger = body.get("trigger")
    if trigger not in ("submit-message", "regenerate-message"):
        raise checks.invalid("trigger", '"submit-message" or "regenerate-message"', trigger)

    message = messages[-1]
    if trigger == "submit-message" and named is not None:
        # Decisions can be for an answer that is no longer the page's last message.
        those = (one for one in messages if isinstance(one, dict) and one.get("id") == named)
        message = next(those, message)
    match trigger, message:
        case "regenerate-message", {"role": "user", "parts": list(parts)}:
            return chat_id, Regenerate(_id_of(message), _message(parts), named, request_id)
        case "submit-message", {"role": "user", "parts": list(parts)}:
            if (said := _message(parts)) is None:
                raise empty_message()
            if named is None:
                return chat_id, Ask(_id_of(message), said)
            return chat_id, Edit(_id_of(message), said, request_id)
        case "submit-message", {"role": "assistant", "parts": list(parts)}:
            return chat_id, _decisions(message.get("metadata"), parts)
    expected = "a message of the user's with its parts, or an answer that waits for them"
    raise checks.invalid("the last message", expected, message)


def empty_message() -> BadRequest:
    return BadRequest("invalid_request", "the message is empty: send some text or a file")


def _id_of(message: Mapping[str, Any]) -> str:
    found = checks.name("the message's id", message.get("id"))
    if len(found) > _LONGEST_ID or question_id(found) != found:
        expected = f'at most {_LONGEST_ID} characters that do not end in "~" and 16 hex digits'
        raise checks.invalid("the message's id", expected, found)
    return found


def _message(parts: list[Any]) -> Message | None:
    content: list[Part] = []
    for part in parts:
        match part:
            case {"type": "text", "text": str(text)}:
                content += [Text(valid(text))] if text.strip() else []
            case {"type": "file", "url": str(url)}:
                content.append(_attachment(url, part.get("filename")))
            case {"type": str(kind)} if kind.startswith("data-"):
                pass  # These are the page's own, and the SDK does not show them to a model either.
            case _:
                raise checks.invalid("each part of the user's message", "text or a file", part)
    return Message(Role.USER, [*content]) if content else None


def _attachment(url: str, name: object) -> Image | File:
    # Any other URL would have the model's server fetch an address of the browser's choosing.
    if (found := _DATA_URL.match(url)) is None:
        raise checks.invalid("a file's url", "a data: URL with a media type, in base64", url)
    if not (data := from_base64(url[found.end() :])):
        raise SpectreError("invalid_request", "a file is empty: remove it from the message")
    if (media_type := found[1].lower()).startswith("image/"):
        return Image(data=data, media_type=media_type)
    name = checks.name("filename", name) if name else None
    return File(data=data, media_type=media_type, name=name)


def _decisions(metadata: object, parts: list[Any]) -> Decide:
    match metadata:
        case {"run_id": run_id, "waiting_step": step} if checks.is_count(step) and step:
            run_id = checks.name("run_id", run_id)
        case _:
            problem = "the last message is an answer that waits for nothing: send a new message"
            raise SpectreError("invalid_request", problem)
    decisions: dict[str, Approval | ToolOutput] = {}
    for part in parts:
        match part:
            case {"toolCallId": str(call), "state": "approval-responded"}:
                decisions[call] = _approval(part.get("approval"))
            case {"providerExecuted": True}:
                pass  # Its output came from here.
            case {"toolCallId": str(call), "state": "output-available"}:
                decisions[call] = ToolOutput(part.get("output"), is_error=False)
            case {"toolCallId": str(call), "state": "output-error"}:
                decisions[call] = ToolOutput(part.get("errorText") or "It failed.", is_error=True)
    return Decide(run_id, step, decisions)


def _approval(approval: object) -> Approval:
    match approval:
        case {"approved": bool(approved), **rest}:
            if isinstance(reason := rest.get("reason") or "", str):
                return Approval(approved, reason)
    raise checks.invalid("approval", "true or false in `approved`, and text in `reason`", approval)
