"""But for its cache marks, each request of a turn begins with the one before it.

A provider's cache, and a Claude's signed thinking, hold only while that is so. Requests are
compared as text, since the order of an object's keys is part of a prompt.
"""

import json
import random

import httpx
import pytest
import trio

import spectre
from spectre import Image, Message
from spectre_conformance import Script, ScriptedCall
from tests.conformance import dialects
from tests.support import vendors
from tests.support.cluster import open_cluster
from tests.support.fake import Fake

pytestmark = pytest.mark.mock_clock

PNG = Image(data=b"\x89PNG\r\n\x1a\n", media_type="image/png")
TEXTS = ("", "", "\n\n", "I will look.", " naïve 🙂\n", "<thinking>Hm.</thinking>Wait.")
RESULTS = ("06:10", "", {"z": 1.0, "a": [None, "é"]}, PNG, ValueError("No such port."))
SCHEMA = {"type": "object", "properties": {"z": {"type": "integer"}, "a": {"type": "string"}}}
HISTORIES = ("messages", "input", "contents")
MARKS = {"cache_control", "cachePoint", "prompt_cache_breakpoint", "prompt_cache_options"}


def signed(write):
    """Claude's blocks, with thinking both before the text and after it."""

    def reply(script):
        thoughts = [vendors.thought(script.request_id + said) for said in script.reasoning]
        texts = [vendors.text(said) for said in script.deltas if said]
        calls = [vendors.call(one.id, one.name, **one.arguments) for one in script.tool_calls]
        return [write(*thoughts[:1], *texts, *thoughts[1:], *calls)]

    return reply


REPLIES = {
    "anthropic/claude-opus-5-5": signed(vendors.claude),
    "anthropic/claude-sonnet-4-5": signed(vendors.claude),
    "vertex-anthropic/claude-opus-5-5": signed(vendors.claude),
    "minimax/MiniMax-M2": signed(vendors.claude),
    "bedrock/us.anthropic.claude-opus-5-5": signed(vendors.converse),
    "bedrock/us.amazon.nova-pro-v1:0": signed(vendors.converse),
    "bedrock/us.mistral.pixtral-large-2502-v1:0": signed(vendors.converse),
    "gemini/gemini-2.5-pro": dialects.gemini,
    "vertex/gemini-3.5-flash": dialects.gemini,
    "openai/gpt-5.2": dialects.openai_chat,
    "openai/gpt-5.6-sol": dialects.openai_responses,
    "openai/gpt-6.2-sol": dialects.openai_responses,
    "openrouter/anthropic/claude-sonnet-4.6": dialects.openai_chat,
    "deepseek/deepseek-v4-pro": dialects.openai_chat,
    "mistral/mistral-medium-3-5": dialects.openai_chat,
    "ollama/m": dialects.ollama,
    "sglang/m": dialects.sglang,
}


def scripts(chance, steps):
    for step in range(steps):
        arguments = json.dumps({"port": "Hull", "more": {"z": step, "a": 1e3}})
        calls = [ScriptedCall(f"c{step}.{n}", "tide", (arguments,)) for n in range(3)]
        yield Script(
            request_id=f"r{step}",
            reasoning=("One.", "Two.")[: chance.randrange(3)],
            deltas=(chance.choice(TEXTS),),
            tool_calls=tuple(calls[: chance.randint(1, 3)]),
            finish=spectre.Finish.TOOL_CALLS,
        )
    yield Script(deltas=('{"z": 6}',))


def unmarked(value):
    if isinstance(value, list):
        return [
            unmarked(one) for one in value if not (isinstance(one, dict) and "cachePoint" in one)
        ]
    if not isinstance(value, dict):
        return value
    plain = {name: unmarked(one) for name, one in value.items() if name not in MARKS}
    # A text needs the form of a block to carry a mark.
    match plain.get("content"):
        case [{"type": "text" | "input_text", "text": text, **rest}] if not rest:
            plain["content"] = text
    return plain


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("model", REPLIES)
async def test_each_request_begins_with_the_one_before(model, seed):
    chance, sent, stuck = random.Random(f"{model} {seed}"), [], trio.Event()
    steps = chance.randint(2, 4)
    replies, crash_after = list(scripts(chance, steps)), seed and chance.randint(1, steps)

    def answer(request):
        if request.url.path == "/api/show":
            return httpx.Response(200, json={})
        sent.append(json.loads(request.content))
        return httpx.Response(200, content=b"".join(REPLIES[model](replies[len(sent) - 1])))

    @spectre.tool(idempotent=True)
    async def tide(port: str, more: dict[str, float]):
        if len(sent) == crash_after and len(cluster.workers) == 1:
            stuck.set()
            await trio.sleep_forever()
        if isinstance(result := RESULTS[(len(sent) + seed) % len(RESULTS)], Exception):
            raise result
        return result

    prompt = [
        Message("user", "Hi"),
        Message("assistant", "Hello"),
        Message("user", [{"z": 1, "a": 2}]),
    ]
    options = {"system": "Be brief.", "output_schema": SCHEMA, "cache_prefix": True}
    options = {name: value for name, value in options.items() if chance.random() < 0.6}
    async with (
        httpx.AsyncClient(transport=httpx.MockTransport(answer)) as client,
        open_cluster(
            Fake(), providers=[vendors.preset(model)], http_client=client, tools=[tide]
        ) as cluster,
    ):
        worker = await cluster.worker()
        await worker.start(prompt, model=model, tools=[tide], run_id="r", **options)
        if crash_after:
            await stuck.wait()
            await worker.crash()
            worker = await cluster.worker()
        result = await worker.user.run("r").result()

    assert (result.text, len(sent)) == ('{"z": 6}', steps + 1)
    [field] = sent[0].keys() & HISTORIES
    for before, after in zip(map(unmarked, sent), map(unmarked, sent[1:]), strict=False):
        assert len(after[field]) > len(before[field])
        beginning = after | {field: after[field][: len(before[field])]}
        assert json.dumps(beginning, indent=1) == json.dumps(before, indent=1)
    # Whoever owns the Run, a history that was marked once is marked from then on.
    is_marked = [any(mark in json.dumps(body[field]) for mark in MARKS) for body in sent[1:]]
    assert len(set(is_marked)) == 1
