"""Repairs a history that providers would refuse.

They refuse an empty assistant turn, a tool call that is not followed at once by its result, and a
result without its call. Left as it is, such a history would fail on every later call too.
"""

import itertools
from collections.abc import Sequence

import attrs

from spectre._values.messages import Message, Reasoning, Role, Text, ToolCall, ToolResult
from spectre._values.report import Decision, Disposition

_NO_RESULT = "No result was recorded for this call."


@attrs.frozen
class Placed:
    """A message, with the paths that it and its parts have in the history that the caller wrote."""

    message: Message
    path: str
    moved: Sequence[str] | None = None
    """The path of each part, or `None` if all are still where they were."""

    @property
    def paths(self) -> Sequence[str]:
        if self.moved is not None:
            return self.moved
        return [f"{self.path}.content[{n}]" for n in range(len(self.message.content))]

    def followed_by(self, other: "Placed") -> "Placed":
        """One message with the parts of both."""
        content = (*self.message.content, *other.message.content)
        message = attrs.evolve(self.message, content=content)
        return Placed(message, self.path, (*self.paths, *other.paths))


def mended(history: list[Placed], decisions: list[Decision], *, prefill: bool) -> list[Placed]:
    """Adds a decision for each change. With `prefill`, the last turn is left as it is."""
    if len(history) == 1 and history[0].message.role is not Role.TOOL:
        return history
    if prefill:
        return mended(history[:-1], decisions, prefill=False) + history[-1:]
    return _paired(_without_empty_turns(history, decisions), decisions)


def _without_empty_turns(history: list[Placed], decisions: list[Decision]) -> list[Placed]:
    kept: list[Placed] = []
    after_gap = False
    for one, following in itertools.zip_longest(history, history[1:]):
        message = one.message
        if _is_empty(message, goes_on=not following or following.message.role is Role.ASSISTANT):
            reason = "providers refuse an assistant turn with no text and no call"
            decisions.append(Decision(one.path, Disposition.DROPPED, reason))
            after_gap = True
            continue
        # Some chat templates refuse two user turns in a row.
        if after_gap and kept and _are_one_users(kept[-1].message, message):
            kept[-1] = kept[-1].followed_by(one)
        else:
            kept.append(one)
        after_gap = False
    return kept


def _are_one_users(one: Message, other: Message) -> bool:
    return one.role is other.role is Role.USER and one.name == other.name


def _is_empty(message: Message, *, goes_on: bool) -> bool:
    if message.role is not Role.ASSISTANT:
        return False
    for part in message.content:
        if isinstance(part, Text):
            if part.text and not part.text.isspace():
                return False
        # Signed reasoning is needed by an answer that is carried on, as after a pause.
        elif not isinstance(part, Reasoning) or (goes_on and (part.signature or part.encrypted)):
            return False
    return True


@attrs.define
class _Step:
    """A turn, the results of its calls, and the path of each call that has no result yet."""

    turn: Placed
    results: list[Placed] = attrs.Factory(list)
    unanswered: dict[str, list[str]] = attrs.Factory(dict)


def _paired(history: list[Placed], decisions: list[Decision]) -> list[Placed]:
    steps: list[_Step] = []
    callers: dict[str, _Step] = {}  # The latest step to use each id, since servers reuse them.
    for one in history:
        message = one.message
        if message.role is Role.TOOL:
            _share_out(one, steps, callers, decisions)
            continue
        last = steps[-1] if steps else None
        if message.role is Role.ASSISTANT and last and last.unanswered and not last.results:
            # One answer was written as several turns, and its results follow the last of them.
            step, last.turn = last, last.turn.followed_by(one)
        else:
            steps.append(step := _Step(one))
        if message.role is Role.ASSISTANT:
            for part, path in zip(message.content, one.paths, strict=True):
                if isinstance(part, ToolCall):
                    step.unanswered.setdefault(part.id, []).append(path)
                    callers[part.id] = step
    paired: list[Placed] = []
    for step in steps:
        paired += step.turn, *step.results
        for id, paths in step.unanswered.items():
            for path in paths:
                reason = "the call has no result in the history, so the model is told that"
                decisions.append(Decision(f"{path}.result", Disposition.DROPPED, reason))
                result = ToolResult(id, _NO_RESULT, is_error=True)
                paired.append(Placed(Message(Role.TOOL, result), step.turn.path, [path]))
    return paired


def _share_out(
    results: Placed, steps: list[_Step], callers: dict[str, _Step], decisions: list[Decision]
) -> None:
    """Puts each result of a tool message behind its call, or else makes it a user's turn."""
    latest, shares = steps[-1] if steps else None, list[tuple[_Step | None, ToolResult, str]]()
    for part, path in zip(results.message.content, results.paths, strict=True):
        assert isinstance(part, ToolResult)
        step = callers.get(part.call_id)
        if step and step.unanswered.get(part.call_id):
            step.unanswered[part.call_id].pop()
            shares.append((step, part, path))
        else:
            shares.append((None, part, path))
    if latest and all(step is latest for step, _, _ in shares):
        latest.results.append(results)
        return
    for step, part, path in shares:
        if step is None:
            reason = "the result's call is not in the history, so it is sent as the user's text"
            decisions.append(Decision(f"{path}.call_id", Disposition.DROPPED, reason))
            steps.append(_Step(_as_users(part, results.path, path)))
            continue
        if step is not latest:
            reason = "a result must follow its call, so it was moved there"
            decisions.append(Decision(f"{path}.position", Disposition.DROPPED, reason))
        step.results.append(Placed(Message(Role.TOOL, part), results.path, [path]))


def _as_users(result: ToolResult, place: str, path: str) -> Placed:
    heading = f"{'Error from' if result.is_error else 'Returned by'} tool call {result.call_id}:\n"
    inner = (f"{path}.content[{n}]" for n in range(len(result.content)))
    return Placed(Message(Role.USER, [heading, *result.content]), place, [path, *inner])
