"""The value of a JSON reply, as it grows."""

from typing import Any

import jiter

from spectre._values.events import Committed, Delta, Event, Terminal, ToolCalled
from spectre._values.result import Finish

# Each parse begins at the start. So past its first bytes, a reply is parsed only when it has grown
# by a share of itself, and all the parses together cost about as much as that many whole ones.
_ALWAYS_UP_TO = 2_000
_SHARE = 16


class Partials:
    """Owns the text since the last tool call, and the last value that was made of it."""

    def __init__(self) -> None:
        self._text, self._due = bytearray(), 0
        self._last: object = None

    def after(self, event: Event) -> Any:
        """The value, if this event has changed it, or else `None`. Raises for a failed Run."""
        if isinstance(event, Delta):
            value = self._grown(event)
        elif isinstance(event, Committed) and event.result.finish is not Finish.TOOL_CALLS:
            value = event.result.parse(object)
        elif isinstance(event, Terminal) and not isinstance(event, Committed):
            raise event.error
        else:
            if isinstance(event, ToolCalled):
                self._text, self._due = bytearray(), 0
            return None
        if value is None or value == self._last:
            return None
        self._last = value
        return value

    def _grown(self, delta: Delta) -> object:
        self._text += delta.text.encode()
        if (size := len(self._text)) < self._due:
            return None
        self._due = size + (size - _ALWAYS_UP_TO) // _SHARE
        try:
            return jiter.from_json(
                bytes(self._text), partial_mode="trailing-strings", allow_inf_nan=False
            )
        except ValueError:  # Not JSON, or not yet. The Run's review has the last word.
            return None
