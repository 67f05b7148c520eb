"""Whether a Runtime is open."""

import contextlib
from collections.abc import Callable

import trio

from spectre._errors.error import SpectreError


def runtime_closed() -> SpectreError:
    return SpectreError(
        "runtime_closed",
        "the Runtime is closed: use its handles inside the `open_runtime` block, in the process "
        "that opened it",
    )


class Lifecycle:
    """Owns a Runtime's way from open, through draining, to closing."""

    def __init__(self) -> None:
        self.draining = False
        self.closing = False
        self.block = trio.CancelScope()
        """Around the body of `open_runtime`."""
        self.order_to_exit: BaseException | None = None
        self._token = trio.lowlevel.current_trio_token()

    def check_open(self) -> None:
        if self.closing:
            raise runtime_closed()

    def drain(self) -> None:
        self.check_open()
        self.draining = True

    def close(self) -> None:
        self.closing = True

    def abort(self, order_to_exit: BaseException) -> None:
        """Unwind the body of `open_runtime`, which then raises this."""
        self.close()
        self.order_to_exit = self.order_to_exit or order_to_exit
        self.block.cancel()

    def call_soon(self, function: Callable[..., object], *args: object) -> None:
        """For a finalizer, which may run at any point of any thread."""
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(function, *args)
