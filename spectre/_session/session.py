"""One provider call on the wire: open it, read while there is credit, and hang up.

`_read` is the path of a token. It reads one item, has the decoder turn that into a batch of
events, and gives the batch to the reply. It runs in the Run's own task, under one timer for the
whole call, so a token costs no task and no cancel scope. While items just flow, `_relay` lets the
transport make those same calls, so that the task need not even wake.

A call that outlives its connection can also be resumed, asked how it ended, or told to stop. The
Run's plan decides when. Only a connection that drops is picked up here, since that is free.
"""

import contextlib
import contextvars
import functools
import logging
from collections.abc import Awaitable, Callable, Sequence

import attrs
import trio

from spectre._catalog.credential import CallKey, KeySource
from spectre._request.compile import Compiled
from spectre._sanitize import Incremental
from spectre._session import audio, broken_calls
from spectre._session.answer import answer_of
from spectre._session.audio import AudioPipe
from spectre._session.reply import Output, Reply
from spectre._session.timer import Timer
from spectre._values.attempt import Settlement
from spectre._values.crashes import label
from spectre._values.errors import UNBILLED, Dispatch, SpectreError
from spectre._values.events import RemoteStatus
from spectre._values.limits import Limits
from spectre._values.result import Result, Timings
from spectre._values.text import valid
from spectre._values.usage import Usage
from spectre.adapter import (
    AudioTransport,
    Bounds,
    Capability,
    Decoder,
    ProviderCompleted,
    ProviderDelta,
    ProviderEvent,
    ProviderFailed,
    ProviderUsage,
    Transport,
)

_LINGER = 2.0  # for usage that trails the finish reason
_DRAIN = 0.1  # for the end of the body, which lets the connection be reused
_RECONNECT_DELAYS = (0.0, 0.25, 1.0, 2.0, 4.0)
_ITEMS_PER_TURN = 32
_FIRST_POLL, _SLOWEST_POLL = 0.25, 10.0
_LONGEST_MESSAGE = 2000

_log = logging.getLogger("spectre")


def bounds_of(limits: Limits) -> Bounds:
    return Bounds(**{field.name: getattr(limits, field.name) for field in attrs.fields(Bounds)})


def scrubbed(error: SpectreError, credential: KeySource) -> SpectreError:
    """An adapter's error, fit to be stored and shown."""
    return SpectreError(
        error.code,
        credential.scrub(valid(error.message))[:_LONGEST_MESSAGE],
        reason=error.reason,
        field=error.field,
        hint=error.hint and credential.scrub(valid(error.hint))[:_LONGEST_MESSAGE],
        retryable=error.retryable,
        status=error.status,
        request_id=error.request_id,
        retry_after=error.retry_after,
    )


class _Dropped(Exception):
    """The connection ended before the call did."""

    def __init__(self, error: SpectreError) -> None:
        self.error = error


@attrs.define(eq=False)
class Session:
    """Owns one attempt's connection and its reply."""

    _compiled: Compiled
    _key: CallKey
    reply: Reply
    _deadline: float
    _audio: AudioPipe | None
    unreachable: bool = attrs.field(default=False, init=False)  # the last resume failed
    _first_output_at: float | None = attrs.field(default=None, init=False)
    _last_output_at: float | None = attrs.field(default=None, init=False)
    _connected: bool = attrs.field(default=False, init=False)
    _decoder: Decoder | None = attrs.field(default=None, init=False)
    _stopped: tuple[RemoteStatus, Settlement] | None = attrs.field(default=None, init=False)

    def prepare(
        self,
        sanitizer: Incremental,
        capped: Compiled | None = None,
        prefix: str = "",
        key: CallKey | None = None,
    ) -> None:
        """Supply what takes other people's code to make, and so may fail the attempt."""
        self.reply.sanitizer, self._compiled = sanitizer, capped or self._compiled
        self._key = key or self._key
        self.reply.follow(prefix)

    @property
    def can_resume(self) -> bool:
        return Capability.RESUME in self._compiled.target.capabilities

    @property
    def can_reconcile(self) -> bool:
        known = self.reply.progress.request_id is not None
        return known and Capability.RECONCILE in self._compiled.target.capabilities

    @property
    def can_be_found(self) -> bool:
        known = self.reply.progress.request_id or self.reply.progress.cursor
        return bool(known) and self._compiled.target.outlives_connection

    def can_be_saved(self) -> bool:
        # The cursor of a call that has ended would resume past its end.
        return self._connected and self.reply.last is None and self._settle_cursor()

    def _settle_cursor(self) -> bool:
        """Match the cursor to the text taken so far. `False` if there is no such place."""
        if self._decoder is None or not self.can_resume:
            return True
        if (cursor := self._decoder.cursor()) is None:
            return self.reply.progress.cursor is None
        self.reply.progress.cursor = cursor
        return True

    async def run(self, identified: Callable[[], Awaitable[None]]) -> None:
        """Return once the provider has completed the answer, or raise.

        A reply that already has a cursor is resumed. Any other is sent once, or twice if the
        provider refused a key that could be replaced. `identified` is awaited when a call that
        would outlive a crash first has an id.
        """
        reply, timer = self.reply, Timer(self.reply.limits, self._deadline)
        with timer, self._key.in_use():
            if reply.progress.cursor is None:
                await self._key.fetch(reply.limits.open_timeout)
                reply.sent_at = trio.current_time()
            timer.expect("stall_timeout" if reply.has_output else "open_timeout")
            delays = iter(_RECONNECT_DELAYS)
            while reply.last is None:
                before = reply.progress.meter.size
                try:
                    await self._connect(timer, identified)
                except _Dropped as dropped:
                    if reply.progress.meter.size > before:
                        delays = iter(_RECONNECT_DELAYS)
                    delay = next(delays, None)
                    if delay is None or reply.progress.cursor is None:
                        raise dropped.error from None
                    await trio.sleep(delay)
                except SpectreError as error:
                    # Groq may refuse the request itself because of the call that the model wrote.
                    if error.reason != broken_calls.MALFORMED:
                        raise
                    ending = self._ended([ProviderFailed(error)])
                    if isinstance(ending[-1], ProviderFailed):
                        raise
                    await _thawed(reply.output)
                    reply.advance(ending)
            if isinstance(reply.last, ProviderFailed):
                raise reply.last.error

    async def _open(self, bounds: Bounds) -> Transport:
        adapter, descriptor = self._compiled.target.adapter, self._compiled.descriptor
        await trio.lowlevel.checkpoint_if_cancelled()
        self.reply.sent = True
        try:
            return await adapter.open(descriptor, bounds)
        except SpectreError as error:
            if not self._key.is_refused_by(error):
                raise
            self.reply.sent = False  # Whatever ends the call during the refresh, it cost nothing.
            is_replaced = await self._key.replace(self.reply.limits.open_timeout)
            self.reply.sent = True
            if not is_replaced:
                raise
        return await adapter.open(descriptor, bounds)

    async def _connect(self, timer: Timer, identified: Callable[[], Awaitable[None]]) -> None:
        adapter, descriptor = self._compiled.target.adapter, self._compiled.descriptor
        bounds, cursor = bounds_of(self.reply.limits), self.reply.progress.cursor
        decoder = adapter.decoder(descriptor, bounds, cursor)
        if cursor is None:
            transport = await self._open(bounds)
        else:
            try:
                resume = functools.partial(adapter.resume, descriptor, bounds, cursor)
                transport = await self._key.request(resume, self.reply.limits.open_timeout)
            except SpectreError as error:
                # This was refused, but the call that it meant to continue was not.
                error.dispatch, self.unreachable = None, True
                raise (_Dropped(error) if error.retryable else error) from None
        self._decoder, self._connected, self.unreachable = decoder, True, False
        try:
            if (pipe := self._audio) is None:
                await self._read(transport, decoder, timer, identified)
            else:
                read = functools.partial(self._read, transport, decoder, timer, identified)
                assert isinstance(transport, AudioTransport), "listening takes an AudioTransport"
                await audio.feed_during(read, pipe, transport, self.reply.progress.meter)
            if isinstance(self.reply.last, ProviderCompleted):
                await _quietly(transport.drain, _DRAIN, shield=False)
        finally:
            await _quietly(transport.aclose, self.reply.limits.shutdown_grace, shield=True)

    async def _read(
        self,
        transport: Transport,
        decoder: Decoder,
        timer: Timer,
        identified: Callable[[], Awaitable[None]],
    ) -> None:
        reply, output = self.reply, self.reply.output
        pulls = Capability.PULL_TRANSPORT in self._compiled.target.capabilities
        nameless = self._compiled.target.outlives_connection and reply.progress.request_id is None
        relays = pulls and _has_a_shortcut(transport)
        linger_until, untaken, is_flowing = None, None, False
        turns = 0
        while reply.last is None:
            if pulls and output.full:
                with timer.meanwhile("idle_timeout"):
                    await output.wait_for_credit()
                linger_until = None
            await _thawed(output)
            if not (events := decoder.more()):
                if is_flowing and not (decoder.finishing or nameless):
                    untaken, is_flowing = await self._relay(transport, decoder, timer), False
                    continue
                is_flowing = relays
                try:
                    if untaken is not None:
                        item, untaken = untaken, None
                    elif decoder.finishing:
                        linger_until = linger_until or timer.within(_LINGER)
                        item = await _receive_until(transport, linger_until)
                    else:
                        item = await transport.receive()
                except SpectreError as error:
                    if not decoder.finishing:
                        raise self._drop(error) from None
                    item = None
                await _thawed(output)
                if item is None:
                    self._finish(decoder)
                    return
                events = decoder.feed(item)
                del item
            if not pulls and output.full:
                _refuse_text(events)
            if events and self._advance(events, decoder):
                timer.progress()
                linger_until = None
            del events  # A stream that waits holds nothing of its last read.
            if nameless and reply.progress.request_id is not None:
                # Until its id is stored, a crash would orphan a call that goes on billing.
                nameless = False
                await identified()
            turns += 1
            if turns % _ITEMS_PER_TURN == 0:
                await trio.lowlevel.checkpoint()

    async def _relay(self, transport: Transport, decoder: Decoder, timer: Timer) -> object:
        """Take items with this task asleep, for as long as there is no cause to wait.

        Returns an item that came while nothing could be added to the output.
        """
        reply, output, untaken = self.reply, self.reply.output, None
        # The task that calls `take` serves other Runs too, and extensions must see this one's.
        context = contextvars.copy_context()

        def take(item: object) -> bool:
            nonlocal untaken
            if output.frozen is not None:
                untaken = item
                return False
            events = decoder.feed(item) or decoder.more()
            while events:
                if self._advance(events, decoder):
                    timer.progress()
                if reply.last is not None or output.full:
                    return False
                events = decoder.more()
            return not decoder.finishing

        await transport.relay_to(lambda item: context.run(take, item))
        return untaken

    def _advance(self, events: Sequence[ProviderEvent], decoder: Decoder) -> bool:
        """Returns whether there was progress, which only output is."""
        reply = self.reply
        before = reply.progress.meter.size + reply.revisions
        reply.advance(self._ended(events))
        if reply.last is not None or not decoder.finishing:
            reply.publish_usage()
        if reply.progress.meter.size + reply.revisions == before:
            return False
        self._last_output_at = trio.current_time()
        if self._first_output_at is None:
            self._first_output_at = self._last_output_at
            if reply.sent_at is not None:
                reply.progress.meter.silence = self._first_output_at - reply.sent_at
        return True

    def _ended(self, events: Sequence[ProviderEvent]) -> Sequence[ProviderEvent]:
        """The same events, unless they end with a broken tool call."""
        if not events or not isinstance(last := events[-1], (ProviderCompleted, ProviderFailed)):
            return events
        if isinstance(last, ProviderFailed):
            self._key.scrub(last.error)
        return [*events[:-1], broken_calls.ending(last, self._compiled.request)]

    def _finish(self, decoder: Decoder) -> None:
        # Taken first: half an event at the end is not a place to resume from.
        can_resume = (
            self.can_resume and self._settle_cursor() and self.reply.progress.cursor is not None
        )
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
        can_resume = self.can_resume and error.retryable and self._settle_cursor()
        return _Dropped(error) if can_resume else error

    def answer(self, run_id: str) -> Result:
        began, timings = self.reply.sent_at, Timings()
        if began is not None:
            first, last = (
                None if moment is None else moment - began
                for moment in (self._first_output_at, self._last_output_at)
            )
            timings = Timings(first_token=first, last_token=last, total=trio.current_time() - began)
        return answer_of(self.reply, self._compiled, run_id, timings)

    # Once the connection is closed.

    async def reconcile(self) -> Sequence[ProviderEvent]:
        """Every event of the call, once it has ended, or none if that cannot be learned."""
        events, pause = None, _FIRST_POLL
        # Even past its deadline, a Run is worth one look: the answer is paid for.
        with trio.move_on_at(max(self._deadline, trio.current_time() + _SLOWEST_POLL)):
            while events is None:
                try:
                    events = await self._ask(self.reply.limits.open_timeout)
                except SpectreError as error:
                    events = None if error.retryable else ()
                if events is None:
                    await trio.sleep(pause)
                    pause = min(pause * 2, _SLOWEST_POLL)
        events = self._ended(events or ())
        if not events or not isinstance(last := events[-1], ProviderCompleted | ProviderFailed):
            return ()
        if isinstance(last, ProviderFailed):
            for usage in _usages(events):
                self.reply.progress.meter.report(usage)
            self.reply.last = last
        return events

    async def _ask(self, seconds: float) -> Sequence[ProviderEvent] | None:
        target, request_id = self._compiled.target, self.reply.progress.request_id
        assert request_id is not None
        descriptor, bounds = self._compiled.descriptor, bounds_of(self.reply.limits)
        with trio.move_on_after(seconds):
            ask = functools.partial(target.adapter.reconcile, descriptor, bounds, request_id)
            return await self._key.request(ask, seconds)
        return None

    def status_if_dropped(self) -> RemoteStatus:
        """The provider's side, if we hang up and tell it nothing."""
        if self.reply.dispatch() is Dispatch.NOT_SENT:
            return RemoteStatus.NOT_STARTED
        outlives = self._compiled.target.outlives_connection
        return RemoteStatus.AMBIGUOUS if outlives else RemoteStatus.CLOSED

    async def stop(self, settlement: Settlement, seconds: float) -> tuple[RemoteStatus, Settlement]:
        """Stop the call, once, and give its bill."""
        self._stopped = self._stopped or await self._stop(settlement, seconds)
        return self._stopped

    async def _stop(
        self, settlement: Settlement, seconds: float
    ) -> tuple[RemoteStatus, Settlement]:
        """A call that outlives its connection may have got much further than we had read."""
        status = await self.tell_to_stop(settlement, seconds)
        ahead = self._compiled.target.outlives_connection and self.reply.last is None
        if not ahead or status is RemoteStatus.NOT_STARTED:
            return status, settlement
        if (usage := await self._final_usage(seconds)) is not None:
            return status, attrs.evolve(settlement, usage=usage, hold=False)
        unsure = settlement.hold or status is RemoteStatus.AMBIGUOUS
        return status, attrs.evolve(settlement, hold=unsure)

    async def tell_to_stop(self, settlement: Settlement, seconds: float) -> RemoteStatus:
        if settlement.dispatch in UNBILLED:
            return RemoteStatus.NOT_STARTED
        last = self.reply.last
        # A decoder marks the failures that are its own verdict, not the provider's word.
        said_so = isinstance(last, ProviderFailed) and last.error.dispatch is None
        if said_so or isinstance(last, ProviderCompleted):
            return RemoteStatus.CONFIRMED
        return await self.cancel(seconds)

    async def cancel(self, seconds: float) -> RemoteStatus:
        """Never raises."""
        target, request_id = self._compiled.target, self.reply.progress.request_id
        with trio.move_on_after(seconds), self._key.in_use():
            try:
                tell = functools.partial(
                    target.adapter.cancel, self._compiled.descriptor, request_id
                )
                # Where hanging up is all that it takes, no new key is needed.
                is_request = target.outlives_connection
                return RemoteStatus(
                    await (self._key.request(tell, seconds) if is_request else tell())
                )
            except Exception as error:  # noqa: BLE001 - an adapter's code
                _log.warning("a remote cancel failed: %s", label(error))
        return RemoteStatus.AMBIGUOUS

    async def _final_usage(self, seconds: float) -> Usage | None:
        """One look at a call that was told to stop, for the provider's own totals. Never raises."""
        meter = attrs.evolve(self.reply.progress.meter, reported_at=None)
        if self.can_reconcile:
            with contextlib.suppress(Exception):
                for usage in _usages(await self._ask(seconds) or ()):
                    meter.report(usage)
        return None if meter.reported_at is None else meter.final()


def _has_a_shortcut(transport: Transport) -> bool:
    """Its class is asked, since a wrapper that forwards unknown names would be bypassed."""
    return getattr(type(transport), "relay_to", Transport.relay_to) is not Transport.relay_to


def _usages(events: Sequence[ProviderEvent]) -> list[Usage]:
    return [event.usage for event in events if isinstance(event, ProviderUsage)]


async def _thawed(output: Output) -> None:
    """Wait while a steer is weighed, and go no further if one was accepted."""
    while output.frozen is not None:
        await output.frozen.wait()
    await trio.lowlevel.checkpoint_if_cancelled()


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
            _log.debug("closing a transport failed: %s", label(error))
