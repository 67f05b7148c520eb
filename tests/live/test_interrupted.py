"""A worker is killed while a real model answers, and another finishes the answer."""

import subprocess
import sys

import pytest
import trio

import spectre
from tests.live.server import PATHS

QUESTION = "Why is the sky blue?"
OPTIONS = {"temperature": 0, "max_output_tokens": 30}
CUT_AFTER = 20

# It stops reading in mid-answer, so that the answer cannot end before the worker is killed.
WORKER = f"""
import sys
import time

import spectre
import spectre.sync

store, name, api, url, model = sys.argv[1:]
with spectre.sync.open_runtime(
    providers=[spectre.Provider(name, api=api, base_url=url)],
    store=store,
    retry=spectre.Retry(interrupted=True),
    limits=spectre.Limits(lease=5, max_buffer_events=1),
) as runtime:
    stream = runtime.instance("u").stream({QUESTION!r}, model=model, run_id="r", **{OPTIONS})
    print("started", flush=True)
    text = ""
    for piece in stream.text():
        if len(text := text + piece) > {CUT_AFTER}:
            time.sleep(100)
"""


async def kill_and_finish(provider, store):
    """Checks the answer, and returns the usage of the second call and of an uncut one."""
    model = f"{provider.name}/{provider.models[0].name}"
    command = [sys.executable, "-c", WORKER, store, provider.name, provider.api]
    texts = {1: "", 2: ""}
    async with spectre.open_runtime(providers=[provider], store=store) as runtime:
        user = runtime.instance("u")
        worker = await trio.lowlevel.open_process(
            [*command, provider.base_url, model], stdout=subprocess.PIPE
        )
        try:
            assert await worker.stdout.receive_some()
            async with user.run("r").follow() as follower:
                async for event in follower:
                    if event.kind == "delta":
                        texts[event.epoch] += event.text
                        if len(texts[1]) > CUT_AFTER:
                            worker.kill()
        finally:
            worker.kill()
            await worker.wait()
            await worker.stdout.aclose()
        result = await user.run("r").result()
        uncut = await user.generate(QUESTION, model=model, **OPTIONS)
    assert result.text == texts[2]
    # The lowered cap is an estimate, so only the lengths may differ.
    seam = len(texts[1]) + 20
    assert len(result.text) > seam
    assert result.text[:seam] == uncut.text[:seam]
    first, second = result.attempts
    assert (first.error, first.usage.quality) == ("interrupted", "estimated")
    assert (second.cause, second.usage.quality) == ("owner_lost", "provider")
    return second.usage, uncut.usage


async def test_answer_is_started_again(ollama, tmp_path):
    provider = ollama.provider(models=[spectre.Model("smollm2")])
    second, uncut = await kill_and_finish(provider, tmp_path / "runs.db")
    assert (second.input_tokens, second.output_tokens) == (uncut.input_tokens, uncut.output_tokens)


@pytest.mark.parametrize("api", ["ollama", "openai-chat", "anthropic"])
async def test_ollama_goes_on_from_the_saved_text(ollama, tool_model, api, tmp_path):
    provider = ollama.provider(api, models=[spectre.Model(tool_model, prefill=True)])
    second, uncut = await kill_and_finish(provider, tmp_path / "runs.db")
    assert second.input_tokens > uncut.input_tokens
    assert second.output_tokens < uncut.output_tokens


@pytest.mark.parametrize("options", [[], ["--no-prefill-assistant"]])
async def test_llamacpp_goes_on_from_the_saved_text(run_llamacpp, options, tmp_path):
    with run_llamacpp("smollm2", "--ctx-size", "1024", *options) as server:
        provider = spectre.Provider(
            "llamacpp",
            api="openai-chat",
            base_url=server.url + PATHS["openai-chat"],
            models=[spectre.Model("smollm2", prefill=True)],
        )
        second, uncut = await kill_and_finish(provider, tmp_path / "runs.db")
    assert second.input_tokens > uncut.input_tokens
    assert second.output_tokens < uncut.output_tokens
