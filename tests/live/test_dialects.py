"""One real model, through each dialect that Ollama and llama.cpp speak."""

import contextlib
import json

import pytest
import trio

import spectre
from tests.live.server import PATHS

MODEL = {"model": "live/smollm2", "temperature": 0}
QUESTION = "What is the capital of France? Answer in one sentence."
# The model counts on for hundreds of tokens, and chants until it is stopped.
COUNT = "Count: " + ", ".join(map(str, range(1, 31))) + ","
CHANT = "Repeat this for ever: " + "red, green, blue, " * 12
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}


every_dialect = pytest.mark.parametrize(
    ("server", "api"),
    [("ollama", api) for api in PATHS] + [("llamacpp", api) for api in PATHS if api != "ollama"],
    indirect=["server"],
)


@contextlib.asynccontextmanager
async def open_user(provider):
    async with spectre.open_runtime(providers=[provider]) as runtime:
        yield runtime.instance()


@every_dialect
async def test_answer_streams_and_commits_with_the_servers_usage(server, api):
    async with (
        open_user(server.provider(api)) as user,
        await user.stream(QUESTION, system="Be brief.", max_output_tokens=200, **MODEL) as stream,
    ):
        events = [event async for event in stream]
    assert [event.kind for event in events[-2:]] == ["inference_completed", "result"]
    deltas, result = [event.text for event in events if event.kind == "delta"], events[-1].result
    assert len(deltas) > 1
    assert "".join(deltas) == result.text
    assert "Paris" in result.text
    assert (result.finish, result.usage.quality) == ("stop", "provider")
    assert result.usage.input_tokens > 10
    assert len(deltas) <= result.usage.output_tokens < 200


@every_dialect
async def test_capped_answer_finishes_as_length(server, api):
    async with open_user(server.provider(api)) as user:
        result = await user.generate(COUNT, max_output_tokens=16, **MODEL)
    assert (result.finish, result.usage.output_tokens) == ("length", 16)


@every_dialect
async def test_cancel_ends_the_run_and_frees_the_server(server, api):
    async with open_user(server.provider(api)) as user:
        async with await user.stream(CHANT, max_output_tokens=3500, **MODEL) as stream:
            seen = ""
            async for event in stream:
                if event.kind == "delta" and len(seen := seen + event.text) > 10:
                    await stream.cancel()
        assert (event.kind, event.remote_status) == ("cancelled", "closed")
        assert event.partial_text.startswith(seen)
        assert event.usage.output_tokens > 0
        # The server has one slot, so this would wait for the chant if that were still going on.
        with trio.fail_after(20):
            assert (await user.generate(QUESTION, max_output_tokens=2, **MODEL)).text


@every_dialect
async def test_steer_supersedes_the_epoch_and_the_next_one_commits(server, api):
    async with open_user(server.provider(api)) as user:
        async with await user.stream(COUNT, max_output_tokens=300, **MODEL) as first:
            second = None
            async for event in first:
                if event.kind == "delta" and second is None:
                    second = await first.steer(f"Stop counting. {QUESTION}")
        assert (event.kind, event.next_epoch) == ("superseded", 2)
        async with second:
            text = "".join([piece async for piece in second.text()])
            result = await second.result()
    assert "Paris" in text
    assert (result.text, result.run_id, len(result.attempts)) == (text, first.run_id, 2)


@pytest.mark.parametrize(
    ("server", "api"),
    [
        ("ollama", "ollama"),
        ("ollama", "openai-chat"),
        ("ollama", "openai-responses"),
        ("llamacpp", "openai-chat"),
    ],
    indirect=["server"],
)
async def test_answer_follows_a_schema(server, api):
    async with open_user(server.provider(api)) as user:
        result = await user.generate(QUESTION, output_schema=CITY, max_output_tokens=60, **MODEL)
    assert json.loads(result.text)["city"] in ("Paris", "Rome")


@pytest.mark.parametrize("api", PATHS)
async def test_unknown_model_is_refused_in_the_servers_words(ollama, api):
    async with open_user(ollama.provider(api)) as user:
        with pytest.raises(spectre.SpectreError, match="'absent' not found") as caught:
            await user.generate(QUESTION, model="live/absent")
    assert (caught.value.code, caught.value.dispatch) == ("provider_rejected", "refused")


async def test_oversized_prompt_is_refused_unless_truncation_is_asked_for(ollama):
    prompt, options = "word " * 300, {**MODEL, "max_output_tokens": 1}
    async with open_user(ollama.provider(wire={"num_ctx": 128})) as user:
        with pytest.raises(spectre.SpectreError, match="context") as caught:
            await user.generate(prompt, **options)
    assert caught.value.code == "provider_rejected"
    async with open_user(ollama.provider(wire={"num_ctx": 128, "truncate": True})) as user:
        assert (await user.generate(prompt, **options)).usage.input_tokens <= 128


async def test_answer_that_fills_the_context_finishes_as_length(ollama):
    async with open_user(ollama.provider(wire={"num_ctx": 160})) as user:
        result = await user.generate(COUNT, max_output_tokens=100, **MODEL)
    assert result.finish == "length"
    assert result.usage.output_tokens < 100
