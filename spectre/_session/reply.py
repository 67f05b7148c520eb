"""One attempt's reply as it arrives: sequence check, then meter, then sanitizer. No I/O.

Neighbouring deltas are handled as one where that changes nothing. Where a limit would trip, they
are taken singly, so the outcome and the partial text never depend on how events were batched.
"""

from collections.abc import Sequence

import attrs
import msgspec

from spectre._budget.progress import Progress as Mark
from spectre._sanitize import Incremental
from spectre._session.transcript import Transcript
from spectre._store.records import Closing
from spectre._values.errors import UNBILLED, Dispatch, SpectreError
from spectre._values.limits import Limits
from spectre._values.request import Operation
from spectre._values.text import valid
from spectre._values.usage import NOTHING, UNAVAILABLE, Quality, Usage, total
from spectre.adapter import (
    ProviderArguments,
    ProviderCompleted,
    ProviderDelta,
    ProviderEvent,
    ProviderFailed,
    ProviderHypothesis,
    ProviderReasoning,
    ProviderStarted,
    ProviderUsage,
)

_OUTPUTS = frozenset({ProviderDelta, ProviderReasoning, ProviderArguments})


@attrs.define(eq=False)
class Reply:
    mark: Mark
    earlier: Usage
    limits: Limits
    sanitizer: Incremental
    transcript: Transcript
    raw: bytearray = attrs.field(factory=bytearray, init=False)
    reasoning: bytearray = attrs.field(factory=bytearray, init=False)
    sent: bool = attrs.field(default=False, init=False)
    last: ProviderCompleted | ProviderFailed | None = attrs.field(default=None, init=False)
    revisions: int = attrs.field(default=0, init=False)
    _hypothesis: str = attrs.field(default="", init=False)
    _begun: bool = attrs.field(default=False, init=False)
    _unpublished: bool = attrs.field(default=False, init=False)
    _published: Usage = attrs.field(default=NOTHING, init=False)

    @property
    def has_output(self) -> bool:
        """Live audio counts once it is sent: it is billed, and cannot be sent again."""
        meter = self.mark.meter
        return meter.size > 0 or meter.heard > 0 or isinstance(self.last, ProviderCompleted)

    def replay(self, raw: bytes, reasoning: bytes) -> None:
        """Bring the sanitizer to where a checkpoint left it."""
        self.reasoning += reasoning
        self._take_text(raw.decode(), raw)

    def advance(self, events: Sequence[ProviderEvent]) -> None:
        """Raises if the events break a limit or the contract, after taking those before."""
        if len(events) > self.limits.max_events_per_item:
            raise _overflow(f"{len(events)} events from one item", "max_events_per_item")
        mark = self.mark
        # At a model's own pace, nearly every batch is this.
        only = events[0] if len(events) == 1 and mark.sequence is None else None
        if type(only) is ProviderDelta and only.sequence is None and only.text:
            self._begun = True
            self._take(ProviderDelta, [only.text])
            return
        kind: type | None = None
        run: list[str | bytes] = []
        for event in events:
            if type(event) is not kind:
                self._take(kind, run)
                kind, run = type(event), []
                if not isinstance(event, ProviderEvent):
                    raise _breach(f"a {kind.__name__}, which is no ProviderEvent")
            numbered = event.sequence is not None or mark.sequence is not None
            if numbered and (fault := self._number(event.sequence)):
                self._take(kind, run)
                raise fault
            self._begun = True
            if kind in _OUTPUTS:
                if text := event.text:  # type: ignore[union-attr]
                    run.append(text)
            else:
                self._note(event)
                if self.last is not None:
                    return
        self._take(kind, run)

    def _number(self, sequence: int | None) -> SpectreError | None:
        last = self.mark.sequence
        if last is None and self._begun:
            return _breach(f"event number {sequence} after unnumbered events")
        if not isinstance(sequence, int) or sequence < 0 or last not in (None, sequence - 1):
            return _breach(f"event number {sequence} after number {last}")
        self.mark.sequence = sequence
        return None

    def _note(self, event: ProviderEvent) -> None:
        mark = self.mark
        match event:
            case ProviderStarted(request_id=request_id):
                mark.request_id = mark.request_id or request_id
            case ProviderUsage(usage=usage):
                mark.meter.report(usage)
                self._unpublished = True
            case ProviderHypothesis(text=text) if text != self._hypothesis:
                if (size := len(valid(text).encode())) > self.limits.max_delta_bytes:
                    raise _overflow(f"a hypothesis of {size} bytes", "max_delta_bytes")
                self._hypothesis = text
                self.revisions += 1
                self.transcript.add_hypothesis(valid(text), size)
            case ProviderFailed():
                self.last = event
            case ProviderCompleted():
                self._complete(event)

    def _complete(self, event: ProviderCompleted) -> None:
        mark = self.mark
        if event.tool_calls and not mark.argument_bytes:
            size = sum(len(msgspec.json.encode(call.arguments)) for call in event.tool_calls)
            mark.meter.add(0, size)
            if mark.meter.size > self.limits.max_reply_bytes:
                raise self._too_large()
        self.reasoning += mark.reasoning_joiner.flush().encode()
        rest = mark.text_joiner.flush()
        self._take_text(rest, rest.encode())
        if tail := self.sanitizer.finish():
            self.transcript.add_text(tail)
        self.last = event

    def _take(self, kind: type | None, run: list[str | bytes]) -> None:
        if not run:
            return
        mark = self.mark
        joiner = mark.text_joiner if kind is ProviderDelta else mark.reasoning_joiner
        try:
            text = "".join(run)  # type: ignore[arg-type]
            data = text.encode()
        except (TypeError, UnicodeEncodeError):
            pass
        else:
            if joiner.idle and self._refusal(len(run), len(data)) is None:
                mark.meter.add(len(run), len(data))
                self._keep(kind, text, data)
                return
        texts = []
        try:
            for piece in run:
                size = len(
                    piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece
                )
                refusal = self._refusal(1, size)
                mark.meter.add(1, size)
                if refusal is not None:
                    raise refusal
                texts.append("?" * size if kind is ProviderArguments else joiner.feed(piece))
        finally:
            text = "".join(texts)
            self._keep(kind, text, text.encode())

    def _refusal(self, deltas: int, size: int) -> SpectreError | None:
        if size > self.limits.max_delta_bytes:
            return _overflow(f"a delta of {size} bytes", "max_delta_bytes")
        if self.mark.meter.size + size > self.limits.max_reply_bytes:
            return self._too_large()
        return self.mark.meter.refusal(deltas, size)

    def _too_large(self) -> SpectreError:
        return SpectreError(
            "provider_response_too_large",
            f"the reply passed {self.limits.max_reply_bytes} bytes: set max_output_tokens, or "
            "raise max_reply_bytes",
        )

    def _keep(self, kind: type | None, text: str, data: bytes) -> None:
        if kind is ProviderDelta:
            self._take_text(text, data)
        elif kind is ProviderReasoning:
            self.reasoning += data
            self.transcript.add_reasoning(text)
        else:
            self.mark.argument_bytes += len(data)

    def _take_text(self, text: str, data: bytes) -> None:
        self.raw += data
        if text and (visible := self.sanitizer.feed(text)):
            self.transcript.add_text(visible)

    def publish_usage(self) -> None:
        """Tell the reader of the provider's latest report, unless its figures have fallen."""
        if self._unpublished:
            self._unpublished = False
            usage, before = self.usage(), self._published
            if (usage.input_tokens or 0) >= (before.input_tokens or 0) and (
                usage.output_tokens or 0
            ) >= (before.output_tokens or 0):
                self._published = usage
                self.transcript.add_usage(total((self.earlier, usage)))

    def usage(self) -> Usage:
        meter = self.mark.meter
        # Live usage comes turn by turn: it is the bill only if every turn ended and was counted.
        counted = meter.reported.quality is Quality.PROVIDER
        cut_short = meter.heard and not (counted and isinstance(self.last, ProviderCompleted))
        return meter.running() if self.last is None or cut_short else meter.final()

    def closing(self, error: SpectreError | None = None, *, by_choice: bool = False) -> Closing:
        """The dispatch table. `by_choice`: we hung up, so the silence is ours and not a mystery."""
        code = error.code if error else None
        if not self.sent:
            return Closing(Dispatch.NOT_SENT, NOTHING, code)
        # Hidden reasoning is output too, and shows only in the provider's final count.
        billed = self.last is not None and self.mark.meter.reported.reasoning_tokens
        if self.has_output or billed:
            return Closing(Dispatch.ANSWERED, self.usage(), code)
        default = Dispatch.UNKNOWN if self.last is None else Dispatch.REFUSED
        dispatch = (error.dispatch if error else None) or default
        listens = self.mark.meter.reservation.quote.operation is Operation.LISTEN
        if listens and dispatch not in UNBILLED:
            dispatch = Dispatch.REFUSED  # No audio was sent, so there is nothing to bill.
        if dispatch in UNBILLED:
            return Closing(dispatch, NOTHING, code)
        if by_choice or dispatch is Dispatch.ANSWERED:
            return Closing(dispatch, self.usage(), code)
        return Closing(dispatch, UNAVAILABLE, code, hold=True)


def _overflow(what: str, limit: str) -> SpectreError:
    return SpectreError(
        "provider_stream_overflow",
        f"the adapter gave {what}, which is past {limit}: fix the adapter, or raise the limit",
    )


def _breach(what: str) -> SpectreError:
    return SpectreError(
        "provider_protocol_error", f"the adapter gave {what}: run the conformance suite on it"
    )
