"""OpenTelemetry, under the GenAI semantic conventions: one span for each Run in this Runtime.

Importing this module imports OpenTelemetry. No attribute holds text or an error's message.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import trio
from opentelemetry import metrics, trace

from spectre._run.task import RunTask, Snapshot
from spectre._values.crashes import crash
from spectre._values.ending import Ending
from spectre._values.events import EventKind
from spectre._values.request import Operation

# The conventions' own names for the presets that they spell differently.
_PROVIDERS = {"azure": "azure.ai.openai", "gemini": "gcp.gemini", "mistral": "mistral_ai"}
_OPERATIONS = {
    Operation.GENERATE: "chat",
    Operation.EMBED: "embeddings",
    Operation.TRANSCRIBE: "transcription",
    Operation.LISTEN: "transcription",
}
_PORTS = {"http": 80, "https": 443}
_SECONDS = [0.01 * 2**step for step in range(14)]
_TOKENS = [float(4**step) for step in range(14)]


class Telemetry:
    def __init__(
        self, tracers: trace.TracerProvider | None, meters: metrics.MeterProvider | None
    ) -> None:
        self._tracer = trace.get_tracer("spectre", tracer_provider=tracers)
        meter = metrics.get_meter("spectre", meter_provider=meters)

        def histogram(name: str, unit: str, buckets: list[float]) -> metrics.Histogram:
            return meter.create_histogram(name, unit, explicit_bucket_boundaries_advisory=buckets)

        self._duration = histogram("gen_ai.client.operation.duration", "s", _SECONDS)
        self._first = histogram("gen_ai.client.operation.time_to_first_chunk", "s", _SECONDS)
        self._tokens = histogram("gen_ai.client.token.usage", "{token}", _TOKENS)

    @contextlib.contextmanager
    def span(self, run: RunTask) -> Iterator[None]:
        """Samplers and processors are the user's code. What they raise costs only the span."""
        stack = contextlib.ExitStack()
        with _logged():
            stack.enter_context(self._span(run))
        try:
            yield
        finally:
            with _logged():
                stack.close()

    @contextlib.contextmanager
    def _span(self, run: RunTask) -> Iterator[None]:
        """A Run's task starts with its caller's context, which makes that span the parent."""
        first, began = run.snapshot(), trio.current_time()
        request = first.compiled.request
        generates = request.operation is Operation.GENERATE
        asked = {
            "gen_ai.request.stream": generates or request.operation is Operation.LISTEN,
            "gen_ai.request.max_tokens": first.opened.reservation.cap if generates else None,
            "gen_ai.request.temperature": request.temperature,
            "gen_ai.request.top_p": request.top_p,
            "gen_ai.request.top_k": request.top_k,
            "gen_ai.request.seed": request.seed,
            "gen_ai.output.type": None if request.output_schema is None else "json",
            "spectre.run.id": first.run_id,
        }
        with self._tracer.start_as_current_span(
            f"{_OPERATIONS[request.operation]} {request.model}",
            kind=trace.SpanKind.CLIENT,
            attributes=_known({**_target(first), **asked}),
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            yield
            self._finish(span, run.snapshot(), trio.current_time() - began)

    def _finish(self, span: trace.Span, run: Snapshot, seconds: float) -> None:
        ending = run.ending
        labels = _target(run)
        if ending is None or ending.kind not in (EventKind.RESULT, EventKind.CANCELLED):
            labels["error.type"] = ending.error.code if ending and ending.error else "interrupted"
            span.set_status(trace.StatusCode.ERROR)
        span.set_attributes(labels)
        self._duration.record(seconds, labels)
        # With no ending here, the Run's next owner reports its tokens.
        if ending is None:
            return
        span.set_attributes(_known(_outcome(run, ending)))
        if ending.result and (first := ending.result.timings.first_token) is not None:
            self._first.record(first, labels)
        labels.pop("error.type", None)
        for kind in ("input", "output"):
            if tokens := getattr(ending.usage, f"{kind}_tokens"):
                self._tokens.record(tokens, {**labels, "gen_ai.token.type": kind})


@contextlib.contextmanager
def _logged() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 - the user's code
        crash(error)


def _target(run: Snapshot) -> dict[str, Any]:
    target = run.compiled.target
    address = urlsplit(target.source.base_url or "")
    return _known(
        {
            "gen_ai.operation.name": _OPERATIONS[run.compiled.request.operation],
            "gen_ai.provider.name": _PROVIDERS.get(target.source.name, target.source.name),
            "gen_ai.request.model": target.model.name,
            "server.address": address.hostname,
            "server.port": address.port or _PORTS.get(address.scheme),
        }
    )


def _outcome(run: Snapshot, ending: Ending) -> dict[str, Any]:
    usage, result = ending.usage, ending.result
    return {
        "gen_ai.response.id": run.request_id,
        "gen_ai.response.finish_reasons": [str(result.finish)] if result else None,
        "gen_ai.response.time_to_first_chunk": result.timings.first_token if result else None,
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        "spectre.outcome": str(ending.kind),
        "spectre.epoch": run.epoch,
        "spectre.attempts": len(ending.attempts),
        "spectre.usage.cost": None if usage.cost is None else float(usage.cost),
        "spectre.usage.quality": str(usage.quality),
    }


def _known(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
