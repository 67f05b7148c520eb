"""A request made ready for one target, with a report that accounts for every field in use."""

import re
from collections.abc import Sequence

import attrs

from spectre._budget import estimate
from spectre._budget.reservation import Quote
from spectre._catalog.catalog import Target
from spectre._values.errors import Dispatch, SpectreError
from spectre._values.messages import Message, Reasoning
from spectre._values.report import Decision, Disposition
from spectre._values.request import Request, fields_in_use
from spectre.adapter import Capability, Descriptor

_SEVERITY = list(Disposition)


@attrs.frozen
class Compiled:
    target: Target
    request: Request
    descriptor: Descriptor
    report: tuple[Decision, ...]

    def quote(self) -> Quote:
        target = self.target
        return Quote(
            model=target.address,
            provider=target.source.identity,
            input_tokens=estimate.input_tokens(self.request),
            max_output_tokens=self.request.max_output_tokens,
            model_max_output_tokens=target.model.max_output_tokens,
            prices=target.model.prices,
            reports_cost=Capability.COST_USAGE in target.capabilities,
        )

    def capped(self, cap: int | None) -> "Compiled":
        """With the output cap that a reservation chose, where the adapter can send one."""
        adapter = self.target.source.adapter
        if cap == self.request.max_output_tokens or "max_output_tokens" not in adapter.fields:
            return self
        request = attrs.evolve(self.request, max_output_tokens=cap)
        return attrs.evolve(self, descriptor=adapter.compile(request))


def compile_request(request: Request, target: Target) -> Compiled:
    """Raises `request_rejected` if the target cannot take some part of the request."""
    adapter = target.source.adapter
    fields = fields_in_use(request)
    messages, decisions = _without_foreign_traces(request.messages, target.address)
    request = attrs.evolve(request, model=target.model.name, messages=messages)
    decisions += [
        Decision(field, Disposition.REJECTED, "its adapter does not support this")
        for field in fields
        if field not in adapter.fields
    ]
    most = target.model.max_output_tokens
    if most is not None and (request.max_output_tokens or 0) > most:
        reason = f"the model's declared maximum is {most}"
        decisions.append(Decision("max_output_tokens", Disposition.REJECTED, reason))
    descriptor = adapter.compile(request)
    decisions += descriptor.decisions
    if rejected := [d for d in decisions if d.disposition is Disposition.REJECTED]:
        raise SpectreError(
            "request_rejected",
            f"{target.address} cannot take "
            + "; ".join(f"{decision.field} ({decision.reason})" for decision in rejected[:5])
            + ": change that, or choose another model",
            dispatch=Dispatch.NOT_SENT,
        )
    return Compiled(target, request, descriptor, _report(fields, decisions))


def _without_foreign_traces(
    messages: tuple[Message, ...], scope: str
) -> tuple[tuple[Message, ...], list[Decision]]:
    """A provider rejects, for good, a conversation that holds a trace which it did not sign."""
    kept, decisions = [], []
    for index, message in enumerate(messages):
        parts = []
        for position, part in enumerate(message.content):
            if isinstance(part, Reasoning) and part.source != scope:
                reason = f"the trace is from {part.source or 'an unknown model'}, not {scope}"
                path = f"messages[{index}].content[{position}]"
                decisions.append(Decision(path, Disposition.DROPPED, reason))
            else:
                parts.append(part)
        kept.append(message if len(parts) == len(message.content) else Message(message.role, parts))
    return tuple(kept), decisions


def _report(fields: Sequence[str], decisions: Sequence[Decision]) -> tuple[Decision, ...]:
    by_field: dict[str, list[Decision]] = {field: [] for field in fields}
    for decision in decisions:
        by_field.setdefault(re.split(r"[.\[]", decision.field)[0], []).append(decision)
    return tuple(_fold(field, notes) for field, notes in by_field.items())


def _fold(field: str, notes: list[Decision]) -> Decision:
    if not notes:
        return Decision(field, Disposition.NATIVE)
    worst = max(notes, key=lambda note: _SEVERITY.index(note.disposition))
    components = tuple(note for note in notes if note.field != field)
    return Decision(field, worst.disposition, worst.reason, components)
