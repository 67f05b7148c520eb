"""Drives a decoder as the runtime does, and keeps what it said."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

import attrs
import trio

from spectre import Dispatch, Finish, SpectreError, ToolCall, Usage
from spectre.adapter import (
    Decoder,
    ProviderArguments,
    ProviderCompleted,
    ProviderDelta,
    ProviderEvent,
    ProviderFailed,
    ProviderReasoning,
    ProviderStarted,
    ProviderUsage,
    Transport,
)
from spectre_conformance._check import Breach, show

_MAX_EVENTS = 100_000
_LINGER = 2.0
_OUTCOME = ("text", "answer", "reasoning", "tool_calls", "finish", "usage", "request_id")
_Output = ProviderDelta | ProviderReasoning | ProviderArguments


@attrs.define
class Decoded:
    """`ending` is the first terminal event, or the `SpectreError` that was raised instead."""

    batches: list[Sequence[ProviderEvent]] = attrs.Factory(list)
    events: list[ProviderEvent] = attrs.Factory(list)
    ending: ProviderCompleted | SpectreError | None = None

    def add(self, batch: Sequence[ProviderEvent]) -> None:
        if not isinstance(batch, Sequence):
            raise Breach(f"{show(batch)} in place of a sequence of events")
        self.batches.append(batch)
        for event in batch:
            if not isinstance(event, ProviderEvent):
                raise Breach(f"{show(event)} in place of an event")
            self.events.append(event)
            if self.ending is None and isinstance(event, ProviderCompleted | ProviderFailed):
                self.ending = event if isinstance(event, ProviderCompleted) else event.error
        if len(self.events) > _MAX_EVENTS:
            raise Breach(f"events without end, such as {show(self.events[-1])}")

    def feed(self, decoder: Decoder, items: Iterable[Any]) -> None:
        """An item of `None` is the end of the body. Nothing is fed after the ending."""
        for item in items:
            if self.ending is not None:
                return
            try:
                self.add(decoder.finish() if item is None else decoder.feed(item))
                while batch := decoder.more():
                    self.add(batch)
            except SpectreError as error:
                self.ending = self.ending or error
            except Exception as error:
                error.add_note("at the end of the body" if item is None else f"given {show(item)}")
                raise

    async def step(self, decoder: Decoder, transport: Transport) -> Any:
        """Receive one item, decode it and return it."""
        item = None
        try:
            with trio.move_on_after(_LINGER if decoder.finishing else float("inf")):
                item = await transport.receive()
        except SpectreError as error:
            if not decoder.finishing:
                self.ending = error
        self.feed(decoder, [item])
        return item

    async def read(self, decoder: Decoder, transport: Transport) -> list[Any]:
        """Read to the ending, and return the items."""
        items = []
        while self.ending is None and (item := await self.step(decoder, transport)) is not None:
            items.append(item)
        return items

    async def read_text(self, decoder: Decoder, transport: Transport, size: int = 1) -> None:
        """Read until this many bytes of text have come."""
        while sum(len(utf8(e.text)) for e in self.events if isinstance(e, ProviderDelta)) < size:
            if self.ending is not None or await self.step(decoder, transport) is None:
                raise Breach(f"too little text before the ending {show(self.ending)}")

    @property
    def text(self) -> str:
        return self.output(ProviderDelta)

    @property
    def answer(self) -> str:
        """The text that the runtime would commit."""
        stated = self.ending.final_text if isinstance(self.ending, ProviderCompleted) else None
        return self.text if stated is None else stated

    @property
    def reasoning(self) -> str:
        return self.output(ProviderReasoning)

    def output(self, kind: type[_Output]) -> str:
        data = b"".join([utf8(event.text) for event in self.events if isinstance(event, kind)])
        try:
            # The second pass joins the surrogate pairs that fell across deltas.
            text = data.decode(errors="surrogatepass")
            return text.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            raise Breach(f"deltas that are not whole UTF-8 together: {show(data)}") from None

    @property
    def has_text(self) -> bool:
        return any(isinstance(event, ProviderDelta) and event.text for event in self.events)

    @property
    def request_id(self) -> str | None:
        return next((e.request_id for e in self.events if isinstance(e, ProviderStarted)), None)

    @property
    def finish(self) -> Finish | None:
        return self.ending.finish if isinstance(self.ending, ProviderCompleted) else None

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self.ending.tool_calls if isinstance(self.ending, ProviderCompleted) else ()

    @property
    def error(self) -> SpectreError | None:
        return self.ending if isinstance(self.ending, SpectreError) else None

    @property
    def dispatch(self) -> Dispatch:
        """The dispatch that the runtime would record for a call that ended this way."""
        if self.finish or any(isinstance(event, _Output) and event.text for event in self.events):
            return Dispatch.ANSWERED
        if self.error and self.error.dispatch:
            return self.error.dispatch
        reported = any(isinstance(event, ProviderFailed) for event in self.events)
        return Dispatch.REFUSED if reported else Dispatch.UNKNOWN

    @property
    def overflowed(self) -> bool:
        return getattr(self.ending, "code", None) == "provider_stream_overflow"

    @property
    def usage(self) -> dict[str, int | Decimal]:
        """The last value reported for each figure."""
        reports = [figures(e.usage) for e in self.events if isinstance(e, ProviderUsage)]
        return {name: value for report in reports for name, value in report.items()}

    @property
    def story(self) -> str:
        ending = f"the finish {self.finish}" if self.finish else show(self.error)
        return f"the text {show(self.text)} and {ending if self.ending else 'no ending'}"

    def expect(self, text: str | None = None) -> None:
        """The reply completed, with this text or else with any."""
        if self.finish is None or not self.text or text not in (None, self.text):
            wanted = "a whole reply" if text is None else f"the whole reply {show(text)}"
            raise Breach(f"{self.story} in place of {wanted}")
        if text not in (None, self.answer):
            raise Breach(f"the final_text {show(self.answer)} in place of {show(text)}")

    def expect_same(self, other: "Decoded", *parts: str) -> None:
        """These properties, or else all that make up an outcome, are as in the other reading."""
        if (self.finish is None) != (other.finish is None):
            raise Breach(f"{self.story} in place of {other.story}")
        for part in parts or _OUTCOME:
            if (found := getattr(self, part)) != (wanted := getattr(other, part)):
                raise Breach(f"the {part} {show(found)} in place of {show(wanted)}")

    def expect_billable(self) -> None:
        """The provider may have done the work, so the failure is neither free nor safe to retry."""
        if self.dispatch in (Dispatch.NOT_SENT, Dispatch.REFUSED):
            raise Breach(f"{show(self.ending)}, which counts as {self.dispatch} and not as unknown")

    def expect_one_start(self) -> None:
        starts = [at for at, event in enumerate(self.events) if isinstance(event, ProviderStarted)]
        if starts[:1] != [0]:
            raise Breach(f"a reply that begins with {show(self.events[:1])}")
        if len(starts) > 1:
            raise Breach(f"a second ProviderStarted as event {starts[1]}")

    def expect_one_ending(self) -> None:
        for at, event in enumerate(self.events):
            if isinstance(event, ProviderCompleted | ProviderFailed):
                if later := self.events[at + 1 :]:
                    raise Breach(f"{show(later[0])} after {show(event)}")
                return
        raise Breach(f"no terminal event, but {self.story}")

    def expect_numbering(self) -> None:
        numbers = [event.sequence for event in self.events]
        if all(number is None for number in numbers):
            return
        for at, (number, last) in enumerate(zip(numbers, [None, *numbers], strict=False)):
            if not isinstance(number, int) or number < 0 or last not in (None, number - 1):
                raise Breach(f"{show(self.events[at])} in the series {numbers[: at + 2][-4:]}")


def utf8(text: str | bytes) -> bytes:
    return text.encode(errors="surrogatepass") if isinstance(text, str) else text


def figures(usage: Usage) -> dict[str, int | Decimal]:
    return attrs.asdict(usage, filter=lambda _, value: isinstance(value, int | Decimal))


def describe_calls(calls: Iterable[ToolCall]) -> str:
    """A call's own `repr` hides its arguments."""
    return show([f"{call.id}: {call.name}({call.arguments})" for call in calls])
