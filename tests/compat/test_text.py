"""The SDK's reader gets all of an answer's text."""

import openai
import pytest

from spectre import ToolCall
from spectre.testing import ScriptedProvider
from tests.compat.conftest import done, on_every_face


def clock() -> str:
    """The time now."""
    return "noon"


@on_every_face
async def test_a_stream_keeps_steps_apart_and_ends_with_the_whole_answer(opened):
    answer = "It is noon.\n<think> is a tag.\n"
    script = ScriptedProvider(["Checking.", ToolCall("c1", "clock", {})], answer)
    async with opened(script, tools=[clock]) as bridge:
        text = await bridge.whole(bridge.client(tools=[clock]), stream=True)
    assert text == f"Checking.\n\n{answer}"


@on_every_face
async def test_json_that_only_python_reads_is_refused_by_the_name_of_its_field(opened):
    async with opened(ScriptedProvider()) as bridge:
        for body, field in (b'{"temperature": NaN', "temperature"), (b'{"\\ud800": 1', "\ud800"):
            body += b', "model": "fake/m", "messages": [{"role": "user", "content": "hi"}]}'
            with pytest.raises(openai.BadRequestError) as refusal:
                await done(bridge.client().post("/chat/completions", cast_to=object, content=body))
            assert field in refusal.value.body["message"]
