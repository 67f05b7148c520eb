"""Making a Result from a completed reply. Its text is not sanitized yet."""

import math
from collections.abc import Sequence

import attrs

from spectre._errors.error import SpectreError
from spectre._request.compile import Compiled
from spectre._session.reply import ReplyState
from spectre._values.layout import in_characters
from spectre._values.messages import Reasoning
from spectre._values.request import Operation, Request
from spectre._values.result import Result
from spectre._values.text import valid
from spectre._values.usage import total
from spectre.adapter import ProviderCompleted


def answer_of(reply: ReplyState, compiled: Compiled, run_id: str) -> Result:
    request, target = compiled.request, compiled.target
    last, scope = reply.last, target.reasoning_scope
    assert isinstance(last, ProviderCompleted)
    if request.operation is Operation.EMBED and (fault := _fault(last.vectors, request)):
        raise SpectreError(
            "provider_protocol_error", f"{target.address} sent {fault}: check the server"
        )
    reasoning = reply.reasoning.decode()
    traces = last.traces or ([Reasoning(text=reasoning)] if reasoning else [])
    text = reply.raw.decode() if last.final_text is None else valid(last.final_text)
    return Result(
        text=text,
        finish=last.finish,
        usage=total((reply.earlier, reply.usage())),
        model=target.address,
        run_id=run_id,
        tool_calls=tuple(
            attrs.evolve(call, source=scope) if call.signature else call for call in last.tool_calls
        ),
        reasoning=reasoning,
        timings=reply.timings(),
        report=compiled.report,
        traces=tuple(attrs.evolve(trace, source=scope) for trace in traces),
        vectors=last.vectors,
        speech=last.speech,
        details=last.details or {},
        citations=last.citations and tuple(dict.fromkeys(last.citations)),
        _layout=in_characters(last.layout, text),
    )


def _fault(vectors: Sequence[Sequence[float]], request: Request) -> str | None:
    lengths = set(map(len, vectors))
    if len(vectors) != len(request.messages):
        return f"{len(vectors)} vectors for {len(request.messages)} inputs"
    if len(lengths) > 1 or 0 in lengths:
        return "vectors that are empty or of unequal lengths"
    if request.dimensions not in (None, *lengths):
        return f"vectors of {min(lengths)} dimensions, not {request.dimensions}"
    # A sum is far quicker than a look at each number, and is finite unless one of them is huge.
    if not all(math.isfinite(sum(one)) or all(map(math.isfinite, one)) for one in vectors):
        return "a vector that is not finite"
    return None
