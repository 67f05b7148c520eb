"""The adapters for Bedrock and Vertex AI, under the conformance suite."""

import attrs
import httpx
import pytest

from spectre import Credential, ToolCall, Usage
from spectre_adapters.bedrock import BedrockAdapter
from spectre_adapters.vertex import VertexAnthropicAdapter, VertexGeminiAdapter
from spectre_conformance import Recording, Subject, run
from tests.conformance.dialects import DIALECTS
from tests.conformance.test_built_in import OPTIONAL, shortest, skipped
from tests.support.clouds import (
    BEGINNING,
    delta,
    event,
    exception,
    offline,  # noqa: F401
    start,
    stop,
)

UNCHECKED = OPTIONAL | {"recordings"}
REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "guardrail_intervened",
}


def converse(script):
    yield BEGINNING
    yield from (delta(0, reasoningContent={"text": text}) for text in script.reasoning)
    yield from (delta(1, text=text) for text in script.deltas)
    for index, call in enumerate(script.tool_calls, 2):
        yield start(index, toolUse={"toolUseId": call.id, "name": call.name})
        yield from (delta(index, toolUse={"input": piece}) for piece in call.fragments)
        yield stop(index)
    if script.error:
        yield exception("modelStreamErrorException", script.error)
        return
    yield event("messageStop", stopReason=REASONS[script.finish])
    usage = {
        "inputTokens": script.input_tokens - script.cache_read_tokens - script.cache_write_tokens,
        "cacheReadInputTokens": script.cache_read_tokens,
        "cacheWriteInputTokens": script.cache_write_tokens,
        "outputTokens": script.output_tokens,
        "totalTokens": script.input_tokens + script.output_tokens,
    }
    yield event("metadata", usage=usage)


def demand_authorization(request):
    return None if "authorization" in request.headers else httpx.Response(403)


BEDROCK = Subject(
    BedrockAdapter,
    converse,
    model="us.anthropic.claude-sonnet-4-6",
    wire={"region": "us-east-1"},
    content_type="application/vnd.amazon.eventstream",
    finishes=["content_filter"],
    intercept=demand_authorization,
)
SIGNING_KEYS = [
    Credential(
        parts={
            "access_key_id": f"AKIDMADEUP{n}",
            "secret_access_key": f"made-up-secret-{n}",
            "session_token": f"made-up-token-{n}",
        }
    )
    for n in (1, 2)
]


@pytest.mark.parametrize("keys", [BEDROCK.keys, SIGNING_KEYS], ids=["api-key", "signed"])
def test_bedrock_passes_every_check_that_applies(keys):
    report = run(attrs.evolve(BEDROCK, keys=keys))
    assert report.ok, str(report)
    assert skipped(report) == UNCHECKED | {"reasoning-usage"}


def test_bedrock_passes_with_a_real_stream():
    if (stream := shortest("bedrock")) is None:
        pytest.skip("there is no recording of bedrock")
    expected = stream.label["expected"]
    recording = Recording(
        stream.name,
        stream.body,
        finish=expected["finish"],
        text=expected["text"],
        tool_calls=[ToolCall("made-up", **call) for call in expected["tool_calls"]],
        usage=Usage(input_tokens=expected["input_tokens"], output_tokens=expected["output_tokens"]),
    )
    report = run(attrs.evolve(BEDROCK, recordings=[recording]), "recordings")
    assert str(report).startswith("passed   recordings")


@pytest.mark.parametrize(
    ("api", "adapter"), [("gemini", VertexGeminiAdapter), ("anthropic", VertexAnthropicAdapter)]
)
def test_a_dialect_on_vertex_passes_all_that_it_passes_at_home(api, adapter):
    dialect = next(dialect for dialect in DIALECTS if dialect.api == api)
    report = run(attrs.evolve(dialect.subject, adapter=adapter, wire={"project": "lab"}))
    assert report.ok, str(report)
    assert skipped(report) == UNCHECKED - set(dialect.also) | set(dialect.lacks)
