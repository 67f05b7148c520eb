"""The entries of a Run's output log. Each kind knows the event that a reader is given for it."""

from collections.abc import Iterator
from typing import TypeAlias

import attrs
import msgspec

from spectre._values import events
from spectre._values.ending import Ending
from spectre._values.events import ContentClass, Event
from spectre._values.text import pieces
from spectre._values.usage import Usage


class Place(msgspec.Struct, gc=False):
    """Where an entry stands for one reader. Its fields are those that every event has."""

    run_id: str
    epoch: int
    sequence: int = 0
    cursor: str | None = None


class TextEntry(msgspec.Struct, frozen=True, gc=False):
    """Visible text, of `size` bytes."""

    text: str
    size: int
    content_class: ContentClass

    def event(self, at: Place) -> Event:
        # Spelt out, since this is made for every token.
        return events.Delta(
            run_id=at.run_id,
            epoch=at.epoch,
            sequence=at.sequence,
            cursor=at.cursor,
            text=self.text,
            content_class=self.content_class,
        )


class AsideEntry(msgspec.Struct, frozen=True, gc=False):
    """Text that is not part of the answer: reasoning, or a guess at what is being said."""

    kind: type[events.ReasoningDelta | events.Hypothesis]
    text: str
    size: int

    def event(self, at: Place) -> Event:
        return self.kind(**msgspec.structs.asdict(at), text=self.text)


class UsageEntry(msgspec.Struct, frozen=True):
    """The Run's usage: so far, or at the moment when its answer was stored."""

    kind: type[events.UsageUpdate | events.InferenceCompleted]
    usage: Usage
    size: int = 0

    def event(self, at: Place) -> Event:
        return self.kind(**msgspec.structs.asdict(at), usage=self.usage)


class EndEntry(msgspec.Struct, frozen=True):
    ending: Ending

    def event(self, at: Place) -> Event:
        return self.ending.event(at.run_id, at.epoch, at.sequence, at.cursor)


Entry: TypeAlias = TextEntry | AsideEntry | UsageEntry | EndEntry


@attrs.frozen(kw_only=True)
class Excerpt:
    """What one epoch's log holds past some offset in its text, from memory or from the store."""

    epoch: int
    sanitized: bool
    text: bytes
    answered: Usage | None
    ending: Ending | None

    @property
    def outcome(self) -> Ending | None:
        """The ending, if it is the whole Run's."""
        replaced = self.ending is not None and self.ending.kind is events.EventKind.SUPERSEDED
        return None if replaced else self.ending

    def entries(self, most_bytes: int) -> Iterator[Entry]:
        for piece in pieces(self.text, most_bytes):
            yield TextEntry(piece.decode(), len(piece), content_class(sanitized=self.sanitized))
        if self.answered is not None:
            yield UsageEntry(events.InferenceCompleted, self.answered)
        if self.ending is not None:
            yield EndEntry(self.ending)


def content_class(*, sanitized: bool) -> ContentClass:
    return ContentClass.PROVISIONAL if sanitized else ContentClass.UNSANITIZED
