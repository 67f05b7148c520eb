import asyncio
import logging

import httpx
import pytest
import trio
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.semconv._incubating.metrics import gen_ai_metrics

import spectre
import spectre.aio
import spectre.sync
from spectre import ToolCall, Usage
from spectre.testing import Cut, Refusal, ScriptedProvider
from tests.support.clouds import HELLO
from tests.support.fake import DONE, STARTED, Fake, collect, open_lab, refusal, usage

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

    def tree(self):
        """Each span's name and its parent's, in the order in which they began."""
        spans = sorted(self.exporter.get_finished_spans(), key=lambda span: span.start_time)
        names = {span.context.span_id: span.name for span in spans}
        return [(span.name, span.parent and names[span.parent.span_id]) for span in spans]

    def named(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    def metrics(self):
        [resource] = self.reader.get_metrics_data().resource_metrics
        return {
            m.name: m.data.data_points for scope in resource.scope_metrics for m in scope.metrics
        }


@pytest.mark.mock_clock
async def test_a_run_is_a_child_of_its_callers_span_under_the_conventions():
    sdk = Sdk()
    fake = Fake(
        [STARTED, 2, "a", 1, usage(7, 3, cache_read_tokens=4), DONE], base_url="https://lab.test/v1"
    )
    async with open_lab(fake=fake, **sdk.options) as lab:
        await lab.stream()  # so that the key has a Run from another context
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


@pytest.mark.mock_clock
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


LOOK = ToolCall("call-1", "look", {"at": "SECRET"})


def tokens(input, output):
    return Usage(input_tokens=input, output_tokens=output)


async def turn(sdk, tool, *replies, **options):
    """Run it on Trio, and give its status."""
    providers = [ScriptedProvider(*replies)]
    async with spectre.open_runtime(providers=providers, tools=[tool], **sdk.options) as runtime:
        run = await runtime.instance().start("Hi", model="test/m", tools=[tool], **options)
        async with run.follow() as events:
            async for event in events:
                if event.kind == "approval_needed":
                    await trio.sleep(1)
                    await run.approve(event.call.id)
        return await run.status()


async def look(at: str) -> str:
    return at


@pytest.mark.mock_clock
async def test_a_turn_has_a_span_for_each_step_and_tool_under_the_conventions():
    await turn(sdk := Sdk(), look, [LOOK, tokens(10, 2)], ["Seen", tokens(20, 3)])
    [agent], [tool] = sdk.named("invoke_agent"), sdk.named("execute_tool look")
    steps = sdk.named("chat m")
    assert [span.kind.name for span in (agent, tool, *steps)] == ["INTERNAL"] * 2 + ["CLIENT"] * 2
    assert dict(tool.attributes) == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "look",
        "gen_ai.tool.call.id": "call-1",
        "gen_ai.tool.type": "function",
    }
    asked = ("gen_ai.operation.name", "gen_ai.provider.name", "spectre.outcome", "spectre.step")
    assert [agent.attributes[name] for name in asked] == ["invoke_agent", "test", "result", 2]
    asked = ("spectre.step", "gen_ai.usage.input_tokens", "gen_ai.response.finish_reasons")
    assert [[step.attributes[name] for name in asked] for step in steps] == [
        [1, 10, ("tool_calls",)],
        [2, 20, ("stop",)],
    ]
    for span in sdk.exporter.get_finished_spans():
        assert {name for name in span.attributes if name.startswith("gen_ai")} <= CONVENTIONS
        assert span.attributes["gen_ai.operation.name"] in {
            name.value for name in gen_ai_attributes.GenAiOperationNameValues
        }
        assert span.status.is_unset
        assert "SECRET" not in span.to_json()


@pytest.mark.mock_clock
async def test_a_turns_token_metrics_add_up_to_its_bill_with_the_tries_that_were_cut():
    replies = [LOOK, tokens(10, 2)], ["Half of it", Cut()], ["Seen", tokens(20, 3)]
    status = await turn(sdk := Sdk(), look, *replies, retry=spectre.Retry(interrupted=True))
    points = sdk.metrics()["gen_ai.client.token.usage"]
    assert {point.attributes["gen_ai.token.type"]: point.sum for point in points} == {
        "input": status.usage.input_tokens,
        "output": status.usage.output_tokens,
    }
    assert status.usage.output_tokens > 5


async def raises(at: str) -> str:
    raise spectre.ToolError(at)


async def hangs(at: str) -> str:
    await trio.sleep_forever()


@pytest.mark.mock_clock
@pytest.mark.parametrize(
    ("function", "last", "errors"),
    [
        (raises, "Seen", {"execute_tool look": "tool_error"}),
        (hangs, "Seen", dict.fromkeys(["execute_tool look", "invoke_agent"], "tool_in_doubt")),
        (look, Refusal(400), dict.fromkeys(["chat m", "invoke_agent"], "provider_rejected")),
    ],
)
async def test_an_error_marks_the_spans_that_it_ended(function, last, errors):
    await turn(sdk := Sdk(), spectre.tool(function, name="look", timeout=1), LOOK, last)
    failed = [span for span in sdk.exporter.get_finished_spans() if not span.status.is_ok]
    assert {span.name: span.attributes["error.type"] for span in failed} == errors
    assert len(failed) == len(errors)
    assert "SECRET" not in "".join(span.to_json() for span in failed)


@pytest.mark.mock_clock
async def test_no_span_stays_open_or_fails_while_a_run_waits_for_approval():
    await turn(sdk := Sdk(), spectre.tool(look, approval=True), LOOK, "Seen")
    before, after = sdk.named("invoke_agent")
    assert (before.status.is_unset, before.attributes.get("spectre.outcome")) == (True, None)
    assert before.attributes["spectre.run.id"] == after.attributes["spectre.run.id"]
    assert sdk.named("execute_tool look")[0].parent == after.context


@pytest.mark.parametrize("where", ["trio", "trio async", "aio", "aio async", "sync"])
def test_a_span_made_in_a_tool_is_a_child_of_that_tools_span(where):
    sdk = Sdk()

    def plain(at: str) -> None:
        sdk.tracer.start_span("query").end()

    async def awaited(at: str) -> None:
        plain(at)

    tool = spectre.tool(awaited if "async" in where else plain, name="look")
    options = {"providers": [ScriptedProvider(LOOK, "Seen")], "tools": [tool], **sdk.options}

    async def main(face):
        async with face.open_runtime(**options) as runtime:
            with sdk.tracer.start_as_current_span("request"):
                await runtime.instance().generate("Hi", model="test/m", tools=[tool])

    if where.startswith("trio"):
        trio.run(main, spectre)
    elif where.startswith("aio"):
        asyncio.run(main(spectre.aio))
    else:
        with (
            spectre.sync.open_runtime(**options) as runtime,
            sdk.tracer.start_as_current_span("request"),
        ):
            runtime.instance().generate("Hi", model="test/m", tools=[tool])
    assert sdk.tree() == [
        ("request", None),
        ("invoke_agent", "request"),
        ("chat m", "invoke_agent"),
        ("execute_tool look", "invoke_agent"),
        ("query", "execute_tool look"),
        ("chat m", "invoke_agent"),
    ]


GEMINI = b'data: {"modelVersion": "m-001", "candidates": [{"finishReason": "STOP"}]}\n\n'


@pytest.mark.parametrize(
    ("api", "wire", "reply", "expected"),
    [
        (
            "bedrock",
            {"region": "eu-west-1"},
            HELLO,
            ["aws.bedrock", "bedrock-runtime.eu-west-1.amazonaws.com", None],
        ),
        (
            "vertex-gemini",
            {"project": "p", "location": "global"},
            GEMINI,
            ["gcp.vertex_ai", "aiplatform.googleapis.com", "m-001"],
        ),
    ],
    ids=["bedrock", "vertex"],
)
async def test_a_span_names_the_cloud_its_address_and_the_model_that_answered(
    api, wire, reply, expected
):
    sdk, provider = Sdk(), spectre.Provider("cloud", api=api, api_key="made-up", wire=wire)
    transport = httpx.MockTransport(lambda _: httpx.Response(200, content=reply))
    async with (
        httpx.AsyncClient(transport=transport) as client,
        spectre.open_runtime(providers=[provider], http_client=client, **sdk.options) as runtime,
    ):
        await runtime.instance().generate("Hi", model="cloud/m")
    [span] = sdk.named("chat m")
    names = "gen_ai.provider.name", "server.address", "gen_ai.response.model"
    assert [span.attributes.get(name) for name in names] == expected
