"""Live audio, over OpenAI's realtime protocol.

    session.update -> session.updated -> append ... -> commit, clear -> cleared

The protocol has no end marker. The last commit is therefore followed by a `clear`, whose answer
shows that the server has announced every turn that it will transcribe.
"""

import base64
import contextlib
import importlib
import json
from collections.abc import Set as AbstractSet
from typing import Any, Protocol

import trio

from spectre import Decision, Dispatch, Disposition, SpectreError
from spectre.adapter import (
    Adapter,
    AudioTransport,
    Bounds,
    Capability,
    Decoder,
    Descriptor,
    Request,
)
from spectre_adapters._json import parse
from spectre_adapters._speech.transcript import bare_name, options
from spectre_adapters._speech.turns import CLEARED, TurnDecoder, failure
from spectre_adapters.http import HttpAdapter, protocol_error

_SAMPLE_RATE = 24_000
_ACCEPT_SECONDS = 20.0
_WITHOUT_TURN_DETECTION = ("gpt-live-transcribe", "gpt-realtime-whisper")


class LiveAdapter(Adapter):
    fields = frozenset({"messages", "system", "language", "sample_rate"})

    def __init__(self, parent: HttpAdapter) -> None:
        super().__init__(parent.endpoint)
        self._parent = parent
        try:
            for needed in "httpcore", "wsproto":
                importlib.import_module(needed)
        except ImportError as error:
            raise SpectreError(
                "missing_extra",
                f"live transcription needs {error.name}: "
                'pip install ".[realtime]" in a clone of Spectre',
                dispatch=Dispatch.NOT_SENT,
            ) from None

    def capabilities(self, model: str) -> AbstractSet[Capability]:
        inherited = {Capability.SELF_HOSTED} & self._parent.capabilities(model)
        return {Capability.STREAM, Capability.PULL_TRANSPORT, *inherited}

    def compile(self, request: Request) -> Descriptor:
        decisions = []
        if request.sample_rate != _SAMPLE_RATE:
            reason = f"the realtime protocol takes only {_SAMPLE_RATE} Hz"
            decisions.append(Decision("sample_rate", Disposition.REJECTED, reason))
        detects_turns = not bare_name(request.model).startswith(_WITHOUT_TURN_DETECTION)
        audio = {
            "format": {"type": "audio/pcm", "rate": _SAMPLE_RATE},
            "transcription": options(request),
            "turn_detection": {"type": "server_vad"} if detects_turns else None,
        }
        session = {"type": "transcription", "audio": {"input": audio}}
        return Descriptor(
            body={"type": "session.update", "session": session},
            path="/realtime?intent=transcription",
            decisions=decisions,
        )

    def decoder(self, descriptor: Descriptor, bounds: Bounds, cursor: str | None = None) -> Decoder:
        return TurnDecoder(bounds)

    async def open(self, descriptor: Descriptor, bounds: Bounds) -> AudioTransport:
        with trio.move_on_after(_ACCEPT_SECONDS):
            session = _Session(await self._parent.websocket(descriptor.path, bounds))
            try:
                await session.configure(descriptor.body)
            except BaseException:
                await session.aclose()
                raise
            return session
        raise SpectreError(
            "provider_open_timeout",
            f'provider "{self.endpoint.name}" accepted no session within {_ACCEPT_SECONDS:g} s: '
            "try again, or check that it serves realtime transcription",
            dispatch=Dispatch.REFUSED,
            retryable=True,
        )


class _Socket(Protocol):
    async def send(self, text: str) -> None: ...
    async def receive(self) -> bytearray: ...
    async def aclose(self) -> None: ...


class _Session(AudioTransport):
    """Its items are the server's events, parsed."""

    def __init__(self, socket: _Socket) -> None:
        self._socket = socket
        self._acceptance: dict[str, Any] | None = None
        self._audio_ended = False

    async def configure(self, update: dict[str, Any]) -> None:
        # A server that hangs up at once may have said why.
        with contextlib.suppress(SpectreError):
            await self._send(update)
        while (event := await self.receive())["type"] != "session.updated":
            if (error := failure(event)) is not None:
                raise error
        self._acceptance = event

    async def receive(self) -> dict[str, Any]:
        if (event := self._acceptance) is not None:
            self._acceptance = None
            return event
        while True:
            message = parse(await self._socket.receive())
            if not isinstance(message, dict) or not isinstance(message.get("type"), str):
                raise protocol_error("a message that is not a realtime event")
            if message["type"] != CLEARED or self._audio_ended:
                return message

    async def send(self, audio: bytes) -> None:
        encoded = base64.b64encode(audio).decode()
        await self._send({"type": "input_audio_buffer.append", "audio": encoded})

    async def send_eof(self) -> None:
        await self._send({"type": "input_audio_buffer.commit"})
        self._audio_ended = True
        await self._send({"type": "input_audio_buffer.clear"})

    async def aclose(self) -> None:
        await self._socket.aclose()

    async def _send(self, event: dict[str, Any]) -> None:
        await self._socket.send(json.dumps(event))
