"""What a reader sees: one frozen class per kind."""

from enum import StrEnum
from typing import Any, ClassVar, TypeAlias

import attrs

from spectre._errors.error import SpectreError
from spectre._values.messages import Message, ToolCall, ToolResult
from spectre._values.rate import WaitsFor
from spectre._values.result import Result
from spectre._values.usage import Usage


class EventKind(StrEnum):
    """The `kind` of each event. It is a string, so you can compare it with one."""

    TURN_ADDED = "turn_added"
    STEERED = "steered"
    QUEUED = "queued"
    DELTA = "delta"
    REASONING = "reasoning"
    HYPOTHESIS = "hypothesis"
    USAGE = "usage"
    TOOL_CALLED = "tool_called"
    APPROVAL_NEEDED = "approval_needed"
    ANSWER_NEEDED = "answer_needed"
    TOOL_EDITED = "tool_edited"
    TOOL_PROGRESS = "tool_progress"
    TOOL_RETURNED = "tool_returned"
    INFERENCE_COMPLETED = "inference_completed"
    RESULT = "result"
    FAILED = "failed"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"
    AMBIGUOUS = "ambiguous"
    SUPERSEDED = "superseded"
    ALREADY_CONSUMED = "already_consumed"
    STREAM_EXPIRED = "stream_expired"


class ContentClass(StrEnum):
    """A delta is `provisional`, or `unsanitized` if the call has turned the sanitizer off."""

    PROVISIONAL = "provisional"
    UNSANITIZED = "unsanitized"


class RemoteStatus(StrEnum):
    """What is known of the provider's side of a call that did not complete."""

    NOT_STARTED = "not_started"
    """The request was not sent, or was refused."""
    CONFIRMED = "confirmed"
    """The provider said that the call has ended."""
    CLOSED = "closed"
    """Spectre closed the connection, which is this API's only way to cancel."""
    AMBIGUOUS = "ambiguous"
    """The remote cancel failed, or the call's id was not yet known. It may still be running."""


@attrs.frozen(kw_only=True)
class BaseEvent:
    kind: ClassVar[EventKind]
    run_id: str
    epoch: int
    """Which version of the answer this belongs to. Epochs count from 1 across a Run."""
    step: int = 1
    """Which answer of the model this belongs to. Steps count from 1 across a Run."""
    sequence: int
    """Counts one reader's events, from 1."""
    cursor: str | None = attrs.field(default=None, repr=False)
    """For a follower: pass this as `after` to go on from here, in any process."""


@attrs.frozen(kw_only=True)
class TurnAdded(BaseEvent):
    """A conversation has accepted a message. Only a follower of the whole conversation gets this.

    `replaces` are the ids of the turns that an edit or a regeneration has taken out. If that comes
    to nothing, each of them is added again with all its events, and replaces itself.
    """

    kind = EventKind.TURN_ADDED
    prompt: tuple[Message, ...] = attrs.field(repr=False)
    replaces: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class Steered(BaseEvent):
    """The user has added this to a turn. Only a follower of the whole conversation gets it."""

    kind = EventKind.STEERED
    text: str = attrs.field(repr=False)


@attrs.frozen(kw_only=True)
class Queued(BaseEvent):
    """The Run waits for its turn before it calls the provider. Any later event ends the wait."""

    kind = EventKind.QUEUED
    waits_for: WaitsFor


@attrs.frozen(kw_only=True)
class Delta(BaseEvent):
    """Some more of the answer's text, never empty. Tokens that arrive together are merged.

    It is provisional: only the Result has passed every check.
    """

    kind = EventKind.DELTA
    text: str = attrs.field(repr=False)
    content_class: ContentClass


@attrs.frozen(kw_only=True)
class ReasoningDelta(BaseEvent):
    """Text from a reasoning channel or a think block, for calls with `include_reasoning=True`."""

    kind = EventKind.REASONING
    text: str = attrs.field(repr=False)


@attrs.frozen(kw_only=True)
class Hypothesis(BaseEvent):
    """In a live transcription: the best guess at what follows the deltas. It replaces the last."""

    kind = EventKind.HYPOTHESIS
    text: str = attrs.field(repr=False)


@attrs.frozen(kw_only=True)
class UsageUpdate(BaseEvent):
    """The Run's usage so far."""

    kind = EventKind.USAGE
    usage: Usage


@attrs.frozen(kw_only=True)
class ToolCalled(BaseEvent):
    """The model has asked for a call that the Run is to answer."""

    kind = EventKind.TOOL_CALLED
    call: ToolCall


@attrs.frozen(kw_only=True)
class ApprovalNeeded(BaseEvent):
    """The call runs only after `Run.approve`. It follows that call's `ToolCalled`."""

    kind = EventKind.APPROVAL_NEEDED
    call: ToolCall


@attrs.frozen(kw_only=True)
class AnswerNeeded(BaseEvent):
    """The Run waits for `Run.answer` to give this call's result. It follows its `ToolCalled`."""

    kind = EventKind.ANSWER_NEEDED
    call: ToolCall


@attrs.frozen(kw_only=True)
class ToolEdited(BaseEvent):
    """The call was approved with other arguments than the model's, and will run with these."""

    kind = EventKind.TOOL_EDITED
    call: ToolCall
    by: str | None = None


@attrs.frozen(kw_only=True)
class ToolProgress(BaseEvent):
    """What a running call has last passed to `context.progress`. It replaces the last one."""

    kind = EventKind.TOOL_PROGRESS
    call_id: str
    value: Any = attrs.field(repr=False)


@attrs.frozen(kw_only=True)
class ToolReturned(BaseEvent):
    """A call's result is committed. It is an error if the call failed or was denied."""

    kind = EventKind.TOOL_RETURNED
    result: ToolResult


@attrs.frozen(kw_only=True)
class InferenceCompleted(BaseEvent):
    """The provider's whole answer is stored, and a cancel no longer has any effect.

    The answer has not yet been checked. While repairs are left, this event waits for the check, so
    that it comes only once.
    """

    kind = EventKind.INFERENCE_COMPLETED
    usage: Usage


@attrs.frozen(kw_only=True)
class Terminal(BaseEvent):
    """An event after which a Stream has no more."""


@attrs.frozen(kw_only=True)
class Committed(Terminal):
    """Terminal: the answer is sanitized, guarded and committed."""

    kind = EventKind.RESULT
    result: Result


@attrs.frozen(kw_only=True)
class Stopped(Terminal):
    """`calls_in_doubt` are the tool calls that were cut off, and may have taken effect."""

    error: SpectreError
    usage: Usage
    partial_text: str = attrs.field(repr=False)
    remote_status: RemoteStatus
    calls_in_doubt: tuple[ToolCall, ...] = ()


@attrs.frozen(kw_only=True)
class Failed(Stopped):
    """Terminal: the provider, a limit or a guard ended the Run."""

    kind = EventKind.FAILED


@attrs.frozen(kw_only=True)
class Cancelled(Stopped):
    """Terminal: someone cancelled the Run, or its reader stopped early."""

    kind = EventKind.CANCELLED


@attrs.frozen(kw_only=True)
class Interrupted(Stopped):
    """Terminal: the Run's owner closed or died."""

    kind = EventKind.INTERRUPTED


@attrs.frozen(kw_only=True)
class Ambiguous(Stopped):
    """Terminal: nobody knows what came of the Run's request, or of one of its tool calls."""

    kind = EventKind.AMBIGUOUS


@attrs.frozen(kw_only=True)
class Superseded(Stopped):
    """Another epoch replaces this one. Ends a Stream; a follower clears the step's text."""

    kind = EventKind.SUPERSEDED
    next_epoch: int


@attrs.frozen(kw_only=True)
class AlreadyConsumed(Terminal):
    """Terminal for a second reader. Says nothing about the Run."""

    kind = EventKind.ALREADY_CONSUMED
    error: SpectreError


@attrs.frozen(kw_only=True)
class StreamExpired(Terminal):
    """Terminal for a reader that came after `retention`. Says nothing about the Run."""

    kind = EventKind.STREAM_EXPIRED
    error: SpectreError


Event: TypeAlias = (
    TurnAdded
    | Steered
    | Queued
    | Delta
    | ReasoningDelta
    | Hypothesis
    | UsageUpdate
    | ToolCalled
    | ApprovalNeeded
    | AnswerNeeded
    | ToolEdited
    | ToolProgress
    | ToolReturned
    | InferenceCompleted
    | Committed
    | Failed
    | Cancelled
    | Interrupted
    | Ambiguous
    | Superseded
    | AlreadyConsumed
    | StreamExpired
)
"""Any event that a Stream or a Follower gives."""
