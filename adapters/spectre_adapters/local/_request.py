"""Lowers a request to plain turns and sampling options."""

from typing import Any

from spectre import Decision, Disposition, Model, Reasoning, Text
from spectre.adapter import Descriptor, Request
from spectre_adapters._lowering import text_of

FIELDS = frozenset(
    {"messages", "system", "max_output_tokens", "temperature", "top_p", "top_k", "stop"}
    | {"prefill"}
)

_TEMPERATURE = 0.3
_TOP_P = 0.9
_TOP_K = 50
# The engine divides by the temperature in 32 bits, so anything colder is taken as greedy.
_COLDEST = 1e-4
_HOTTEST = 100


def compile_request(request: Request, model: Model | None) -> Descriptor:
    # The context's size is known only once the model is loaded. With no cap, the engine fills it.
    default_cap = model.max_output_tokens if model and not request.max_output_tokens else None
    turns = [] if request.system is None else [{"role": "system", "content": request.system}]
    turns += [{"role": one.role.value, "content": text_of(one.content)} for one in request.messages]
    temperature = _TEMPERATURE if request.temperature is None else request.temperature
    top_p = _TOP_P if request.top_p is None else request.top_p

    decisions = _lost_parts(request)
    if not 0 <= temperature <= _HOTTEST:
        reason = f"it must be from 0 to {_HOTTEST}"
        decisions.append(Decision("temperature", Disposition.REJECTED, reason))
    if not 0 <= top_p <= 1:
        decisions.append(Decision("top_p", Disposition.REJECTED, "it must be from 0 to 1"))

    greedy = min(temperature, top_p) < _COLDEST
    body: dict[str, Any] = {
        "model": request.model,
        "messages": turns,
        "max_output_tokens": request.max_output_tokens or default_cap,
        "temperature": 1 if greedy else temperature,
        "top_p": 1 if greedy else top_p,
        "top_k": 1 if greedy else request.top_k or _TOP_K,
        "stop": list(request.stop),
    }
    if request.prefill:
        body["prefix"] = turns.pop()["content"]
    return Descriptor(body=body, decisions=tuple(decisions), default_cap=default_cap)


def _lost_parts(request: Request) -> list[Decision]:
    decisions = []
    for turn, message in enumerate(request.messages):
        for index, part in enumerate(message.content):
            field = f"messages[{turn}].content[{index}]"
            if isinstance(part, Reasoning):
                reason = "a local model is not shown earlier reasoning"
                decisions.append(Decision(field, Disposition.DROPPED, reason))
            elif not isinstance(part, Text):
                reason = f"a local model takes only text, not a part of kind {part.kind}"
                decisions.append(Decision(field, Disposition.REJECTED, reason))
    return decisions
