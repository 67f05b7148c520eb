"""What a Run has added to its conversation, as a list of committed entries.

The list only grows, and `Turn` is what it adds up to. The Run's owner, an owner that adopts it and
an operator who decides a call all read the same entries through this class, so they agree on which
calls have run, which wait, and which are in doubt.

    StepEnded -> Called -> (Asked -> Approved ->) Started -> Returned

A call that is denied, or whose arguments are wrong, goes straight to Returned.
"""

from collections.abc import Iterable
from typing import TypeAlias

import attrs

from spectre._values.messages import Message, Role, ToolCall, ToolResult
from spectre._values.result import Result


@attrs.frozen
class StepEnded:
    """An answer that asks for tools. `text` and `reasoning` are as readers were shown them.

    `answer` is kept only if some of the calls are the caller's, since the Run then ends with it.
    """

    message: Message
    text: str
    reasoning: str
    answer: Result | None = None


@attrs.frozen
class Called:
    call: ToolCall


@attrs.frozen
class Asked:
    call: ToolCall


@attrs.frozen
class Approved:
    call_id: str


@attrs.frozen
class Started:
    """The intent to run a call. From here on it may have had its effect."""

    call_id: str
    idempotent: bool


@attrs.frozen
class Returned:
    result: ToolResult


@attrs.frozen
class Said:
    """A turn that a steer added."""

    message: Message


Item: TypeAlias = StepEnded | Called | Asked | Approved | Started | Returned | Said


@attrs.frozen
class Logged:
    """An item in its place. Positions count from 1."""

    position: int
    epoch: int
    step: int
    item: Item


def refusal(call_id: str, why: str) -> ToolResult:
    return ToolResult(call_id, why, is_error=True)


def denial(call_id: str, reason: str) -> Returned:
    why = "This call was denied, and was not run."
    return Returned(refusal(call_id, f"{why} The reason: {reason}" if reason else why))


@attrs.define
class _Step:
    ended: StepEnded
    calls: dict[str, ToolCall] = attrs.Factory(dict)
    undecided: dict[str, ToolCall] = attrs.Factory(dict)
    approved: set[str] = attrs.Factory(set)
    started: dict[str, bool] = attrs.Factory(dict)
    results: dict[str, ToolResult] = attrs.Factory(dict)


class Turn:
    """Owns a Run's entries. Its questions about calls are about those of the last step."""

    __slots__ = ("_after", "_before", "_step", "entries")

    def __init__(self, entries: Iterable[Logged] = ()) -> None:
        self.entries: list[Logged] = []
        self._before: tuple[Message, ...] = ()
        self._step: _Step | None = None
        self._after: tuple[Message, ...] = ()
        for logged in entries:
            self.add(logged)

    def add(self, logged: Logged) -> None:
        assert logged.position == len(self.entries) + 1, "entries are added in order, once"
        self.entries.append(logged)
        match logged.item, self._step:
            case StepEnded() as ended, _:
                self._before, self._step, self._after = self.messages(), _Step(ended), ()
            case Said(message), _:
                self._after += (message,)
            case Called(call), _Step() as step:
                step.calls[call.id] = call
            case Asked(call), _Step() as step:
                step.undecided[call.id] = call
            case Approved(call_id), _Step() as step:
                step.approved.add(step.undecided.pop(call_id).id)
            case Started(call_id, idempotent), _Step() as step:
                step.started[call_id] = idempotent
            case Returned(result), _Step() as step:
                step.undecided.pop(result.call_id, None)
                step.results[result.call_id] = result

    @property
    def undecided(self) -> tuple[ToolCall, ...]:
        return tuple(self._step.undecided.values()) if self._step else ()

    def was_asked(self, call_id: str) -> bool:
        """Whether this call, of any step, needed approval."""
        items = (logged.item for logged in self.entries)
        return any(isinstance(item, Asked) and item.call.id == call_id for item in items)

    @property
    def due(self) -> list[ToolCall]:
        """The calls that have no result and may run. Approved ones wait for the last decision."""
        if (step := self._step) is None:
            return []
        held = step.undecided.keys() | step.approved if step.undecided else set()
        return [c for id, c in step.calls.items() if id not in step.results and id not in held]

    @property
    def cut_off(self) -> tuple[ToolCall, ...]:
        """The calls that were started and have no result."""
        if (step := self._step) is None:
            return ()
        return tuple(step.calls[id] for id in step.started if id not in step.results)

    def may_repeat(self, call: ToolCall) -> bool:
        return self._step is not None and self._step.started[call.id]

    @property
    def last_answer(self) -> Result | None:
        """The answer with which the Run ends, because the caller has calls of its own to run."""
        return self._step.ended.answer if self._step and not self._after else None

    def messages(self, *, handing_back: bool = False) -> tuple[Message, ...]:
        """The turns so far. Each call has a result, unless it is being handed to the caller."""
        if (step := self._step) is None:
            return self._after
        results = [
            step.results.get(call.id) or _no_result(call.id, started=call.id in step.started)
            for call in step.ended.message.content
            if isinstance(call, ToolCall) and (call.id in step.calls or not handing_back)
        ]
        return (*self._before, step.ended.message, Message(Role.TOOL, results), *self._after)


def _no_result(call_id: str, *, started: bool) -> ToolResult:
    if started:
        return refusal(call_id, "This call was cut off. It may or may not have taken effect.")
    return refusal(call_id, "This call was not run, because its turn was stopped first.")
