"""The gauge of the store's queued, waiting and held Runs.

A meter provider collects in a thread of its own, or even in the Runtime's, so it cannot wait for
the store. It is given the last count, and its asking keeps the counts coming. A Runtime that nobody
collects from never counts.

A provider keeps the first callback of an instrument for good, and ignores later ones. So a callback
belongs to no Runtime, and looks for one that is open.
"""

import contextlib
import functools
from collections.abc import Iterable

import trio
from opentelemetry import metrics

from spectre._store import counts
from spectre._store.database import StoreError
from spectre._store.store import Store

_SECONDS_BETWEEN_COUNTS = 10
_SECONDS_TO_GO_ON_UNASKED = 900

_open: list["RunGauge"] = []  # oldest first


class RunGauge:
    """Owns the last count. With no `meters`, it is for the global provider, even a later one."""

    def __init__(
        self, meter: metrics.Meter, meters: metrics.MeterProvider | None, store: Store
    ) -> None:
        self.meters = meters
        self._store = store
        self._last: counts.Counts | None = None
        self._asked = trio.Event()
        self._token: trio.lowlevel.TrioToken
        meter.create_observable_gauge(
            "spectre.runs",
            [functools.partial(_observe, meters)],
            "{run}",
            "The Runs of the whole store that are queued, waiting or held.",
        )

    async def serve(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        _open.append(self)
        try:
            while True:
                await self._asked.wait()
                self._asked = trio.Event()
                stop_at = trio.current_time() + _SECONDS_TO_GO_ON_UNASKED
                while not self._asked.is_set() and trio.current_time() < stop_at:
                    try:
                        self._last = await self._store.read(counts.count)
                    except StoreError:
                        self._last = None
                    await trio.sleep(_SECONDS_BETWEEN_COUNTS)
                if not self._asked.is_set():
                    self._last = None
        finally:
            _open.remove(self)
            self._last = None

    def ask(self) -> counts.Counts | None:
        """May be called in any thread."""
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._note_asked, idempotent=True)
        return self._last

    def _note_asked(self) -> None:
        self._asked.set()


def _observe(
    meters: metrics.MeterProvider | None, _options: metrics.CallbackOptions
) -> Iterable[metrics.Observation]:
    default = metrics.get_meter_provider()
    ours = [gauge for gauge in tuple(_open) if (gauge.meters or default) is (meters or default)]
    last = ours[0].ask() if ours else None
    return [
        metrics.Observation(number, {"spectre.state": state})
        for state, number in (last._asdict() if last else {}).items()
    ]
