"""Everything that a caller decided about a Run. It is stored, so that any process can go on."""

import hashlib
from typing import Any

import attrs

from spectre._sanitize import Markup
from spectre._values import codec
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

    def digest(self) -> str:
        """Equal for calls that ask for the same answer, however they bound it.

        Fields at their defaults are left out, so that adding one changes no stored digest.
        """
        request = attrs.asdict(
            self.request, recurse=False, filter=lambda field, value: value != field.default
        )
        asked = (request, self.route, self.profile, self.markup, self.extensions, self.guards)
        return hashlib.sha256(codec.canonical(asked)).hexdigest()

    def steered(self, partial_text: str, instruction: str) -> "Spec":
        said = [Message(Role.ASSISTANT, partial_text)] if partial_text.strip() else []
        messages = (*self.request.messages, *said, Message(Role.USER, instruction))
        request = attrs.evolve(self.request, messages=messages)
        return attrs.evolve(self, request=request, input_tokens=None)
