"""How a batch backs off from a provider that is failing.

Each failure takes one place out of the window of jobs that may be under way, so an outage meets
about one window of jobs. Then single jobs probe the provider after growing pauses, and if those
fail too, the batch gives it up. An answer restores the whole window.
"""

import contextlib
import math
from collections.abc import Callable, Iterator

import attrs
import trio

from spectre._values.errors import Dispatch, SpectreError

_LEAST_FAILURES = 3
_PAUSES = (2, 4, 8, 16)
_LONGEST_WAIT = 900
_LOOK_UP_EVERY = 0.25


@attrs.define
class Pace:
    """One provider's. `say` tells the user of a pause. `gave_up` is why no more jobs are sent."""

    _provider: str
    _window: int
    _say: Callable[[str], None]
    gave_up: SpectreError | None = None
    _under_way: int = 0
    _failures: int = 0
    _probes: int = 0
    _failing_since: float = math.inf
    _not_before: float = -math.inf
    _news: str | None = None  # told once a job has to wait
    _changed: trio.Event = attrs.Factory(trio.Event)

    async def wait_for_turn(self, is_stopping: Callable[[], bool]) -> bool:
        """Returns whether a job may be sent, which must then be done in `sending`."""
        while not (self.gave_up or is_stopping()):
            pause = self._not_before - trio.current_time()
            if pause <= 0 and self._under_way < max(self._window - self._failures, 1):
                return True
            if self._news is not None:
                self._say(self._news)
                self._news = None
            with trio.move_on_after(pause if 0 < pause < _LOOK_UP_EVERY else _LOOK_UP_EVERY):
                await self._changed.wait()
        return False

    @contextlib.contextmanager
    def sending(self) -> Iterator[Callable[[], None]]:
        """Call what this yields if the provider has answered."""
        began, is_probe = trio.current_time(), self._is_down

        def answered() -> None:
            # A slow answer from before the trouble began says nothing of the present.
            if began >= self._failing_since:
                self._failures, self._probes, self._failing_since = 0, 0, math.inf

        self._under_way += 1
        try:
            yield answered
        except SpectreError as error:
            if _is_the_providers(error) and not self.gave_up:
                self._note_failure(error, is_probe)
            raise
        finally:
            self._under_way -= 1
            self._changed.set()
            self._changed = trio.Event()

    @property
    def _is_down(self) -> bool:
        return self._failures >= max(self._window, _LEAST_FAILURES)

    def _note_failure(self, error: SpectreError, is_probe: bool) -> None:
        now = trio.current_time()
        self._failures, self._probes = self._failures + 1, self._probes + is_probe
        self._failing_since = min(self._failing_since, now)
        pause = error.retry_after or 0
        if self._probes == len(_PAUSES):
            seconds = now - self._failing_since
            self._give_up(error, f"has failed {self._failures} jobs in a row, over {seconds:.0f} s")
        elif pause > _LONGEST_WAIT:
            self._give_up(error, f"asks for a wait of {pause:,.0f} s")
        elif pause := max(pause, _PAUSES[self._probes] if self._is_down else 0):
            if self._not_before <= now:
                self._news = f"{self._name} is failing ({error.code}): waiting {pause:.3g} s"
            self._not_before = max(self._not_before, now + pause)

    def _give_up(self, error: SpectreError, problem: str) -> None:
        self.gave_up = SpectreError(
            error.code,
            f"{self._name} {problem} ({error.code}), so its other jobs were not sent: run the "
            "batch again when it is back",
        )

    @property
    def _name(self) -> str:
        return f'provider "{self._provider}"'


def _is_the_providers(error: SpectreError) -> bool:
    """Whether the next job would probably fail in the same way."""
    may_pass = error.retryable or error.dispatch is Dispatch.UNKNOWN
    return error.code.startswith("provider_") and may_pass
