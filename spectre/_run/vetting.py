"""Checking a step's tool calls before any of them runs."""

from collections.abc import Mapping, Sequence

from spectre import _threads
from spectre._request import structured
from spectre._request.functions import FunctionTool
from spectre._request.spec import Spec
from spectre._run.tool_results import explained
from spectre._values import shapes
from spectre._values.messages import ToolCall
from spectre._values.text import valid
from spectre._values.turn import Asked, Called, Item, Returned, refusal

_MOST_CALLS_IN_A_STEP = 128
_LONGEST_COMPLAINT = 2000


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
    schema = tool.definition.parameters
    fault = await structured.fault_in(shapes.as_json(call.arguments), schema, key, seconds)
    if fault is not None:
        return f"The arguments are wrong. {fault.details}"
    try:
        await _threads.by_size(call.arguments, tool.arguments, call.arguments)
    except Exception as error:  # noqa: BLE001 - a type's validators are the user's code
        return explained(tool.name, error)
    return None
