"""What a page is shown of a conversation's turns, from a read of them in bulk."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import attrs

import spectre
from spectre import aio
from spectre._store import transcripts
from spectre._values.conversation import Turn
from spectre._values.ending import Ending
from spectre._values.events import (
    ContentClass,
    Delta,
    Event,
    EventKind,
    ReasoningDelta,
    Steered,
    TurnAdded,
)
from spectre._values.messages import File, Image, Part
from spectre._values.output import AsideEntry, EventHeader, ToolEntry
from spectre._values.status import has_outcome
from spectre._values.turn import Said, StepEnded
from spectre._web.disclosure import Disclosure
from spectre._web.event_source import ServerSentEvents, server_sent
from spectre._web.formats import Json

AnyChat: TypeAlias = spectre.Conversation | aio.Conversation

_PAGE = transcripts.PAGE - 1  # One read of the store holds these, and tells that there are no more.
_NEAR_THE_END = 4  # A turn that is looked for is mostly among this many.


async def read(chat: AnyChat, back_to: Callable[[Turn], bool] | None = None) -> list[Turn]:
    """The turns from the newest one that is wanted to the last, or all of them if none is.

    Only that one keeps its attachments' bytes.
    """
    later: list[Turn] = []
    size = _NEAR_THE_END if back_to else _PAGE
    while True:
        page = await chat.turns(limit=size, before=later[-1].run_id if later else None)
        for turn in reversed(page):
            if back_to and back_to(turn):
                return [turn, *reversed(later)]
            later.append(_without_attachments(turn))
        if len(page) < size:
            return later[::-1]
        size = _PAGE


def _without_attachments(turn: Turn) -> Turn:
    def light(part: Part) -> Part:
        return (
            attrs.evolve(part, data=b"") if isinstance(part, Image | File) and part.data else part
        )

    prompt = tuple(attrs.evolve(one, content=[*map(light, one.content)]) for one in turn.prompt)
    return attrs.evolve(turn, prompt=prompt, messages=())


def finished(turns: Iterable[Turn]) -> list[Turn]:
    """The turns before the live one. A message behind that may have been withdrawn already."""
    return list(itertools.takewhile(lambda turn: has_outcome(turn.status), turns))


def as_one_event(turns: Sequence[Turn], disclosure: Disclosure) -> bytes:
    """A browser gets all of an event or none of it, so only the last turn needs a cursor."""
    told: list[tuple[str, Json]] = []
    body, reasoning = ServerSentEvents(disclosure, of_a_conversation=True), disclosure.reasoning
    for turn in turns:
        added = TurnAdded(run_id=turn.run_id, epoch=1, sequence=0, prompt=turn.prompt, replaces=())
        told += filter(None, map(body.describe, (added, *replay(turn, reasoning=reasoning))))
    events = [{"event": name, "data": data} for name, data in told]
    return server_sent(turns[-1].cursor if turns else None, "history", {"events": events})


def replay(turn: Turn, *, reasoning: bool) -> Iterator[Event]:
    """The events that a new follower of a finished turn gets, without their cursors.

    The text of a Result is not also given as a delta.
    """
    run_id, status = turn.run_id, turn.status

    def output(epoch: int, step: int, text: str, thoughts: str) -> Iterator[Event]:
        if thoughts and reasoning:
            yield ReasoningDelta(run_id=run_id, epoch=epoch, step=step, sequence=0, text=thoughts)
        if text:
            kind = ContentClass.PROVISIONAL
            yield Delta(
                run_id=run_id, epoch=epoch, step=step, sequence=0, text=text, content_class=kind
            )

    last_stored = 0
    for logged in turn._entries:
        place = EventHeader(run_id, logged.epoch, logged.step)
        if isinstance(item := logged.item, StepEnded):
            last_stored = logged.step
            yield from output(logged.epoch, logged.step, item.text, item.reasoning)
        elif (entry := ToolEntry.of(item)) is not None:
            yield entry.event(place)
        elif isinstance(item, Said) and item.is_steer:
            yield AsideEntry(Steered, item.message.text, 0).event(place)

    if (result := status.result) is not None:
        text, thoughts = "", result.reasoning
        ending = Ending(EventKind.RESULT, result=result, step=status.step)
    else:
        error = status.error
        assert error is not None
        assert error.kind is not None
        text, thoughts = error.partial_text, ""
        ending = Ending(
            error.kind,
            error,
            usage=status.usage,
            step=status.step,
            calls_in_doubt=error.calls_in_doubt,
        )
    if status.step > last_stored:
        yield from output(status.epoch, status.step, text, thoughts)
    yield ending.event(run_id, status.epoch, 0)
