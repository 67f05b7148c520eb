"""Cutting a stored request into pieces that other Runs of its key can share. There is no I/O here.

The request's JSON becomes lines: one for each message, and a last one with the offset at which the
messages stood and all the rest. Each line is a piece, or several if it is long. A long system
prompt or list of tools is cut out of the last line, since it changes less often than the options
beside it. A piece is stored once, under a digest of its key and its bytes, so no keys share one.

A piece costs two rows, so in a long history the short messages are stored in groups. A group ends
at a message whose checksum says so, and therefore stays the same as the history grows or loses its
beginning. The messages after the last such end stay single until their group is complete.

The order is a chain of links. A link names one piece and the link before it, and its id is a digest
of both. A Run refers only to its last link. So the next turn of a conversation finds its history
stored already, chain and all, and adds just what is new.
"""

import hashlib
import zlib
from collections.abc import Iterator, Sequence

import msgspec

LONGEST = 500_000
_WORTH_A_PIECE = 1000
_MANY_MESSAGES, _TOO_LONG_FOR_A_GROUP = 64, 4000
_MESSAGES_IN_A_GROUP = 17  # A prime, since the low bits of a CRC are alike in similar messages.
_DIGITS = 40
_BEFORE_MESSAGES = b'"messages":['


class Piece(msgspec.Struct, frozen=True, gc=False):
    link: str
    parent: str | None
    digest: str
    data: bytes

    def __repr__(self) -> str:
        return f"<Piece {self.link}>"  # Its data is a part of a prompt.


class _Request(msgspec.Struct):
    messages: list[msgspec.Raw]
    system: msgspec.Raw = msgspec.Raw()
    tools: msgspec.Raw = msgspec.Raw()


class _Spec(msgspec.Struct):
    request: _Request


def cut(key: str, messages: Sequence[bytes], rest: bytes) -> list[Piece]:
    """`rest` is an encoded `Spec` without its `messages`, each of which is a line."""
    start = rest.index(_BEFORE_MESSAGES) + len(_BEFORE_MESSAGES)
    last = b"%d %b\n" % (start, rest)
    fields = _fields_of(rest) if len(rest) >= _WORTH_A_PIECE else _Request([])
    return _chained(key, messages, last, fields)


def cut_whole(key: str, stored: bytes) -> list[Piece]:
    """The same for a `Spec` that was encoded in one piece, as format 1 has it."""
    try:
        fields = _fields_of(stored)
        start = stored.index(listed := b",".join(fields.messages))
    except ValueError:  # A damaged record must not stop a migration. It fails when it is used.
        fields, start, listed = _Request([]), 0, b""
    last = b"%d %b%b\n" % (start, stored[:start], stored[start + len(listed) :])
    return _chained(key, [b"%b\n" % message for message in fields.messages], last, fields)


def _fields_of(stored: bytes) -> _Request:
    return msgspec.json.decode(stored, type=_Spec).request


def _chained(key: str, messages: Sequence[bytes], last: bytes, fields: _Request) -> list[Piece]:
    pieces: list[Piece] = []
    salt, link = hashlib.sha256(hashlib.sha256(key.encode()).digest()), None
    for part in (*_groups(messages), *_parts_of(last, fields)):
        for start in range(0, len(part), LONGEST):
            (salted := salt.copy()).update(data := part[start : start + LONGEST])
            digest = salted.hexdigest()[:_DIGITS]
            parent, link = link, hashlib.sha256(f"{link} {digest}".encode()).hexdigest()[:_DIGITS]
            pieces.append(Piece(link, parent, digest, data))
    return pieces


def _groups(messages: Sequence[bytes]) -> Iterator[bytes]:
    start = 0
    for place, message in enumerate(messages if len(messages) > _MANY_MESSAGES else ()):
        if len(message) >= _TOO_LONG_FOR_A_GROUP:
            if start < place:
                yield b"".join(messages[start:place])
            start = place
        elif zlib.crc32(message) % _MESSAGES_IN_A_GROUP:
            continue
        yield b"".join(messages[start : place + 1])
        start = place + 1
    yield from messages[start:]


def _parts_of(last: bytes, fields: _Request) -> Iterator[bytes]:
    for field in (fields.system, fields.tools):
        if len(field) >= _WORTH_A_PIECE and (split := last.partition(bytes(field)))[1]:
            *parts, last = split
            yield from parts
    yield last


def join(data: list[bytes]) -> bytes | None:
    """The very bytes that were cut, or `None` if the last pieces are missing."""
    *lines, after = b"".join(data).split(b"\n")
    if after or not lines or lines[-1].startswith(b"{"):
        return None
    offset, _, rest = lines.pop().partition(b" ")
    return b"".join((rest[: int(offset)], b",".join(lines), rest[int(offset) :]))
