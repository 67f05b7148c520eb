"""The hooks through which Runs are traced and measured. These defaults do nothing."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager

import trio

from spectre._errors.error import SpectreError
from spectre._run.snapshot import Snapshot
from spectre._values.ending import Ending
from spectre._values.messages import ToolCall, ToolResult
from spectre._values.rate import WaitsFor


class Spans:
    """`look` gives the Run as it is at the moment, such as when the span ends."""

    def run(self, look: Callable[[], Snapshot]) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def step(self, look: Callable[[], Snapshot]) -> AbstractContextManager[None]:
        """Only for a Run that has tools."""
        return contextlib.nullcontext()

    def queued(
        self, look: Callable[[], Snapshot], waits_for: WaitsFor
    ) -> AbstractContextManager[None]:
        """Around one wait in the queue."""
        return contextlib.nullcontext()

    def refused(self, error: SpectreError) -> None:
        """A call was refused, and so never became a Run."""

    def ended(self, ending: Ending) -> None:
        """This Runtime has committed a Run's outcome, whether or not it drove that Run."""

    async def serve_gauges(self) -> None:
        """Runs until the Runtime closes."""
        await trio.sleep_forever()

    def tool(self, call: ToolCall) -> AbstractContextManager[Callable[[ToolResult], None]]:
        """Gives a function that is told of the result, if there is one."""
        return contextlib.nullcontext(lambda _result: None)
