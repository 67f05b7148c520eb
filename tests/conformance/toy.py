"""A sound adapter with every optional capability, written so that one method can be broken."""

import json
from decimal import Decimal

from spectre import Finish, RemoteStatus, SpectreError, Usage
from spectre.adapter import (
    Adapter,
    Bounds,
    Capability,
    Decoder,
    Descriptor,
    ProviderCompleted,
    ProviderDelta,
    ProviderStarted,
    ProviderUsage,
    PushTransport,
)
from spectre_adapters.http import HttpAdapter
from spectre_conformance import Script, Subject


def encode(script):
    frames = [
        ["start", script.request_id],
        ["usage", script.input_tokens, 1, "0"],
        *(["text", text] for text in script.deltas),
        ["usage", script.input_tokens, script.output_tokens, str(script.cost)],
        ["end", script.finish],
    ]
    return [json.dumps(frame, ensure_ascii=False).encode() + b"\n" for frame in frames]


def follow_up(request, script):
    if request.url.path == "/cancel":
        return [b"{}"]
    if request.url.path == "/stored":
        return [json.dumps(b"".join(encode(script)).decode()).encode()]
    return encode(script)[int(request.url.params["after"]) :]


def overflow():
    return SpectreError("provider_stream_overflow", "too much")


class ToyDecoder(Decoder):
    def __init__(self, bounds, cursor):
        self.bounds = bounds
        self.lines, self.number = json.loads(cursor or "[0, 0]")
        self.rest = b""
        self.events = []

    def feed(self, item):
        self.measure_item(len(item))
        *lines, self.rest = (self.rest + item).split(b"\n")
        for line in lines:
            self.measure_event(len(line))
            self.lines += 1
            try:
                kind, *values = json.loads(line)
            except ValueError:
                raise SpectreError("provider_protocol_error", "not JSON") from None
            getattr(self, kind)(*values)
        self.measure_rest(len(self.rest))
        return self.more()

    def measure_item(self, size):
        if size > self.bounds.max_transport_chunk_bytes:
            raise overflow()

    def measure_event(self, size):
        if size > self.bounds.max_parser_residual_bytes:
            raise overflow()

    measure_rest = measure_event

    def emit(self, kind, value):
        self.events.append(kind(value, sequence=self.number))
        self.number += 1

    def start(self, request_id):
        self.emit(ProviderStarted, request_id)

    def text(self, text):
        data, size = text.encode(), self.bounds.max_delta_bytes
        for at in range(0, len(data), size):
            self.emit(ProviderDelta, data[at : at + size])

    def usage(self, tokens_in, tokens_out, cost):
        usage = Usage(input_tokens=tokens_in, output_tokens=tokens_out, cost=Decimal(cost))
        self.emit(ProviderUsage, usage)

    def end(self, finish):
        self.emit(ProviderCompleted, Finish(finish))

    def more(self):
        size = self.bounds.max_events_per_item
        batch, self.events = self.events[:size], self.events[size:]
        return batch

    def cursor(self):
        return json.dumps([self.lines, self.number]) if self.lines else None


class Toy(HttpAdapter):
    decoder_type = ToyDecoder

    def capabilities(self, model):
        return set(Capability) - {Capability.PUSH_TRANSPORT, Capability.BOUNDED_PUSH_TRANSPORT}

    def compile(self, request):
        turns = [turn.to_dict() for turn in request.messages]
        return Descriptor(path="/say", body={"model": request.model, "turns": turns})

    def decoder(self, descriptor, bounds, cursor=None):
        return self.decoder_type(bounds, cursor)

    async def resume(self, descriptor, bounds, cursor):
        return await self.stream("GET", f"/rest?after={json.loads(cursor)[0]}", None, bounds)

    async def reconcile(self, descriptor, bounds, request_id):
        body = await self.fetch("GET", "/stored", None, bounds)
        return self.decoder(descriptor, bounds).feed(body.encode())

    async def cancel(self, descriptor, request_id):
        await self.fetch("POST", "/cancel", None, Bounds())
        return RemoteStatus.CONFIRMED


class Pusher(Adapter):
    """Its source says everything at once."""

    compile = Toy.compile

    def capabilities(self, model):
        return {Capability.STREAM, Capability.PUSH_TRANSPORT, Capability.BOUNDED_PUSH_TRANSPORT}

    def decoder(self, descriptor, bounds, cursor=None):
        decoder = ToyDecoder(bounds, cursor)
        decoder.feed = lambda values: ToyDecoder.feed(decoder, b"".join(values))
        return decoder

    async def open(self, descriptor, bounds):
        transport = PushTransport(bounds)
        for line in encode(Script()):
            transport.push(line, len(line))
        transport.end()
        return transport


def subject(kind=Toy, **options):
    """`kind` is an adapter, or a decoder for the Toy to use."""
    if issubclass(kind, Decoder):
        kind = type("Toy", (Toy,), {"decoder_type": kind})
    if issubclass(kind, Pusher):
        return Subject(
            kind, lambda script: [[x] for x in encode(script)], provider="own", **options
        )
    return Subject(kind, encode, follow_up=follow_up, **options)
