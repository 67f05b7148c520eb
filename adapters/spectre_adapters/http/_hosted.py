"""What dialects share in sending hosted tools, and in sending their blocks back."""

from collections.abc import Callable

import msgspec

from spectre import Decision, Disposition, Reasoning
from spectre.adapter import Request
from spectre_adapters._lowering import Json

_FOREIGN = "it does not define a tool that this provider runs itself"


def own_tools(
    request: Request, is_own: Callable[[Json], object], decisions: list[Decision]
) -> list[Json]:
    """The request's `hosted_tools` that are this vendor's. Any other is rejected."""
    own = []
    for position, definition in enumerate(request.hosted_tools):
        if is_own(definition):
            own.append(definition)
        else:
            decisions.append(Decision(f"hosted_tools[{position}]", Disposition.REJECTED, _FOREIGN))
    return own


def hosted_block(trace: Reasoning) -> Json:
    """The block that `Reply.hosted` kept in a trace, or `{}` if the trace is damaged."""
    try:
        return msgspec.json.decode(trace.encrypted or "", type=Json)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return {}
