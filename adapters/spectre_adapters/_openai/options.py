"""The options that both dialects write under the same names."""

from spectre import Decision, Disposition
from spectre.adapter import Request
from spectre_adapters._lowering import Json
from spectre_adapters._traits import Traits

OPTIONS = ("parallel_tool_calls", "service_tier", "verbosity", "safety_identifier")


def options(request: Request, traits: Traits, decisions: list[Decision]) -> Json:
    """Those that are in use and that the server takes."""
    fields = {name: value for name in OPTIONS if (value := getattr(request, name)) is not None}
    if not request.tools:
        # It holds by itself then, and OpenAI refuses it.
        fields.pop("parallel_tool_calls", None)
    for name in traits.unsupported:
        if fields.pop(name, None) is not None:
            # The answer and the bill are the same without an identifier.
            fate = Disposition.DROPPED if name == "safety_identifier" else Disposition.REJECTED
            decisions.append(Decision(name, fate, "this server does not honour it"))
    return fields
