"""A decoder for a dialect that many servers and gateways speak, each with its own faults."""

import contextlib
from typing import Any, TypeVar

import msgspec

from spectre import Dispatch, SpectreError
from spectre_adapters._json import one_line
from spectre_adapters.http._decoder import Frame, FrameDecoder
from spectre_adapters.http._errors import protocol_error
from spectre_adapters.http._mending import mended

_F = TypeVar("_F", bound=Frame)
_T = TypeVar("_T")


class TolerantDecoder(FrameDecoder[_F]):
    """Accepts values of odd types, and does not trust an end marker to mean a whole answer."""

    def is_answer_whole(self) -> bool:
        """Asked at the end marker, which a gateway also sends when its upstream has died."""
        return self._reply._finish is not None

    def cut_off(self) -> SpectreError:
        """The error for a stream that is closed in good order before its answer is."""
        self._reply._doubt_usage()
        return SpectreError(
            "provider_truncated",
            "the provider closed its reply before the answer was finished: "
            "try again, or check the gateway's log",
            dispatch=Dispatch.UNKNOWN,
            retryable=True,
        )

    def _read_end_marker(self) -> None:
        if not self.is_answer_whole():
            raise self.cut_off()
        self._reply.end()

    def _convert(self, document: Any) -> Any:
        return mended(document, self.frame_type)


def read_as(value: Any, shape: type[_T]) -> _T:
    """A part of a frame as a `shape`, mended as `TolerantDecoder` does, or a protocol error."""
    with contextlib.suppress(msgspec.ValidationError, ValueError, OverflowError):
        return msgspec.convert(value, shape)
    try:
        result: _T = mended(value, shape)
    except (msgspec.ValidationError, ValueError, OverflowError) as fault:
        raise protocol_error(f"a malformed frame ({one_line(str(fault))})") from None
    return result
