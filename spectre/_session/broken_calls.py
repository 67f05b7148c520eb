"""A reply that failed only because the model wrote a tool call badly, and whether the Run goes on.

It does if the Runtime runs any of the tools, since the model can then be told in an error result.
It also does for the `openai` client, whose callers parse arguments themselves. Any other caller
would take a broken call's empty `arguments` for real ones, so its Run fails.
"""

import attrs
import msgspec

from spectre._errors.error import SpectreError
from spectre._values.messages import ToolCall
from spectre._values.provider_events import ProviderCompleted, ProviderFailed
from spectre._values.request import BrokenCalls, Request
from spectre._values.result import Finish

MALFORMED = "malformed_call"
"""The `reason` of an error in which a provider says so. It also names a call that has no name."""


def ending(
    last: ProviderCompleted | ProviderFailed, request: Request
) -> ProviderCompleted | ProviderFailed:
    """The event with which the reply is to end. The error of `last` must have been scrubbed."""
    if isinstance(last, ProviderCompleted):
        if all(call.broken is None for call in last.tool_calls):
            return last
        problem = "the model called a tool with arguments that are not a JSON object: try again"
        last = ProviderFailed(SpectreError("invalid_tool_call", problem), last.sequence, last)
    is_malformed = last.error.reason == MALFORMED
    if last.answer is None and not is_malformed:
        return last
    answer = last.answer or ProviderCompleted(Finish.TOOL_CALLS)
    takers = {tool.name: tool._broken_calls for tool in request.tools}
    if BrokenCalls.ANSWER in takers.values():
        may_see = (BrokenCalls.ANSWER, None if is_malformed else BrokenCalls.HAND_OVER)
        hidden = {name for name, taker in takers.items() if taker not in may_see}
        calls = [_renamed(call) if call.name in hidden else call for call in answer.tool_calls]
        calls = calls or [ToolCall("malformed", MALFORMED, broken=last.error.message)]
    elif BrokenCalls.HAND_OVER in takers.values() and not is_malformed:
        calls = list(answer.tool_calls)
    else:
        return last
    return msgspec.structs.replace(answer, tool_calls=tuple(calls), sequence=last.sequence)


def _renamed(call: ToolCall) -> ToolCall:
    """Rename a broken call to a caller's tool, or the Run would hand it to the caller to run."""
    if call.broken is None:
        return call
    return attrs.evolve(call, name=MALFORMED, broken=f"{call.name}({call.broken})")
