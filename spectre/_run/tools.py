"""Running a step's tool calls, each in a task of its own. Nothing here knows of a store.

A call either gives a result, which may be an error for the model to read, or is cut off: by a
cancel, by the Run's deadline or by its own timeout. A thread cannot be stopped and a request cannot
be taken back, so a call that was cut off may still have its effect. It gets no result, unless the
tool is idempotent and the Run itself goes on.
"""

import concurrent.futures
import contextlib
import logging
import math
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import attrs
import trio

from spectre import _threads
from spectre._request import structured
from spectre._request.functions import FunctionTool, ToolContext, ToolError
from spectre._request.spec import Spec
from spectre._values import shapes
from spectre._values.crashes import frames
from spectre._values.messages import Data, File, Image, Message, Part, Text, ToolCall, ToolResult
from spectre._values.text import pieces, valid
from spectre._values.turn import Asked, Called, Item, Returned, refusal

_MOST_CALLS_IN_A_STEP = 128
_LONGEST_COMPLAINT = 2000

_log = logging.getLogger("spectre")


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


async def vet(
    calls: Sequence[ToolCall],
    spec: Spec,
    tools: Mapping[str, FunctionTool],
    key: str,
    *,
    may_ask: bool,
) -> list[Item]:
    """A step's first entries: each call, and then what holds any of them back."""
    items: list[Item] = [Called(call) for call in calls]
    for number, call in enumerate(calls, 1):
        if number > _MOST_CALLS_IN_A_STEP:
            problem: str | None = f"Make at most {_MOST_CALLS_IN_A_STEP} calls at a time."
        elif call.name not in spec.tools:
            known = ", ".join(tool.name for tool in spec.request.tools)
            problem = f"There is no such tool. The tools are: {known}."
        else:
            problem = await _complaint(call, tools[call.name], key, spec.limits.commit_timeout)
        if problem is not None:
            items.append(Returned(refusal(call.id, valid(problem)[:_LONGEST_COMPLAINT])))
        elif tools[call.name].approval and may_ask:
            items.append(Asked(call))
    return items


async def _complaint(call: ToolCall, tool: FunctionTool, key: str, seconds: float) -> str | None:
    # The type's own check of a pattern backtracks, so a check with a time limit goes first.
    if '"pattern":' in shapes.as_json(schema := tool.definition.parameters):
        fault = await structured.fault_in(shapes.as_json(call.arguments), schema, key, seconds)
        if fault is not None:
            return f"The arguments are wrong: they break the schema at #/{fault.rule}"
    try:
        await _threads.by_size(call.arguments, tool.arguments, call.arguments)
    except Exception as error:  # noqa: BLE001 - a type's validators are the user's code
        return _told(tool, error)
    return None


def _told(tool: FunctionTool, error: Exception) -> str:
    if isinstance(error, ToolError):
        return str(error)
    _log.error('tool "%s" raised %s\n%s', tool.name, type(error).__name__, frames(error))
    return "The tool failed with an internal error."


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
            return tool.call(call.arguments, context)

        with timeout:
            try:
                value = await tool.host(run)
            except concurrent.futures.CancelledError:  # Something cancelled its asyncio task.
                return refusal(call.id, "The tool was stopped.") if tool.idempotent else None
            except Exception as error:  # noqa: BLE001 - users' code
                told = _bounded([Text(_told(tool, error))], self._most_bytes)
                return ToolResult(call.id, told, is_error=True)
            with trio.CancelScope(shield=True):  # It has had its effect, so its result is kept.
                return await _threads.by_size(value, _result_of, call, value, self._most_bytes)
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


def _result_of(call: ToolCall, value: Any, most_bytes: int) -> ToolResult:
    items = value if isinstance(value, list | tuple) else [value]
    try:
        if isinstance(value, str) or any(isinstance(item, Part) for item in items):
            parts = [_part(item) for item in items]
        else:
            parts = [Text(shapes.as_json(value))]
    except Exception as error:  # noqa: BLE001 - a value's own way to dump itself is users' code
        _log.error(
            'tool "%s" returned a value that is not JSON: %s', call.name, type(error).__name__
        )
        return refusal(call.id, "The tool ran, but its result could not be passed on.")
    return ToolResult(call.id, _bounded(parts, most_bytes))


def _part(item: object) -> Text | Image | File:
    if isinstance(item, Text | Data):
        return Text(item.text)
    if isinstance(item, Image | File):
        return item
    return Text(item if isinstance(item, str) else shapes.as_json(item))


def _bounded(parts: Iterable[Text | Image | File], room: int) -> list[Part]:
    kept: list[Part] = []
    for part in parts:
        if isinstance(part, Text):
            part = Text(valid(part.text[: room + 1]))
            data = part.text.encode()
        else:
            data = part.data or (part.url or "").encode()
        if len(data) > room or not room:
            head = next(pieces(data, room), b"").decode() if isinstance(part, Text) else ""
            return [*kept, Text(f"{head}\n[The rest of this result was too large to pass on.]")]
        kept.append(part)
        room = max(room - max(len(data), 1), 0)
    return kept
