"""Cuts a body into pieces of bounded size, inflating it if it is compressed. Does no I/O."""

import zlib

from spectre import Dispatch, SpectreError

_COMPRESSIONS = frozenset({"gzip", "x-gzip", "deflate", "br", "zstd", "compress", "x-compress"})


def compression_of(content_encoding: str) -> str:
    """The compressions that the header names. Servers also write "none" or "utf-8" there."""
    names = map(str.strip, content_encoding.lower().split(","))
    return ", ".join(name for name in names if name in _COMPRESSIONS)


class Slicer:
    """`feed` only once `take` has returned nothing."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._data = b""
        self._offset = 0

    def feed(self, data: bytes) -> None:
        self._data, self._offset = data, 0

    def take(self) -> bytes:
        piece = self._data[self._offset : self._offset + self._limit]
        self._offset += len(piece)
        if not piece:
            self._data = b""
        return piece

    def is_whole(self) -> bool:
        """Whether the body may end here."""
        return True


class Inflater(Slicer):
    """Holds one piece at a time, however far the input expands."""

    def __init__(self, limit: int, encoding: str) -> None:
        super().__init__(limit)
        self._encoding = encoding
        self._member: zlib._Decompress | None = None

    def take(self) -> bytes:
        while self._data or self._member:
            member = self._member = self._member or self._begin()
            try:
                piece = member.decompress(self._data, self._limit)
            except zlib.error:
                raise self._unreadable("is corrupt") from None
            if member.eof:
                self._data, self._member = member.unused_data, None
            else:
                self._data = member.unconsumed_tail
            if piece or not self._data:
                return piece
        return b""

    def is_whole(self) -> bool:
        return self._member is None

    def _begin(self) -> "zlib._Decompress":
        if self._encoding in ("gzip", "x-gzip"):
            return zlib.decompressobj(zlib.MAX_WBITS | 16)
        if self._encoding == "deflate":
            # Servers send it both with the zlib header, whose low four bits are 8, and bare.
            has_header = self._data[0] & 0x0F == 8
            return zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
        raise self._unreadable("is not supported")

    def _unreadable(self, why: str) -> SpectreError:
        return SpectreError(
            "provider_protocol_error",
            f"the reply's content encoding {self._encoding[:40]!r} {why}: "
            "turn off compression in the server or its proxy",
            dispatch=Dispatch.UNKNOWN,
        )
