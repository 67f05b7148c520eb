"""Cutting a body into wire events, with the same result however it arrives.

An event's size leaves out the line ends around it, and in SSE any line end counts as one byte.
This is the only module that touches httpx-sse.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar, TypeAlias

from httpx_sse._decoders import SSEDecoder

from spectre import SpectreError
from spectre_adapters.http._errors import not_a_stream, overflow

WireEvent: TypeAlias = tuple[str, bytes]
"""A name and a payload."""

MESSAGE = "message"
ERROR = "error"
# These names hold a line end, so they cannot clash with a name from the wire.
STRAY = "\nstray"
"""Lines that are no part of the format, such as a web page or bare JSON."""
OVERFLOW = "\noverflow"
"""An event past the limit. Nothing after it may be used."""

_ENVELOPE_BYTES = 1024  # for what a format puts around a payload
_BOM = b"\xef\xbb\xbf"
_LF, _CR = b"\n\r"
_FIELDS = (b"data", b"event", b"id", b"retry", b"error")


class Framing(ABC):
    """Cuts one body into events, each a name and a JSON payload. It does no I/O.

    An event named "error" is read as the provider's error, and one named "ping" is skipped. A
    method may be a generator, so that the events before a `SpectreError` that it raises count.
    `limit` is the most bytes that one event may have.
    """

    __slots__ = ("limit",)

    def __init__(self, limit: int) -> None:
        self.limit = limit

    @abstractmethod
    def feed(self, chunk: bytes) -> Iterable[tuple[str, bytes]]:
        """The events that this chunk completes."""

    def finish(self) -> Iterable[tuple[str, bytes]]:
        """The body has ended. Return what is left as an event.

        If that is not valid JSON, the reply counts as truncated.
        """
        return ()

    def overflow(self) -> SpectreError:
        """The error to raise as soon as an event is known to pass `limit`."""
        return overflow("one event", "max_parser_residual_bytes", self.limit)

    def not_a_stream(self, body: bytes) -> SpectreError:
        """The error to raise for a body in another format, such as a web page or plain JSON."""
        return not_a_stream(body)


class _Bounded(Framing):
    """Holds an adapter's own framing to the limit, whether or not that looks at it."""

    __slots__ = ("_inner", "_unframed")

    def __init__(self, inner: Framing, limit: int) -> None:
        super().__init__(limit)
        self._inner = inner
        self._unframed = 0

    def feed(self, chunk: bytes) -> Iterator[WireEvent]:
        self._unframed += len(chunk)
        for event in self._inner.feed(chunk):
            if len(event[1]) > self.limit:
                raise self.overflow()
            self._unframed = 0
            yield event
        if self._unframed > self.limit + _ENVELOPE_BYTES:
            raise self.overflow()

    def finish(self) -> Iterable[WireEvent]:
        return self._inner.finish()


class _Separated(Framing):
    """Splits at a separator, and holds what follows the last one."""

    __slots__ = ("_head", "_rest")
    _separator: ClassVar[bytes]

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self._head: bytes | None = b""
        self._rest = bytearray()

    def _without_bom(self, head: bytes) -> bytes:
        if len(head) < len(_BOM) and _BOM.startswith(head):
            self._head = head
            return b""
        self._head = None
        return head.removeprefix(_BOM)

    def _split(self, chunk: bytes) -> list[bytes]:
        """Whole blocks, and then the unfinished one if it is already too large."""
        rest, separator = self._rest, self._separator
        if rest:
            searched = len(rest) - 1
            rest += chunk
            if rest.find(separator, searched) < 0:
                return [bytes(rest)] if self._too_large(rest) else []
            chunk = bytes(rest)
            rest.clear()
        blocks = chunk.split(separator)
        if (last := blocks.pop()) and self._too_large(last):
            blocks.append(last)
        elif last:
            rest += last
        return blocks

    def _too_large(self, block: bytes | bytearray) -> bool:
        excess = len(block) - self.limit
        return excess > 0 and excess > (block[0] == _LF) + (block[-1] in (_LF, _CR))


class SseFraming(_Separated):
    __slots__ = ("_after_cr",)
    _separator = b"\n\n"

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[WireEvent]:
        if self._head is not None:
            chunk = self._without_bom(self._head + chunk)
        if _CR in chunk or (self._after_cr and chunk):
            if self._after_cr:
                chunk = chunk.removeprefix(b"\n")
            self._after_cr = chunk.endswith(b"\r")
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        limit = self.limit
        # At a model's own pace, a chunk is one whole event.
        line, _, tail = chunk.partition(b"\n")
        if tail == b"\n" and not self._rest and line[:6] == b"data: " and len(line) <= limit:
            return [(MESSAGE, line[6:])]
        events = []
        for block in self._split(chunk):
            if len(block) > limit and self._too_large(block):
                events.append((OVERFLOW, b""))
            # Nearly every event has one of the next two forms, and httpx-sse is slow on them.
            elif _LF not in block and block[:6] == b"data: ":
                events.append((MESSAGE, block[6:]))
            else:
                name, found, data = block.partition(b"\ndata: ")
                if found and name[:7] == b"event: " and _LF not in name and _LF not in data:
                    events.append((name[7:].decode("latin-1") or MESSAGE, data))
                else:
                    events += parse_block(block)
        return events

    def finish(self) -> list[WireEvent]:
        lines, _, last = bytes(self._rest).rpartition(b"\n")
        cut_in_a_name = any(field.startswith(last) for field in _FIELDS)
        return parse_block(lines if cut_in_a_name else bytes(self._rest))


def parse_block(block: bytes) -> list[WireEvent]:
    """The lines of one SSE event, with what httpx-sse would discard put first."""
    decoder = SSEDecoder()
    events, stray = [], []
    for line in block.split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"error":
            events.append((ERROR, value.strip()))
        elif field in _FIELDS:
            # Latin-1 carries each byte through unchanged, so text is decoded in one place.
            decoder.decode(line.decode("latin-1"))
        elif field.strip():
            stray.append(line)
    if stray:
        events.append((STRAY, b"\n".join(stray)))
    if (event := decoder.decode("")) is not None:
        events.append((event.event, event.data.encode("latin-1")))
    return events


class NdjsonFraming(_Separated):
    """One JSON object a line. If the first line is not one, the whole body is stray."""

    __slots__ = ("_name",)
    _separator = b"\n"

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self._name: str | None = None

    def feed(self, chunk: bytes) -> list[WireEvent]:
        if self._head is not None:
            chunk = self._without_bom(self._head + chunk)
        events = []
        for line in self._split(chunk):
            if len(line) > self.limit and self._too_large(line):
                events.append((OVERFLOW, b""))
            elif line := line.strip():
                if self._name is None:
                    self._name = MESSAGE if line[:1] + line[-1:] == b"{}" else STRAY
                events.append((self._name, line))
        return events

    def finish(self) -> list[WireEvent]:
        line = bytes(self._rest).strip()
        return [(self._name or (MESSAGE if line[:1] == b"{" else STRAY), line)] if line else []


_BUILT_IN = {"sse": SseFraming, "ndjson": NdjsonFraming}


def framing_for(kind: str | type[Framing], limit: int) -> Framing:
    return _BUILT_IN[kind](limit) if isinstance(kind, str) else _Bounded(kind(limit), limit)
