"""What a job asks of a real Ollama before it generates."""

import contextlib

import pytest

import spectre
from spectre.adapter import Bounds, Endpoint, Request
from spectre_adapters.anthropic import AnthropicAdapter
from spectre_adapters.ollama import OllamaAdapter
from spectre_adapters.openai_responses import OpenAIResponsesAdapter
from tests.live.test_dialects import QUESTION, open_user


def create(ollama, name, **fields):
    ollama.define(name, **{"from": "smollm2"}, **fields)


async def test_identity_changes_when_the_name_gets_another_meaning(ollama):
    async with contextlib.aclosing(OllamaAdapter(Endpoint(name="p", base_url=ollama.url))) as live:
        create(ollama, "alias", system="Be brief.")
        before = await live.identify("alias", Bounds())
        assert len(before["digest"]) == 64
        assert await live.identify("Alias:latest", Bounds()) == before
        create(ollama, "alias", system="Be wordy.")
        assert await live.identify("alias", Bounds()) != before
        with pytest.raises(spectre.SpectreError, match="ollama pull"):
            await live.identify("absent", Bounds())


async def test_local_only_runs_installed_weights_and_refuses_a_remote_model(ollama):
    # The remote host is this same server, so nothing could leave the machine.
    create(ollama, "relay", remote_host=ollama.url)
    async with open_user(ollama.provider(wire={"local_only": True})) as user:
        result = await user.generate(QUESTION, model="live/smollm2", max_output_tokens=2)
        with pytest.raises(spectre.SpectreError, match="local_only"):
            await user.generate(QUESTION, model="live/relay")
    assert result.usage.output_tokens == 2


@pytest.mark.parametrize(
    ("kind", "path"), [(AnthropicAdapter, ""), (OpenAIResponsesAdapter, "/v1")]
)
async def test_server_without_a_counting_endpoint_gives_no_count(ollama, kind, path):
    request = Request(model="smollm2", messages=(spectre.Message("user", QUESTION),))
    async with contextlib.aclosing(kind(Endpoint(name="p", base_url=ollama.url + path))) as live:
        assert await live.count_tokens(live.compile(request), Bounds()) is None


async def test_job_gets_a_window_that_holds_its_whole_prompt(ollama):
    job = spectre.Job(
        task="t",
        revision="1",
        model="live/smollm2",
        instructions="Be brief.",
        input="word " * 300,
        max_output_tokens=1,
    )
    provider = ollama.provider(wire={"num_ctx": 128, "truncate": True})
    async with spectre.open_runtime(providers=[provider]) as runtime:
        assert (await runtime.run_job(job)).result.usage.input_tokens > 300


def brief(model, **fields):
    fields = {"input": QUESTION, "max_output_tokens": 1, **fields}
    return spectre.Job(task="t", revision="1", model=f"live/{model}", **fields)


async def test_count_has_the_context_length_and_covers_the_models_own_system_text(ollama):
    create(ollama, "lectured", system="Answer in plain words. " * 200)
    request = Request(model="lectured", messages=(spectre.Message("user", QUESTION),))
    async with contextlib.aclosing(OllamaAdapter(Endpoint(name="p", base_url=ollama.url))) as live:
        count = await live.count_tokens(live.compile(request), Bounds())
    async with open_user(ollama.provider()) as user:
        result = await user.generate(QUESTION, model="live/lectured", max_output_tokens=1)
    assert count.window == 8192
    assert 1000 < result.usage.input_tokens <= count.tokens
    assert result.served_model == "lectured"


@pytest.mark.parametrize(
    ("model", "fields", "words"),
    [
        ("minilm", {}, 'capability "completion"'),
        ("smollm2", {"reasoning_effort": "low"}, 'capability "thinking"'),
        ("smollm2", {"input": "word " * 12_000}, "takes 8192"),
    ],
)
async def test_job_that_the_model_rules_out_is_refused_before_it_is_sent(
    ollama, model, fields, words
):
    async with spectre.open_runtime(providers=[ollama.provider()]) as runtime:
        with pytest.raises(spectre.SpectreError, match=words) as caught:
            await runtime.run_job(brief(model, instructions="Be brief.", **fields))
    assert (caught.value.code, caught.value.dispatch) == ("request_rejected", "not_sent")
