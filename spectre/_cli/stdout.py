"""Standard output that never makes the event loop wait."""

import errno
import queue
import sys
import threading
from collections.abc import Callable

from spectre._cli import terminal


class Stdout:
    """A thread does the writing, so a pager that stops reading does not stall or fail a call.

    The caller bounds what may wait here: for an answer, `max_reply_bytes` does. If a write fails,
    the thread sets `error`, calls `on_error` and drops the rest.
    """

    def __init__(self, on_error: Callable[[], None]) -> None:
        self.error: OSError | None = None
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
                if sys.stdout is None:
                    raise OSError(errno.EBADF, "it is closed")
                terminal.write(sys.stdout, text)
        except OSError as error:
            self.error = error
            self._on_error()
