"""A tool's calls are children on every face, and its progress crosses threads."""

import asyncio

import spectre
import spectre.aio
import spectre.sync
from spectre import ToolCall, Usage
from spectre.testing import ScriptedProvider

USED = Usage(input_tokens=10, output_tokens=2)


def provider():
    return ScriptedProvider([ToolCall("c1", "helper"), USED], ["inner", USED], ["outer", USED])


def test_a_plain_tool_of_the_blocking_face_makes_a_child():
    def helper(context: spectre.ToolContext) -> str:
        context.progress("asking")
        return user.generate("child", model="test/m").text

    with spectre.sync.open_runtime(providers=[provider()], tools=[helper]) as runtime:
        user = runtime.instance("ada")
        events = list(user.stream("hi", model="test/m", tools=[helper]))
    assert [event.value for event in events if event.kind == "tool_progress"] == ["asking"]
    assert events[-1].result.usage.total_tokens == 36


def test_an_async_tool_on_asyncio_makes_a_child():
    async def main():
        async def helper() -> str:
            return (await asyncio.create_task(user.generate("child", model="test/m"))).text

        async with spectre.aio.open_runtime(providers=[provider()], tools=[helper]) as runtime:
            user = runtime.instance("ada")
            return await user.generate("hi", model="test/m", tools=[helper])

    assert asyncio.run(main()).usage.total_tokens == 36
