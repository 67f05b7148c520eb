"""The Gemini API would embed only the beginning of a long text, so such a text is counted first."""

import pytest

import spectre
from tests.support.server import serve

MODEL = "gemini-embedding-001"


async def google(request, reply):
    """Here a word is a token."""
    if request.path.endswith(":countTokens"):
        [content] = request.json["contents"]
        await reply.whole(200, {"totalTokens": len(content["parts"][0]["text"].split())})
    else:
        await reply.whole(200, {"embeddings": [{"values": [1]} for _ in request.json["requests"]]})


async def embed(texts, model=MODEL, models=()):
    """The Result or the error, and the methods that were called."""
    async with serve(google) as server:
        provider = spectre.Provider("lab", api="gemini", base_url=server.url, models=models)
        async with spectre.open_runtime(providers=[provider]) as runtime:
            try:
                outcome = await runtime.instance().embed(texts, model=f"lab/{model}")
            except spectre.SpectreError as error:
                outcome = error
    return outcome, [request.path.rpartition(":")[2] for request in server.requests]


async def test_only_texts_that_might_be_too_long_are_counted():
    result, methods = await embed(["short", *["word " * 2048] * 10])
    assert (len(result.vectors), methods) == (11, ["countTokens"] * 10 + ["batchEmbedContents"])


@pytest.mark.parametrize(
    ("model", "declared", "words"),
    [(MODEL, None, 2049), ("gemini-embedding-2", None, 8193), (MODEL, 100, 101)],
)
async def test_a_text_that_would_be_cut_is_refused_before_it_is_paid_for(model, declared, words):
    models = [spectre.Model(model, kind="embed", max_input_tokens=declared)]
    error, methods = await embed(["short", "a " * words], model, models)
    assert (error.reason, error.dispatch) == ("context_length_exceeded", "not_sent")
    assert methods == ["countTokens"]
