"""A realtime transcription server on loopback.

Every event that it sends or takes is checked against the types of OpenAI's SDK. Its frames come
from `websockets`, so the client's own library is not on both ends.
"""

import base64
import contextlib
import json
import socket

import pydantic
import trio
from openai.types.realtime import RealtimeClientEventParam, RealtimeServerEvent
from websockets.frames import Opcode
from websockets.server import ServerProtocol

from tests.support.sdk_types import fits

SECOND = 48_000
_SERVER_EVENT = pydantic.TypeAdapter(RealtimeServerEvent)
_TRANSCRIPTION = "conversation.item.input_audio_transcription"


class _HungUp(BaseException):
    """Ends a script whose client has gone."""


class Peer:
    """One connection. `audio` is all that was heard, and `controls` the other frames."""

    def __init__(self, stream):
        self.stream = stream
        self.protocol = ServerProtocol(max_size=None)
        self.request = self.update = None
        self.audio = bytearray()
        self.controls = []
        self.gone = trio.Event()
        self._frames = []

    async def frame(self):
        while not self._frames:
            try:
                data = await self.stream.receive_some()
            except trio.BrokenResourceError:
                data = b""
            if not data:
                raise _HungUp
            self.protocol.receive_data(data)
            self._frames += self.protocol.events_received()
            await self.flush()
        return self._frames.pop(0)

    async def flush(self):
        if data := b"".join(self.protocol.data_to_send()):
            with contextlib.suppress(trio.BrokenResourceError):
                await self.stream.send_all(data)

    async def event(self):
        while (frame := await self.frame()).opcode is not Opcode.TEXT:
            self.controls.append(frame)
        event = json.loads(bytes(frame.data))
        assert fits(event, RealtimeClientEventParam), event
        if event["type"] == "input_audio_buffer.append":
            self.audio += base64.b64decode(event["audio"])
        return event

    async def text(self, text):
        self.protocol.send_text(text.encode())
        await self.flush()

    async def send(self, kind, **fields):
        event = {"type": kind, "event_id": "event_1", **fields}
        _SERVER_EVENT.validate_python(event)
        await self.text(json.dumps(event))

    async def upgrade(self):
        self.protocol.send_response(self.protocol.accept(self.request))
        await self.flush()

    async def accept(self):
        await self.upgrade()
        await self.send("session.created", session={"type": "transcription", "id": "sess_1"})
        self.update = await self.event()
        await self.send("session.updated", session={"type": "transcription", "id": "sess_1"})

    async def refuse(self, status, body="", **headers):
        response = self.protocol.reject(status, body)
        response.headers.update(headers)
        self.protocol.send_response(response)
        await self.flush()

    async def hear(self, size):
        while len(self.audio) < size:
            await self.event()

    async def hear_all(self):
        while (await self.event())["type"] != "input_audio_buffer.commit":
            pass

    async def clear(self):
        assert (await self.event())["type"] == "input_audio_buffer.clear"
        await self.send("input_audio_buffer.cleared")

    async def commit(self, item, start=None, end=None):
        if start is not None:
            await self.send("input_audio_buffer.speech_started", item_id=item, audio_start_ms=start)
            await self.send("input_audio_buffer.speech_stopped", item_id=item, audio_end_ms=end)
        await self.send("input_audio_buffer.committed", item_id=item)

    async def delta(self, item, text):
        await self.send(f"{_TRANSCRIPTION}.delta", item_id=item, delta=text)

    async def complete(self, item, text, usage=None, **fields):
        fields |= {"usage": usage or {"type": "duration", "seconds": 1}, "transcript": text}
        await self.send(f"{_TRANSCRIPTION}.completed", item_id=item, content_index=0, **fields)

    async def error(self, code, message, kind="invalid_request_error"):
        await self.send("error", error={"type": kind, "code": code, "message": message})

    async def wait(self):
        while True:
            await self.event()


async def one_turn(peer):
    """Transcribes all the audio as its length, and only after the `clear` is answered."""
    await peer.accept()
    await finish_turn(peer)


async def finish_turn(peer):
    await peer.hear_all()
    await peer.commit("last")
    await peer.clear()
    usage = {"type": "duration", "seconds": len(peer.audio) / SECOND}
    await peer.complete("last", f"{len(peer.audio)} bytes", usage)
    await peer.wait()


class Server:
    def __init__(self, url):
        self.url = url
        self.peers = []


@contextlib.asynccontextmanager
async def serve(script, ssl_context=None):
    """Run `await script(peer)` for each connection, which is cut when the script returns."""
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    listener.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65_536)
    port = listener.socket.getsockname()[1]
    server = Server(f"{'https' if ssl_context else 'http'}://127.0.0.1:{port}/v1")

    async def attend(stream):
        if ssl_context:
            stream = trio.SSLStream(stream, ssl_context, server_side=True, https_compatible=True)
        server.peers.append(peer := Peer(stream))
        with contextlib.suppress(_HungUp):
            peer.request = await peer.frame()
            await script(peer)
        await trio.aclose_forcefully(stream)
        peer.gone.set()

    async with listener, trio.open_nursery() as nursery:
        await nursery.start(trio.serve_listeners, attend, [listener])
        yield server
        nursery.cancel_scope.cancel()
