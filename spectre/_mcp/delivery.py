"""How far a call has got, which decides whether it may have had an effect."""

import contextvars

import attrs

MOST_MESSAGE_BYTES = 16_000_000
TOO_LARGE = f"sent a message of over {MOST_MESSAGE_BYTES:,} bytes"


@attrs.define(eq=False)
class Delivery:
    """`left` says that the request was let go, and `bounced` that it is known not to have arrived.

    `status` is that of an HTTP reply, and `questions` are the kinds of thing that the server asked.
    """

    left: bool = False
    bounced: bool = False
    status: int | None = None
    had_session: bool = False
    questions: set[str] = attrs.Factory(set)

    @property
    def may_have_arrived(self) -> bool:
        return self.left and not self.bounced


class NotSent(Exception):
    """The server did not take the call, and another connection may."""


DELIVERY = contextvars.ContextVar[Delivery | None]("spectre_mcp_delivery", default=None)
"""The SDK sends each message in the context of the task that made it."""
