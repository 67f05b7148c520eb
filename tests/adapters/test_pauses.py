"""An answer that its provider pauses goes on as another step, in that provider's own way."""

import pytest

import spectre
from spectre import Message, Reasoning
from tests.support.explaining import explain, lines
from tests.support.vendors import answering, claude, gemini, preset, text, thought

ASK = Message("user", "High tide?")


def search(id):
    return {"type": "server_tool_use", "id": id, "name": "web_search", "input": {"query": "Hull"}}


def found(id):
    return {"type": "web_search_tool_result", "tool_use_id": id, "content": []}


@pytest.mark.parametrize(
    "model", ["anthropic/claude-opus-5-5", "vertex-anthropic/claude-sonnet-4-6"]
)
async def test_claude_gets_its_paused_turn_back_as_it_came(model):
    first = [thought("one"), text("High tide "), search("s1")]
    second = [found("s1"), thought("two"), search("s2")]
    replies = (
        claude(*first, reason="pause_turn"),
        claude(*second, reason="pause_turn"),
        claude(found("s2"), text("is at six.")),
        claude(text("At noon.")),
    )
    async with answering(preset(model), *replies) as (user, sent):
        result = await user.generate([ASK], model=model)
        await user.generate([ASK, *result.messages, Message("user", "And low?")], model=model)
    assert (result.text, result.finish) == ("High tide is at six.", "stop")
    assert [body["messages"][1:] for body in sent[1:3]] == [
        [{"role": "assistant", "content": blocks}] for blocks in (first, first + second)
    ]
    assert sent[3]["messages"][1]["content"] == [*first, *second, found("s2"), text("is at six.")]


async def test_claude_goes_on_from_a_pause_that_ends_in_white_space():
    model = "anthropic/claude-sonnet-4-6"
    replies = (
        claude(search("s1"), found("s1"), text("High tide:\n\n"), reason="pause_turn"),
        claude(text("At six.")),
    )
    async with answering(preset(model), *replies) as (user, sent):
        result = await user.generate([ASK], model=model)
    assert sent[1]["messages"][-1]["content"][-1] == text("High tide:")
    assert result.text == "High tide:\n\nAt six."


@pytest.mark.parametrize(
    "model", ["anthropic/claude-sonnet-4-5", "bedrock/anthropic.claude-sonnet-4-5-20250929-v1:0"]
)
async def test_only_claudes_last_turn_loses_its_trailing_white_space(model):
    history = [ASK, Message("assistant", "At six.\n"), ASK, Message("assistant", "At \n")]
    explained = await explain(model, history, preset(model))
    answers = explained.body["messages"][1::2]
    assert [turn["content"][-1]["text"] for turn in answers] == ["At six.\n", "At"]
    assert lines(explained, "dropped") == ["messages[3].trailing_space"]


async def test_a_hosted_block_that_is_not_one_is_rejected():
    model = "anthropic/claude-opus-5"
    trace = Reasoning(id="hosted", encrypted="[1", source=model)
    explained = await explain(model, [ASK, Message("assistant", ["Wait.", trace])], preset(model))
    assert lines(explained, "rejected") == ["messages[1].content[1]"]


@pytest.mark.parametrize("model", ["gemini/gemini-4-argon", "vertex/gemini-4-argon"])
async def test_gemini_gets_the_same_request_with_the_latest_token(model):
    replies = (
        gemini({"text": "Hm.", "thought": True}, reason="CONTINUATION", continuationToken="AQ=="),
        gemini({"text": '{"at": "half-'}, reason="CONTINUATION", continuationToken="Ag=="),
        gemini({"text": 'past six"}'}),
        gemini({"text": "At noon."}),
    )
    async with answering(preset(model), *replies) as (user, sent):
        result = await user.generate([ASK], model=model, output_schema={"type": "object"})
        await user.generate([ASK, *result.messages, Message("user", "And low?")], model=model)
    assert (result.text, result.usage.input_tokens) == ('{"at": "half-past six"}', 27)
    assert sent[1:3] == [sent[0] | {"continuationToken": token} for token in ("AQ==", "Ag==")]
    assert "continuationToken" not in sent[3]
    parts = sent[3]["contents"][1]["parts"]
    assert "".join(part["text"] for part in parts if not part.get("thought")) == result.text


async def test_a_continuation_with_no_token_is_an_incomplete_answer():
    model = "gemini/gemini-4-argon"
    async with answering(preset(model), gemini({"text": "High"}, reason="CONTINUATION")) as (
        user,
        _,
    ):
        with pytest.raises(spectre.SpectreError) as caught:
            await user.generate([ASK], model=model)
    assert (caught.value.code, caught.value.reason) == ("incomplete_output", "length")
