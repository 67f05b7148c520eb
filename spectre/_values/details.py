"""All that a Run has done so far, for an operator to read."""

from collections.abc import Sequence

import attrs

from spectre._values.attempt import Attempt
from spectre._values.messages import Message, ToolCall, ToolResult
from spectre._values.output import Shown
from spectre._values.status import RunStatus
from spectre._values.turn import Approved, Logged, Returned, Said, Started, StepEnded


@attrs.frozen(kw_only=True)
class CallDetails:
    """One tool call. A call that has `started` and has no `result` is running, or is in doubt.

    `call` is as the model made it, and `edited` as an approver changed it. `by` is whoever
    approved, denied or answered it, if they gave a name.
    """

    call: ToolCall
    edited: ToolCall | None = None
    by: str | None = None
    started: bool = False
    result: ToolResult | None = None


@attrs.frozen(kw_only=True)
class StepDetails:
    """One answer of the model's, with the provider calls that it took and the tools that it called.

    `said` is what steers and repairs added to the prompt during the step.
    """

    number: int
    text: str = attrs.field(default="", repr=False)
    reasoning: str = attrs.field(default="", repr=False)
    attempts: tuple[Attempt, ...] = ()
    calls: tuple[CallDetails, ...] = ()
    said: tuple[Message, ...] = ()


@attrs.frozen(kw_only=True)
class RunDetails:
    """A Run's prompt and its steps, of which the last may be unfinished.

    `prompt` is `None` where it was not kept. Without a store, an ended Run keeps its prompt only if
    it was started, was given a `run_id`, or had tools.
    """

    status: RunStatus
    system: str | None = attrs.field(repr=False)
    prompt: tuple[Message, ...] | None = attrs.field(repr=False)
    steps: tuple[StepDetails, ...]


def steps_of(
    status: RunStatus, entries: Sequence[Logged], shown: Shown, current: int
) -> list[StepDetails]:
    """`shown` is the output of the `current` step. The `status` may be newer than the rest."""
    started = {one.item.call_id for one in entries if isinstance(one.item, Started)}
    returned = [one.item for one in entries if isinstance(one.item, Returned)]
    results = {one.result.call_id: one.result for one in returned}
    approved = {one.item.call_id: one.item for one in entries if isinstance(one.item, Approved)}
    names = {call_id: approval.by for call_id, approval in approved.items()}
    names |= {one.result.call_id: one.by for one in returned if one.by}
    answers = {one.step: one.item for one in entries if isinstance(one.item, StepEnded)}
    said: dict[int, list[Message]] = {}
    for one in entries:
        if isinstance(one.item, Said) and not one.item.private:
            said.setdefault(one.step, []).append(one.item.message)
    steps = []
    for number in range(1, min(status.step, current) + 1):
        calls: Sequence[ToolCall] = ()
        if (answer := answers.get(number)) is not None:
            text, reasoning = answer.text or answer.message.text, answer.reasoning
            calls = [part for part in answer.message.content if isinstance(part, ToolCall)]
        elif status.result is not None and number == status.step:
            last = status.result
            text, reasoning, calls = last.message.text, last.reasoning, last.tool_calls
        else:
            text, reasoning = shown.text.decode(), shown.reasoning.decode()
        steps.append(
            StepDetails(
                number=number,
                text=text,
                reasoning=reasoning,
                attempts=tuple(one for one in status.attempts if one.step == number),
                calls=tuple(
                    CallDetails(
                        call=call,
                        edited=approved[call.id].edited if call.id in approved else None,
                        by=names.get(call.id),
                        started=call.id in started,
                        result=results.get(call.id),
                    )
                    for call in calls
                ),
                said=tuple(said.get(number, ())),
            )
        )
    return steps
