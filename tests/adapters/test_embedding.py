"""`Instance.embed` through each dialect, on loopback servers."""

import base64
import contextlib
import json
import struct
from decimal import Decimal

import attrs
import pytest
import trio

import spectre
from spectre._catalog.presets import PRESETS
from tests.support.sdk_types import fits
from tests.support.server import serve

BATCHES = {"openai-chat": 64, "openai-responses": 64, "gemini": 100, "ollama": 128}
PRICED = spectre.Model("m", kind="embed", prices=spectre.Prices(input="1"), max_batch=2)

every_dialect = pytest.mark.parametrize("api", BATCHES)


def numbers(count):
    return [str(number) for number in range(count)]


def texts_of(request):
    if "requests" in request.json:
        return [one["content"]["parts"][0]["text"] for one in request.json["requests"]]
    return request.json["input"]


def document(request, vectors):
    """The reply in the dialect that was spoken. A text is ten tokens."""
    tokens = 10 * len(texts_of(request))
    if request.path == "/api/embed":
        return {"embeddings": vectors, "prompt_eval_count": tokens}
    if request.path == "/embeddings":
        data = [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        return {"data": data[::-1], "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    assert request.path == "/v1beta/models/m:batchEmbedContents"
    embeddings = [{"values": vector} for vector in vectors]
    return {"embeddings": embeddings, "usageMetadata": {"promptTokenCount": tokens}}


async def honest(request, reply):
    await reply.whole(200, document(request, [[int(text), 0.5] for text in texts_of(request)]))


def always(body, status=200):
    return lambda request, reply: reply.whole(status, body)


def failing_at(text, status):
    async def handler(request, reply):
        refuse = always({"error": {"message": "no"}}, status)
        await (refuse if text in texts_of(request) else honest)(request, reply)

    return handler


@contextlib.asynccontextmanager
async def open_user(handler=honest, api="openai-chat", store=None, **settings):
    async with serve(handler) as server:
        provider = spectre.Provider("lab", api=api, base_url=server.url, **settings)
        async with spectre.open_runtime(providers=[provider], store=store) as runtime:
            yield runtime.instance(), server.requests


async def failure(user, texts, **options):
    with pytest.raises(spectre.SpectreError) as caught:
        await user.embed(texts, model="lab/m", **options)
    return caught.value


@every_dialect
async def test_texts_go_in_batches_and_come_back_in_order(api):
    count = 2 * BATCHES[api] + 1
    async with open_user(api=api) as (user, requests):
        result = await user.embed(numbers(count), model="lab/m")
    assert [len(texts_of(request)) for request in requests] == [BATCHES[api], BATCHES[api], 1]
    assert result.vectors == tuple((number, 0.5) for number in range(count))
    assert (result.usage.input_tokens, result.usage.quality) == (10 * count, "provider")
    assert len(result.attempts) == 3


async def sent(api, **settings):
    async with open_user(api=api, **settings) as (user, requests):
        await user.embed(["1", "2"], model="lab/m", dimensions=2)
    return requests[0].json


async def test_requests_fit_the_openai_sdk_types():
    params = pytest.importorskip("openai.types.embedding_create_params")
    body = await sent("openai-chat", wire={"extra_body": {"min_p": 0.1}})
    assert (body["dimensions"], body.pop("input")) == (2, ["1", "2"])
    assert fits(body | {"input": "1"}, params.EmbeddingCreateParams)


async def test_requests_fit_the_ollama_sdk_types_and_forbid_truncation():
    types = pytest.importorskip("ollama._types")
    body = await sent("ollama", wire={"num_ctx": 256, "keep_alive": "1m"})
    assert types.EmbedRequest(**body).model_dump(exclude_none=True) == body
    assert (body["truncate"], body["dimensions"], body["options"]) == (False, 2, {"num_ctx": 256})


async def test_request_is_what_the_google_sdk_sends():
    genai = pytest.importorskip("google.genai")
    async with serve(honest) as server:
        options = {"base_url": server.url, "client_args": {"trust_env": False}}
        options["api_version"] = "v1beta"

        def embed():
            with genai.Client(api_key="k", vertexai=False, http_options=options) as client:
                config = {"output_dimensionality": 2}
                return client.models.embed_content(model="m", contents=["1", "2"], config=config)

        parsed = await trio.to_thread.run_sync(embed)
    assert (parsed.embeddings[1].values, parsed.usage_metadata.prompt_token_count) == ([2, 0.5], 20)
    theirs = server.requests[0].json
    for one in theirs["requests"]:
        one["content"].pop("role", None)
    assert await sent("gemini") == theirs


@every_dialect
async def test_unusable_vectors_are_a_protocol_error(api):
    faults = {
        "1 vectors for 2": [[1, 2]],
        "3 vectors for 2": [[1, 2]] * 3,
        "unequal": [[1, 2], [1]],
        "empty": [[], []],
        "3 dimensions, not 2": [[1, 2, 3]] * 2,
        "not finite": [[1, 2], [1, float("nan")]],
        "malformed": [[1, 2], [1, None]],
    }

    async def handler(request, reply):
        await reply.whole(200, document(request, faults[texts_of(request)[0]]))

    async with open_user(handler, api) as (user, requests):
        for words in faults:
            error = await failure(user, [words, "b"], dimensions=2)
            assert (error.code, words in error.message) == ("provider_protocol_error", True)
            assert words == "malformed" or error.usage.input_tokens == 20
    assert len(requests) == len(faults)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ({"data": [{"index": 0, "embedding": [1]}] * 2}, "provider_protocol_error"),
        ({"data": [{"index": n, "embedding": [1]} for n in (1, 2)]}, "provider_protocol_error"),
        ({"data": [{"embedding": "AAA="}] * 2}, "provider_protocol_error"),
        ({"data": [{"embedding": [10**400]}] * 2}, "provider_protocol_error"),
        ({"data": [], "usage": {"prompt_tokens": -1}}, "provider_protocol_error"),
        ("<html>Sign in</html>", "provider_protocol_error"),
        ('{"data": [{"embe', "provider_truncated"),
    ],
)
async def test_reply_that_cannot_be_read_fails(body, code):
    async with open_user(always(body)) as (user, _):
        assert (await failure(user, ["a", "b"])).code == code


async def test_packed_vectors_allow_a_larger_batch():
    async def handler(request, reply):
        assert request.json["encoding_format"] == "base64"
        packed = [struct.pack("<2f", int(text), 0.5) for text in texts_of(request)]
        await reply.whole(200, document(request, [base64.b64encode(p).decode() for p in packed]))

    async with open_user(handler, wire={"base64_vectors": True}) as (user, requests):
        result = await user.embed(numbers(257), model="lab/m")
    assert (len(requests), result.vectors) == (2, tuple((n, 0.5) for n in range(257)))


async def test_reported_cost_is_the_bill_and_the_upstream_is_pinned():
    body = {"data": [{"embedding": [1]}], "usage": {"prompt_tokens": 3, "cost": 0.002}}
    wire = {"cost_usage": True, "upstream": "azure"}
    async with open_user(always(body), wire=wire) as (user, requests):
        assert (await user.embed("a", model="lab/m")).usage.cost == Decimal("0.002")
    assert requests[0].json["provider"]["only"] == ["azure"]


async def test_unreported_usage_is_estimated_and_still_charged():
    body = {"embeddings": [{"values": [1]}]}
    async with open_user(always(body), "gemini", models=[PRICED]) as (user, _):
        usage = (await user.embed("word " * 100, model="lab/m")).usage
    assert usage.quality == "estimated"
    assert usage.cost == Decimal(usage.input_tokens) / 10**6 > 0


async def test_long_texts_make_smaller_batches():
    async with open_user() as (user, requests):
        await user.embed(["1".ljust(120_000)] * 3, model="lab/m")
    assert [len(texts_of(request)) for request in requests] == [2, 1]


@pytest.mark.parametrize("texts", [[], ["1", "2", ""], ["1", "2", 3], ["\ud800"], b"1"])
async def test_bad_text_is_refused_before_any_batch(texts):
    async with open_user(models=[PRICED]) as (user, requests):
        assert (await failure(user, texts)).code == "invalid_request"
    assert requests == []


async def test_what_cannot_embed_says_so():
    async with open_user(api="anthropic") as (user, _):
        assert (await failure(user, "1")).code == "operation_unsupported"
    async with open_user(models=[PRICED]) as (user, _):
        assert "custom_dimensions" in (await failure(user, "1", dimensions=2)).message


@pytest.mark.parametrize("budget", [{"cost": "0.0001"}, {"input_tokens": 100}])
async def test_one_budget_covers_every_batch(budget):
    async with open_user(models=[PRICED]) as (user, requests):
        error = await failure(user, numbers(20), budget=spectre.Budget(**budget))
    assert error.code == "budget_exhausted"
    assert 1 < len(requests) <= 5
    assert error.usage.cost == Decimal("0.00002") * len(requests)


@pytest.mark.parametrize("durable", [False, True])
async def test_failure_midway_reports_what_was_spent(durable, tmp_path):
    store = tmp_path / "runs.db" if durable else None
    async with open_user(failing_at("4", 400), store=store, models=[PRICED]) as (user, requests):
        error = await failure(user, numbers(8))
    assert (error.code, error.usage.cost) == ("provider_rejected", Decimal("0.00004"))
    assert len(error.attempts) == len(requests) == 3


async def test_repeated_run_id_pays_only_for_batches_that_were_not_sent(tmp_path):
    settings = {"store": tmp_path / "runs.db", "models": [PRICED]}
    async with open_user(**settings) as (user, requests):
        await user.set_allowance(spectre.Allowance(total_tokens=45, per="day"))
        error = await failure(user, numbers(8), run_id="corpus")
        assert error.code == "budget_exhausted"
        assert 0 < len(requests) < 4
        await user.set_allowance(spectre.Allowance(total_tokens=1000, per="day"))
        result = await user.embed(numbers(8), model="lab/m", run_id="corpus")
    assert [text for request in requests for text in texts_of(request)] == numbers(8)
    assert result.vectors == tuple((number, 0.5) for number in range(8))


async def test_failed_batch_is_sent_again_only_once_its_run_is_deleted():
    handlers = iter([honest, always("no", 400), honest])
    async with open_user(lambda *both: next(handlers)(*both), models=[PRICED]) as (user, requests):
        for _ in range(2):
            assert (await failure(user, numbers(4), run_id="corpus")).code == "provider_rejected"
        await user.run("corpus.2").delete()
        assert len((await user.embed(numbers(4), model="lab/m", run_id="corpus")).vectors) == 4
    assert [texts_of(request)[0] for request in requests] == ["0", "2", "2"]


@pytest.mark.parametrize("space", ["same", "other"])
async def test_route_falls_back_only_within_a_space(space):
    async with serve(failing_at("2", 503)) as first, serve(honest) as second:
        models = [
            spectre.Model("m", kind="embed", space="same"),
            spectre.Model("m", kind="embed", space=space, max_batch=2),
        ]
        providers = [
            spectre.Provider("a", api="gemini", base_url=first.url, models=models[:1]),
            spectre.Provider("b", api="ollama", base_url=second.url, models=models[1:]),
        ]
        retry = spectre.Retry(max_attempts=1, fallback_on_retry_exhausted=True)
        route = spectre.Route("r", [spectre.Tier("all", ["a/m", "b/m"])], retry=retry)
        async with spectre.open_runtime(providers=providers, routes=[route]) as runtime:
            if space == "same":
                result = await runtime.instance().embed(numbers(6), route="r")
                assert result.vectors == tuple((number, 0.5) for number in range(6))
            else:
                with pytest.raises(spectre.SpectreError, match="503"):
                    await runtime.instance().embed(numbers(6), route="r")
    expected = [["2", "3"]] if space == "same" else []
    assert [texts_of(request) for request in second.requests] == expected


async def test_batches_of_unequal_lengths_fail_and_both_are_charged():
    async def handler(request, reply):
        texts = texts_of(request)
        await reply.whole(200, document(request, [[1] * len(texts)] * len(texts)))

    async with open_user(handler, models=[PRICED]) as (user, _):
        error = await failure(user, numbers(3))
    assert (error.code, error.usage.input_tokens) == ("provider_protocol_error", 30)


async def test_reply_is_bounded():
    body = json.dumps({"data": [{"embedding": [0.5] * 1000}]})
    async with open_user(always(body)) as (user, _):
        error = await failure(user, "a", limits=spectre.Limits(max_parser_residual_bytes=1000))
    assert error.code == "provider_stream_overflow"


def long_texts(count):
    """Each is a thousand tokens by the estimate."""
    return [text.zfill(4000) for text in numbers(count)]


@contextlib.asynccontextmanager
async def open_mistral(store=None):
    async with serve(honest) as server:
        provider = spectre.Provider("mistral", base_url=server.url, api_key="key")
        async with spectre.open_runtime(providers=[provider], store=store) as runtime:
            yield runtime.instance("user"), server.requests


async def test_a_batch_has_no_more_tokens_than_its_provider_takes():
    async with open_mistral() as (user, requests):
        for _ in range(2):
            result = await user.embed(long_texts(25), model="mistral/m", run_id="r")
        with pytest.raises(spectre.SpectreError) as caught:
            await user.embed(long_texts(26)[1:], model="mistral/m", run_id="r")
    assert [len(texts_of(request)) for request in requests] == [10, 10, 5]
    assert [vector[0] for vector in result.vectors] == list(range(25))
    assert caught.value.code == "run_exists"


async def test_batches_that_were_stored_at_another_size_are_not_paid_again(tmp_path, monkeypatch):
    store, texts = tmp_path / "runs.db", long_texts(25)
    with monkeypatch.context() as patch:
        patch.setitem(PRESETS, "mistral", attrs.evolve(PRESETS["mistral"], batch_tokens=75_000))
        async with open_mistral(store) as (user, _):
            await user.embed(texts, model="mistral/m", run_id="r")
    async with open_mistral(store) as (user, requests):
        with pytest.raises(spectre.SpectreError) as caught:
            await user.embed(texts, model="mistral/m", run_id="r")
    assert (caught.value.code, requests) == ("run_exists", [])


async def test_a_model_that_refuses_base64_is_asked_for_numbers_from_then_on():
    def asked(request):
        return f"{request.json['model']} {request.json['encoding_format']}"

    async def handler(request, reply):
        refuse = always({"error": {"message": "unsupported"}}, 400)
        await (refuse if asked(request) == "b base64" else honest)(request, reply)

    async with open_user(handler) as (user, requests):
        results = [await user.embed(["1"], model=f"lab/{model}") for model in "abba"]
    assert [(one.vectors, len(one.attempts)) for one in results] == [(((1.0, 0.5),), 1)] * 4
    assert list(map(asked, requests)) == ["a base64", "b base64", "b float", "b float", "a base64"]


async def test_stored_vectors_keep_every_bit(tmp_path):
    vector = [0.1, -1e-320, 1.7e308, 1.7e308]

    async def handler(request, reply):
        await reply.whole(200, document(request, [vector]))

    async with open_user(handler, store=tmp_path / "runs.db") as (user, _):
        await user.embed("a", model="lab/m", run_id="r")
    async with spectre.open_runtime(store=tmp_path / "runs.db") as runtime:
        assert (await runtime.instance().run("r").result()).vectors == (tuple(vector),)


async def test_with_no_store_an_unnamed_batch_leaves_only_its_spending():
    async with serve(honest) as server:
        provider = spectre.Provider("lab", api="openai-chat", base_url=server.url)
        async with spectre.open_runtime(providers=[provider]) as runtime:
            await runtime.instance().embed(numbers(3), model="lab/m")
            assert await runtime.runs() == []
            assert (await runtime.instance().spending()).spent.total_tokens == 30
            assert [row.input_tokens for row in await runtime.spend_report()] == [30]
