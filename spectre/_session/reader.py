"""The path of a token: from one connection's items, through its decoder, to the reply.

`_step` is all of that path, and never waits. `read` calls it in the Run's own task, and waits for
whatever stopped it. While items just flow, the transport may call it instead, so that the task need
not even wake. One timer serves the whole call, so a token costs no task and no cancel scope.
"""

import contextvars
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

import trio

from spectre._catalog.target import Target
from spectre._errors.error import SpectreError
from spectre._session.reply import ReplyState
from spectre._session.timer import Timer
from spectre.adapter import (
    Capability,
    Decoder,
    ProviderCompleted,
    ProviderDelta,
    ProviderEvent,
    ProviderFailed,
    Transport,
)

Last: TypeAlias = ProviderCompleted | ProviderFailed

_LINGER = 2.0  # Seconds to wait for usage that comes after the finish reason.
_ITEMS_PER_TURN = 32


class ReplyReader:
    """Owns the item that was received and is not decoded yet.

    `judge` gives the event with which the reply is to end, from the one that the decoder gave.
    """

    __slots__ = (
        "_awaits_id",
        "_decoder",
        "_is_drained",
        "_item",
        "_judge",
        "_linger_until",
        "_pulls",
        "_reply",
        "_timer",
    )

    def __init__(
        self,
        reply: ReplyState,
        decoder: Decoder,
        timer: Timer,
        target: Target,
        judge: Callable[[Last], Last],
    ) -> None:
        self._reply = reply
        self._decoder = decoder
        self._timer = timer
        self._judge = judge
        self._pulls = Capability.PULL_TRANSPORT in target.capabilities
        self._awaits_id = target.outlives_connection and reply.progress.request_id is None
        self._item: object = None
        self._is_drained = True  # The decoder has given all the events of the items so far.
        self._linger_until: float | None = None

    async def read(
        self, transport: Transport, identified: Callable[[], Awaitable[None]]
    ) -> SpectreError | None:
        """Read until the reply or the body ends. Returns the error if the connection broke."""
        reply, output, turns = self._reply, self._reply.output, 0
        # The task that calls `_step` for the transport serves other Runs too, and extensions must
        # see this one's context variables.
        context = contextvars.copy_context()
        while reply.last is None:
            if self._pulls and output.full:
                with self._timer.meanwhile("idle_timeout"):
                    await output.wait_for_credit()
                self._linger_until = None
            await reply.until_thawed()
            if self._is_drained:
                try:
                    self._item = await self._receive(transport)
                except SpectreError as error:
                    if not self._decoder.finishing:
                        return error
                await reply.until_thawed()
                if self._item is None:
                    break
            if self._step(self._item) and self._pulls and not self._awaits_id:
                await transport._relay_to(lambda item: context.run(self._step, item))
            if self._awaits_id and reply.progress.request_id is not None:
                # Until its id is stored, a crash would orphan a call that goes on billing.
                self._awaits_id = False
                await identified()
            if (turns := turns + 1) % _ITEMS_PER_TURN == 0:
                await trio.lowlevel.checkpoint()
        return None

    async def _receive(self, transport: Transport) -> object:
        if not self._decoder.finishing:
            return await transport.receive()
        self._linger_until = self._linger_until or self._timer.within(_LINGER)
        with trio.move_on_at(self._linger_until):
            return await transport.receive()
        return None

    def _step(self, item: object) -> bool:
        """Pass on an item, if there is one, and what the decoder has held back.

        Returns whether the next item may follow at once.
        """
        reply, output, decoder = self._reply, self._reply.output, self._decoder
        if output.frozen is not None:
            self._item, self._is_drained = item, False
            return False
        self._item = None  # Drop the item, so that a waiting stream does not keep it in memory.
        events = (item is not None and decoder.feed(item)) or decoder.more()
        while events:
            if not self._pulls and output.full:
                _refuse_text(events)
            self.advance(events)
            if reply.last is not None or (self._pulls and output.full):
                self._is_drained = False
                return False
            events = decoder.more()
        self._is_drained = True
        return not decoder.finishing

    def advance(self, events: Sequence[ProviderEvent]) -> None:
        reply = self._reply
        if events and isinstance(last := events[-1], (ProviderCompleted, ProviderFailed)):
            events = [*events[:-1], self._judge(last)]
        before = reply.progress.meter.size + reply.revisions
        reply.advance(events)
        if reply.last is not None or not self._decoder.finishing:
            reply.publish_usage()
        if reply.progress.meter.size + reply.revisions != before:  # Only output is progress.
            reply.note_output(trio.current_time())
            self._timer.progress()
            self._linger_until = None


def _refuse_text(events: Sequence[ProviderEvent]) -> None:
    if any(isinstance(event, ProviderDelta) and event.text for event in events):
        raise SpectreError(
            "consumer_too_slow",
            "the reader fell behind a provider that cannot pause: read faster, or raise "
            "max_buffer_events and max_buffer_bytes",
        )
