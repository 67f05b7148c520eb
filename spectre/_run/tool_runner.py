"""Running a step's tool calls, each in a task of its own. Nothing here knows of a store.

A call either gives a result, which may be an error for the model to read, or is cut off: by a
cancel, by the Run's deadline or by its own timeout. A thread cannot be stopped and a request cannot
be taken back, so a call that was cut off may still have its effect. It gets no result, unless its
function was never entered, or its tool is idempotent and the Run itself goes on.
"""

import concurrent.futures
import math
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import trio

from spectre._errors.crashes import is_passing_through, order_to_exit
from spectre._request.functions import FunctionTool
from spectre._request.tool_context import ToolContext
from spectre._run import tool_results
from spectre._values.messages import ToolCall, ToolResult
from spectre._values.turn import refusal

_UNANSWERED = "The call was sent, and was not answered. It may or may not have taken effect."


class ToolRunner:
    """Owns the tasks of the calls that are `running`, and the `results` that nobody has taken."""

    def __init__(self, nursery: trio.Nursery, deadline: float, most_bytes: int) -> None:
        self.running: dict[str, trio.CancelScope] = {}
        self.results: list[ToolResult] = []
        self._nursery = nursery
        self._deadline = deadline
        self._most_bytes = most_bytes
        self._is_closing = False
        self._ended = trio.lowlevel.ParkingLot()

    def has(self, call: ToolCall) -> bool:
        return call.id in self.running or any(one.call_id == call.id for one in self.results)

    def refuse(self, call: ToolCall, why: str) -> None:
        self.results.append(refusal(call.id, why))

    def start(
        self,
        call: ToolCall,
        tool: FunctionTool,
        context: ToolContext,
        span: AbstractContextManager[Callable[[ToolResult], None]],
    ) -> None:
        self.running[call.id] = trio.CancelScope(deadline=self._deadline)
        self._nursery.start_soon(self._run, call, tool, context, span)

    async def wait_for_one(self) -> None:
        if self.running and not self.results:
            await self._ended.park()

    async def stop(self, grace: float) -> None:
        """Cut off the calls that are still running after `grace` seconds.

        There is grace only when the Runtime closes. An error in that time may be the closing's own
        doing, such as a child's interruption, so a call that may run again is left to do so.
        """
        self._is_closing = grace > 0
        for scope in self.running.values():
            scope.deadline = min(scope.deadline, trio.current_time() + grace)
        while self.running:
            await self._ended.park()

    def take(self) -> list[ToolResult]:
        results, self.results = self.results, []
        return results

    async def _run(
        self,
        call: ToolCall,
        tool: FunctionTool,
        context: ToolContext,
        span: AbstractContextManager[Callable[[ToolResult], None]],
    ) -> None:
        # The tool takes this lock as it begins. If we take it first, the tool is known never to
        # run.
        entry, result = threading.Lock(), None
        try:
            with span as note:
                with self.running[call.id]:
                    result = await self._result(call, tool, context, entry)
                if entry.acquire(blocking=False):
                    result = refusal(call.id, "This call was not run, because it could not begin.")
                if result and result.is_error and self._is_closing and tool.idempotent:
                    result = None
                if result is not None:
                    note(result)
                    self.results.append(result)
        finally:
            if result is None:
                context._stop.set()
            del self.running[call.id]
            self._ended.unpark_all()

    async def _result(
        self, call: ToolCall, tool: FunctionTool, context: ToolContext, entry: threading.Lock
    ) -> ToolResult | None:
        token, seconds = trio.lowlevel.current_trio_token(), tool.timeout or math.inf
        timeout = trio.move_on_after(seconds)

        def restart_clock() -> None:
            timeout.deadline = trio.current_time() + seconds

        def run() -> Any:
            if not entry.acquire(blocking=False):
                return None
            # The timeout has so far bounded the wait for a thread. The call itself gets all of it
            # again.
            token.run_sync_soon(restart_clock)
            return tool_results.called(tool, call, context, self._most_bytes)

        with timeout:
            try:
                value = await tool.run(run, context.key)
            except concurrent.futures.CancelledError:  # Something cancelled its asyncio task.
                return refusal(call.id, "The tool was stopped.") if tool.idempotent else None
            except BaseException as error:
                if is_passing_through(error) and order_to_exit(error) is not None:
                    raise
                if tool_results.leaves_in_doubt(error):
                    return refusal(call.id, _UNANSWERED) if tool.idempotent else None
                # What a tool raises while it is being cut off does not say that it had no effect.
                await trio.lowlevel.checkpoint_if_cancelled()
                return tool_results.raised(call, error, self._most_bytes)
            with trio.CancelScope(shield=True):  # It has had its effect, so its result is kept.
                return await tool_results.returned(call, value, self._most_bytes)
        context._stop.set()
        late = f"The tool gave no result in {seconds:g} s."
        return refusal(call.id, late) if tool.idempotent else None
