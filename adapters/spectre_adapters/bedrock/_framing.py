"""Amazon's event stream format, `application/vnd.amazon.eventstream`.

A message is its total length, the length of its headers and a CRC-32 of those two; then the headers
and the payload; then a CRC-32 of all that came before. botocore has a reader for it, but that one
copies its whole buffer for each message and each chunk, which takes quadratic time.
"""

import struct
from collections.abc import Iterator
from zlib import crc32

from spectre_adapters.bedrock._errors import stream_report
from spectre_adapters.http import Framing, protocol_error

_PRELUDE = struct.Struct(">III")
_CHECKSUM = struct.Struct(">I")
_MOST_HEADER_BYTES = 128 * 1024
_MOST_FOREIGN_BYTES = 65_536
# The size of a header's value, by its type. Bytes and strings state their own.
_VALUE_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}
_SIZED_TYPES = (6, 7)
_EVENTS = frozenset(
    {"messageStart", "contentBlockStart", "contentBlockDelta", "contentBlockStop"}
    | {"messageStop", "metadata"}
)


class EventStream(Framing):
    """Gives each event under its type, an exception as an `error`, and the unknown as a `ping`."""

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self._unread = bytearray()
        self._has_message = False
        # Most messages have the same headers as the one before.
        self._last_headers = b""
        self._headers: dict[str, str] = {}

    def feed(self, chunk: bytes) -> Iterator[tuple[str, bytes]]:
        unread = self._unread
        unread += chunk
        if self._is_foreign():
            if len(unread) > _MOST_FOREIGN_BYTES:
                raise self.not_a_stream(bytes(unread[:_MOST_FOREIGN_BYTES]))
            return
        while len(unread) >= _PRELUDE.size:
            size, header_size, checksum = _PRELUDE.unpack_from(unread)
            if crc32(unread[:8]) != checksum:
                raise protocol_error("a message whose length has a bad checksum")
            start, end = _PRELUDE.size + header_size, size - _CHECKSUM.size
            if start > end or header_size > _MOST_HEADER_BYTES:
                raise protocol_error("a message with impossible lengths")
            if size > self.limit:
                raise self.overflow()
            if len(unread) < size:
                return
            message = bytes(unread[:end])
            if (crc32(message),) != _CHECKSUM.unpack_from(unread, end):
                raise protocol_error("a message with a bad checksum")
            del unread[:size]
            self._has_message = True
            if (headers := message[_PRELUDE.size : start]) != self._last_headers:
                self._last_headers, self._headers = headers, _read_headers(headers)
            if self._headers.get(":message-type") in ("exception", "error"):
                yield "error", stream_report(self._headers, message[start:])
            elif (event := self._headers.get(":event-type", "")) in _EVENTS:
                yield event, message[start:]
            else:
                yield "ping", b""

    def finish(self) -> Iterator[tuple[str, bytes]]:
        if self._is_foreign():
            raise self.not_a_stream(bytes(self._unread))
        return iter(())

    def _is_foreign(self) -> bool:
        """Text, such as a page or JSON, would begin a message larger than the format allows."""
        return not self._has_message and self._unread[:1] >= b"\t"


def _read_headers(data: bytes) -> dict[str, str]:
    headers, at = {}, 0
    try:
        while at < len(data):
            name_end = at + 1 + data[at]
            name, kind, start = data[at + 1 : name_end], data[name_end], name_end + 1
            if kind in _SIZED_TYPES:
                at = start + 2 + (data[start] << 8 | data[start + 1])
                headers[name.decode("latin-1")] = data[start + 2 : at].decode("utf-8", "replace")
            else:
                at = start + _VALUE_SIZES[kind]
    except LookupError:
        at = -1
    if at != len(data):
        raise protocol_error("a message with malformed headers")
    return headers
