"""The output log: what a live epoch has made public.

The Run's session appends typed entries, and three kinds of reader take them:

- The Stream's outlet is given each entry as it comes. It is bounded, and holds the session back.
- A follower asks for an excerpt from its cursor. It holds nothing back.
- A checkpoint stores the text that is new since the last one, for followers elsewhere.

Neighbouring text is kept as one string of bytes, so a cursor is an offset in it. Usage reports
and hypotheses are of use only at the moment, so only the outlet sees them.
"""

import contextlib
from collections.abc import Callable, Iterator

import trio

from spectre._request.spec import Spec
from spectre._run.outlet import End, Outlet
from spectre._values.ending import Ending
from spectre._values.events import Hypothesis, InferenceCompleted, ReasoningDelta, UsageUpdate
from spectre._values.output import AsideEntry, Excerpt, TextEntry, UsageEntry, content_class
from spectre._values.text import pieces
from spectre._values.usage import Usage


class OutputLog:
    """Owns one epoch's output. `wake` tells followers of a change, and whether it is only text."""

    __slots__ = (
        "_answered",
        "_content_class",
        "_spec",
        "_wake",
        "authoritative",
        "ending",
        "epoch",
        "frozen",
        "outlet",
        "text",
    )

    def __init__(
        self, epoch: int, spec: Spec, outlet: Outlet | None, wake: Callable[[bool], None]
    ) -> None:
        self.epoch = epoch
        self.outlet = outlet
        self.text = bytearray()
        self.ending: Ending | None = None
        self.frozen: trio.Event | None = None
        self.authoritative = True  # until the store knows better than this copy
        self._spec = spec
        self._wake = wake
        self._answered: Usage | None = None
        self._content_class = content_class(sanitized=spec.markup is not None)

    # The session's side.

    @property
    def full(self) -> bool:
        return self.outlet is not None and self.outlet.full

    async def wait_for_credit(self) -> None:
        if self.outlet is not None:
            await self.outlet.wait_for_credit()

    def add_text(self, text: str) -> None:
        data = text.encode()
        self.text += data
        self._wake(True)
        if (outlet := self.outlet) is None or not outlet.reading:
            return
        if len(data) <= (most := self._spec.limits.max_delta_bytes):
            outlet.put(TextEntry(text, len(data), self._content_class))
        else:
            for piece in pieces(data, most):
                outlet.put(TextEntry(piece.decode(), len(piece), self._content_class))

    def add_reasoning(self, text: str) -> None:
        if self._spec.include_reasoning:
            for piece in pieces(text.encode(), self._spec.limits.max_delta_bytes):
                self._put(AsideEntry(ReasoningDelta, piece.decode(), len(piece)))

    def add_hypothesis(self, text: str, size: int) -> None:
        self._put(AsideEntry(Hypothesis, text, size))

    def add_usage(self, usage: Usage) -> None:
        self._put(UsageEntry(UsageUpdate, usage))

    def _put(self, entry: AsideEntry | UsageEntry) -> None:
        if self.outlet is not None:
            self.outlet.put(entry)

    # The Run's side.

    @contextlib.contextmanager
    def freeze(self) -> Iterator[bytes]:
        """The text so far, to which the session adds nothing until the block is left."""
        self.frozen = thawed = trio.Event()
        try:
            yield bytes(self.text)
        finally:
            self.frozen = None
            thawed.set()

    def mark_answered(self, usage: Usage) -> None:
        self._answered = usage
        self._wake(True)
        self._put(UsageEntry(InferenceCompleted, usage))

    def end(self, ending: Ending) -> None:
        """Publish an ending that is committed."""
        self.ending = ending
        self._wake(False)
        if self.outlet is not None:
            self.outlet.end(ending)

    def disown(self, end: End | None = None) -> None:
        """The epoch is no longer ours. Followers go to the store, and the Stream gets `end`."""
        self.authoritative = False
        self._wake(False)
        if self.outlet is not None and end is not None:
            self.outlet.end(end)

    # A follower's side.

    def excerpt(self, offset: int | None) -> Excerpt:
        return Excerpt(
            epoch=self.epoch,
            sanitized=self._spec.markup is not None,
            text=b"" if offset is None else bytes(self.text[offset:]),
            answered=self._answered,
            ending=self.ending,
        )
