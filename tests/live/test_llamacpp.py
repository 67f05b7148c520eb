"""What llama.cpp's server does otherwise than Ollama."""

import contextlib

import pytest

import spectre
from spectre.adapter import Bounds, Endpoint, Request
from spectre_adapters.anthropic import AnthropicAdapter
from tests.live.test_dialects import CHANT, CITY, COUNT, MODEL, QUESTION, open_user
from tests.live.test_embedding import TEXTS, likeness

every_dialect = pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])


@pytest.fixture(scope="module")
def cramped(run_llamacpp):
    with run_llamacpp("smollm2", "--ctx-size", "256") as server:
        yield server


@pytest.fixture(scope="module")
def embedder(run_llamacpp):
    with run_llamacpp("minilm", "--embeddings", "--pooling", "mean") as server:
        yield server


async def test_preset_is_taken_with_the_options_that_it_declares(llamacpp):
    async with open_user(spectre.Provider("llamacpp", base_url=f"{llamacpp.url}/v1")) as user:
        result = await user.generate(
            QUESTION, model="llamacpp/smollm2", top_k=1, seed=1, stop=["Paris"]
        )
    assert (result.finish, result.usage.quality) == ("stop", "provider")
    assert "France" in result.text
    assert "Paris" not in result.text


@every_dialect
async def test_cached_prompt_still_counts_in_full(llamacpp, api):
    async with open_user(llamacpp.provider(api)) as user:
        first = await user.generate(COUNT, max_output_tokens=1, **MODEL)
        again = await user.generate(COUNT, max_output_tokens=1, **MODEL)
    assert first.usage.input_tokens == again.usage.input_tokens > 100
    assert 100 < again.usage.cache_read_tokens <= again.usage.input_tokens


@every_dialect
async def test_oversized_prompt_is_refused_as_too_long(cramped, api):
    async with open_user(cramped.provider(api)) as user:
        with pytest.raises(spectre.SpectreError, match="context") as caught:
            await user.generate("word " * 300, max_output_tokens=1, **MODEL)
    assert (caught.value.code, caught.value.dispatch) == ("provider_rejected", "refused")
    assert caught.value.reason == "context_length_exceeded"


# The server's Responses endpoint calls such an answer completed, and gives no sign of the cut.
@pytest.mark.parametrize(
    ("api", "finish"),
    [("openai-chat", "length"), ("anthropic", "length"), ("openai-responses", "stop")],
)
async def test_answer_that_fills_the_context_finishes_as_the_server_says(cramped, api, finish):
    async with open_user(cramped.provider(api)) as user:
        result = await user.generate(
            CHANT + "red, green, blue, " * 22, max_output_tokens=1000, **MODEL
        )
    assert result.usage.input_tokens + result.usage.output_tokens == 256
    assert result.finish == finish


async def test_responses_endpoint_ignores_a_schema_and_the_reply_is_refused(llamacpp):
    async with open_user(llamacpp.provider("openai-responses")) as user:
        with pytest.raises(spectre.SpectreError, match="not JSON") as caught:
            await user.generate(QUESTION, output_schema=CITY, max_output_tokens=60, **MODEL)
    assert "Paris" in caught.value.partial_text


async def test_counted_prompt_is_the_billed_one(llamacpp):
    request = Request(model="smollm2", messages=(spectre.Message("user", QUESTION),))
    endpoint = Endpoint(name="p", base_url=llamacpp.url)
    async with contextlib.aclosing(AnthropicAdapter(endpoint)) as live:
        count = await live.count_tokens(live.compile(request), Bounds())
    async with open_user(llamacpp.provider("anthropic")) as user:
        result = await user.generate(QUESTION, max_output_tokens=1, **MODEL)
    assert count.tokens == result.usage.input_tokens


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("api", ["openai-chat", "openai-responses"])
async def test_vectors_are_those_that_ollama_gives(embedder, ollama, api, packed):
    model = spectre.Model("minilm", kind="embed", max_batch=2)
    provider = embedder.provider(api, models=[model], wire={"base64_vectors": packed})
    async with open_user(provider) as user:
        result = await user.embed(TEXTS, model="live/minilm")
    async with open_user(ollama.provider()) as user:
        reference = await user.embed(TEXTS, model="live/minilm")
    for one, other in zip(result.vectors, reference.vectors, strict=True):
        assert likeness(one, other) == pytest.approx(1, abs=0.01)
    assert (len(result.attempts), result.usage.quality) == (2, "provider")
