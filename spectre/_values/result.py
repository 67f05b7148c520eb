"""The committed answer."""

from enum import StrEnum
from typing import Any, TypeVar

import attrs
import msgspec

from spectre._errors import checks
from spectre._errors.error import SpectreError
from spectre._schemas import shapes
from spectre._values.attempt import Attempt
from spectre._values.layout import Layout, arrange
from spectre._values.messages import Message, Reasoning, Role, ToolCall
from spectre._values.report import Decision
from spectre._values.speech import Speech
from spectre._values.usage import Usage

_T = TypeVar("_T")


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    TOOL_CALLS = "tool_calls"
    CONTENT_FILTER = "content_filter"
    PAUSE = "pause"


@attrs.frozen(kw_only=True)
class Timings:
    """Seconds from the dispatch of the attempt that answered. `None` if a crash lost them."""

    first_token: float | None = None
    total: float | None = None
    last_token: float | None = None


@attrs.frozen
class Citation:
    """A source that an answer rests on. `quote` is the source's own words, where they are given.

    All three come from the web by way of the provider, so treat them as untrusted text.
    """

    url: str = attrs.field(validator=checks.word)
    title: str | None = attrs.field(default=None, validator=checks.text)
    quote: str | None = attrs.field(default=None, validator=checks.text, repr=False)


@attrs.frozen(kw_only=True)
class Result:
    """A sanitized, guarded and committed answer.

    `usage` covers every attempt and epoch of the Run. `model` is the `provider/name` that
    answered, and `report` says what became of each field of the request. `vectors` is for
    embeddings, `speech` for transcriptions, and `details` for what only this provider reports.
    `citations` are those of every step, in order and each once.
    """

    text: str = attrs.field(repr=False)
    finish: Finish
    usage: Usage
    model: str
    run_id: str
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: str = attrs.field(default="", repr=False)
    timings: Timings = Timings()
    attempts: tuple[Attempt, ...] = attrs.field(default=(), repr=False)
    report: tuple[Decision, ...] = attrs.field(default=(), repr=False)
    traces: tuple[Reasoning, ...] = attrs.field(default=(), repr=False)
    vectors: tuple[tuple[float, ...], ...] = attrs.field(default=(), repr=False)
    speech: Speech | None = attrs.field(default=None, repr=False)
    details: dict[str, Any] = attrs.field(factory=dict, repr=False, hash=False)
    citations: tuple[Citation, ...] = attrs.field(default=(), repr=False)
    _turns: tuple[Message, ...] = attrs.field(default=(), repr=False, alias="_turns")
    """The Run's messages. It is empty if the other fields are enough to make them."""
    _layout: Layout = attrs.field(default=(), repr=False, alias="_layout")

    @property
    def message(self) -> Message:
        """The assistant's last turn, with its parts in the order that the provider wants back."""
        for turn in reversed(self._turns):
            if turn.role is Role.ASSISTANT:
                return turn
        parts = arrange(self._layout, self.traces, self.text, self.tool_calls)
        return Message(Role.ASSISTANT, parts)

    @property
    def messages(self) -> tuple[Message, ...]:
        """Every turn that the Run added, to append to the conversation."""
        return self._turns or (self.message,)

    @property
    def response_id(self) -> str | None:
        """The provider's id for the call that gave this answer."""
        return self.attempts[-1].response_id if self.attempts else None

    @property
    def served_model(self) -> str | None:
        """The model that the provider says answered, which may be more exact than `model`."""
        return self.attempts[-1].served_model if self.attempts else None

    def parse(self, kind: type[_T]) -> _T:
        """The text as a value of a type that `output_schema` takes, or raise `invalid_output`.

        The type need not be the one that was asked for, so any process can read the answer.
        """
        try:
            value: _T = shapes.parsed(kind, self.text)
        except (msgspec.DecodeError, RecursionError) as fault:
            name = getattr(kind, "__name__", kind)
            error = SpectreError("invalid_output", f"the answer is not a valid {name}: {fault}")
            error.run_id, error.partial_text = self.run_id, self.text
            error.usage, error.attempts = self.usage, self.attempts
            raise error from None
        return value
