"""What one live epoch has made public: to its Stream, and to followers in this process."""

from spectre._request.spec import Spec
from spectre._session.outlet import End, Outlet
from spectre._session.watches import Watches
from spectre._store.records import View
from spectre._values.ending import Ending
from spectre._values.events import (
    ContentClass,
    Hypothesis,
    InferenceCompleted,
    ReasoningDelta,
    UsageUpdate,
)
from spectre._values.text import pieces
from spectre._values.usage import Usage


class Transcript:
    __slots__ = (
        "_answered",
        "_content_class",
        "_most",
        "_uid",
        "_wants_reasoning",
        "_watches",
        "current",
        "ending",
        "epoch",
        "outlet",
        "text",
    )

    def __init__(
        self, uid: str, epoch: int, spec: Spec, watches: Watches, outlet: Outlet | None
    ) -> None:
        self.epoch = epoch
        self.outlet = outlet
        self.text = bytearray()
        self.ending: Ending | None = None
        self.current = True  # until the store knows better than this copy
        self._uid = uid
        self._watches = watches
        self._answered: Usage | None = None
        self._most = spec.limits.max_delta_bytes
        self._wants_reasoning = spec.include_reasoning
        self._content_class = content_class(sanitized=spec.markup is not None)

    def add_text(self, text: str) -> None:
        data = text.encode()
        self.text += data
        self._watches.announce(self._uid, only_text=True)
        if (outlet := self.outlet) is None or not outlet.reading:
            return
        if len(data) <= self._most:
            outlet.put_delta(text, len(data), self._content_class)
        else:
            for piece in pieces(data, self._most):
                outlet.put_delta(piece.decode(), len(piece), self._content_class)

    def add_reasoning(self, text: str) -> None:
        if self._wants_reasoning and self.outlet is not None:
            for piece in pieces(text.encode(), self._most):
                self.outlet.put_text(ReasoningDelta, piece.decode(), len(piece))

    def add_hypothesis(self, text: str, size: int) -> None:
        if self.outlet is not None:
            self.outlet.put_text(Hypothesis, text, size)

    def add_usage(self, usage: Usage) -> None:
        if self.outlet is not None:
            self.outlet.put_usage(UsageUpdate, usage)

    def mark_answered(self, usage: Usage) -> None:
        self._answered = usage
        self._watches.announce(self._uid, only_text=True)
        if self.outlet is not None:
            self.outlet.put_usage(InferenceCompleted, usage)

    def end(self, ending: Ending) -> None:
        """Publish an ending that is committed."""
        self.ending = ending
        self._watches.announce(self._uid)
        if self.outlet is not None:
            self.outlet.end(ending)

    def retire(self, end: End | None = None) -> None:
        """The epoch is no longer ours. Followers go to the store, and the Stream gets `end`."""
        self.current = False
        self._watches.announce(self._uid)
        if self.outlet is not None and end is not None:
            self.outlet.end(end)

    def view(self, offset: int | None) -> View:
        text = b"" if offset is None else bytes(self.text[offset:])
        return View(
            epoch=self.epoch,
            sanitized=self._content_class is ContentClass.PROVISIONAL,
            text=text,
            answered=self._answered,
            ending=self.ending,
        )


def content_class(*, sanitized: bool) -> ContentClass:
    return ContentClass.PROVISIONAL if sanitized else ContentClass.UNSANITIZED
