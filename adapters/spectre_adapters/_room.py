"""The bound on what a decoder holds until the answer ends."""

import attrs

from spectre import Dispatch, SpectreError

# Ids, names and signatures do not count towards the reply's limit, so they have their own.
_LABEL_ROOM = 1_000_000


@attrs.define
class Room:
    """Counts bytes, and raises `provider_response_too_large` once they pass the limit."""

    limit: int
    _reply_bytes: int = 0
    _label_bytes: int = 0

    def charge(self, *, reply: int = 0, labels: int = 0) -> None:
        self._reply_bytes += reply
        self._label_bytes += labels
        if self._reply_bytes > self.limit or self._label_bytes > self.limit + _LABEL_ROOM:
            raise SpectreError(
                "provider_response_too_large",
                f"the reply passed {self.limit:,} bytes: "
                "lower max_output_tokens or raise max_reply_bytes",
                dispatch=Dispatch.UNKNOWN,
            )
