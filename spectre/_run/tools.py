"""Running a step's tool calls, each in a task of its own. Nothing here knows of a store.

A call either gives a result, which may be an error for the model to read, or is cut off: by a
cancel, by the Run's deadline or by its own timeout. A thread cannot be stopped and a request cannot
be taken back, so a call that was cut off may still have its effect. It gets no result, unless the
tool is idempotent and the Run itself goes on.
"""

import concurrent.futures
import contextlib
import math
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import attrs
import trio

from spectre._request.functions import FunctionTool, ToolContext
from spectre._run import tool_results
from spectre._values.messages import Message, ToolCall, ToolResult
from spectre._values.turn import refusal


def with_unique_ids(calls: Iterable[ToolCall], history: Iterable[Message]) -> tuple[ToolCall, ...]:
    """Some providers number the calls of every answer from the start."""
    parts = (part for message in history for part in message.content)
    taken = {part.id for part in parts if isinstance(part, ToolCall)}
    unique = []
    for call in calls:
        id = call.id
        while id in taken:
            id = f"{id}_{len(taken)}"
        taken.add(id)
        unique.append(attrs.evolve(call, id=id))
    return tuple(unique)


class ToolRunner:
    """Owns the tasks of the calls that are running, and the results that nobody has taken yet."""

    def __init__(self, nursery: trio.Nursery, deadline: float, most_bytes: int) -> None:
        self.running: set[str] = set()
        self.any_cut_off = False
        self._nursery = nursery
        self._deadline = deadline
        self._most_bytes = most_bytes
        self._results: list[ToolResult] = []
        self._ended = trio.lowlevel.ParkingLot()

    @property
    def idle(self) -> bool:
        return not (self.running or self._results)

    def has(self, call: ToolCall) -> bool:
        return call.id in self.running or any(one.call_id == call.id for one in self._results)

    def start(
        self,
        call: ToolCall,
        tool: FunctionTool,
        context: ToolContext,
        span: AbstractContextManager[Callable[[ToolResult], None]],
    ) -> None:
        self.running.add(call.id)
        self._nursery.start_soon(self._run, call, tool, context, span)

    async def wait(self) -> None:
        """Until there is a result to take, or no call is running."""
        while self.running and not self._results:
            await self._ended.park()

    async def wait_for_all(self, grace: float) -> None:
        with trio.move_on_after(grace):
            while self.running:
                await self._ended.park()

    def take(self) -> list[ToolResult]:
        results, self._results = self._results, []
        return results

    async def _run(
        self,
        call: ToolCall,
        tool: FunctionTool,
        context: ToolContext,
        span: AbstractContextManager[Callable[[ToolResult], None]],
    ) -> None:
        result = None
        try:
            with span as note, trio.move_on_at(self._deadline):
                if (result := await self._result(call, tool, context)) is not None:
                    note(result)
                    self._results.append(result)
        finally:
            if result is None:
                context._stop.set()
                self.any_cut_off = True
            self.running.remove(call.id)
            self._ended.unpark_all()

    async def _result(
        self, call: ToolCall, tool: FunctionTool, context: ToolContext
    ) -> ToolResult | None:
        token, timeout = trio.lowlevel.current_trio_token(), trio.CancelScope()

        def start_clock() -> None:
            timeout.deadline = trio.current_time() + (tool.timeout or math.inf)

        def run() -> Any:
            # The wait for a free thread does not count against the tool's timeout.
            token.run_sync_soon(start_clock)
            return tool_results.called(tool, call, context, self._most_bytes)

        with timeout:
            try:
                value = await tool.host(run)
            except concurrent.futures.CancelledError:  # Something cancelled its asyncio task.
                return refusal(call.id, "The tool was stopped.") if tool.idempotent else None
            except Exception as error:  # noqa: BLE001 - users' code
                return tool_results.raised(call, error, self._most_bytes)
            with trio.CancelScope(shield=True):  # It has had its effect, so its result is kept.
                return await tool_results.returned(call, value, self._most_bytes)
        context._stop.set()
        late = f"The tool gave no result in {tool.timeout:g} s."
        return refusal(call.id, late) if tool.idempotent else None


@contextlib.asynccontextmanager
async def open_runner(deadline: float, most_bytes: int) -> AsyncIterator[ToolRunner]:
    """Leaving the block cuts off the calls that are still running."""
    failure = None
    async with trio.open_nursery() as nursery:
        try:
            yield ToolRunner(nursery, deadline, most_bytes)
        except Exception as error:  # noqa: BLE001 - raised below, outside any group
            failure = error
        nursery.cancel_scope.cancel()
    if failure is not None:
        raise failure
