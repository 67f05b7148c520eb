"""What the dialects do alike: fields, additions to a body, prefix caching and token counts."""

import contextlib
import socket

import attrs
import pytest
import trio

import spectre
from spectre.adapter import Bounds, Endpoint, Operation, Request
from spectre_adapters.anthropic import AnthropicAdapter
from spectre_adapters.gemini import GeminiAdapter
from spectre_adapters.ollama import OllamaAdapter
from spectre_adapters.openai_chat import OpenAIChatAdapter
from spectre_adapters.openai_responses import OpenAIResponsesAdapter
from tests.support.sdk_types import fits
from tests.support.server import serve

ADAPTERS = {
    "openai-chat": OpenAIChatAdapter,
    "openai-responses": OpenAIResponsesAdapter,
    "anthropic": AnthropicAdapter,
    "gemini": GeminiAdapter,
    "ollama": OllamaAdapter,
}
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
HOSTED = {"web_search", "hosted_tools"}
OPENAI_ONLY = ("max_tool_calls", "verbosity", "safety_identifier")
EXPLICIT = spectre.Model("m", explicit_cache=True)
FULL = {
    "system": "Be brief.",
    "max_output_tokens": 5,
    "tools": (spectre.Tool("f"),),
    "tool_choice": "auto",
    "output_schema": SCHEMA,
    "reasoning_effort": "low",
    "cache_prefix": True,
}


def adapter(api, url="http://127.0.0.1", model=None, **wire):
    models = {"m": model} if model else {}
    return ADAPTERS[api](Endpoint(name="p", base_url=url, wire=wire, models=models))


def ask(text="Hello", model="m", **fields):
    return Request(model=model, messages=(spectre.Message("user", text),), **fields)


@pytest.mark.parametrize(
    ("api", "lacking"),
    [
        ("openai-chat", {"context_tokens", "max_tool_calls"}),
        ("openai-responses", {"context_tokens", "stop", "seed", "top_k"}),
        ("anthropic", {"context_tokens", "seed", "max_tool_calls", "verbosity"}),
        ("gemini", {"context_tokens", "cache_prefix", "cache_history", *OPENAI_ONLY}),
        ("ollama", {"cache_prefix", "cache_history", "service_tier", *OPENAI_ONLY, *HOSTED}),
    ],
)
def test_only_fields_that_the_wire_lacks_are_unhandled(api, lacking):
    the_runtimes = {"model", "operation", "metadata", "json_set", "json_set_for"}
    other_operations = {"dimensions", "language", "sample_rate"}
    fields = set(attrs.fields_dict(Request)) - the_runtimes - other_operations
    assert fields - ADAPTERS[api].fields == lacking


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses"])
async def test_openai_dialects_serve_every_operation_with_one_adapter_each(api):
    async with contextlib.aclosing(adapter(api)) as dialect:
        served = [dialect.for_operation(operation) for operation in Operation]
        assert served == [dialect.for_operation(operation) for operation in Operation]
    assert len(set(served) - {None}) == len(Operation)


async def attempt(api, wire=None, **options):
    """The error of a call to a server that refuses all, and the bodies that reached it."""
    async with serve(lambda request, reply: reply.whole(400, "no")) as server:
        provider = spectre.Provider("lab", api=api, base_url=server.url, wire=wire or {})
        async with spectre.open_runtime(providers=[provider]) as runtime:
            with pytest.raises(spectre.SpectreError) as caught:
                await runtime.instance().generate("Hello", model="lab/m", **options)
    return caught.value, [request.json for request in server.requests]


@pytest.mark.parametrize(
    ("api", "free", "reserved"),
    [
        ("openai-chat", "thinking.type", ["n", "store", "models", "n_predict"]),
        ("openai-responses", "truncation", ["background", "previous_response_id"]),
        ("anthropic", "inference_geo", ["system", "output_config.effort", "thinking.type"]),
        (
            "gemini",
            "generationConfig.mediaResolution",
            ["generationConfig.candidateCount", "generation_config.max_output_tokens"],
        ),
        ("ollama", "options.min_p", ["options.num_predict", "options", "format"]),
    ],
)
async def test_additions_reach_the_body_unless_the_dialect_reserves_them(api, free, reserved):
    wire = {"extra_body": {"custom": 1}, "metadata_envelope": "metadata"}
    _, [body] = await attempt(api, wire, json_set={free: 7}, metadata={"a": "b"}, temperature=0)
    assert (body["custom"], body["metadata"]) == (1, {"a": "b"})
    for name in free.split("."):
        body = body[name]
    assert body == 7
    for path in reserved:
        error, bodies = await attempt(api, json_set={path: 7})
        assert (error.code, "reserved" in error.message, bodies) == ("request_rejected", True, [])


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses"])
def test_cache_key_follows_the_prefix_alone(api):
    def key(text, system, **fields):
        return adapter(api).compile(ask(text, system=system, **fields)).body.get("prompt_cache_key")

    first = key("a", "One.", cache_prefix=True)
    assert first == key("b", "One.", cache_prefix=True) != key("a", "Two.", cache_prefix=True)
    assert key("a", "One.") is None
    descriptor = adapter(api, cache_key=False).compile(ask(system="One.", cache_prefix=True))
    assert "prompt_cache_key" not in descriptor.body
    assert [decision.field for decision in descriptor.decisions] == ["cache_prefix"]


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses"])
def test_caching_without_a_prefix_is_reported_as_dropped(api):
    descriptor = adapter(api, model=EXPLICIT).compile(ask(cache_prefix=True))
    assert descriptor.body == adapter(api).compile(ask()).body
    assert [(d.field, d.disposition) for d in descriptor.decisions] == [("cache_prefix", "dropped")]


@pytest.mark.parametrize(
    ("api", "turns", "module", "name"),
    [
        ("openai-chat", "messages", "chat.completion_create_params", "CompletionCreateParams"),
        ("openai-responses", "input", "responses.response_create_params", "ResponseCreateParams"),
    ],
)
def test_declared_explicit_cache_marks_the_end_of_the_prefix(api, turns, module, name):
    body = adapter(api, model=EXPLICIT, store=True).compile(ask(**FULL)).body
    block, rule = body[turns][0]["content"]
    assert (rule.keys(), "schema" in rule["text"]) == ({"type", "text"}, True)
    assert (block["text"], block["prompt_cache_breakpoint"]) == ("Be brief.", {"mode": "explicit"})
    assert ("prompt_cache_options" in body, body["store"]) == (False, True)
    assert str(body).count("Be brief.") == 1
    assert "breakpoint" not in str(adapter(api).compile(ask(**FULL)).body)
    assert fits(body, getattr(pytest.importorskip(f"openai.types.{module}"), f"{name}Streaming"))


def test_anthropic_caches_the_system_prompt_but_not_what_is_added_to_it():
    body = adapter("anthropic", structured_output="instruction").compile(ask(**FULL)).body
    prefix, rule = body["system"]
    assert prefix == {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    assert (rule.keys(), "schema" in rule["text"]) == ({"type", "text"}, True)
    params = pytest.importorskip("anthropic.types.message_create_params")
    assert fits(body, params.MessageCreateParamsStreaming)


@pytest.mark.parametrize(("setting", "cap"), [(None, 64_000), (9, 9), (99_000, 64_000)])
def test_anthropic_default_cap_is_the_declared_maximum(setting, cap):
    model = spectre.Model("m", max_output_tokens=64_000)
    dialect = adapter("anthropic", model=model, default_max_tokens=setting)
    assert dialect.compile(ask()).body["max_tokens"] == cap


async def counted(api, status=200, body=None, model="m"):
    body = body or {"input_tokens": 42, "totalTokens": 42}
    async with (
        serve(lambda request, reply: reply.whole(status, body)) as server,
        contextlib.aclosing(adapter(api, server.url, EXPLICIT)) as dialect,
    ):
        descriptor = dialect.compile(ask(model=model, **FULL))
        return await dialect.count_tokens(descriptor, Bounds()), descriptor.body, server.requests


@pytest.mark.parametrize(
    ("api", "path", "kind"),
    [
        (
            "openai-responses",
            "/responses/input_tokens",
            "openai.types.responses:InputTokenCountParams",
        ),
        ("anthropic", "/v1/messages/count_tokens", "anthropic.types:MessageCountTokensParams"),
    ],
)
async def test_count_is_of_every_field_that_the_endpoint_takes(api, path, kind):
    count, body, [request] = await counted(api)
    assert (count, request.path) == (spectre.TokenCount(42), path)
    module, name = kind.split(":")
    params = getattr(pytest.importorskip(module), name)
    assert request.json == {key: body[key] for key in body.keys() & params.__annotations__.keys()}
    assert fits(request.json, params)


async def test_gemini_counts_the_whole_request():
    count, body, [request] = await counted("gemini", model="a:b")
    assert (count, request.path) == (spectre.TokenCount(42), "/v1beta/models/a%3Ab:countTokens")
    assert request.json == {"generateContentRequest": {"model": "models/a:b", **body}}


@pytest.mark.parametrize("api", ["openai-responses", "anthropic", "gemini"])
async def test_server_that_cannot_count_gives_none_and_one_that_fails_raises(api):
    for status in 404, 405, 501, 200:
        assert (await counted(api, status, {"error": "no such path"}))[0] is None
    for status, dispatch in (401, "refused"), (502, "not_sent"):
        with pytest.raises(spectre.SpectreError) as caught:
            await counted(api, status, "no")
        assert (caught.value.status, caught.value.dispatch) == (status, dispatch)


@pytest.mark.parametrize(
    ("scheme", "background", "remote_status"),
    [
        ("https", False, "not_started"),
        ("https", True, "not_started"),
        ("http", False, "closed"),
        ("http", True, "ambiguous"),
    ],
)
async def test_cancel_knows_whether_the_request_had_left(scheme, background, remote_status):
    # The server never speaks: TLS waits in its handshake, and plain HTTP sends its request.
    with trio.socket.from_stdlib_socket(socket.create_server(("127.0.0.1", 0))) as listener:
        url = f"{scheme}://127.0.0.1:{listener.getsockname()[1]}"
        lab = spectre.Provider("lab", api="openai-responses", base_url=url, background=background)
        async with spectre.open_runtime(providers=[lab]) as runtime:
            run = await runtime.instance().start("Hello", model="lab/m")
            connection, _ = await listener.accept()
            with connection:
                assert await connection.recv(1)
                await run.cancel()
                async with run.follow() as events:
                    [*_, last] = [event async for event in events]
    assert (last.kind, last.remote_status) == ("cancelled", remote_status)


def test_responses_rejects_a_prefill_itself():
    adapter = OpenAIResponsesAdapter(Endpoint(name="p", base_url="https://x.invalid"))
    turns = (spectre.Message("user", "Hello"), spectre.Message("assistant", "Well"))
    [decision] = adapter.compile(Request(model="m", messages=turns, prefill=True)).decisions
    assert (decision.field, decision.disposition) == ("prefill", "rejected")
