"""How far one reply has got."""

import attrs

from spectre._budget.meter import Meter
from spectre._values.text import Joiner


@attrs.define
class Progress:
    """The state of a reply in progress, except for its text. A checkpoint stores it, so that a
    resumed attempt continues from exactly the same point.

    `cursor` is the adapter's place in the reply, and `sequence` the number of its last event.
    """

    meter: Meter
    request_id: str | None = None
    cursor: str | None = None
    sequence: int | None = None
    argument_bytes: int = 0
    text_joiner: Joiner = attrs.Factory(Joiner)
    reasoning_joiner: Joiner = attrs.Factory(Joiner)
    served_model: str | None = None
