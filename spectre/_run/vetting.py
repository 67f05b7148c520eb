"""Checking a step's tool calls before any of them runs."""

from collections.abc import Mapping, Sequence

from spectre._request import structured
from spectre._request.functions import FunctionTool
from spectre._request.spec import Spec
from spectre._run.tool_results import explained
from spectre._schemas.patterns import OutOfTime
from spectre._values.messages import ToolCall
from spectre._values.request import Request
from spectre._values.text import valid
from spectre._values.turn import Asked, Called, Item, Returned, refusal

_MOST_CALLS_IN_A_STEP = 128
_LONGEST_COMPLAINT = 2000
_MALFORMED = (
    "This call was malformed, so it was not run. Call the tool again by its name, with one JSON "
    "object that fits its schema. This is what came instead:"
)


async def vet(
    calls: Sequence[ToolCall],
    spec: Spec,
    tools: Mapping[str, FunctionTool],
    key: str,
    *,
    may_ask: bool,
) -> list[Item]:
    """The entries for a step's calls: each call, then any refusals and requests for approval."""
    items: list[Item] = [Called(call) for call in calls]
    for number, call in enumerate(calls, 1):
        if number > _MOST_CALLS_IN_A_STEP:
            problem: str | None = f"Make at most {_MOST_CALLS_IN_A_STEP} calls at a time."
        elif spec.request.tool_choice == "none":
            problem = "No tool may be called now. Answer without one."
        elif call.broken is not None:
            problem = f"{_MALFORMED}\n{call.broken}"
        elif call.name not in spec.tools:
            known = ", ".join(tool.name for tool in spec.request.tools)
            problem = f"There is no such tool. The tools are: {known}."
        else:
            problem = _forbidden(call, number, spec.request) or await complaint(
                call, tools[call.name], key, spec.limits.commit_timeout
            )
        if problem is not None:
            items.append(Returned(refusal(call.id, valid(problem)[:_LONGEST_COMPLAINT])))
        elif tools[call.name].approval and may_ask:
            items.append(Asked(call))
    return items


def _forbidden(call: ToolCall, number: int, request: Request) -> str | None:
    """Why the request forbids this call, if it does. Not every server enforces those rules."""
    if request.tool_choice not in (None, "auto", "required", call.name):
        return f"Only {request.tool_choice} may be called now."
    if request.parallel_tool_calls is False and number > 1:
        return "Make one call at a time. This one was not run."
    return None


async def complaint(call: ToolCall, tool: FunctionTool, key: str, seconds: float) -> str | None:
    """What is wrong with a call's arguments. Raises `commit_timeout` if the check is slow."""

    def check() -> str | None:
        try:
            tool.check(call.arguments)
        except OutOfTime:
            raise
        except BaseException as error:  # noqa: BLE001 - a type's validators are the user's code
            return explained(tool.name, error)
        return None

    return await structured.bounded(check, key, seconds)
