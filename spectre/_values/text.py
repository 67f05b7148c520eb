"""Text that arrives, or must leave, in pieces."""

import codecs
from collections.abc import Iterator

import attrs


def valid(text: str) -> str:
    """Join surrogate pairs, and replace lone halves with U+FFFD."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def is_boundary(data: bytes | bytearray, offset: int) -> bool:
    return offset >= len(data) or data[offset] & 0xC0 != 0x80


def pieces(data: bytes, size: int) -> Iterator[bytes]:
    """Cut UTF-8 between code points, into pieces of at most `size` bytes where one fits."""
    start = 0
    while start < len(data):
        end = start + max(size, 4)
        while not is_boundary(data, end):
            end -= 1
        yield data[start:end]
        start = end


@attrs.define
class Joiner:
    """Reassembles characters that were split between deltas. Invalid input becomes U+FFFD."""

    octets: bytes = b""
    half: int | None = None

    @property
    def idle(self) -> bool:
        return not self.octets and self.half is None

    def feed(self, piece: str | bytes) -> str:
        if isinstance(piece, bytes):
            lead = "" if self.half is None else self.flush()
            data = self.octets + piece
            text, used = codecs.utf_8_decode(data, "replace", False)
            self.octets = data[used:]
            return lead + text
        text = (self.flush() if self.half is None else chr(self.half)) + piece
        self.half = None
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self.half = text[:-1], ord(text[-1])
        return valid(text)

    def flush(self) -> str:
        rest = "" if self.idle else "\ufffd"
        self.octets, self.half = b"", None
        return rest
