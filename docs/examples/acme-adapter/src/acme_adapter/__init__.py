"""Acme's dialect. The shared HTTP half does the I/O, framing, bounds and errors."""

from spectre import Decision, Disposition, Finish, Text
from spectre.adapter import Bounds, Decoder, Descriptor, Preset, Request
from spectre_adapters.http import Frame, FrameDecoder, HttpAdapter, Reply

PRESET = Preset("acme", "https://api.acme.example", "ACME_API_KEY")

_FINISHES = {"done": Finish.STOP, "limit": Finish.LENGTH}


class _Chunk(Frame):
    id: str | None = None
    text: str = ""
    reason: str | None = None
    tokens_in: int | None = None
    tokens_out: int | None = None


class _Decoder(FrameDecoder[_Chunk]):
    frame_type = _Chunk

    def request_id(self, frame: _Chunk) -> str | None:
        return frame.id

    def read(self, frame: _Chunk, reply: Reply) -> None:
        reply.text(frame.text)
        reply.usage(input_tokens=frame.tokens_in, output_tokens=frame.tokens_out)
        if frame.reason:
            # A reason that is no Finish fails the call, in the provider's own word.
            reply.stop(_FINISHES.get(frame.reason, frame.reason))
            reply.end()


class AcmeAdapter(HttpAdapter):
    fields = frozenset({"messages", "system", "max_output_tokens"})

    def headers(self, key: str | None) -> dict[str, str]:
        return {"x-acme-key": key} if key else {}

    def compile(self, request: Request) -> Descriptor:
        body = {
            "model": request.model,
            "instructions": request.system,
            "turns": [{"role": turn.role, "text": turn.text} for turn in request.messages],
            "limit": request.max_output_tokens,
        }
        decisions = [
            Decision(f"messages[{at}]", Disposition.REJECTED, "Acme takes text only")
            for at, turn in enumerate(request.messages)
            if not all(isinstance(part, Text) for part in turn.content)
        ]
        return Descriptor(path="/chat", body=body, decisions=decisions)

    def decoder(self, descriptor: Descriptor, bounds: Bounds, cursor: str | None = None) -> Decoder:
        return _Decoder(descriptor, bounds, cursor)
