"""A real embedding model, through each dialect in which Ollama embeds."""

import pytest

import spectre
from tests.live.test_dialects import open_user

TEXTS = ["A cat sleeps on the sofa.", "Interest rates rose again.", "The kitten is napping."]


def likeness(one, other):
    return sum(a * b for a, b in zip(one, other, strict=True))


@pytest.mark.parametrize("api", ["ollama", "openai-chat", "openai-responses"])
async def test_vectors_carry_meaning_and_keep_their_order_across_batches(ollama, api):
    model = spectre.Model("minilm", kind="embed", max_batch=2, custom_dimensions=True)
    async with open_user(ollama.provider(api, models=[model])) as user:
        result = await user.embed(TEXTS, model="live/minilm")
        backwards = await user.embed(TEXTS[::-1], model="live/minilm")
        short = await user.embed(TEXTS[0], model="live/minilm", dimensions=32)
    cat, rates, kitten = result.vectors
    assert (len(cat), len(short.vectors[0]), len(result.attempts)) == (384, 32, 2)
    assert likeness(cat, kitten) > likeness(cat, rates) + 0.3
    for one, other in zip(result.vectors, backwards.vectors[::-1], strict=True):
        assert likeness(one, other) == pytest.approx(1, abs=0.001)
    assert (result.usage.quality, result.usage.input_tokens > 15) == ("provider", True)


async def test_packed_vectors_are_the_plain_ones(ollama):
    vectors = []
    for packed in False, True:
        async with open_user(
            ollama.provider("openai-chat", wire={"base64_vectors": packed})
        ) as user:
            vectors += (await user.embed(TEXTS[0], model="live/minilm")).vectors
    assert vectors[0] == pytest.approx(vectors[1], abs=1e-5)


async def test_oversized_text_is_refused_unless_truncation_is_asked_for(ollama):
    async with open_user(ollama.provider()) as user:
        with pytest.raises(spectre.SpectreError, match="context"):
            await user.embed("word " * 600, model="live/minilm")
    async with open_user(ollama.provider(wire={"truncate": True})) as user:
        assert (await user.embed("word " * 600, model="live/minilm")).usage.input_tokens <= 512
