"""One provider call on the wire: open it, read while there is credit, and hang up."""

import functools
import logging
from collections.abc import Awaitable, Callable, Sequence

import attrs
import trio

from spectre._request.compile import Compiled
from spectre._session import audio
from spectre._session.reply import Reply
from spectre._session.tenure import Tenure
from spectre._session.timer import Timer
from spectre._values.errors import SpectreError
from spectre._values.events import RemoteStatus
from spectre._values.limits import Limits
from spectre.adapter import (
    AudioTransport,
    Bounds,
    Capability,
    Decoder,
    ProviderCompleted,
    ProviderDelta,
    ProviderEvent,
    ProviderFailed,
    Transport,
)

_LINGER = 2.0  # for usage that trails the finish reason
_DRAIN = 0.1  # for the end of the body, which lets the connection be reused
_RECONNECT_DELAYS = (0.0, 0.25, 1.0, 2.0, 4.0)
_ITEMS_PER_TURN = 32

_log = logging.getLogger("spectre")


def bounds_of(limits: Limits) -> Bounds:
    return Bounds(**{field.name: getattr(limits, field.name) for field in attrs.fields(Bounds)})


class _Dropped(Exception):
    """The connection ended before the call did."""

    def __init__(self, error: SpectreError) -> None:
        self.error = error


@attrs.define(eq=False)
class Exchange:
    """`save` makes the reply's progress durable at once."""

    compiled: Compiled
    reply: Reply
    tenure: Tenure
    save: Callable[[], Awaitable[None]]
    began_at: float | None = attrs.field(default=None, init=False)
    first_output_at: float | None = attrs.field(default=None, init=False)
    connected: bool = attrs.field(default=False, init=False)
    unreachable: bool = attrs.field(default=False, init=False)  # the last resume failed
    _decoder: Decoder | None = attrs.field(default=None, init=False)

    @property
    def resumable(self) -> bool:
        return Capability.RESUME in self.compiled.target.capabilities

    def settle_cursor(self) -> bool:
        """Match the mark's cursor to the text taken so far. `False` if there is no such place."""
        if self._decoder is None or not self.resumable:
            return True
        if (cursor := self._decoder.cursor()) is None:
            return self.reply.mark.cursor is None
        self.reply.mark.cursor = cursor
        return True

    async def run(self) -> None:
        """Return once the provider has completed the answer, or raise.

        A reply that already has a cursor is resumed. Any other is sent, once.
        """
        reply, timer = self.reply, Timer(self.reply.limits, self.tenure.deadline)
        if reply.mark.cursor is None:
            self.began_at = trio.current_time()
        with timer.running(), self.compiled.target.credential.in_use():
            timer.expect("stall_timeout" if reply.has_output else "open_timeout")
            delays = iter(_RECONNECT_DELAYS)
            while reply.last is None:
                before = reply.mark.meter.size
                try:
                    await self._connect(timer)
                except _Dropped as dropped:
                    if reply.mark.meter.size > before:
                        delays = iter(_RECONNECT_DELAYS)
                    delay = next(delays, None)
                    if delay is None or reply.mark.cursor is None:
                        raise dropped.error from None
                    await trio.sleep(delay)
        if isinstance(reply.last, ProviderFailed):
            raise reply.last.error

    async def _connect(self, timer: Timer) -> None:
        adapter, descriptor = self.compiled.target.adapter, self.compiled.descriptor
        bounds, cursor = bounds_of(self.reply.limits), self.reply.mark.cursor
        decoder = adapter.decoder(descriptor, bounds, cursor)
        if cursor is None:
            await trio.lowlevel.checkpoint_if_cancelled()
            self.reply.sent = True
            transport = await adapter.open(descriptor, bounds)
        else:
            try:
                transport = await adapter.resume(descriptor, bounds, cursor)
            except SpectreError as error:
                # This was refused, but the call that it meant to continue was not.
                error.dispatch, self.unreachable = None, True
                raise (_Dropped(error) if error.retryable else error) from None
        self._decoder, self.connected, self.unreachable = decoder, True, False
        try:
            if (pipe := self.tenure.audio) is None:
                await self._read(transport, decoder, timer)
            else:
                assert isinstance(transport, AudioTransport), "listening takes an AudioTransport"
                read = functools.partial(self._read, transport, decoder, timer)
                await audio.feed_during(read, pipe, transport, self.reply.mark.meter)
            if isinstance(self.reply.last, ProviderCompleted):
                await _quietly(transport.drain, _DRAIN, shield=False)
        finally:
            await _quietly(transport.aclose, self.reply.limits.shutdown_grace, shield=True)

    async def _read(self, transport: Transport, decoder: Decoder, timer: Timer) -> None:
        reply, outlet, mailbox = self.reply, self.reply.transcript.outlet, self.tenure.mailbox
        pulls = Capability.PULL_TRANSPORT in self.compiled.target.capabilities
        unannounced = self.compiled.target.outlives_connection and reply.mark.request_id is None
        linger_until = None
        turns = 0
        while reply.last is None:
            if pulls and outlet is not None and outlet.full:
                with timer.meanwhile("idle_timeout"):
                    await outlet.wait_for_credit()
                linger_until = None
            if mailbox.deciding is not None:
                await mailbox.decided()
            if not (events := decoder.more()):
                try:
                    if decoder.finishing:
                        linger_until = linger_until or timer.within(_LINGER)
                        item = await _receive_until(transport, linger_until)
                    else:
                        item = await transport.receive()
                except SpectreError as error:
                    if not decoder.finishing:
                        raise self._drop(error) from None
                    item = None
                if mailbox.deciding is not None:
                    await mailbox.decided()
                if item is None:
                    self._finish(decoder)
                    return
                events = decoder.feed(item)
                del item
            if not pulls and outlet is not None and outlet.full:
                _refuse_text(events)
            if events and self._advance(events, decoder):
                timer.progress()
                linger_until = None
            del events  # A stream that waits holds nothing of its last read.
            if unannounced and reply.mark.request_id is not None:
                # Until its id is stored, a crash would orphan a call that goes on billing.
                unannounced = False
                await self.save()
            turns += 1
            if turns % _ITEMS_PER_TURN == 0:
                await trio.lowlevel.checkpoint()

    def _advance(self, events: Sequence[ProviderEvent], decoder: Decoder) -> bool:
        """Returns whether there was progress, which only output is."""
        reply = self.reply
        before = reply.mark.meter.size + reply.revisions
        reply.advance(events)
        if reply.last is not None or not decoder.finishing:
            reply.publish_usage()
        if reply.mark.meter.size + reply.revisions == before:
            return False
        if self.first_output_at is None:
            self.first_output_at = trio.current_time()
        return True

    def _finish(self, decoder: Decoder) -> None:
        # Taken first: half an event at the end is not a place to resume from.
        can_resume = self.resumable and self.settle_cursor() and self.reply.mark.cursor is not None
        if can_resume:
            self._decoder = None
        batches = [decoder.finish()]
        while batch := decoder.more():
            batches.append(batch)
        if not (can_resume and _is_cut(batches[-1])):
            for batch in batches:
                if self.reply.last is None:
                    self._advance(batch, decoder)
        if self.reply.last is None:
            error = SpectreError(
                "provider_truncated",
                "the provider's reply ended before the answer did: try again",
                retryable=True,
            )
            raise _Dropped(error) if can_resume else error

    def _drop(self, error: SpectreError) -> Exception:
        can_resume = self.resumable and error.retryable and self.settle_cursor()
        return _Dropped(error) if can_resume else error

    async def stop_remote(self, seconds: float) -> RemoteStatus:
        """Tell the provider, once the connection is closed. Never raises."""
        adapter = self.compiled.target.adapter
        with trio.move_on_after(seconds), self.compiled.target.credential.in_use():
            try:
                status = await adapter.cancel(self.compiled.descriptor, self.reply.mark.request_id)
                return RemoteStatus(status)
            except Exception as error:  # noqa: BLE001 - an adapter's code
                _log.warning("a remote cancel failed: %s", _label(error))
        return RemoteStatus.AMBIGUOUS


def _is_cut(events: Sequence[ProviderEvent]) -> bool:
    match events:
        case [*_, ProviderCompleted()]:
            return False
        case [*_, ProviderFailed(error=error)]:
            return error.code == "provider_truncated"
    return True


def _refuse_text(events: Sequence[ProviderEvent]) -> None:
    if any(isinstance(event, ProviderDelta) and event.text for event in events):
        raise SpectreError(
            "consumer_too_slow",
            "the reader fell behind a provider that cannot pause: read faster, or raise "
            "max_buffer_events and max_buffer_bytes",
        )


async def _receive_until(transport: Transport, deadline: float) -> object:
    with trio.move_on_at(deadline):
        return await transport.receive()
    return None


async def _quietly(tidy: Callable[[], Awaitable[None]], seconds: float, *, shield: bool) -> None:
    """Tidying up a connection changes no outcome."""
    with trio.move_on_after(seconds, shield=shield):
        try:
            await tidy()
        except Exception as error:  # noqa: BLE001 - an adapter's code
            _log.debug("closing a transport failed: %s", _label(error))


def _label(error: Exception) -> str:
    return error.code if isinstance(error, SpectreError) else type(error).__name__
