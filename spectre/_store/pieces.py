"""Cutting a stored request into pieces that other Runs of its key can share. There is no I/O here.

The request's JSON becomes lines: one for each message, and a last one with the offset at which the
messages stood and all the rest. Each line is a piece, or several if it is long. A piece is stored
once, under a digest of its key and its bytes, so no two keys share one.

The order is a chain of links. A link names one piece and the link before it, and its id is a digest
of both. A Run refers only to its last link. So the next turn of a conversation finds its history
stored already, chain and all, and adds just what is new.
"""

import hashlib
from collections.abc import Iterator

import attrs
import msgspec

LONGEST = 500_000


@attrs.frozen
class Piece:
    link: str
    parent: str | None
    digest: str
    data: bytes = attrs.field(repr=False)


class _Request(msgspec.Struct):
    messages: list[msgspec.Raw]


class _Spec(msgspec.Struct):
    request: _Request


def cut(key: str, stored: bytes) -> list[Piece]:
    """`stored` is an encoded `Spec`."""
    pieces: list[Piece] = []
    salt, link = hashlib.sha256(key.encode()).digest(), None
    for line in _lines(stored):
        for start in range(0, len(line) + 1, LONGEST):
            data = bytes(line[start : start + LONGEST])
            data += b"\n" if len(data) < LONGEST else b""
            digest = _digest(salt + data)
            parent, link = link, _digest(f"{link} {digest}".encode())
            pieces.append(Piece(link, parent, digest, data))
    return pieces


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:40]


def _lines(stored: bytes) -> Iterator[memoryview]:
    try:
        messages = msgspec.json.decode(stored, type=_Spec).request.messages
        start = stored.index(listed := b",".join(messages))
    except ValueError:  # A damaged record must not stop a migration. It fails when it is used.
        messages, start, listed = [], 0, b""
    for message in messages:
        yield memoryview(message)
    yield memoryview(b"%d %b%b" % (start, stored[:start], stored[start + len(listed) :]))


def join(data: list[bytes]) -> bytes | None:
    """The very bytes that were cut, or `None` if the last pieces are missing."""
    *lines, after = b"".join(data).split(b"\n")
    if after or not lines or lines[-1].startswith(b"{"):
        return None
    offset, _, rest = lines.pop().partition(b" ")
    return b"".join((rest[: int(offset)], b",".join(lines), rest[int(offset) :]))
