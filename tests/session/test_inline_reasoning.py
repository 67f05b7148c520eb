"""Reasoning that a model writes into its text, from the wire to the Result."""

import json
from pathlib import Path

import pytest
import trio

import spectre
from spectre.adapter import ProviderCompleted, ProviderReasoning
from tests.support.chat import open_chat
from tests.support.cluster import open_cluster
from tests.support.fake import (
    DONE,
    RESUMABLE,
    STARTED,
    Fake,
    collect,
    kinds,
    open_lab,
    text_of,
    usage,
)

SAMPLES = Path(__file__).with_name("inline_reasoning")
THOUGHTFUL = ["<thi", "nk>Six", " plus six.</th", "ink>\nNoon.", DONE]

mock_clock = pytest.mark.mock_clock


def reasoning_of(events):
    return "".join(event.text for event in events if event.kind == "reasoning")


@pytest.mark.parametrize(
    ("sample", "reasoning"),
    [
        ("bracket-think", "High tide was at six, so add six hours."),
        ("gemma-channel", "A greeting; keep it short."),
        ("harmony-channels", "They want the ferry time. Look it up."),
        ("inline-think-lost", "Noon minus two hours."),
        ("triangle-think", "Half of ten."),
    ],
)
async def test_reported_streams_give_their_text_and_their_reasoning(sample, reasoning):
    case = SAMPLES / f"{sample}.json"
    about = json.loads(case.read_text())

    async def handler(request, reply):
        await reply.send(case.with_suffix(".sse").read_bytes())

    async with open_chat(handler, api=about["dialect"]) as (lab, _):
        events = await lab.events(model="lab/toy-1", include_reasoning=True)
    result = events[-1].result
    assert text_of(events) == result.text == about["expected"]["text"]
    assert reasoning_of(events) == result.reasoning == reasoning


@mock_clock
async def test_reasoning_is_streamed_only_on_request_and_is_never_replayed():
    async with open_lab(THOUGHTFUL) as lab:
        asked, unasked = await lab.events(include_reasoning=True), await lab.events()
    assert kinds(asked).index("reasoning") < kinds(asked).index("delta")
    assert "reasoning" not in kinds(unasked)
    result = unasked[-1].result
    assert reasoning_of(asked) == result.reasoning == "Six plus six."
    assert result.message == spectre.Message("assistant", "Noon.")


@mock_clock
async def test_private_blocks_are_not_reasoning():
    reply = ["<intent>a</intent><think>b<al>c</al></think>Use a <think> tag.", DONE]
    async with open_lab(reply) as lab:
        events = await lab.events(include_reasoning=True, sanitizer=spectre.Markup())
    assert reasoning_of(events) == events[-1].result.reasoning == "b"


@mock_clock
async def test_without_a_sanitizer_the_block_is_text():
    async with open_lab(THOUGHTFUL) as lab:
        events = await lab.events(include_reasoning=True, sanitizer=False)
    assert reasoning_of(events) == events[-1].result.reasoning == ""


@mock_clock
async def test_the_providers_own_reasoning_comes_first_and_alone_is_a_trace():
    async with open_lab([ProviderReasoning("Native."), *THOUGHTFUL]) as lab:
        result = await lab.generate()
    assert result.reasoning == "Native.\n\nSix plus six."
    assert [trace.text for trace in result.traces] == ["Native."]


@mock_clock
async def test_a_block_that_the_limit_cut_is_reasoning():
    async with open_lab(["Hi [THINK]Six", ProviderCompleted(spectre.Finish.LENGTH)]) as lab:
        result = await lab.generate(max_output_tokens=5)
    assert (result.text, result.reasoning) == ("Hi ", "Six")


@mock_clock
async def test_a_wrapped_answer_fits_its_schema():
    thought = "<|START_THINKING|>Hm.<|END_THINKING|>"
    async with open_lab([thought, "<|START_RESPONSE|>{}<|END_RESPONSE|>", DONE]) as lab:
        result = await lab.generate(output_schema={"type": "object"})
    assert (result.text, result.reasoning) == ("{}", "Hm.")


@mock_clock
async def test_a_fenced_answer_fits_its_schema_and_its_fence_is_never_streamed():
    async with open_lab(["<think>Hm.</think>``", '`json\n{"a"', ": 7}\n`", "``\n", DONE]) as lab:
        events = await lab.events(output_schema={"type": "object"})
    assert text_of(events) == events[-1].result.text == '{"a": 7}'


@mock_clock
@pytest.mark.parametrize("after", [3, 5, 7, 9])
async def test_a_resumed_run_has_its_reasoning_once(after):
    story = [STARTED, *(step for piece in THOUGHTFUL[:-1] for step in (2, piece)), 2]
    async with open_cluster(Fake([*story, usage(7, 9), DONE], capabilities=RESUMABLE)) as cluster:
        owner = await cluster.worker()
        await owner.start(run_id="r", include_reasoning=True)
        await trio.sleep(after)
        await owner.crash()
        events = await collect((await cluster.worker()).user.run("r").follow())
    assert (events[-1].result.text, events[-1].result.reasoning) == ("Noon.", "Six plus six.")
