"""Conversation turns and the parts they are made of. No `repr` here shows content."""

import base64
import contextlib
import json
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Any, TypeAlias

import attrs
import msgspec

from spectre._errors import checks
from spectre._errors.error import SpectreError

ANY_SCOPE = "*"
"""The `source` of reasoning that is plain text from a saved turn, which any model may be shown."""


class Role(StrEnum):
    """Who a message is from."""

    SYSTEM = "system"
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"


class Part:
    """One piece of a message. The set may grow, so adapters reject parts they do not know."""

    __slots__ = ()
    kind: str


def _kind(name: str) -> str:
    return attrs.field(default=name, init=False, repr=False)


_Piece: TypeAlias = str | Part | dict[str, Any]


def _parts(content: _Piece | Iterable[_Piece]) -> tuple[Part, ...]:
    if type(content) is str:
        return (Text(content),)
    items: Iterable[Any] = content if isinstance(content, list | tuple) else [content]
    return tuple(map(_part, items))


def _part(item: object) -> Part:
    if isinstance(item, str):
        return Text(item)
    if isinstance(item, Part):
        return item
    # A dict with a `type` is more likely a vendor's content part, put here by mistake.
    if isinstance(item, dict) and "type" not in item:
        return Data(item)
    expected = 'a string, a part, a dict with no "type" (wrap other JSON in Data) or a list of them'
    raise checks.invalid("content", expected, item)


@attrs.frozen
class Text(Part):
    """Plain text. As content, a string stands for one.

    `phase` is OpenAI's word for what an assistant's text is: "commentary" or "final_answer".
    """

    text: str = attrs.field(validator=checks.text, repr=False)
    phase: str | None = attrs.field(default=None, kw_only=True, validator=checks.word, repr=False)
    kind: str = _kind("text")


@attrs.frozen
class Data(Part):
    """A JSON value, which the model reads as text. As content, a plain dict stands for one."""

    value: Any = attrs.field(repr=False)
    kind: str = _kind("data")

    def __attrs_post_init__(self) -> None:
        try:
            _ = self.text
        except (TypeError, ValueError, RecursionError):
            raise checks.invalid("Data", "plain JSON data", self.value) from None

    @property
    def text(self) -> str:
        """The value as compact JSON."""
        return json.dumps(self.value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def from_base64(encoded: str) -> bytes:
    """msgspec is four times as quick, but takes neither line breaks nor the URL-safe alphabet."""
    with contextlib.suppress(msgspec.ValidationError, UnicodeError):
        return msgspec.convert(encoded, bytes)
    try:
        return base64.b64decode("".join(encoded.split()), altchars="-_", validate=True)
    except ValueError:
        raise SpectreError("invalid_request", "an attachment is not valid base64") from None


@attrs.frozen(kw_only=True)
class _Media(Part):
    data: bytes | None = attrs.field(default=None, validator=checks.a(bytes), repr=False)
    url: str | None = attrs.field(default=None, validator=checks.word, repr=False)
    media_type: str | None = attrs.field(default=None, validator=checks.word)
    _data_url: str | None = attrs.field(default=None, init=False, eq=False, repr=False)

    def _came_as(self, url: str) -> None:
        """Remember the `data:` URL that this was read from, unless it is spelt in an odd way."""
        head, size = f"data:{self.media_type};base64,", -(-len(self.data or b"") // 3) * 4
        is_standard = url.find("-", len(head)) < 0 and url.find("_", len(head)) < 0
        if is_standard and len(url) == len(head) + size:
            object.__setattr__(self, "_data_url", url)

    @property
    def data_url(self) -> str:
        """`data` as a `data:` URL, in Base64."""
        if self._data_url is not None:
            return self._data_url
        return f"data:{self.media_type};base64,{msgspec.to_builtins(self.data or b'')}"

    def __attrs_post_init__(self) -> None:
        if (self.data is None) == (self.url is None) or not (self.url or self.media_type):
            raise SpectreError(
                "invalid_request",
                f"{type(self).__name__} needs either url=, or data= with its media_type=",
            )


@attrs.frozen(kw_only=True)
class Image(_Media):
    """A picture: a URL for the provider to fetch, or bytes with their media type.

    `detail` is OpenAI's word for how closely the model looks, such as "low".
    """

    detail: str | None = attrs.field(default=None, validator=checks.word)
    kind: str = _kind("image")


class LiveSource:
    """The base of every face's `Pipe`, which this layer may not import."""

    __slots__ = ()

    def _pipe(self) -> "LiveSource":
        """The core's own pipe. Call this in the Runtime's thread."""
        raise NotImplementedError


_live = checks.rule("a pipe from runtime.pipe()", lambda value: isinstance(value, LiveSource))


@attrs.frozen(kw_only=True)
class File(_Media):
    """A document, recording or video: a URL for the provider to fetch, bytes, or a live stream.

    Bytes and a stream need their media type, and so does the URL of a recording or a video.

    `stream` is a `Pipe`. A call reads it to its end before the Run begins, and stores and sends
    what came through it in this part's place. So such a File serves one call.
    """

    name: str | None = attrs.field(default=None, validator=checks.word)
    stream: LiveSource | None = attrs.field(default=None, validator=_live, repr=False)
    kind: str = _kind("file")

    def __attrs_post_init__(self) -> None:
        if self.stream is None:
            super().__attrs_post_init__()
        elif (self.data, self.url) != (None, None) or not self.media_type:
            problem = "a File with stream= needs its media_type=, and takes neither data= nor url="
            raise SpectreError("invalid_request", problem)


@attrs.frozen
class ToolCall(Part):
    """A call that the model wants made.

    `signature` is proof that some providers want back. It goes only to its `source`.

    `broken` is set on a call that the model wrote badly, and holds what is known of its text. Such
    a call has no `arguments` and is never run. You meet one only in a history, beside its error.
    """

    id: str = attrs.field(validator=checks.word)
    name: str = attrs.field(validator=checks.word)
    arguments: dict[str, Any] = attrs.field(factory=dict, validator=checks.a(dict), repr=False)
    signature: str | None = attrs.field(default=None, kw_only=True, repr=False)
    source: str | None = attrs.field(default=None, kw_only=True, repr=False)
    broken: str | None = attrs.field(default=None, kw_only=True, validator=checks.text, repr=False)
    kind: str = _kind("tool_call")


@attrs.frozen
class ToolResult(Part):
    """What a call gave. Send it in a message whose role is `tool`."""

    call_id: str = attrs.field(validator=checks.word)
    content: tuple[Part, ...] = attrs.field(converter=_parts, repr=False)
    is_error: bool = attrs.field(default=False, kw_only=True, validator=checks.flag)
    kind: str = _kind("tool_result")


@attrs.frozen(kw_only=True)
class Reasoning(Part):
    """A reasoning trace, with what its provider needs to accept it in a later turn.

    `source` is the reasoning scope that produced it; it is replayed within that scope only.
    """

    text: str = attrs.field(default="", validator=checks.text, repr=False)
    id: str | None = None
    signature: str | None = attrs.field(default=None, repr=False)
    encrypted: str | None = attrs.field(default=None, repr=False)
    source: str | None = None
    kind: str = _kind("reasoning")


PARTS: Mapping[str, type[Part]] = {
    attrs.fields(part).kind.default: part
    for part in (Text, Data, Image, File, ToolCall, ToolResult, Reasoning)
}

_ALLOWED: Mapping[Role, tuple[type[Part], ...]] = {
    Role.SYSTEM: (Text, Data),
    Role.USER: (Text, Data, Image, File),
    Role.ASSISTANT: (Text, Data, Reasoning, ToolCall),
    Role.TOOL: (ToolResult,),
}


_ROLES: Mapping[str, Role] = {role: role for role in Role}


def _role(role: Role | str) -> Role:
    return (isinstance(role, str) and _ROLES.get(role)) or checks.member(Role, "role", role)


@attrs.frozen
class Message:
    """One message: `Message("user", "Hello")`, or `Message("user", ["What is this?", image])`.

    `name` tells speakers with one role apart.
    """

    role: Role = attrs.field(converter=_role)
    content: tuple[Part, ...] = attrs.field(converter=_parts)
    name: str | None = attrs.field(default=None, kw_only=True, validator=checks.word, repr=False)
    _unread: tuple[str, ...] = attrs.field(
        default=(), kw_only=True, eq=False, repr=False, alias="_unread"
    )
    """Any keys of the dict that this was read from that Spectre does not know."""

    def __attrs_post_init__(self) -> None:
        allowed = _ALLOWED[self.role]
        for part in self.content:
            if not isinstance(part, allowed):
                raise SpectreError(
                    "invalid_request",
                    f"a {self.role} message cannot hold a {type(part).__name__}: use "
                    + " or ".join(kind.__name__ for kind in allowed),
                )

    @property
    def text(self) -> str:
        """The text parts, joined."""
        return "".join([part.text for part in self.content if isinstance(part, Text)])

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data that any prompt takes in place of this message, with nothing lost."""
        content: object = [_part_as_dict(part) for part in self.content]
        if self.content == (Text(self.text),):
            content = self.text
        name = {} if self.name is None else {"name": self.name}
        return {"role": self.role.value, "content": content, **name}


def _part_as_dict(part: Any) -> dict[str, Any]:
    if isinstance(part, File) and part.stream is not None:
        raise SpectreError("invalid_request", "a File with stream= cannot be saved: give it data=")
    fields = {
        field.name: value
        for field in attrs.fields(type(part))
        if field.init and (value := getattr(part, field.name)) != field.default
    }
    if isinstance(part, ToolResult):
        fields["content"] = [_part_as_dict(inner) for inner in part.content]
    return {"kind": part.kind, **msgspec.to_builtins(fields)}


def part_from_dict(saved: Mapping[str, Any]) -> Part:
    """The reverse of `Message.to_dict`, for one part."""
    fields = {name: value for name, value in saved.items() if name != "kind"}
    if isinstance(fields.get("data"), str):
        fields["data"] = base64.b64decode(fields["data"], validate=True)
    if saved["kind"] == "tool_result":
        fields["content"] = [part_from_dict(inner) for inner in fields["content"]]
    return PARTS[saved["kind"]](**fields)
