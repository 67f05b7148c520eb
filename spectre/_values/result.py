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
    """Why a model stopped. A Result has `stop`, `tool_calls` or `length`."""

    STOP = "stop"
    """The answer is whole."""
    LENGTH = "length"
    """The answer reached a cap. That is a success only if you set the cap."""
    TOOL_CALLS = "tool_calls"
    """The model asks for tools. In a Result, they are the ones that you run yourself."""
    CONTENT_FILTER = "content_filter"
    """The provider's filter cut the answer, and the Run fails as `incomplete_output`."""
    PAUSE = "pause"
    """The provider paused a long answer. Spectre asks it to go on, in another step."""


@attrs.frozen(kw_only=True)
class Timings:
    """Seconds from the dispatch of the attempt that answered. `None` if a crash lost them.

    They run to its `first_token`, to its `last_token`, and in `total` to its end.
    """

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
    """An answer that has been sanitized, has passed its guards and is committed."""

    text: str = attrs.field(repr=False)
    """The answer of the last step, without its reasoning. An empty one is a success too."""
    finish: Finish
    usage: Usage
    """The tokens and cost of the whole Run: every attempt, and its tools' own calls to models."""
    model: str
    """The `provider/name` that answered."""
    run_id: str
    tool_calls: tuple[ToolCall, ...] = ()
    """The calls that are yours to run, with their parsed arguments."""
    reasoning: str = attrs.field(default="", repr=False)
    """The model's reasoning as text, including what its think blocks held."""
    timings: Timings = Timings()
    attempts: tuple[Attempt, ...] = attrs.field(default=(), repr=False)
    """Each request of this Run to a provider, with its own bill."""
    report: tuple[Decision, ...] = attrs.field(default=(), repr=False)
    """What became of each field of the request."""
    traces: tuple[Reasoning, ...] = attrs.field(default=(), repr=False)
    """The reasoning as the parts that are sent back to the model with `message`."""
    vectors: tuple[tuple[float, ...], ...] = attrs.field(default=(), repr=False)
    """For embeddings: one vector for each text, in order."""
    speech: Speech | None = attrs.field(default=None, repr=False)
    """For transcriptions: the language, the duration and the segments."""
    details: dict[str, Any] = attrs.field(factory=dict, repr=False, hash=False)
    """What only this provider reports."""
    citations: tuple[Citation, ...] = attrs.field(default=(), repr=False)
    """The sources of every step, in order and each once."""
    _turns: tuple[Message, ...] = attrs.field(default=(), repr=False, alias="_turns")
    """The Run's messages. It is empty if the other fields are enough to make them."""
    _layout: Layout = attrs.field(default=(), repr=False, alias="_layout")

    @property
    def message(self) -> Message:
        """The assistant's last message, with its parts in the order that the provider wants."""
        for turn in reversed(self._turns):
            if turn.role is Role.ASSISTANT:
                return turn
        parts = arrange(self._layout, self.traces, self.text, self.tool_calls)
        return Message(Role.ASSISTANT, parts)

    @property
    def messages(self) -> tuple[Message, ...]:
        """Every message that the Run added, to append to a history."""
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

        A class's patterns and recursive unions have five seconds, and then this raises the same.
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
