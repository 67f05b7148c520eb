"""Standard output, and what follows if it cannot be written."""

import errno
import queue
import sys
import threading
from collections.abc import Callable

from spectre._cli import terminal
from spectre._cli.exits import Exit


class Unwritable(Exception):
    """Stdout cannot be written. This is not an `OSError`, because the store would mistake one of
    those for a fault of its own file.
    """

    def __init__(self, error: OSError) -> None:
        self._error = error

    def report(self) -> Exit:
        """Explain the failure and return its exit code. A closed pipe, as after `head`, is normal
        and gets no message.
        """
        if isinstance(self._error, BrokenPipeError):
            return Exit.PIPE_CLOSED
        terminal.say(f"stdout cannot be written: {self._error.strerror}")
        return Exit.FAILED


def write(text: str) -> None:
    """Blocks until it is written, or raises `Unwritable`."""
    try:
        if sys.stdout is None:
            raise OSError(errno.EBADF, "it is closed")
        terminal.write(sys.stdout, text)
    except OSError as error:
        raise Unwritable(error) from None


class Writer:
    """A thread does the writing, so a pager that stops reading does not stall or fail a call.

    The caller bounds what may wait here: for an answer, `max_reply_bytes` does. If a write fails,
    the thread sets `error`, calls `on_error` and drops the rest.
    """

    def __init__(self, on_error: Callable[[], None]) -> None:
        self.error: Unwritable | None = None
        self._on_error = on_error
        self._queue: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._inside_line = False
        self._thread = threading.Thread(target=self._drain, name="spectre-stdout", daemon=True)
        self._thread.start()

    def write(self, text: str) -> None:
        # Pipes are filtered too, since `| tee` and `| head` end at a terminal.
        if text := terminal.printable(text):
            self._inside_line = not text.endswith("\n")
            self._queue.put(text)

    def close(self, timeout: float | None) -> None:
        """End the last line, and block until all of it is written or `timeout` has passed."""
        if self._inside_line:
            self.write("\n")
        self._queue.put(None)
        self._thread.join(timeout)

    def _drain(self) -> None:
        try:
            while (text := self._queue.get()) is not None:
                write(text)
        except Unwritable as error:
            self.error = error
            self._on_error()
