"""A progress bar on stderr, if that is a terminal."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import rich.progress


class ProgressBar:
    def __init__(self) -> None:
        self._bar: rich.progress.Progress | None = None

    def start(self, total: int) -> None:
        if sys.stderr is None or not sys.stderr.isatty():
            return
        # Imported here, since the other commands should not wait for it.
        from rich import console, progress

        screen = console.Console(stderr=True)
        if screen.is_dumb_terminal:
            return
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            console=screen,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._bar.add_task("jobs", total=total)
        self._bar.start()

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.advance(self._bar.task_ids[0])

    def stop(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    @contextlib.contextmanager
    def hidden(self, *, only_if: bool = True) -> Iterator[None]:
        """For writing a line where the bar was."""
        if (bar := self._bar) is None or not only_if:
            yield
            return
        bar.stop()
        try:
            yield
        finally:
            bar.start()
