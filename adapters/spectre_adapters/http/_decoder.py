"""The decoder that every HTTP dialect shares: bytes in, frames to the dialect, events out."""

import functools
import json
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, Generic, Literal, TypeVar, get_args

import msgspec

from spectre import SpectreError
from spectre.adapter import (
    Bounds,
    Decoder,
    Descriptor,
    ProviderEvent,
    ProviderFailed,
    ProviderStarted,
)
from spectre_adapters._json import MAX_WORDS, label_of, one_line, parse, parse_frame
from spectre_adapters.http._body import FirstChunk
from spectre_adapters.http._errors import (
    frame_error,
    is_error,
    not_a_stream,
    overflow,
    protocol_error,
    whole_reply,
)
from spectre_adapters.http._framing import (
    ERROR,
    MESSAGE,
    OVERFLOW,
    STRAY,
    Framing,
    WireEvent,
    framing_for,
)
from spectre_adapters.http._reply import Reply

_KEEP_ALIVES = frozenset({"", "ping", "keepalive", "keep-alive", "heartbeat"})
# ValueError covers bad UTF-8, and in older versions of msgspec DecodeError is not one.
_UNREADABLE = (msgspec.DecodeError, ValueError, OverflowError, RecursionError)


class Frame(msgspec.Struct, kw_only=True, gc=False):
    """Base of a dialect's frames. Declare only the fields you read; others are skipped.

    A field or a property named `model` is taken for the model that served the call.
    """

    error: Any = None


_F = TypeVar("_F", bound=Frame)


class FrameDecoder(Decoder, Generic[_F]):
    """Decodes a stream of JSON frames. A dialect sets `frame_type` and writes `read`.

    Bounds, keep-alives, errors, malformed input, batching and the order of events are handled
    here. A `SpectreError` raised by a hook ends the stream, after the events before it.
    """

    frame_type: ClassVar[Any]
    """A `Frame`, or a union of tagged ones. A frame with some other tag is skipped."""
    framing: ClassVar[Literal["sse", "ndjson"] | type[Framing]] = "sse"
    """How the body is cut into frames."""
    end_marker: ClassVar[bytes | None] = None
    """A payload that is not JSON and ends the stream, such as `[DONE]`."""
    response_headers: Mapping[str, str] = MappingProxyType({})
    """The response's headers by lower-case name, if the adapter sets `headers_to_decoder`."""

    def __init__(self, descriptor: Descriptor, bounds: Bounds, cursor: str | None = None) -> None:
        self.event_name = MESSAGE
        """The name that the framing gave the frame being read."""
        self.place = cursor
        """A dialect that can resume sets this to the cursor just after the frame being read."""
        self.reply = self._reply = Reply(bounds)
        """What `read` is given, for a dialect that needs it outside `read`."""
        self._bounds = bounds
        self._framing = framing_for(self.framing, bounds.max_parser_residual_bytes)
        self._decode = _frame_reader(self.frame_type)
        self._reply._request = descriptor.body
        self._started = self._has_frame = cursor is not None
        self._closed = False
        self._stray: bytearray | None = None
        self._handed = 0
        self.__model: str | None = None

    def request_id(self, frame: _F) -> str | None:
        """The provider's id for the call, if this frame has it. Asked until there is output."""
        return None

    def is_whole_reply(self, frame: _F) -> bool:
        """Whether the first frame is a buffered completion, which must not pass for a stream."""
        return False

    @abstractmethod
    def read(self, frame: _F, reply: Reply) -> None:
        """Tell `reply` what one frame holds."""

    def error(self, report: Any) -> SpectreError:
        """The error to raise for JSON that reports one outside a frame's own `error` field."""
        return self.__reported(json.dumps(report).encode())

    def map_error(self, error: SpectreError, payload: bytes) -> SpectreError:
        """Correct the reading of an error that the provider sent inside the stream."""
        return error

    def __reported(self, payload: bytes) -> SpectreError:
        return self.map_error(frame_error(payload), payload)

    def __not_a_stream(self, body: bytes) -> SpectreError:
        return self.__reported(body) if is_error(parse(body)) else not_a_stream(body)

    def feed(self, item: bytes) -> Sequence[ProviderEvent]:
        if not self._closed:
            try:
                if len(item) > (most := self._bounds.max_transport_chunk_bytes):
                    raise overflow("a transport item", "max_transport_chunk_bytes", most)
                if not self._started and isinstance(item, FirstChunk):
                    self.response_headers = item.headers
                self._take(self._framing.feed(item))
            except SpectreError as error:
                self._close(ProviderFailed(error))
        return self.more()

    def finish(self) -> Sequence[ProviderEvent]:
        if not self._closed:
            try:
                self._take_last(list(self._framing.finish()))
            except SpectreError as error:
                self._close(ProviderFailed(error))
            self._closed = True
        return self.more()

    def more(self) -> Sequence[ProviderEvent]:
        events = self._reply._events
        if not events:
            return ()
        if len(events) <= self._bounds.max_events_per_item:
            self._reply._events = []
            return events
        end = self._handed + self._bounds.max_events_per_item
        batch = events[self._handed : end]
        if end < len(events):
            self._handed = end
        else:
            self._handed = 0
            events.clear()
        return batch

    def cursor(self) -> str | None:
        return None if self._reply._events else self.place

    def _take(self, events: Iterable[WireEvent]) -> None:
        decode, read, reply = self._decode, self.read, self._reply
        for name, data in events:
            if name is not MESSAGE and not self._is_frame(name, data):
                continue
            try:
                frame = decode(data)
            except _UNREADABLE:
                frame = self._salvage(data)
            if frame is not None:
                if not self._started:
                    self._read_opening(frame)
                self.event_name = name
                try:
                    read(frame, reply)
                except RecursionError:
                    raise protocol_error("a frame that is nested too deeply") from None
                if frame.error:
                    raise self.__reported(data)
            if reply._ended:
                self._complete()
                break
        if not self._started and self._has_begun():
            self._start(None)
        self.finishing = reply._finishing

    def _read_opening(self, frame: _F) -> None:
        """Azure's first frame has no id, so the start waits for one while nothing else comes."""
        is_first, self._has_frame = not self._has_frame, True
        if self._has_begun():
            self._start(None)
        else:
            self.__model = label_of(getattr(frame, "model", None)) or self.__model
            if request_id := self.request_id(frame):
                self._start(request_id)
        if is_first:
            self._stray = None
            if self.is_whole_reply(frame) and not frame.error:
                raise whole_reply()

    def _has_begun(self) -> bool:
        return bool(self._reply._events) or self.place is not None

    def _take_last(self, events: list[WireEvent]) -> None:
        uncut = [event for event in events if self._is_uncut(event)]
        self._take(uncut)
        if self._closed:
            return
        if self._stray is not None:
            if not self._has_frame:
                raise self.__not_a_stream(bytes(self._stray))
            # Google breaks off a stream with an error that is spread over many bare lines.
            if is_error(parse(self._stray)):
                raise self.__reported(bytes(self._stray))
        # If the finish reason was not final, a partial frame may be more output that was cut off.
        if self._reply._finish is not None and (self._reply._finishing or uncut == events):
            self._complete()

    def _is_frame(self, name: str, data: bytes) -> bool:
        if name == ERROR:
            raise self.__reported(data)
        if name is OVERFLOW:
            raise self._framing.overflow()
        if name is not STRAY:
            return name not in _KEEP_ALIVES
        if is_error(parse(data)):
            raise self.__reported(data)
        self._stray = self._stray or bytearray()
        self._stray += data[:MAX_WORDS] + b"\n"
        if len(self._stray) > MAX_WORDS:
            if not self._has_frame:
                raise self.__not_a_stream(bytes(self._stray))
            self._stray = None
        return False

    def _salvage(self, data: bytes) -> Any:
        """The frame in a payload that msgspec refused, or `None` if there is none to read."""
        data = data.strip()
        if data == self.end_marker:
            self._read_end_marker()
            return None
        if data.decode("latin-1") in _KEEP_ALIVES:
            return None
        document = parse_frame(data)
        if document is msgspec.UNSET:
            raise protocol_error("a frame that is not JSON")
        try:
            return self._convert(document)
        except _UNREADABLE as fault:
            if is_error(document):
                raise self.__reported(data) from None
            if _has_unknown_tag(document, self.frame_type):
                return None
            raise protocol_error(f"a malformed frame ({one_line(str(fault))})") from None

    def _read_end_marker(self) -> None:
        self._reply.end()

    def _convert(self, document: Any) -> Any:
        return msgspec.convert(document, self.frame_type)

    def _is_uncut(self, event: WireEvent) -> bool:
        name, data = event
        return (
            name in (ERROR, STRAY)
            or data.strip() == self.end_marker
            or isinstance(parse_frame(data), dict)
        )

    def _start(self, request_id: str | None) -> None:
        self._started = True
        started = ProviderStarted(one_line(request_id or "") or None, model=self.__model)
        self._reply._events.insert(0, started)

    def _complete(self) -> None:
        self._close(self._reply._ending())

    def _close(self, terminal: ProviderEvent) -> None:
        if not self._started:
            self._start(None)
        self._reply._events.append(terminal)
        self._closed = True


@functools.lru_cache(maxsize=64)
def _frame_reader(frame_type: Any) -> Callable[[bytes], Any]:
    return msgspec.json.Decoder(frame_type).decode


def _has_unknown_tag(document: Any, frame_type: Any) -> bool:
    configs = [kind.__struct_config__ for kind in get_args(frame_type) or [frame_type]]
    tag = document.get(configs[0].tag_field) if isinstance(document, dict) else None
    return isinstance(tag, str) and all(config.tag != tag for config in configs)
