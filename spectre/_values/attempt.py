"""One provider call, as the ledger records it."""

import attrs

from spectre._errors.error import Dispatch
from spectre._values.usage import Usage


@attrs.frozen(kw_only=True)
class Attempt:
    """`error` is the code that ended it. `held` means that its bill is unknown: see `resolve`.

    A target that a route passed over is an attempt too: `not_sent`, with the reason as its error.
    `cause` is set on one that takes over from an answer that was cut off: it is `provider_cut`,
    `runtime_closed` or `owner_lost`. `response_id` and `served_model` are in the provider's words,
    to match the attempt to a line of its invoice. `max_output_tokens` is the cap that was sent.
    """

    number: int
    epoch: int
    model: str
    profile: str | None = None
    dispatch: Dispatch
    usage: Usage
    error: str | None = None
    held: bool = False
    step: int = 1
    cause: str | None = None
    response_id: str | None = None
    served_model: str | None = None
    max_output_tokens: int | None = None


@attrs.frozen
class Settlement:
    """How an attempt ended. With `hold`, its bill is unknown and its reservation stays.

    `sent_between` is when its request began to leave and when the provider first replied, by this
    process's Trio clock.
    """

    dispatch: Dispatch
    usage: Usage
    error: str | None = None
    hold: bool = False
    response_id: str | None = None
    served_model: str | None = None
    sent_between: tuple[float, float] | None = attrs.field(default=None, eq=False)
