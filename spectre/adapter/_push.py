"""The bounded bridge from a callback to a session."""

import contextlib
import threading
from typing import Any

import trio

from spectre._errors.error import SpectreError
from spectre.adapter._contract import Bounds, Transport


class PushTransport(Transport):
    """A transport for a source that cannot pause. Make it in `open`, and feed it from any thread.

    Each item that it yields is the list of values pushed since the last one. It holds at most
    `max_events_per_item` values and `max_transport_chunk_bytes`; one more fails the call, after
    those before it were delivered.
    """

    def __init__(self, bounds: Bounds) -> None:
        self._bounds = bounds
        self._token = trio.lowlevel.current_trio_token()
        self._lock = threading.Lock()
        self._values: list[Any] = []
        self._bytes = 0
        self._ended = False
        self._error: SpectreError | None = None
        self._waiter: trio.Event | None = None

    def push(self, value: Any, size: int = 0) -> bool:
        """Hand over a value of `size` bytes. `False` means that the source must stop."""
        with self._lock:
            if self._ended:
                return False
            if (
                len(self._values) < self._bounds.max_events_per_item
                and self._bytes + size <= self._bounds.max_transport_chunk_bytes
            ):
                self._values.append(value)
                self._bytes += size
                self._wake()
                return True
        self.end(
            SpectreError(
                "provider_stream_overflow",
                "the provider pushed output faster than the event loop took it: stop blocking "
                "the loop, or raise max_events_per_item and max_transport_chunk_bytes",
            )
        )
        return False

    def end(self, error: SpectreError | None = None) -> None:
        """Say that nothing more will come. Only the first call counts."""
        with self._lock:
            if not self._ended:
                self._ended, self._error = True, error
                self._wake()

    def _wake(self) -> None:
        if self._waiter is not None:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._waiter.set)
            self._waiter = None

    async def receive(self) -> list[Any] | None:
        await trio.lowlevel.checkpoint()
        while True:
            with self._lock:
                if self._values:
                    values, self._values, self._bytes = self._values, [], 0
                    return values
                if self._error is not None:
                    raise self._error
                if self._ended:
                    return None
                waiter = self._waiter = trio.Event()
            await waiter.wait()

    async def aclose(self) -> None:
        self.end()
