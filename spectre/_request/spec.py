"""Everything that a caller decided about a Run. It is stored, so that any process can go on."""

from typing import Any

import attrs

from spectre._sanitize import Markup
from spectre._values.limits import Limits, Retry
from spectre._values.messages import Message, Role
from spectre._values.money import Budget
from spectre._values.request import Request


@attrs.frozen
class Named:
    """An extension or a guard. Only the name is stored; code is never loaded from a store."""

    name: str
    options: dict[str, Any]


@attrs.frozen(kw_only=True)
class Spec:
    """Here `request.model` is the whole `provider/name`, or empty for a route.

    `input_tokens` is a job's count of its prompt.
    """

    request: Request
    route: str | None = None
    profile: str | None = None
    input_tokens: int | None = None
    markup: Markup | None
    extensions: tuple[Named, ...] = ()
    guards: tuple[Named, ...] = ()
    include_reasoning: bool = False
    budget: Budget
    limits: Limits
    retry: Retry

    @property
    def duration(self) -> float:
        return min(self.limits.max_duration, self.budget.duration or self.limits.max_duration)

    def steered(self, partial_text: str, instruction: str) -> "Spec":
        said = [Message(Role.ASSISTANT, partial_text)] if partial_text.strip() else []
        messages = (*self.request.messages, *said, Message(Role.USER, instruction))
        request = attrs.evolve(self.request, messages=messages)
        return attrs.evolve(self, request=request, input_tokens=None)
