"""Adapters that differ from a sound one by a single fault, and what each must be told."""

# ruff: noqa: F811 - a function is named after the method that it breaks

import contextlib
import uuid

import trio

from spectre import Decision, Dispatch, Disposition, Finish, RemoteStatus, SpectreError
from spectre.adapter import (
    Adapter,
    Bounds,
    Capability,
    Descriptor,
    ProviderCompleted,
    ProviderDelta,
    Transport,
)
from tests.conformance.toy import Pusher, Toy, ToyDecoder, overflow, subject

PROOFS = []


def breaks(check, finding, base=ToyDecoder, **options):
    """The function takes the place of the method that it is named after, in `base`."""

    def register(function):
        broken = type("Broken", (base,), {function.__name__: function})
        PROOFS.append((check, finding, subject(broken, **options)))

    return register


class Relay(Transport):
    def __init__(self, source, held=(), aclose=None):
        self._source, self._held, self._aclose = source, list(held), aclose or source.aclose

    async def receive(self):
        return self._held.pop(0) if self._held else await self._source.receive()

    async def aclose(self):
        await self._aclose()


async def read_ahead(source, size):
    held = []
    while size > 0 and (item := await source.receive()):
        held.append(item)
        size -= len(item)
    return Relay(source, held)


class Greedy(Relay):
    """Takes all that the server has to give, whenever it is asked for anything."""

    async def receive(self):
        if not self._held:
            with trio.move_on_after(1) as scope:
                while item := await self._source.receive():
                    self._held.append(item)
                    scope.relative_deadline = 0.3
        return await super().receive()


class Tidy(Toy):
    """Closes at last what a broken method left open."""

    left_open = contextlib.AsyncExitStack()

    async def aclose(self):
        await self.left_open.aclose()
        await super().aclose()


@breaks("setup", "KeyError('region')", Toy)
def __init__(self, endpoint):
    self.region = endpoint.wire["region"]


@breaks("capabilities", "'push_transport'", Toy)
def capabilities(self, model):
    return set(Capability)


@breaks("capabilities", "['push_transport', 'stream']", Toy)
def capabilities(self, model):
    return {Capability.STREAM, Capability.PUSH_TRANSPORT}


breaks("capabilities", "resume without the method", Toy)(Adapter.resume)


@breaks("descriptor", "and then", Toy)
def compile(self, request):
    return Descriptor(body={"nonce": uuid.uuid4().hex})


@breaks("descriptor", "not JSON serializable", Toy)
def compile(self, request):
    return Descriptor(body={"messages": request.messages})


@breaks("secrets", "API key in the descriptor's path", Toy)
def compile(self, request):
    return Descriptor(path=f"/say?key={self.endpoint.api_key()}", body={})


@breaks("descriptor", "for one plain message", Toy)
def compile(self, request):
    return Descriptor(body={}, decisions=[Decision("model", Disposition.REJECTED, "unknown")])


@breaks("messages", "the turns in another order", Toy)
def compile(self, request):
    return Descriptor(body={"turns": [turn.to_dict() for turn in reversed(request.messages)]})


class Naming(Toy):
    fields = Toy.fields | {"Message.name"}


@breaks("parts", "fields lists Message.name", Naming)
def compile(self, request):
    turns = [turn.to_dict() | {"name": None} for turn in request.messages]
    return Descriptor(body={"model": request.model, "turns": turns})


@breaks("event-types", "the finish of")
def end(self, finish):
    self.emit(ProviderCompleted, finish)


@breaks("event-types", "None in place of a sequence")
def more(self):
    return None


@breaks("started-first", "begins with [ProviderUsage")
def start(self, request_id):
    pass


@breaks("started-first", "a second ProviderStarted")
def usage(self, *figures):
    self.start("again")


@breaks("one-ending", "after ProviderCompleted")
def end(self, finish):
    ToyDecoder.end(self, finish)
    self.usage(11, 23, "0")


@breaks("one-ending", "no terminal event")
def end(self, finish):
    pass


@breaks("numbering", "[0, 2, 4]")
def emit(self, kind, value):
    ToyDecoder.emit(self, kind, value)
    self.number += 1


@breaks("numbering", "sequence=None")
def text(self, text):
    self.events.append(ProviderDelta(text))


@breaks("text", "🙂twice")
def text(self, text):
    ToyDecoder.text(self, text.strip())


@breaks("text", "not whole UTF-8")
def text(self, text):
    self.emit(ProviderDelta, text.encode()[:-1])


@breaks("text", "the final_text 'Say'")
def end(self, finish):
    self.events.append(ProviderCompleted(Finish(finish), final_text="Say", sequence=self.number))


@breaks("finish-reason", "for the reason length")
def end(self, finish):
    ToyDecoder.end(self, "stop")


@breaks("chunking", "with the body in items of 1")
def feed(self, item):
    return ToyDecoder.feed(self, item.decode(errors="replace").encode())


@breaks("truncation", "with the body cut at")
def finish(self):
    self.end("stop")
    return self.more()


@breaks("usage", "output_tokens of 24 in place of 23")
def usage(self, tokens_in, tokens_out, cost):
    self.total = getattr(self, "total", 0) + tokens_out
    ToyDecoder.usage(self, tokens_in, self.total, cost)


@breaks("usage", "input_tokens falling from 11 to 0")
def usage(self, tokens_in, tokens_out, cost):
    ToyDecoder.usage(self, tokens_in if tokens_out == 1 else 0, tokens_out, cost)


@breaks("incremental-usage", "no usage before the last delta")
def usage(self, tokens_in, tokens_out, cost):
    if tokens_out > 1:
        ToyDecoder.usage(self, tokens_in, tokens_out, cost)


@breaks("cost-usage", "a cost of 25")
def usage(self, tokens_in, tokens_out, cost):
    ToyDecoder.usage(self, tokens_in, tokens_out, cost.removeprefix("0."))


@breaks("batch-size", "a batch of 9")
def more(self):
    batch, self.events = self.events, []
    return batch


@breaks("delta-size", "652 bytes in")
def text(self, text):
    self.emit(ProviderDelta, text)


@breaks("reply-at-limit", "a reply and a limit of 664")
def text(self, text):
    self.size = getattr(self, "size", 0) + len(text.encode())
    if self.size >= self.bounds.max_reply_bytes:
        raise overflow()
    ToyDecoder.text(self, text)


@breaks("item-at-limit", "an item and a limit of")
def measure_item(self, size):
    ToyDecoder.measure_item(self, size + 1)


@breaks("item-past-limit", "in place of provider_stream_overflow")
def measure_item(self, size):
    ToyDecoder.measure_item(self, size - 1)


@breaks("event-at-limit", "with event 3 and a limit of")
def measure_event(self, size):
    ToyDecoder.measure_event(self, size + 1)


@breaks("event-past-limit", "sent an event at a time")
def measure_event(self, size):
    pass


@breaks("event-past-limit", "sent without its end")
def measure_rest(self, size):
    pass


@breaks("item-size", "with a limit of 16", Toy)
async def open(self, descriptor, bounds):
    return await Toy.open(self, descriptor, Bounds())


@breaks("streaming", "text held back, though", Toy, timeout=2)
async def open(self, descriptor, bounds):
    return await read_ahead(await Toy.open(self, descriptor, bounds), float("inf"))


@breaks("one-request", "2 requests, when the server answers 503", Toy)
async def open(self, descriptor, bounds):
    with contextlib.suppress(SpectreError):
        return await Toy.open(self, descriptor, bounds)
    return await self.resume(descriptor, bounds, "[0, 0]")


@breaks("statuses", "the dispatch refused in place of unknown", Toy)
async def open(self, descriptor, bounds):
    try:
        return await Toy.open(self, descriptor, bounds)
    except SpectreError as error:
        error.dispatch = Dispatch.REFUSED
        raise


@breaks("flow-control", "bytes taken from the server", Toy, timeout=60)
async def open(self, descriptor, bounds):
    return Greedy(await Toy.open(self, descriptor, bounds))


@breaks("push-bound", "bytes kept unread", Pusher, timeout=2)
async def open(self, descriptor, bounds):
    return await Pusher.open(self, descriptor, Bounds())


@breaks("hang-up", "still open after aclose() was called", Tidy, timeout=2)
async def open(self, descriptor, bounds):
    transport = await Toy.open(self, descriptor, bounds)
    self.left_open.push_async_callback(transport.aclose)
    return Relay(transport, aclose=trio.lowlevel.checkpoint)


@breaks("cancel", "confirmed, though the provider was not asked", Toy)
async def cancel(self, descriptor, request_id):
    return RemoteStatus.CONFIRMED


@breaks("cancel", "closed, for a call that goes on", Toy)
async def cancel(self, descriptor, request_id):
    return RemoteStatus.CLOSED


@breaks("cancel", "answered the cancel with 503", Toy)
async def cancel(self, descriptor, request_id):
    with contextlib.suppress(SpectreError):
        await Toy.cancel(self, descriptor, request_id)
    return RemoteStatus.CONFIRMED


@breaks("cancel", "True in place of a RemoteStatus", Toy)
async def cancel(self, descriptor, request_id):
    return True


@breaks("resume", "a second ProviderStarted")
def cursor(self):
    return f"[{self.lines - 1}, {self.number}]" if self.lines else None


@breaks("resume", "in place of 'Say")
def cursor(self):
    return f"[{self.lines + bool(self.rest)}, {self.number}]" if self.lines > 1 else None


@breaks("resume", "in the series")
def cursor(self):
    return f"[{self.lines}, 0]" if self.lines else None


@breaks("resume", "no cursor")
def cursor(self):
    return None


@breaks("reconcile", "None, for a call that had ended", Toy)
async def reconcile(self, descriptor, bounds, request_id):
    return None


@breaks("reconcile", "begins with [ProviderCompleted", Toy)
async def reconcile(self, descriptor, bounds, request_id):
    return (await Toy.reconcile(self, descriptor, bounds, request_id))[-1:]
