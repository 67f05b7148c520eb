"""Whole calls on a mock transport, beside those that Google's and Anthropic's own SDKs build."""

import contextlib
import json
import sys
from urllib.parse import parse_qs

import httpx
import pytest
import trio

import spectre
from spectre import Image, Message, Provider, Text, Tool, ToolCall, ToolResult
from tests.support.clouds import offline  # noqa: F401
from tests.support.recordings import sse
from tests.support.server import serve

GEMINI, CLAUDE = "vertex/gemini-3.5-flash", "vertex-anthropic/claude-haiku-4-5@20251001"
TOKEN = "made-up-token"
LOCATIONS = ["global", "us", "eu", "europe-west4"]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
PNG = Image(data=b"png", media_type="image/png")
HISTORY = [
    Message("user", [Text("Hi"), PNG]),
    Message("assistant", [ToolCall("a", "f", {"n": 1})]),
    Message("tool", [ToolResult("a", "two")]),
]
OPTIONS = {"system": "Be brief.", "tools": [Tool("f", "Does f.", SCHEMA)], "max_output_tokens": 99}
VECTOR = {"values": [0.5, 1.0]}


def gemini_stream():
    candidate = {"content": {"parts": [{"text": "Hello"}]}, "finishReason": "STOP"}
    return sse({"candidates": [candidate], "usageMetadata": {"promptTokenCount": 5}})


def claude_stream(*blocks):
    blocks = *blocks, {"type": "text", "text": "Hello"}
    return sse(
        {"type": "message_start", "message": {"id": "m", "usage": {"input_tokens": 5}}},
        *(
            {"type": "content_block_start", "index": n, "content_block": b}
            for n, b in enumerate(blocks)
        ),
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
        {"type": "message_stop"},
    )


def reply_to(request):
    method = request.url.path.rpartition(":")[2]
    if method.startswith("stream"):
        return gemini_stream() if method == "streamGenerateContent" else claude_stream()
    body, usage = json.loads(request.content), {"usageMetadata": {"promptTokenCount": 6}}
    prediction = {"embeddings": VECTOR | {"statistics": {"token_count": 3}}}
    replies = {
        "countTokens": {"totalTokens": 501},
        "rawPredict": {"input_tokens": 501},
        "embedContent": {"embedding": VECTOR, **usage},
        "batchEmbedContents": {"embeddings": [VECTOR] * len(body.get("requests", ())), **usage},
        "predict": {"predictions": [prediction] * len(body.get("instances", ()))},
    }
    return json.dumps(replies[method]).encode()


def mock(library, seen, replies=()):
    left = list(replies)

    def answer(request):
        seen.append(request)
        return left.pop(0) if left else library.Response(200, content=reply_to(request))

    return library.MockTransport(answer)


@contextlib.asynccontextmanager
async def vertex(*replies, file=None, **declared):
    """A runtime with both presets, and the requests that it sent."""
    seen, declared = [], {"api_key": TOKEN, "wire": {"project": "lab"}} | declared
    names = () if file else ("vertex", "vertex-anthropic")
    async with (
        httpx.AsyncClient(transport=mock(httpx, seen, replies)) as client,
        spectre.open_runtime(
            file,
            providers=[Provider(name, **declared) for name in names],
            http_client=client,
            retry=spectre.Retry(max_attempts=1),
        ) as runtime,
    ):
        yield runtime, seen


@contextlib.contextmanager
def google_sdk(base_url=None, **options):
    from google import genai
    from google.oauth2.credentials import Credentials

    seen = []
    if "api_key" not in options:
        options = {
            "project": "lab",
            "location": "global",
            "credentials": Credentials(TOKEN),
        } | options
    with httpx.Client(transport=mock(httpx, seen)) as client:
        http_options = {"httpx_client": client, "base_url": base_url}
        with genai.Client(vertexai=True, http_options=http_options, **options) as sdk:
            yield sdk.models, seen


@contextlib.contextmanager
def anthropic_sdk(region="global", **options):
    import anthropic
    import httpx2

    seen = []
    client = httpx2.Client(transport=mock(httpx2, seen))
    with anthropic.AnthropicVertex(
        region=region, project_id="lab", access_token=TOKEN, http_client=client, **options
    ) as sdk:
        yield sdk.messages, seen


def essence(request):
    names = "authorization", "content-type", "x-goog-api-key", "x-api-key", "x-goog-user-project"
    headers = {name: request.headers.get(name) for name in names}
    return request.method, str(request.url), headers, camel(json.loads(request.content))


def camel(value):
    """Google takes both spellings, and its SDK writes some names in each."""
    spellings = {"mime_type": "mimeType", "parameters_json_schema": "parametersJsonSchema"}
    if isinstance(value, dict):
        return {spellings.get(name, name): camel(item) for name, item in value.items()}
    return [camel(item) for item in value] if isinstance(value, list) else value


async def failure(runtime, model=GEMINI, prompt="Hi", **options):
    with pytest.raises(spectre.SpectreError) as raised:
        await runtime.instance().generate(prompt, model=model, **options)
    return raised.value


@pytest.mark.parametrize("location", LOCATIONS)
async def test_gemini_request_equals_the_sdks(location):
    async with vertex(wire={"project": "lab", "location": location}) as (runtime, seen):
        result = await runtime.instance().generate(
            HISTORY, model=GEMINI, temperature=0.5, **OPTIONS
        )
    assert result.text == "Hello"
    call = {"function_call": {"name": "f", "args": {"n": 1}}}
    answer = {"function_response": {"name": "f", "response": {"output": "two"}}}
    function = {"name": "f", "description": "Does f.", "parameters_json_schema": SCHEMA}
    with google_sdk(location=location) as (models, theirs):
        contents = [
            {
                "role": "user",
                "parts": [
                    {"text": "Hi"},
                    {"inline_data": {"data": b"png", "mime_type": "image/png"}},
                ],
            },
            {
                "role": "model",
                "parts": [call | {"thought_signature": "skip_thought_signature_validator"}],
            },
            {"role": "user", "parts": [answer]},
        ]
        config = {
            "system_instruction": {"parts": [{"text": "Be brief."}]},
            "tools": [{"function_declarations": [function]}],
            "max_output_tokens": 99,
            "temperature": 0.5,
        }
        list(
            models.generate_content_stream(
                model="gemini-3.5-flash", contents=contents, config=config
            )
        )
    assert essence(seen[0]) == essence(theirs[0])


@pytest.mark.parametrize(
    ("model", "base_url"),
    [
        ("google/gemini-3.5-flash", None),
        ("publishers/google/models/gemini-3.5-flash", None),
        ("projects/other/locations/us/endpoints/123", None),
        ("gemini-3.5-flash", "https://gateway.invalid/google"),
    ],
)
async def test_gemini_address_equals_the_sdks(model, base_url):
    async with vertex(base_url=base_url) as (runtime, seen):
        await runtime.instance().generate("Hi", model=f"vertex/{model}")
    with google_sdk(base_url) as (models, theirs):
        list(models.generate_content_stream(model=model, contents="Hi"))
    assert essence(seen[0])[:3] == essence(theirs[0])[:3]


async def test_gemini_with_an_api_key_and_no_project_equals_the_sdks():
    async with vertex(api_key="made-up-key", wire={"auth_header": "x-goog-api-key"}) as (
        runtime,
        seen,
    ):
        await runtime.instance().generate("Hi", model=GEMINI)
    with google_sdk(api_key="made-up-key") as (models, theirs):
        list(models.generate_content_stream(model="gemini-3.5-flash", contents="Hi"))
    assert essence(seen[0])[:3] == essence(theirs[0])[:3]


@pytest.mark.parametrize(
    ("location", "base_url"),
    [*((location, None) for location in LOCATIONS), ("us", "https://gateway.invalid/v1")],
)
async def test_claude_request_equals_the_sdks_but_for_the_version(location, base_url):
    async with vertex(wire={"project": "lab", "location": location}, base_url=base_url) as (
        runtime,
        seen,
    ):
        assert (await runtime.instance().generate(HISTORY, model=CLAUDE, **OPTIONS)).text == "Hello"
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": "cG5n"},
    }
    result = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "text", "text": "two"}],
    }
    with anthropic_sdk(location, base_url=base_url) as (messages, theirs):
        messages.create(
            model="claude-haiku-4-5@20251001",
            stream=True,
            max_tokens=99,
            system="Be brief.",
            tools=[{"name": "f", "description": "Does f.", "input_schema": SCHEMA}],
            messages=[
                {"role": "user", "content": [{"type": "text", "text": "Hi"}, image]},
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {"n": 1}}],
                },
                {"role": "user", "content": [result]},
            ],
        ).close()
    *head, body = essence(theirs[0])
    assert "anthropic_version" in body
    assert essence(seen[0]) == (*head, body | {"anthropic_version": "vertex-2023-10-16"})


async def counting(model):
    job = spectre.Job(
        task="t",
        model=model,
        instructions="Be brief.",
        input="Hi",
        max_output_tokens=9,
        max_input_tokens=500,
    )
    async with vertex() as (runtime, seen):
        with pytest.raises(spectre.SpectreError, match="501 tokens"):
            await runtime.run_job(job)
    [request] = seen
    return essence(request)


async def test_gemini_counts_with_the_sdks_flat_body():
    ours = await counting(GEMINI)
    config = {
        "system_instruction": ours[3]["systemInstruction"],
        "generation_config": {"max_output_tokens": 9},
    }
    with google_sdk() as (models, theirs):
        models.count_tokens(model="gemini-3.5-flash", contents=ours[3]["contents"], config=config)
    assert ours == essence(theirs[0])


async def test_claude_counts_as_the_sdk_does():
    ours = await counting(CLAUDE)
    with anthropic_sdk() as (messages, theirs):
        prompt = {name: ours[3][name] for name in ("system", "messages")}
        messages.count_tokens(model="claude-haiku-4-5@20251001", **prompt)
    *head, body = essence(theirs[0])
    assert ours == (*head, body | {"anthropic_version": "vertex-2023-10-16"})


@pytest.mark.parametrize(
    ("model", "texts"),
    [
        ("text-embedding-005", ["a", "b"]),
        ("gemini-embedding-001", ["a", "b"]),
        ("gemini-embedding-001", ["a"]),
    ],
)
async def test_embedding_request_equals_the_sdks(model, texts):
    async with vertex() as (runtime, seen):
        found = await runtime.instance().embed(texts, model=f"vertex/{model}", dimensions=2)
    assert [list(vector) for vector in found.vectors] == [[0.5, 1.0]] * len(texts)
    assert found.usage.input_tokens == 6
    with google_sdk() as (models, theirs):
        config = {"output_dimensionality": 2, "auto_truncate": False}
        models.embed_content(model=model, contents=texts, config=config)
    assert essence(seen[0]) == essence(theirs[0])


@pytest.mark.parametrize(
    "reply",
    [
        {"embedding": {"values": [1]}, "truncated": True, "usageMetadata": {"promptTokenCount": 9}},
        {
            "predictions": [
                {"embeddings": {"values": [1], "statistics": {"token_count": 9, "truncated": True}}}
            ]
        },
    ],
)
async def test_the_vector_of_a_cut_text_is_an_error_and_is_charged(reply):
    async with vertex(httpx.Response(200, json=reply)) as (runtime, _):
        with pytest.raises(spectre.SpectreError, match="cut a text") as caught:
            await runtime.instance().embed("long", model="vertex/text-embedding-005")
    assert (caught.value.reason, caught.value.usage.input_tokens) == ("context_length_exceeded", 9)


async def test_claudes_bound_thinking_is_dropped_after_a_change():
    thinking = {"type": "thinking", "thinking": "Hm", "signature": "s"}
    model = "vertex-anthropic/claude-opus-5-5"
    async with vertex(httpx.Response(200, content=claude_stream(thinking))) as (runtime, seen):
        answer = (await runtime.instance().generate("Hi", model=model, system="One")).message
        for system in ("One", "Two"):
            history = [Message("user", "Hi"), answer, Message("user", "More")]
            await runtime.instance().generate(history, model=model, system=system)
    assert [b'"signature"' in request.content for request in seen] == [False, True, False]


@pytest.mark.parametrize("model", ["vertex/../../x?y#z", "vertex-anthropic/../../x?y#z"])
async def test_a_models_name_cannot_leave_its_place_in_the_path(model):
    async with vertex() as (runtime, seen):
        await runtime.instance().generate("Hi", model=model)
    assert b"/projects/lab/locations/global/publishers/" in seen[0].url.raw_path
    assert b"x%3Fy%23z:stream" in seen[0].url.raw_path


@pytest.mark.parametrize(
    ("model", "prompt", "options", "words"),
    [
        (GEMINI, "Hi", {"service_tier": "flex"}, "X-Vertex-AI-LLM-Shared-Request-Type"),
        (CLAUDE, "Hi", {"service_tier": "auto"}, "service_tier"),
        (CLAUDE, "Hi", {"json_set": {"anthropic_version": "x"}}, "anthropic_version"),
        (GEMINI, [Message("user", [Image(url="gs://bucket/a")])], {}, "media_type"),
    ],
)
async def test_what_vertex_would_refuse_or_ignore_is_not_sent(model, prompt, options, words):
    async with vertex() as (runtime, seen):
        assert words in (await failure(runtime, model, prompt, **options)).message
    assert seen == []


@pytest.mark.parametrize(
    ("declared", "code", "words"),
    [
        ({"wire": {}}, "invalid_provider", "GOOGLE_CLOUD_PROJECT"),
        ({"wire": {"project": "a/b"}}, "invalid_provider", '"project"'),
        ({"wire": {"project": "lab", "location": "a.invalid/"}}, "invalid_provider", '"location"'),
        ({"wire": {"projekt": "lab"}}, "invalid_provider", 'did you mean "project"'),
        ({"api_key": None}, "missing_api_key", "gcloud auth application-default login"),
        (
            {"api_key": None, "wire": {"auth_header": "x-goog-api-key"}},
            "missing_api_key",
            "api_key=",
        ),
        (
            {"api_key": None, "wire": {"project": "lab", "service_account_file": "absent.json"}},
            "missing_api_key",
            "service_account_file",
        ),
        (
            {"api_key": spectre.Credential(parts={"a": "made-up"})},
            "invalid_api_key",
            "access token",
        ),
    ],
)
async def test_a_mistake_is_named_and_nothing_is_sent(declared, code, words):
    async with vertex(**declared) as (runtime, seen):
        error = await failure(runtime)
    assert (error.code, words in error.message, error.retryable, seen) == (code, True, False, [])


async def test_without_google_auth_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "google.auth", None)
    async with vertex(api_key=None) as (runtime, _):
        error = await failure(runtime)
    assert (error.code, error.dispatch) == ("missing_extra", "not_sent")
    assert ".[vertex]" in error.message


@pytest.fixture(scope="module")
def private_key():
    import trustme

    return (
        trustme.CA()
        .issue_cert("lab.invalid", key_type=trustme.KeyType.RSA)
        .private_key_pem.bytes()
        .decode()
    )


@pytest.fixture
def token_service(tmp_path, private_key):
    """A service account's file, whose token endpoint is on loopback and numbers its tokens."""

    @contextlib.asynccontextmanager
    async def run(refusal=None):
        async def grant(request, reply):
            token = {"access_token": f"made-up-token-{len(server.requests)}", "expires_in": 3600}
            await reply.whole(*refusal or (200, token))

        async with serve(grant) as server:
            account = {
                "type": "service_account",
                "project_id": "lab",
                "client_email": "robot@lab.invalid",
                "private_key": private_key,
                "token_uri": f"{server.url}/token",
            }
            (file := tmp_path / "account.json").write_text(json.dumps(account))
            yield file, server

    return run


def tokens(requests):
    return [
        request.headers["authorization"].removeprefix("Bearer made-up-token-")
        for request in requests
    ]


@pytest.mark.parametrize("model", [GEMINI, CLAUDE])
async def test_calls_share_a_token_until_it_is_refused(token_service, monkeypatch, model):
    async with token_service() as (file, service):
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
        monkeypatch.setenv("GOOGLE_CLOUD_QUOTA_PROJECT", "billed-lab")
        async with vertex(api_key=None) as (runtime, seen), trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(lambda: runtime.instance().generate("Hi", model=model))
        assert tokens(seen) == ["1"] * 4
        assert seen[0].headers["x-goog-user-project"] == "billed-lab"
        assert "assertion" in parse_qs(service.requests[0].body.decode())

        def refusal(n):
            return httpx.Response(
                401, json={"error": {"message": f"made-up-token-{n} of billed-lab"}}
            )

        async with vertex(refusal(2), refusal(3), api_key=None) as (runtime, seen):
            error = await failure(runtime, model)
    assert tokens(seen) == ["2", "3"]
    assert error.message.endswith("[redacted] of billed-lab")


@pytest.mark.parametrize(
    ("refusal", "passes", "words"),
    [
        ((503, {"error": "busy"}), True, "try again"),
        ((400, {"error": "invalid_grant"}), False, "invalid_grant"),
    ],
)
async def test_a_failed_exchange_is_not_sent_and_retryable_only_if_it_may_pass(
    token_service, monkeypatch, refusal, passes, words
):
    monkeypatch.setattr("google.auth._exponential_backoff.time.sleep", lambda seconds: None)
    async with token_service(refusal) as (file, _):
        wire = {"project": "lab", "service_account_file": str(file)}
        async with vertex(api_key=None, wire=wire) as (runtime, seen):
            error = await failure(runtime)
    assert (error.dispatch, error.retryable, words in error.message, seen) == (
        "not_sent",
        passes,
        True,
        [],
    )


async def test_a_token_service_that_is_down_is_retryable(token_service):
    async with token_service() as (file, _):
        wire = {"project": "lab", "service_account_file": str(file)}
    async with vertex(api_key=None, wire=wire) as (runtime, _):
        error = await failure(runtime)
    assert (error.dispatch, error.retryable) == ("not_sent", True)


async def test_a_deployment_file_and_the_sdks_variables_declare_both(
    token_service, tmp_path, monkeypatch
):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "general")
    monkeypatch.setenv("ANTHROPIC_VERTEX_PROJECT_ID", "claudes")
    monkeypatch.setenv("CLOUD_ML_REGION", "us-east5")
    async with token_service() as (account, _):
        monkeypatch.setenv("ACCOUNT", str(account))
        (file := tmp_path / "spectre.toml").write_text("""
            [providers.google]
            api = "vertex-gemini"
            wire = { location = "eu", service_account_file = "${env:ACCOUNT}" }

            [providers.vertex-anthropic]
            api_key = "made-up-token-own"
            wire.default_max_tokens = 77
        """)
        async with vertex(file=file) as (runtime, seen):
            await runtime.instance().generate("Hi", model="google/gemini-3.5-flash")
            await runtime.instance().generate("Hi", model=CLAUDE)
    assert [str(request.url).partition("/publishers")[0] for request in seen] == [
        "https://aiplatform.eu.rep.googleapis.com/v1beta1/projects/general/locations/eu",
        "https://us-east5-aiplatform.googleapis.com/v1/projects/claudes/locations/us-east5",
    ]
    assert tokens(seen) == ["1", "own"]
    assert "x-goog-user-project" not in seen[1].headers
    assert json.loads(seen[1].content)["max_tokens"] == 77
