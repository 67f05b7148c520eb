"""A request made ready for one target, with a report that accounts for every field in use."""

import re
from collections.abc import Sequence
from typing import Any

import attrs

from spectre._budget import estimate
from spectre._budget.reservation import Quote
from spectre._catalog import patch
from spectre._catalog.target import Target
from spectre._request import screen
from spectre._values.errors import Dispatch, SpectreError
from spectre._values.messages import File
from spectre._values.report import Decision, Disposition
from spectre._values.request import Operation, Request, fields_in_use
from spectre.adapter import Capability, Descriptor

_SEVERITY = list(Disposition)
_WRITTEN_HERE = frozenset({"metadata", "json_set"})
# The answer is the same without these, so they do not cost a call its target.
_HINTS = frozenset({"cache_prefix", "context_tokens"})


@attrs.frozen
class Compiled:
    """`input_tokens` is a count that is better than the estimate, where one was made."""

    target: Target
    request: Request
    descriptor: Descriptor
    report: tuple[Decision, ...]
    input_tokens: int | None = None

    def quote(self, duration: float) -> Quote:
        """`duration` is the longest that live audio could last."""
        target, request = self.target, self.request
        quote = Quote(
            model=target.address,
            profile=target.profile,
            provider=target.source.identity,
            operation=request.operation,
            input_tokens=self.input_tokens or estimate.input_tokens(request),
            max_output_tokens=0
            if request.operation is Operation.EMBED
            else request.max_output_tokens,
            model_max_output_tokens=target.model.max_output_tokens,
            prices=target.model.prices,
            reports_cost=Capability.COST_USAGE in target.capabilities,
            self_hosted=target.self_hosted,
        )
        if request.operation is Operation.LISTEN:
            return quote.lasting(duration)
        if request.operation is Operation.TRANSCRIBE:
            recording = request.messages[0].content[0]
            assert isinstance(recording, File)
            return quote.lasting(estimate.audio_seconds(recording.data or b""))
        return quote

    def capped(self, cap: int | None) -> "Compiled":
        """With the output cap that a reservation chose, where the adapter can send one."""
        request, target = self.request, self.target
        if (
            cap == request.max_output_tokens
            or request.operation is not Operation.GENERATE
            or "max_output_tokens" not in target.adapter.fields
        ):
            return self
        capped = compile_request(attrs.evolve(request, max_output_tokens=cap), target)
        return attrs.evolve(self, descriptor=capped.descriptor)

    def rejection(self) -> SpectreError | None:
        rejected = [
            note
            for decision in self.report
            if decision.disposition is Disposition.REJECTED
            for note in decision.components or [decision]
            if note.disposition is Disposition.REJECTED
        ]
        if not rejected:
            return None
        return SpectreError(
            "request_rejected",
            f"{self.target.address} cannot take "
            + "; ".join(f"{decision.field} ({decision.reason})" for decision in rejected[:5])
            + ": change that, or choose another model",
            dispatch=Dispatch.NOT_SENT,
        )


def compile_request(request: Request, target: Target) -> Compiled:
    """Raises `request_rejected` if the target cannot take some part of the request."""
    compiled = examine(request, target)
    if (rejection := compiled.rejection()) is not None:
        raise rejection
    return compiled


def examine(request: Request, target: Target) -> Compiled:
    fields, history = fields_in_use(request), screen.History(request, target)
    decisions = list(screen.refusals(request, target))
    if target.model.reasoning == request.reasoning_effort == "none":
        # It holds unsaid, and such a model may refuse the field.
        request = attrs.evolve(request, reasoning_effort=None)
    decisions += [
        Decision(
            field,
            Disposition.DROPPED if field in _HINTS else Disposition.REJECTED,
            "its adapter does not support this",
        )
        for field in fields_in_use(request)
        if field not in target.adapter.fields and field not in _WRITTEN_HERE
    ]
    request = attrs.evolve(request, model=target.model.name, messages=history.messages)
    descriptor = target.adapter.compile(request)
    decisions += history.notes(descriptor.decisions)
    if (
        body := _with_additions(descriptor.body, request, target, decisions)
    ) is not descriptor.body:
        descriptor = attrs.evolve(descriptor, body=body)
    return Compiled(target, request, descriptor, _report(fields, decisions))


def _with_additions(
    body: dict[str, Any], request: Request, target: Target, decisions: list[Decision]
) -> dict[str, Any]:
    source, reserved = target.source, target.adapter.reserved
    if request.metadata:
        envelope = source.metadata_envelope
        written = None
        if envelope and reserved is not None and envelope not in reserved - {"metadata"}:
            written = patch.write(body, (envelope,), request.metadata)
        if written is None:
            reason = "the provider has no usable wire.metadata_envelope to carry it"
            if reserved is None:
                reason = "this kind of call has no place for it"
            decisions.append(Decision("metadata", Disposition.DROPPED, reason))
        body = written or body
    if request.operation is not Operation.GENERATE or not (request.json_set or source.extra_body):
        return body
    json_set = request.json_set or {}
    if json_set and (fault := patch.fault(json_set, reserved)) is not None:
        decisions.append(Decision("json_set", Disposition.REJECTED, f"it {fault}"))
        return body
    decisions += [Decision(f"json_set.{key}", Disposition.NATIVE) for key in json_set]
    asked = patch.combine(json_set)
    for path, value in patch.combine(source.extra_body, json_set).items():
        if (written := patch.write(body, path, value)) is not None:
            body = written
        elif path in asked:
            reason = "an option of this request already sets it"
            decisions.append(Decision(f"json_set.{'.'.join(path)}", Disposition.REJECTED, reason))
    return body


def _report(fields: Sequence[str], decisions: Sequence[Decision]) -> tuple[Decision, ...]:
    by_field: dict[str, list[Decision]] = {field: [] for field in fields}
    for decision in decisions:
        by_field.setdefault(re.split(r"[.\[]", decision.field)[0], []).append(decision)
    return tuple(_fold(field, notes) for field, notes in by_field.items())


def _fold(field: str, notes: list[Decision]) -> Decision:
    if not notes:
        return Decision(field, Disposition.NATIVE)
    worst = max(notes, key=_severity)
    parts: dict[str, Decision] = {}
    for note in notes:
        if note.field != field:
            parts[note.field] = max(parts.get(note.field, note), note, key=_severity)
    return Decision(field, worst.disposition, worst.reason, tuple(parts.values()))


def _severity(decision: Decision) -> int:
    return _SEVERITY.index(decision.disposition)
