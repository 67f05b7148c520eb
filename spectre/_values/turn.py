"""What a Run has added to its conversation, as a list of committed entries.

The list only grows, and `Turn` is what it adds up to. The Run's owner, an owner that adopts it and
an operator who decides a call all read the same entries through this class, so they agree on which
calls have run, which wait, and which are in doubt.

    StepEnded -> Called -> (Asked -> Approved ->) Started -> Returned

A call that is denied, or whose arguments are wrong, goes straight to Returned. A step that the
provider paused has no calls, and the next one goes on with its answer.
"""

from collections.abc import Iterable
from typing import TypeAlias

import attrs

from spectre._values.messages import Message, Role, ToolCall, ToolResult
from spectre._values.result import Result


@attrs.frozen
class StepEnded:
    """An answer that asks for tools, or that the provider paused.

    `text` and `reasoning` are as readers were shown them. `answer` is kept only if some of the
    calls are the caller's, since the Run then ends with it. `paused` is the raw text of a step that
    was paused, which is sanitized again together with the rest of its answer.
    """

    message: Message
    text: str
    reasoning: str
    answer: Result | None = None
    paused: str = ""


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
    """A turn that a steer or a repair added. A `private` one is only for the model."""

    message: Message
    private: bool = False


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

    __slots__ = ("_after", "_before", "_private", "_step", "entries")

    def __init__(self, entries: Iterable[Logged] = ()) -> None:
        self._load(entries)

    def _load(self, entries: Iterable[Logged]) -> None:
        self.entries: list[Logged] = []
        self._before: tuple[Message, ...] = ()
        self._step: _Step | None = None
        self._after: tuple[Message, ...] = ()
        self._private: set[int] = set()  # the `id` of each private message
        for logged in entries:
            self.add(logged)

    def add(self, logged: Logged) -> None:
        assert logged.position == len(self.entries) + 1, "entries are added in order, once"
        self.entries.append(logged)
        match logged.item, self._step:
            case StepEnded() as ended, _:
                self._before, self._step, self._after = self.to_send(), _Step(ended), ()
            case Said(message, private), _:
                self._after += (message,)
                if private:
                    self._private.add(id(message))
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

    def was_approved(self, call_id: str) -> bool:
        return any(logged.item == Approved(call_id) for logged in self.entries)

    @property
    def unanswered(self) -> list[ToolCall]:
        step = self._step
        return [c for id, c in step.calls.items() if id not in step.results] if step else []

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
    def last_message(self) -> Message:
        """What the model said in the last step that has ended."""
        assert self._step is not None
        return self._step.ended.message

    @property
    def last_answer(self) -> Result | None:
        """The answer with which the Run ends, because the caller has calls of its own to run."""
        return self._step.ended.answer if self._step and not self._after else None

    def _steps_of_answer(self) -> list[tuple[Logged, StepEnded]]:
        """The stored steps that are part of the Run's answer: paused ones, and one handed back."""
        steps: list[tuple[Logged, StepEnded]] = []
        for logged in self.entries:
            if isinstance(ended := logged.item, StepEnded):
                called = any(isinstance(part, ToolCall) for part in ended.message.content)
                steps = [*steps, (logged, ended)] if ended.answer or not called else []
            elif isinstance(logged.item, Said):
                steps = []
        return steps

    @property
    def paused_text(self) -> str:
        """The raw start of the answer that the last step goes on with."""
        return "".join(step.paused for _, step in self._steps_of_answer())

    def withhold_answer(self) -> list[Logged]:
        """Take an answer that was not approved out of the entries. Returns those that changed."""
        changed = {}
        for logged, step in self._steps_of_answer():
            calls = [part for part in step.message.content if isinstance(part, ToolCall)]
            empty = StepEnded(Message(Role.ASSISTANT, calls), "", "")
            changed[logged.position] = attrs.evolve(logged, item=empty)
        if changed:
            self._load([changed.get(logged.position, logged) for logged in self.entries])
        return list(changed.values())

    def messages(self, *, handing_back: bool = False) -> tuple[Message, ...]:
        """The turns so far, for the caller's history."""
        turns = self.to_send(handing_back=handing_back)
        return tuple(turn for turn in turns if id(turn) not in self._private)

    def to_send(self, *, handing_back: bool = False) -> tuple[Message, ...]:
        """The turns for the model. Each call has a result, unless it is handed to the caller."""
        if (step := self._step) is None:
            return self._after
        answer = step.ended.message
        results = [
            step.results.get(call.id) or _no_result(call.id, started=call.id in step.started)
            for call in answer.content
            if isinstance(call, ToolCall) and (call.id in step.calls or not handing_back)
        ]
        turns = (answer, Message(Role.TOOL, results))
        return (*self._before, *(turn for turn in turns if turn.content), *self._after)


def _no_result(call_id: str, *, started: bool) -> ToolResult:
    if started:
        return refusal(call_id, "This call was cut off. It may or may not have taken effect.")
    return refusal(call_id, "This call was not run, because its turn was stopped first.")
