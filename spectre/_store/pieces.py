"""Cutting a stored request into pieces that other Runs of its key can share. There is no I/O here.

The request's JSON becomes lines: one for each message, and a last one with the offset at which the
messages stood and all the rest. Each line is a piece, or several if it is long. A long system
prompt or list of tools is cut out of the last line, since it changes less often than the options
beside it. A piece is stored once, under a digest of its key and its bytes, so no keys share one.

The order is a chain of links. A link names one piece and the link before it, and its id is a digest
of both. A Run refers only to its last link. So the next turn of a conversation finds its history
stored already, chain and all, and adds just what is new.
"""

import hashlib
from collections.abc import Iterator

import attrs
import msgspec

LONGEST = 500_000
_WORTH_A_PIECE = 1000


@attrs.frozen
class Piece:
    link: str
    parent: str | None
    digest: str
    data: bytes = attrs.field(repr=False)


class _Request(msgspec.Struct):
    messages: list[msgspec.Raw]
    system: msgspec.Raw = msgspec.Raw()
    tools: msgspec.Raw = msgspec.Raw()


class _Spec(msgspec.Struct):
    request: _Request


def cut(key: str, stored: bytes) -> list[Piece]:
    """`stored` is an encoded `Spec`."""
    pieces: list[Piece] = []
    salt, link = hashlib.sha256(key.encode()).digest(), None
    for part in _parts(stored):
        for start in range(0, len(part), LONGEST):
            data = part[start : start + LONGEST]
            digest = _digest(salt + data)
            parent, link = link, _digest(f"{link} {digest}".encode())
            pieces.append(Piece(link, parent, digest, data))
    return pieces


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:40]


def _parts(stored: bytes) -> Iterator[bytes]:
    try:
        request = msgspec.json.decode(stored, type=_Spec).request
        start = stored.index(listed := b",".join(request.messages))
    except ValueError:  # A damaged record must not stop a migration. It fails when it is used.
        request, start, listed = _Request([]), 0, b""
    for message in request.messages:
        yield b"%b\n" % message
    rest = b"%d %b%b\n" % (start, stored[:start], stored[start + len(listed) :])
    for field in (request.system, request.tools):
        if len(field) >= _WORTH_A_PIECE and (split := rest.partition(bytes(field)))[1]:
            *parts, rest = split
            yield from parts
    yield rest


def join(data: list[bytes]) -> bytes | None:
    """The very bytes that were cut, or `None` if the last pieces are missing."""
    *lines, after = b"".join(data).split(b"\n")
    if after or not lines or lines[-1].startswith(b"{"):
        return None
    offset, _, rest = lines.pop().partition(b" ")
    return b"".join((rest[: int(offset)], b",".join(lines), rest[int(offset) :]))
