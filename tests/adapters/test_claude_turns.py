"""A turn of several steps on Claude, at each API that serves it."""

import json
import re

import pytest

import spectre
from spectre import Message
from tests.support.vendors import answering, call, claude, converse, preset, text, thought

SEARCH = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "Hull"}}
UNKNOWN = SEARCH | {"type": "novelty"}
DONE = text("At six.")

every_api = pytest.mark.parametrize(
    "api", ["anthropic/", "vertex-anthropic/", "bedrock/us.anthropic."]
)


async def tide() -> str:
    return "06:10"


async def turn(model, *steps, provider=None, **options):
    """The bodies of a turn whose steps are answered with these blocks."""
    write = converse if model.startswith("bedrock") else claude
    replies = [write(*blocks) for blocks in (*steps, [DONE])]
    async with answering(provider or preset(model), *replies, tools=[tide]) as (user, sent):
        await user.generate("High tide?", model=model, tools=[tide], **options)
    return sent


def marks(value):
    return len(re.findall('"cache_control"|"cachePoint"', json.dumps(value)))


def marked_turns(body):
    return [n for n, one in enumerate(body["messages"]) if marks(one["content"][-1])]


def signatures(body):
    return re.findall(r'"signature": "(\w+)"', json.dumps(body))


@every_api
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[], [0, 2], [2, 4]]),
        ({"cache_prefix": True}, [[0], [0, 2], [2, 4]]),
        ({"cache_prefix": False}, [[], [], []]),
    ],
)
async def test_the_history_is_marked_where_this_step_and_the_last_one_end(api, options, expected):
    steps = [call("a")], [call("b"), call("c")]
    sent = await turn(f"{api}claude-opus-5-5", *steps, system="Be brief.", **options)
    assert [marked_turns(body) for body in sent] == expected
    assert marks(sent[-1]) == len(expected[-1]) + options.get("cache_prefix", 0)


@pytest.mark.parametrize(
    ("model", "declared", "expected"),
    [
        ("minimax/MiniMax-M3", {}, []),
        ("anthropic/other", {}, []),
        ("anthropic/other", {"explicit_cache": True}, [0, 2]),
        ("anthropic/other", {"family": "claude-opus-5"}, [0, 2]),
        ("bedrock/anthropic.claude-3-haiku-20240307-v1:0", {}, []),
        ("bedrock/qwen.qwen3-32b-v1:0", {}, []),
        ("bedrock/amazon.nova-pro-v1:0", {}, [0]),
    ],
)
async def test_no_mark_goes_unasked_where_it_could_be_refused(model, declared, expected):
    provider = preset(model, models=[spectre.Model(model.partition("/")[2], **declared)])
    assert marked_turns((await turn(model, [call("a")], provider=provider))[1]) == expected


async def test_the_callers_own_cache_control_replaces_the_marks():
    own = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    model = "anthropic/claude-opus-5"
    sent = await turn(model, [call("a")], provider=preset(model, wire={"extra_body": own}))
    assert (sent[1]["cache_control"], marks(sent[1])) == (own["cache_control"], 1)


@every_api
@pytest.mark.parametrize(
    ("name", "between", "kept"),
    [
        ("claude-opus-5-5", [], True),
        ("claude-opus-5-5", [text("I will look \N{WATER WAVE}")], True),
        ("claude-opus-5-5", [text("<think>Hm.</think>I will look.")], False),
        ("claude-opus-5-5", [text("\n\n")], False),
        ("claude-opus-5-5", [text("Wait."), UNKNOWN], False),
        ("claude-sonnet-4-6", [], True),
        ("claude-sonnet-4-6", [text("<think>Hm.</think>I will look.")], True),
        ("claude-sonnet-4-6", [text("\n\n")], False),
        ("claude-sonnet-4-6", [UNKNOWN], False),
    ],
)
async def test_thinking_goes_back_only_behind_what_preceded_it(api, name, between, kept):
    if api.startswith("bedrock"):  # It would take an unknown block for a call, and keeps no search.
        between = [SEARCH if block is UNKNOWN else block for block in between]
    first = [thought("one"), *between, thought("two"), thought("three"), call("a")]
    sent = await turn(api + name, first, [thought("four"), call("b")])
    earlier = ["one", "two", "three"] if kept else ["one"]
    assert [signatures(body) for body in sent] == [[], earlier, [*earlier, "four"]]


async def test_thinking_is_dropped_behind_a_text_that_the_caller_has_edited():
    model = "anthropic/claude-opus-5-5"
    replies = claude(text("Five."), thought("one"), DONE), claude(DONE), claude(DONE)
    async with answering(preset(model), *replies) as (user, sent):
        said, *rest = (await user.generate("Tide?", model=model)).message.content
        for first in said, "Four.":
            answer = Message("assistant", [first, *rest])
            await user.generate(
                [Message("user", "Tide?"), answer, Message("user", "?")], model=model
            )
    assert [signatures(body) for body in sent[1:]] == [["one"], []]
