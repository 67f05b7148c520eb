"""Whole calls on a mock transport, beside those that botocore's own client builds."""

import contextlib
import json
import sys
from datetime import UTC, datetime, timedelta

import httpx
import pytest
import trio

import spectre
from spectre import Credential, File, Image, Message, Provider, Text, Tool, ToolResult
from spectre.adapter import Bounds, Endpoint
from spectre_adapters.bedrock import BedrockAdapter
from tests.support.chat import answer
from tests.support.clouds import BEGINNING, HELLO, delta, ending, offline, start  # noqa: F401
from tests.support.recordings import REQUEST
from tests.support.server import serve

CLAUDE = "eu.anthropic.claude-haiku-4-5-20251001-v1:0"
REGION = "eu-west-1"
KEYS = {"access_key_id": "AKIDMADEUP", "secret_access_key": "made-up-secret"}
TEMPORARY = KEYS | {"session_token": "made-up-session-token"}
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "additionalProperties": False}
HI = [{"role": "user", "content": [{"text": "Hi"}]}]
CAPPED = {"messages": HI, "inferenceConfig": {"maxTokens": 64_000}}
ONCE = spectre.Retry(max_attempts=1)


class Built(Exception):
    pass


def built_by_botocore(
    operation="converse_stream", *, region=REGION, keys=TEMPORARY, url=None, **call
):
    """The request that its client is about to send. It sends nothing."""
    from botocore.session import Session

    def stop(request, **_):
        raise Built(request)

    named = {f"aws_{name}": value for name, value in keys.items()}
    client = Session().create_client("bedrock-runtime", region, endpoint_url=url, **named)
    client.meta.events.register("before-send", stop)
    with contextlib.closing(client), pytest.raises(Built) as built:
        getattr(client, operation)(**call)
    return built.value.args[0]


def streaming(body=HELLO):
    return httpx.Response(200, headers={"x-amzn-requestid": "req-1"}, content=body)


def refusing(status, kind, words, **more):
    headers = {"x-amzn-errortype": f"{kind}:http://internal.amazon.com/", "x-amzn-requestid": "r2"}
    return httpx.Response(status, headers=headers, json={"message": words, **more})


@contextlib.asynccontextmanager
async def bedrock(*replies, file=None, **declared):
    """A runtime, and the requests that it sent. Once `replies` run out, each gets a greeting."""
    seen, left = [], list(replies)

    def answer(request):
        seen.append(request)
        return left.pop(0) if left else streaming()

    declared["wire"] = {"region": REGION, **declared.get("wire", {})}
    providers = [] if file else [Provider("bedrock", **declared)]
    async with (
        httpx.AsyncClient(transport=httpx.MockTransport(answer)) as client,
        spectre.open_runtime(file, providers=providers, http_client=client, retry=ONCE) as runtime,
    ):
        yield runtime, seen


async def ask(runtime, prompt="Hi", model=CLAUDE, **options):
    return await runtime.instance().generate(prompt, model=f"bedrock/{model}", **options)


async def failure(runtime):
    with pytest.raises(spectre.SpectreError) as raised:
        await ask(runtime)
    return raised.value


@pytest.fixture
def one_instant(monkeypatch):
    """Both sides sign at the same time, and both write JSON without blanks."""
    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: datetime(2026, 1, 2, 3, 4, 5))
    compact = json.JSONEncoder(separators=(",", ":")).encode
    monkeypatch.setattr(
        "botocore.serialize.RestJSONSerializer._serialize_body_params",
        lambda self, params, shape: _compact(self, params, shape, compact),
    )


def _compact(serializer, params, shape, encode):
    body = {}
    serializer._serialize(body, params, shape)
    return encode(body).encode()


@pytest.mark.parametrize(
    ("model", "keys", "url"),
    [
        (CLAUDE, TEMPORARY, None),
        (CLAUDE, KEYS, "https://gateway.invalid:8443/aws"),
        ("arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/x1", KEYS, None),
    ],
)
async def test_address_body_and_signature_equal_botocores(one_instant, model, keys, url):
    theirs = built_by_botocore(modelId=model, **CAPPED, keys=keys, url=url)
    async with bedrock(api_key=Credential(parts=keys), base_url=url) as (runtime, seen):
        result = await ask(runtime, model=model, max_output_tokens=64_000)
    [ours] = seen
    assert (ours.method, str(ours.url), ours.content) == (theirs.method, theirs.url, theirs.body)
    for name in ("authorization", "content-type", "x-amz-date", "x-amz-security-token"):
        value = theirs.headers.get(name)
        assert ours.headers.get(name) == (value.decode() if isinstance(value, bytes) else value)
    assert (result.text, result.usage.output_tokens) == ("Hello", 2)


async def test_a_call_starts_with_the_request_id_in_the_headers():
    async with httpx.AsyncClient(transport=httpx.MockTransport(lambda _: streaming())) as client:
        adapter = BedrockAdapter(Endpoint(name="p", wire={"region": REGION}, http_client=client))
        descriptor = adapter.compile(REQUEST)
        async with contextlib.aclosing(await adapter.open(descriptor, Bounds())) as transport:
            events = adapter.decoder(descriptor, Bounds()).feed(await transport.receive())
        await adapter.aclose()
    assert events[0].request_id == "req-1"


async def test_the_signature_holds_for_what_arrives_on_a_socket(one_instant):
    async def answer(request, reply):
        await reply.whole(200, HELLO)

    async with serve(answer) as server:
        keys, wire = Credential(parts=TEMPORARY), {"region": REGION}
        provider = Provider("bedrock", base_url=server.url, api_key=keys, wire=wire)
        async with spectre.open_runtime(providers=[provider]) as runtime:
            assert (await ask(runtime)).text == "Hello"
    [ours], theirs = server.requests, built_by_botocore(modelId=CLAUDE, **CAPPED, url=server.url)
    assert (f"http://{ours.headers['host']}{ours.path}", ours.body) == (theirs.url, theirs.body)
    assert ours.headers["authorization"].encode() == theirs.headers["authorization"]


async def test_an_api_key_travels_as_botocore_sends_it(monkeypatch):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "made-up-api-key")
    theirs = built_by_botocore(modelId=CLAUDE, messages=HI, keys={})
    async with bedrock() as (runtime, seen):
        await ask(runtime)
    assert seen[0].headers["authorization"].encode() == theirs.headers["authorization"]
    assert "x-amz-date" not in seen[0].headers


@pytest.mark.parametrize(
    "region",
    [
        "us-east-1",
        "us-gov-west-1",
        "cn-north-1",
        "eusc-de-east-1",
        "us-iso-east-1",
        "us-isob-east-1",
        "us-isof-south-1",
        "eu-isoe-west-1",
    ],
)
async def test_each_partition_has_botocores_address(region):
    async with bedrock(api_key="made-up", wire={"region": region}) as (runtime, seen):
        await ask(runtime)
    assert str(seen[0].url) == built_by_botocore(modelId=CLAUDE, messages=HI, region=region).url


async def test_a_request_with_every_part_equals_botocores():
    png = Image(data=b"\x89PNG", media_type="image/png")
    image = {"image": {"format": "png", "source": {"bytes": b"\x89PNG"}}}
    thought = delta(0, reasoningContent={"text": "Hm"}) + delta(
        0, reasoningContent={"signature": "s"}
    )
    hidden = delta(1, reasoningContent={"redactedContent": "AAE="})
    call = start(2, toolUse={"toolUseId": "a", "name": "f"}) + delta(
        2, toolUse={"input": '{"n":1}'}
    )
    question = Message(
        "user",
        [
            Text("Hi"),
            png,
            File(data=b"a,b", media_type="text/csv", name="table"),
            File(url="s3://bucket/a.mov", media_type="video/quicktime"),
            File(data=b"RIFF", media_type="audio/wav"),
        ],
    )
    options = {
        "system": "Be brief.",
        "cache_prefix": True,
        "tools": [Tool("f", "Does f.", SCHEMA, strict=True), Tool("g", parameters={})],
        "tool_choice": "auto",
        "output_schema": None,
        "reasoning_effort": "2048",
        "max_output_tokens": 4000,
        "top_p": 0.95,
        "stop": "END",
        "service_tier": "flex",
    }
    first = streaming(BEGINNING + thought + hidden + call + ending("tool_use"))
    last = streaming(BEGINNING + delta(text='{"n":2}') + ending())
    async with bedrock(first, last, api_key="made-up") as (runtime, seen):
        result = await ask(runtime, [question], **options)
        assert result.tool_calls[0].arguments == {"n": 1}
        answer = Message("tool", [ToolResult("a", [Text("No"), png], is_error=True)])
        await ask(
            runtime, [question, result.message, answer], **options | {"output_schema": SCHEMA}
        )
    schema = {
        "name": "reply",
        "schema": json.dumps({"properties": {}} | SCHEMA, separators=(",", ":")),
    }
    theirs = built_by_botocore(
        modelId=CLAUDE,
        system=[{"text": "Be brief."}, {"cachePoint": {"type": "default"}}],
        messages=[
            {
                "role": "user",
                "content": [
                    {"text": "Hi"},
                    image,
                    {"document": {"format": "csv", "name": "table", "source": {"bytes": b"a,b"}}},
                    {
                        "video": {
                            "format": "mov",
                            "source": {"s3Location": {"uri": "s3://bucket/a.mov"}},
                        }
                    },
                    {"audio": {"format": "wav", "source": {"bytes": b"RIFF"}}},
                    {"cachePoint": {"type": "default"}},
                ],
            },
            {
                "role": "assistant",
                "content": [
                    {"reasoningContent": {"reasoningText": {"text": "Hm", "signature": "s"}}},
                    {"reasoningContent": {"redactedContent": b"\x00\x01"}},
                    {"toolUse": {"toolUseId": "a", "name": "f", "input": {"n": 1}}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {
                        "toolResult": {
                            "toolUseId": "a",
                            "status": "error",
                            "content": [{"text": "No"}, image],
                        }
                    },
                    {"cachePoint": {"type": "default"}},
                ],
            },
        ],
        toolConfig={
            "tools": [
                {
                    "toolSpec": {
                        "name": "f",
                        "description": "Does f.",
                        "inputSchema": {"json": SCHEMA},
                        "strict": True,
                    }
                },
                {
                    "toolSpec": {
                        "name": "g",
                        "inputSchema": {"json": {"type": "object", "properties": {}}},
                    }
                },
            ],
            "toolChoice": {"auto": {}},
        },
        inferenceConfig={
            "maxTokens": 4000,
            "topP": 0.95,
            "stopSequences": ["END"],
        },
        outputConfig={"textFormat": {"type": "json_schema", "structure": {"jsonSchema": schema}}},
        serviceTier={"type": "flex"},
        additionalModelRequestFields={
            "thinking": {"type": "enabled", "budget_tokens": 2048},
        },
    )
    assert json.loads(seen[1].content) == json.loads(theirs.body)


def test_every_media_format_is_one_that_botocore_lists():
    from botocore.session import Session

    from spectre_adapters.bedrock._media import _FORMATS

    service = Session().get_service_model("bedrock-runtime")
    for kind, formats in _FORMATS.items():
        assert set(formats.values()) <= set(service.shape_for(f"{kind.title()}Format").enum)


JOB = spectre.Job(
    task="t", model=f"bedrock/{CLAUDE}", input="Hi", max_output_tokens=9, max_input_tokens=500
)


async def test_a_jobs_prompt_is_counted_as_botocore_asks():
    async with bedrock(httpx.Response(200, json={"inputTokens": 501}), api_key="made-up") as (
        runtime,
        seen,
    ):
        with pytest.raises(spectre.SpectreError, match="501 tokens"):
            await runtime.run_job(JOB)
    [ours] = seen
    prompt = json.loads(ours.content)["input"]["converse"]
    theirs = built_by_botocore(
        "count_tokens", modelId=CLAUDE.removeprefix("eu."), input={"converse": prompt}
    )
    assert (str(ours.url), json.loads(ours.content)) == (theirs.url, json.loads(theirs.body))
    assert "Hi" in str(prompt["messages"])


@pytest.mark.parametrize(
    ("status", "kind"), [(400, "ValidationException"), (403, "AccessDeniedException")]
)
async def test_a_job_runs_although_its_prompt_cannot_be_counted(status, kind):
    async with bedrock(refusing(status, kind, "No counting."), api_key="made-up") as (
        runtime,
        seen,
    ):
        await runtime.run_job(JOB)
    assert [request.url.path.rpartition("/")[2] for request in seen] == [
        "count-tokens",
        "converse-stream",
    ]


@pytest.mark.parametrize(
    ("status", "kind", "words", "expected"),
    [
        (400, "ValidationException", "Bad field.", ("provider_rejected", None, False, "refused")),
        (
            400,
            "ValidationException",
            "Input is too long for requested model.",
            ("provider_rejected", "context_length_exceeded", False, "refused"),
        ),
        (
            403,
            "AccessDeniedException",
            "No access to the model.",
            ("provider_auth_failed", None, False, "refused"),
        ),
        (
            403,
            "AccessDeniedException",
            "Bearer Token has expired",
            ("provider_auth_failed", "invalid_api_key", False, "refused"),
        ),
        (
            403,
            "UnrecognizedClientException",
            "Unknown token.",
            ("provider_auth_failed", "invalid_api_key", False, "refused"),
        ),
        (
            404,
            "ResourceNotFoundException",
            "No model.",
            ("provider_rejected", None, False, "refused"),
        ),
        (
            408,
            "ModelTimeoutException",
            "Too slow.",
            ("provider_unavailable", None, True, "unknown"),
        ),
        (424, "ModelErrorException", "It broke.", ("provider_error", None, True, "refused")),
        (
            429,
            "ThrottlingException",
            "Too many requests.",
            ("provider_rate_limited", None, True, "refused"),
        ),
        (
            429,
            "ThrottlingException",
            "Too many tokens per day.",
            ("provider_quota_exhausted", "daily_quota_exhausted", False, "refused"),
        ),
        (
            429,
            "ModelNotReadyException",
            "Loading.",
            ("provider_unavailable", None, True, "refused"),
        ),
        (
            503,
            "ServiceUnavailableException",
            "Busy.",
            ("provider_unavailable", None, True, "refused"),
        ),
    ],
)
async def test_each_exception_has_its_meaning(status, kind, words, expected):
    async with bedrock(refusing(status, kind, words), api_key="made-up") as (runtime, seen):
        error = await failure(runtime)
    assert (error.code, error.reason, error.retryable, error.dispatch) == expected
    assert (error.status, error.request_id, len(seen)) == (status, "r2", 1)
    assert error.message.endswith(words)


@pytest.fixture
def process(tmp_path):
    """A profile whose credentials come from a program, which numbers them."""

    def declare(seconds=3000, code="print(json.dumps(found))"):
        script, count = tmp_path / "credentials.py", tmp_path / "count"
        expiry = (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat()
        script.write_text(
            f"import json, pathlib\nfile = pathlib.Path({str(count)!r})\n"
            "with file.open('a') as out: out.write('x')\nn = file.stat().st_size\n"
            "found = {'Version': 1, 'AccessKeyId': f'AKIDNUMBER{n}',"
            " 'SecretAccessKey': 'made-up-secret',"
            f" 'SessionToken': f'made-up-token-{{n}}', 'Expiration': {expiry!r}}}\n{code}\n"
        )
        config = f"[profile lab]\ncredential_process = {sys.executable} {script}\n"
        (tmp_path / "aws_config_file").write_text(config)
        return {"aws_profile": "lab"}

    return declare


def tokens(requests):
    return [request.headers["x-amz-security-token"] for request in requests]


async def test_concurrent_calls_share_the_credentials_that_botocore_finds(process):
    async with bedrock(wire=process()) as (runtime, seen), trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(ask, runtime)
    assert tokens(seen) == ["made-up-token-1"] * 5


async def test_declared_credentials_outrank_the_variable(process, monkeypatch):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "made-up-api-key")
    for declared in {"wire": process()}, {"api_key": Credential(parts=KEYS)}:
        async with bedrock(**declared) as (runtime, seen):
            await ask(runtime)
        assert seen[0].headers["authorization"].startswith("AWS4-HMAC-SHA256")


async def test_a_gateway_that_is_only_named_bedrock_needs_no_key_and_gets_none(monkeypatch):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "made-up-api-key")
    async with serve(answer("Hello")) as server:
        gateway = Provider("bedrock", api="openai-chat", base_url=server.url)
        async with spectre.open_runtime(providers=[gateway]) as runtime:
            assert (await ask(runtime)).text == "Hello"
    assert "authorization" not in server.requests[0].headers


async def test_found_credentials_carry_their_expiry(process):
    adapter = BedrockAdapter(Endpoint(name="p", wire={"region": REGION, **process(2000)}))
    found = await adapter.resolve_credential(None)
    assert 1900 < found.expires_at - datetime.now(UTC).timestamp() <= 2001


async def test_an_expired_token_is_replaced_once_and_never_quoted(process):
    def expired(n):
        return refusing(403, "ExpiredTokenException", f"made-up-token-{n} has expired")

    replies = expired(1), streaming(), expired(2), expired(3)
    async with bedrock(*replies, wire=process()) as (runtime, seen):
        assert (await ask(runtime)).text == "Hello"
        error = await failure(runtime)
    assert tokens(seen) == [f"made-up-token-{n}" for n in (1, 2, 2, 3)]
    assert error.message.endswith("[redacted] has expired")


async def test_a_failing_credential_process_is_not_quoted(process):
    async with bedrock(wire=process(code="raise SystemExit(str(found))")) as (runtime, seen):
        error = await failure(runtime)
    assert (error.code, error.dispatch, error.retryable, seen) == (
        "missing_api_key",
        "not_sent",
        False,
        [],
    )
    assert "made-up" not in error.message


@pytest.mark.parametrize(
    ("status", "code", "passes"), [(503, "ServiceUnavailable", True), (403, "AccessDenied", False)]
)
async def test_a_role_that_cannot_be_assumed_is_retryable_only_if_sts_failed(
    tmp_path, monkeypatch, status, code, passes
):
    async def sts(request, reply):
        await reply.whole(
            status, f"<ErrorResponse><Error><Code>{code}</Code></Error></ErrorResponse>"
        )

    (tmp_path / "token").write_text("made-up-identity")
    async with serve(sts) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", server.url)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/made-up")
        monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
        async with bedrock() as (runtime, seen):
            error = await failure(runtime)
    assert (error.dispatch, error.retryable, len(server.requests), seen) == (
        "not_sent",
        passes,
        1,
        [],
    )
    assert code in error.message


@pytest.mark.parametrize(
    ("declared", "code", "words"),
    [
        ({}, "missing_api_key", "AWS_ACCESS_KEY_ID"),
        ({"wire": {"aws_profile": "absent"}}, "missing_api_key", "ProfileNotFound"),
        (
            {"api_key": Credential(parts={"access_key": "made-up"})},
            "invalid_api_key",
            "secret_access_key",
        ),
        ({"wire": {"region": None}}, "invalid_provider", "AWS_REGION"),
        ({"wire": {"region": "us-east-1.a.invalid/"}}, "invalid_provider", "us-east-1"),
        (
            {"api_key": Credential(parts=KEYS), "base_url": "http://a.invalid"},
            "insecure_endpoint",
            "https",
        ),
    ],
)
async def test_a_mistake_is_named_and_nothing_is_sent(declared, code, words):
    async with bedrock(**declared) as (runtime, seen):
        error = await failure(runtime)
    assert (error.code, words in error.message, seen) == (code, True, [])


async def test_only_an_api_key_works_without_botocore(monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore", None)
    async with bedrock(api_key="made-up") as (runtime, _):
        assert (await ask(runtime)).text == "Hello"
    async with bedrock() as (runtime, _):
        error = await failure(runtime)
    assert (error.code, error.dispatch) == ("missing_extra", "not_sent")
    assert ".[bedrock]" in error.message


async def test_the_preset_needs_only_the_usual_variables(tmp_path, monkeypatch):
    for name, value in (KEYS | {"region": "ap-south-1"}).items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    (file := tmp_path / "spectre.toml").write_text("")
    async with bedrock(file=file) as (runtime, seen):
        await ask(runtime)
    assert seen[0].url.host == "bedrock-runtime.ap-south-1.amazonaws.com"
    assert "Credential=AKIDMADEUP/" in seen[0].headers["authorization"]


async def test_a_deployment_file_declares_both_kinds_of_credential(tmp_path, monkeypatch):
    monkeypatch.setenv("LAB_SECRET", "made-up-secret")
    (file := tmp_path / "spectre.toml").write_text("""
        [providers.bedrock]
        wire.region = "us-west-2"
        profiles.default.api_key.access_key_id = "AKIDMADEUP"
        profiles.default.api_key.secret_access_key = "${env:LAB_SECRET}"
        profiles.trial.api_key = "made-up-api-key"
    """)
    async with bedrock(file=file) as (runtime, seen):
        await ask(runtime)
        await ask(runtime, profile="trial")
    signed, keyed = (request.headers["authorization"] for request in seen)
    assert "/us-west-2/bedrock/aws4_request" in signed
    assert keyed == "Bearer made-up-api-key"
