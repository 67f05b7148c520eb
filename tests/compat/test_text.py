"""The SDK's reader gets all of an answer's text."""

from spectre import ToolCall
from spectre.testing import ScriptedProvider
from tests.compat.conftest import on_every_face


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
