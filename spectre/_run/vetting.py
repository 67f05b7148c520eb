"""Checking a step's tool calls before any of them runs."""

from collections.abc import Sequence

from spectre._request import structured
from spectre._request.arguments import hold_to_schema
from spectre._request.functions import FunctionTool
from spectre._request.spec import Spec
from spectre._request.toolbox import Toolbox
from spectre._run.tool_results import explained
from spectre._schemas.patterns import OutOfTime
from spectre._values.messages import ToolCall
from spectre._values.request import Request, Tool
from spectre._values.text import valid
from spectre._values.turn import Asked, Called, Item, Questioned, Returned, refusal

NO_LONGER_THERE = "This tool is no longer available, so the call was not run."
_MOST_CALLS_IN_A_STEP = 128
_LONGEST_COMPLAINT = 2000
_MALFORMED = (
    "This call was malformed, so it was not run. Call the tool again by its name, with one JSON "
    "object that fits its schema. This is what came instead:"
)


async def vet(
    calls: Sequence[ToolCall], spec: Spec, tools: Toolbox, key: str, *, may_ask: bool
) -> list[Item]:
    """The entries for a step's calls: each call, then any refusals and requests for a person."""
    items: list[Item] = [Called(call) for call in calls]
    for number, call in enumerate(calls, 1):
        definition, tool = spec.tool_named(call.name), tools.find(spec, call.name)
        if number > _MOST_CALLS_IN_A_STEP:
            problem: str | None = f"Make at most {_MOST_CALLS_IN_A_STEP} calls at a time."
        elif spec.request.tool_choice == "none":
            problem = "No tool may be called now. Answer without one."
        elif call.broken is not None:
            problem = f"{_MALFORMED}\n{call.broken}"
        elif definition is None:
            known = ", ".join(tool.name for tool in spec.request.tools)
            problem = f"There is no such tool. The tools are: {known}."
        elif tool is None and not definition.waits:
            problem = NO_LONGER_THERE
        elif (problem := _forbidden(call, number, spec.request)) is None:
            problem, asks = await judge(call, tool or definition, key, spec.limits.commit_timeout)
            if problem is None and may_ask and (asks or definition.waits):
                items.append(Questioned(call) if definition.waits else Asked(call))
        if problem is not None:
            items.append(Returned(refusal(call.id, valid(problem)[:_LONGEST_COMPLAINT])))
    return items


def _forbidden(call: ToolCall, number: int, request: Request) -> str | None:
    """Why the request forbids this call, if it does. Not every server enforces those rules."""
    if request.tool_choice not in (None, "auto", "required", call.name):
        return f"Only {request.tool_choice} may be called now."
    if request.parallel_tool_calls is False and number > 1:
        return "Make one call at a time. This one was not run."
    return None


async def judge(
    call: ToolCall, tool: FunctionTool | Tool, key: str, seconds: float
) -> tuple[str | None, bool]:
    """What is wrong with a call's arguments, and otherwise whether the call needs approval.

    Raises `commit_timeout` if the check is slow.
    """

    def check() -> tuple[str | None, bool]:
        try:
            if isinstance(tool, FunctionTool):
                return None, tool.needs_approval(tool.check(call.arguments))
            hold_to_schema(call.arguments, tool.parameters)
        except OutOfTime:
            raise
        except BaseException as error:  # noqa: BLE001 - a type's validators are the user's code
            return explained(tool.name, error), False
        return None, False

    problem, asks = await structured.bounded(check, key, seconds)
    return problem and valid(problem)[:_LONGEST_COMPLAINT], asks
