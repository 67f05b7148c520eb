"""Realtime events to a transcript. Turns finish in any order, and are released as spoken."""

import json
from collections import deque
from collections.abc import Sequence
from typing import Annotated, Any

import attrs
import msgspec

from spectre import Finish, Quality, Segment, SpectreError, Speech
from spectre.adapter import (
    Bounds,
    Decoder,
    ProviderCompleted,
    ProviderEvent,
    ProviderFailed,
    ProviderHypothesis,
    ProviderStarted,
    ProviderUsage,
)
from spectre_adapters._json import label_of, one_line, valid_text
from spectre_adapters._speech.transcript import Bill, Language, deltas, shaped
from spectre_adapters.http import protocol_error, provider_error

CLEARED = "input_audio_buffer.cleared"
_STARTED = "input_audio_buffer.speech_started"
_STOPPED = "input_audio_buffer.speech_stopped"
_COMMITTED = "input_audio_buffer.committed"
_DELTA = "conversation.item.input_audio_transcription.delta"
_COMPLETED = "conversation.item.input_audio_transcription.completed"
_FAILED = "conversation.item.input_audio_transcription.failed"
_MOST_TURNS = 1024

_Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class _Event(msgspec.Struct):
    type: str
    item_id: Annotated[str, msgspec.Meta(max_length=256)]
    audio_start_ms: _Milliseconds | None = None
    audio_end_ms: _Milliseconds | None = None
    delta: str | None = None
    transcript: str | None = None
    languages: list[Language] | None = None
    usage: Any = None


@attrs.define
class _Utterance:
    text: str = ""
    final: bool = False
    start: float | None = None
    end: float | None = None


def failure(event: dict[str, Any]) -> SpectreError | None:
    if event["type"] not in ("error", _FAILED):
        return None
    error = event.get("error")
    # The last commit finds nothing if the server's own turn detection came first.
    if isinstance(error, dict) and error.get("code") == "input_audio_buffer_commit_empty":
        return None
    return provider_error(json.dumps(event).encode())


class TurnDecoder(Decoder):
    def __init__(self, bounds: Bounds) -> None:
        self._bounds = bounds
        self._events: list[ProviderEvent] = []
        self._started = False
        self._all_announced = False
        self._speaking = _Utterance()
        self._open: dict[str, _Utterance] = {}
        self._released: deque[str] = deque(maxlen=_MOST_TURNS)
        self._segments: list[Segment] = []
        self._language: str | None = None
        self._bill = Bill()
        self._quality = Quality.PROVIDER

    def feed(self, item: dict[str, Any]) -> Sequence[ProviderEvent]:
        if not self._started:
            self._started = True
            self._events.append(ProviderStarted(_session_id(item), model=_model(item)))
        if (error := failure(item)) is not None:
            self._events.append(ProviderFailed(error))
            return self.more()
        if item["type"] in (_STARTED, _STOPPED, _COMMITTED, _DELTA, _COMPLETED):
            self._take(shaped(item, _Event))
        self._all_announced |= item["type"] == CLEARED
        if self._all_announced and not self._open:
            speech = Speech(language=self._language, segments=tuple(self._segments))
            self._events.append(ProviderCompleted(Finish.STOP, speech=speech))
        return self.more()

    def more(self) -> Sequence[ProviderEvent]:
        most = self._bounds.max_events_per_item
        batch, self._events = self._events[:most], self._events[most:]
        return batch

    def _take(self, event: _Event) -> None:
        # Speech becomes a turn only when it is committed, which may be under another id.
        if event.type == _STARTED:
            self._speaking = _Utterance(start=_seconds(event.audio_start_ms))
        elif event.type == _STOPPED:
            self._speaking.end = _seconds(event.audio_end_ms)
        elif event.item_id in self._released or (turn := self._turn(event.item_id)).final:
            return
        elif event.type == _COMMITTED:
            turn.start, turn.end = self._speaking.start, self._speaking.end
            self._speaking = _Utterance()
        elif event.type == _DELTA:
            turn.text += event.delta or ""
            self._suppose()
        else:
            self._complete(turn, event)

    def _turn(self, item_id: str) -> _Utterance:
        if item_id not in self._open and len(self._open) >= _MOST_TURNS:
            raise protocol_error(f"more than {_MOST_TURNS:,} turns that it did not finish")
        return self._open.setdefault(item_id, _Utterance())

    def _complete(self, turn: _Utterance, event: _Event) -> None:
        if event.transcript is None:
            raise protocol_error("a finished turn with no transcript")
        turn.text, turn.final = event.transcript, True
        if event.languages and self._language is None:
            self._language = valid_text(event.languages[0].code)
        while self._open and self._open[first := next(iter(self._open))].final:
            self._released.append(first)
            self._release(self._open.pop(first))
        self._suppose()
        bill = Bill.read(event.usage)
        if event.transcript.strip():
            bill.seconds = bill.seconds or None  # Speech takes time, so a zero is a placeholder.
        self._count(bill)

    def _release(self, turn: _Utterance) -> None:
        if text := valid_text(turn.text).strip():
            self._events += deltas(f" {text}" if self._segments else text, self._bounds)
            self._segments.append(Segment(text=text, start=turn.start, end=turn.end))

    def _suppose(self) -> None:
        """Report the text so far as a hypothesis.

        The runtime limits its size, and so what is held.
        """
        for turn in self._open.values():
            turn.text = turn.text.lstrip()
        text = " ".join(turn.text for turn in self._open.values() if turn.text)
        self._events.append(ProviderHypothesis(f" {text}" if text and self._segments else text))

    def _count(self, bill: Bill) -> None:
        if bill == Bill():
            self._quality = Quality.ESTIMATED
        for figure, value in msgspec.structs.asdict(bill).items():
            if value is not None:
                setattr(self._bill, figure, round((getattr(self._bill, figure) or 0) + value, 6))
        self._events.append(ProviderUsage(attrs.evolve(self._bill.usage(), quality=self._quality)))


def _seconds(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000


def _model(event: dict[str, Any]) -> str | None:
    match event:
        case {"session": {"audio": {"input": {"transcription": {"model": model}}}}}:
            return label_of(model)
    return None


def _session_id(event: dict[str, Any]) -> str | None:
    match event:
        case {"session": {"id": str(session_id)}}:
            return one_line(session_id)
    return None
