"""The options that both dialects treat alike."""

from spectre import Decision, Disposition
from spectre.adapter import Request
from spectre_adapters._lowering import ALWAYS_REASONS, Json
from spectre_adapters._traits import Traits, level_for

OPTIONS = ("parallel_tool_calls", "service_tier", "verbosity", "safety_identifier")


def options(request: Request, traits: Traits, decisions: list[Decision]) -> Json:
    """The options that are set and that the server takes, by their names in both dialects."""
    fields = {name: value for name in OPTIONS if (value := getattr(request, name)) is not None}
    if not request.tools:
        # Without tools this option means nothing, and OpenAI refuses it.
        fields.pop("parallel_tool_calls", None)
    for name in traits.unsupported:
        if fields.pop(name, None) is not None:
            # The answer and the bill are the same without an identifier.
            fate = Disposition.DROPPED if name == "safety_identifier" else Disposition.REJECTED
            decisions.append(Decision(name, fate, "this server does not honour it"))
    if reasons(request, traits) and _choice(request) in traits.choices_without_reasoning:
        reason = f"this model cannot be held to that choice{_unless_off(traits)}"
        decisions.append(Decision("tool_choice", Disposition.REJECTED, reason))
    return fields | _sampling(request, traits, decisions)


def effort(request: Request, traits: Traits, decisions: list[Decision]) -> str | None:
    if request.reasoning_effort == "none" and traits.always_reasons:
        decisions.append(ALWAYS_REASONS)
    return request.reasoning_effort and level_for(request.reasoning_effort, traits, decisions)


def reasons(request: Request, traits: Traits) -> bool:
    if request.reasoning_effort is None:
        return traits.always_reasons or traits.reasons_unasked
    return request.reasoning_effort != "none"


def defaults(traits: Traits) -> Json:
    """The fields that the caller's own extra fields may replace."""
    uncut = {"plugins": [{"id": "context-compression", "enabled": False}]}
    return uncut if traits.cuts_prompts else {}


def _sampling(request: Request, traits: Traits, decisions: list[Decision]) -> Json:
    """The sampling options to send.

    If the model accepts only one value for an option, that value is left out of the body, and any
    other value is rejected.
    """
    asked = {"temperature": request.temperature, "top_p": request.top_p}
    fixed = traits.sampling_with_reasoning if reasons(request, traits) else traits.sampling_without
    if fixed is None:
        return asked
    for (name, value), only in zip(asked.items(), fixed, strict=True):
        if value not in (None, only):
            cure = "" if traits.sampling_without else _unless_off(traits)
            reason = f"this model takes only {only:g}{cure}"
            decisions.append(Decision(name, Disposition.REJECTED, reason))
    return {}


def _choice(request: Request) -> str | None:
    choice = request.tool_choice
    return choice if choice in (None, "auto", "none", "required") else "named"


def _unless_off(traits: Traits) -> str:
    return "" if traits.always_reasons else ', unless reasoning_effort is "none"'
