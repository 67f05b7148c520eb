import logging

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.semconv._incubating.metrics import gen_ai_metrics

import spectre
from tests.support.fake import DONE, STARTED, Fake, collect, open_lab, refusal, usage

pytestmark = pytest.mark.mock_clock

CONVENTIONS = {
    str(value) for module in (gen_ai_attributes, gen_ai_metrics) for value in vars(module).values()
}


class Sdk:
    def __init__(self):
        self.exporter, self.reader, tracers = (
            InMemorySpanExporter(),
            InMemoryMetricReader(),
            TracerProvider(),
        )
        tracers.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = tracers.get_tracer("test")
        self.options = {"tracer_provider": tracers, "meter_provider": MeterProvider([self.reader])}

    def metrics(self):
        [resource] = self.reader.get_metrics_data().resource_metrics
        return {
            m.name: m.data.data_points for scope in resource.scope_metrics for m in scope.metrics
        }


async def test_a_run_is_a_child_of_its_callers_span_under_the_conventions():
    sdk = Sdk()
    fake = Fake(
        [STARTED, 2, "a", 1, usage(7, 3, cache_read_tokens=4), DONE], base_url="https://lab.test/v1"
    )
    async with open_lab(fake=fake, **sdk.options) as lab:
        await lab.stream()  # so that the key's supervisor was started under another context
        with sdk.tracer.start_as_current_span("request") as parent:
            await lab.generate(temperature=0.5, max_output_tokens=9)
        span, metrics = sdk.exporter.get_finished_spans()[0], sdk.metrics()
    assert (span.name, span.kind.name, span.parent) == (
        "chat m",
        "CLIENT",
        parent.get_span_context(),
    )
    assert (
        dict(span.attributes).items()
        >= {
            "gen_ai.provider.name": "lab",
            "gen_ai.request.max_tokens": 9,
            "gen_ai.request.temperature": 0.5,
            "gen_ai.response.finish_reasons": ("stop",),
            "gen_ai.usage.input_tokens": 7,
            "gen_ai.usage.cache_read.input_tokens": 4,
            "server.address": "lab.test",
            "server.port": 443,
        }.items()
    )
    assert {
        name for name in (*span.attributes, *metrics) if name.startswith("gen_ai")
    } <= CONVENTIONS
    tokens = {
        p.attributes["gen_ai.token.type"]: p.sum for p in metrics["gen_ai.client.token.usage"]
    }
    assert tokens == {"input": 7, "output": 3}
    assert metrics["gen_ai.client.operation.duration"][0].sum == 3
    assert metrics["gen_ai.client.operation.time_to_first_chunk"][0].sum == 2


async def test_no_key_token_or_text_reaches_a_log_a_span_or_a_repr(caplog):
    caplog.set_level(logging.DEBUG, "spectre")
    sdk, echo = Sdk(), refusal(400, retryable=False)
    echo.message = "cannot take SECRET"
    fake = Fake(
        refusal(), ["SECRET reply", DONE], echo, api_key="SECRET-key", headers={"x-key": "SECRET-h"}
    )
    prompt = [spectre.Message("user", "SECRET prompt")]
    async with open_lab(fake=fake, **sdk.options) as lab:
        stream = await lab.stream(prompt, system="SECRET", tools=[spectre.Tool("t", "SECRET")])
        events = await collect(stream)
        status = await lab.user.run(stream.run_id).status()
        await lab.failure(prompt)
    spans = sdk.exporter.get_finished_spans()
    things = [
        fake.provider,
        prompt,
        stream,
        events,
        status,
        lab.runtime,
        fake.calls[0].request,
    ]
    told = (
        caplog.text + repr(things) + "".join(span.to_json() for span in spans) + repr(sdk.metrics())
    )
    assert "SECRET" not in told
    assert stream._ticket.token not in told
    for boundary in ("admitted", "sending", "retrying", "completed", "provider_error"):
        assert boundary in caplog.text
    assert (spans[1].status.status_code.name, spans[1].attributes["error.type"]) == (
        "ERROR",
        "provider_error",
    )


@pytest.mark.parametrize("hook", ["on_start", "on_end"])
async def test_a_broken_span_processor_costs_only_the_span(hook):
    tracers = TracerProvider()
    tracers.add_span_processor(type("Broken", (SpanProcessor,), {hook: lambda *_, **__: 1 / 0})())
    async with open_lab(["ok", DONE], tracer_provider=tracers) as lab:
        assert (await lab.generate()).text == "ok"
