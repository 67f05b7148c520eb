"""How an epoch ended, and the two forms in which a reader learns of it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from spectre._errors.error import Dispatch, SpectreError
from spectre._values import events
from spectre._values.attempt import Attempt
from spectre._values.events import Event, EventKind, RemoteStatus
from spectre._values.messages import Message, ToolCall
from spectre._values.result import Result
from spectre._values.turn import Logged, TurnState
from spectre._values.usage import NOTHING, Usage

OWNER_GONE = "the Run's owner went away"

_STOPPED: Mapping[
    EventKind, type[events.Failed | events.Cancelled | events.Interrupted | events.Ambiguous]
] = {
    EventKind.FAILED: events.Failed,
    EventKind.CANCELLED: events.Cancelled,
    EventKind.INTERRUPTED: events.Interrupted,
    EventKind.AMBIGUOUS: events.Ambiguous,
}


@attrs.frozen
class Ending:
    """Holds a Result or an error. The store fills in the fields from `usage` on.

    A stored ending does not copy the Run's messages. It says how many `entries` hold them.
    """

    kind: EventKind
    error: SpectreError | None = None
    remote_status: RemoteStatus = RemoteStatus.CONFIRMED
    result: Result | None = None
    usage: Usage = NOTHING
    attempts: tuple[Attempt, ...] = ()
    partial_text: str = attrs.field(default="", repr=False)
    step: int = 1
    messages: tuple[Message, ...] = ()
    entries: int = 0
    calls_in_doubt: tuple[ToolCall, ...] = ()

    def referring_to(self, entries: int) -> "Ending":
        """The ending as it is stored: with a count of entries in place of the Run's messages."""
        if not entries:
            return self
        if (result := self.result) is not None:
            last, result = result.message, attrs.evolve(result, _turns=())
            result = result if result.message == last else attrs.evolve(result, _turns=(last,))
        return attrs.evolve(self, result=result, entries=entries)

    def with_messages(self, entries: Sequence[Logged]) -> "Ending":
        """The ending as readers get it, with its messages rebuilt from the Run's entries."""
        if not self.entries:
            return self
        turn = TurnState(entries[: self.entries])
        if self.result is not None:
            return attrs.evolve(self, result=turn.before(self.result), entries=0)
        # Calls go on running through a steer.
        in_doubt = () if self.kind is EventKind.SUPERSEDED else turn.calls.cut_off
        messages = (*turn.messages(), *self.messages)
        return attrs.evolve(self, messages=messages, entries=0, calls_in_doubt=in_doubt)

    def failure(self, run_id: str) -> SpectreError:
        """A copy for each reader, since raising an exception changes it."""
        assert self.error is not None
        error = copy.copy(self.error)
        error.kind, error.run_id, error.partial_text = self.kind, run_id, self.partial_text
        error.usage, error.attempts, error.messages = self.usage, self.attempts, self.messages
        error.calls_in_doubt = self.calls_in_doubt
        return error

    def unwrap(self, run_id: str) -> Result:
        if self.result is None:
            raise self.failure(run_id)
        return self.result

    def event(self, run_id: str, epoch: int, sequence: int, cursor: str | None = None) -> Event:
        place: dict[str, Any] = {
            "run_id": run_id,
            "epoch": epoch,
            "step": self.step,
            "sequence": sequence,
            "cursor": cursor,
        }
        if self.result is not None:
            return events.Committed(**place, result=self.result)
        fields: dict[str, Any] = {
            **place,
            "error": self.failure(run_id),
            "usage": self.usage,
            "partial_text": self.partial_text,
            "remote_status": self.remote_status,
            "calls_in_doubt": self.calls_in_doubt,
        }
        if self.kind is EventKind.SUPERSEDED:
            return events.Superseded(**fields, next_epoch=epoch + 1)
        return _STOPPED[self.kind](**fields)


def cancelled(reason: str, remote_status: RemoteStatus) -> Ending:
    error = SpectreError("cancelled", f"the Run was cancelled: {reason}")
    return Ending(EventKind.CANCELLED, error, remote_status)


def superseded(cause: str, remote_status: RemoteStatus, reason: str | None = None) -> Ending:
    message = f"{cause}, so this text is replaced: read the next epoch"
    error = SpectreError("superseded", message, reason=reason)
    return Ending(EventKind.SUPERSEDED, error, remote_status)


def orphaned(cause: str, dispatch: Dispatch, remote_status: RemoteStatus) -> Ending:
    """The ending of a Run that lost its owner."""
    if dispatch is Dispatch.UNKNOWN and remote_status is not RemoteStatus.NOT_STARTED:
        message = f"{cause} after the request was sent, so it may be billed: check, then resolve it"
        return Ending(EventKind.AMBIGUOUS, SpectreError("ambiguous", message), remote_status)
    error = SpectreError("interrupted", f"{cause} before the answer was complete: ask again")
    return Ending(EventKind.INTERRUPTED, error, remote_status)


def restored() -> Ending:
    error = SpectreError(
        "ambiguous",
        "the store was restored from a backup in which this Run was live, so it may have gone on, "
        "been billed and run its tools: check, then resolve it",
        reason="store_restored",
    )
    return Ending(EventKind.AMBIGUOUS, error)


def failed(error: SpectreError) -> Ending:
    """The ending for an error. It is ambiguous if a tool call is in doubt, and otherwise failed."""
    return Ending(EventKind.AMBIGUOUS if error.code == "tool_in_doubt" else EventKind.FAILED, error)


def tool_in_doubt(call: ToolCall) -> SpectreError:
    return SpectreError(
        "tool_in_doubt",
        f'a call of tool "{call.name}" was cut off, and may have had its effect: find it in the '
        "Run's `status().calls_in_doubt`, and check",
    )
