"""The one error type, and the dispatch table that says what a failure may have cost."""

from __future__ import annotations

from enum import StrEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spectre._values.attempt import Attempt
    from spectre._values.events import EventKind
    from spectre._values.job import Measurement
    from spectre._values.messages import Message, ToolCall
    from spectre._values.usage import Usage


class Dispatch(StrEnum):
    """How far an attempt is known to have got. Retries and refunds follow from it."""

    NOT_SENT = "not_sent"
    REFUSED = "refused"
    UNKNOWN = "unknown"
    ANSWERED = "answered"


UNBILLED = frozenset({Dispatch.NOT_SENT, Dispatch.REFUSED})


class SpectreError(Exception):
    """Every failure that Spectre reports. Branch on `code`, and show `message`.

    `kind`, `usage`, `partial_text`, `run_id` and `attempts` are set when the error stands for
    the ending of a Run or of one of its epochs. `status`, `request_id` and `retry_after` are the
    provider's. `retryable` says that the cause may pass by itself, not that trying again is free:
    for that, see `dispatch`. `reason` is a finer cause under the `code`, where one is known, such
    as `context_length_exceeded` under `provider_rejected`. `field` names the option that the error
    is about, if it is about one. `hint` is the part of the message that says what to do, where a
    program with other names for its options may want to put its own. A job's error has a
    `measurement`. `calls_in_doubt` are the tool calls that the ending cut off, which may have taken
    effect.
    """

    def __init__(
        self,
        code: str,
        message: str,
        *,
        dispatch: Dispatch | None = None,
        retryable: bool = False,
        status: int | None = None,
        request_id: str | None = None,
        retry_after: float | None = None,
        reason: str | None = None,
        field: str | None = None,
        hint: str | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.dispatch = dispatch
        self.retryable = retryable
        self.status = status
        self.request_id = request_id
        self.retry_after = retry_after
        self.reason = reason
        self.field = field
        self.hint = hint
        self.kind: EventKind | None = None
        self.usage: Usage | None = None
        self.partial_text = ""
        self.run_id: str | None = None
        self.attempts: tuple[Attempt, ...] = ()
        self.messages: tuple[Message, ...] = ()
        self.calls_in_doubt: tuple[ToolCall, ...] = ()
        self.measurement: Measurement | None = None

    def __str__(self) -> str:
        return self.message

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.code!r}, {self.message!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.message), self.__dict__


class WaitTimeout(SpectreError, TimeoutError):
    """A waiter's own timeout. The Run goes on."""
