"""A tree of Runs is one trace, and each of its calls is counted once."""

import asyncio

import pytest
import trio

import spectre
import spectre.aio
import spectre.sync
from spectre import ToolCall
from spectre.testing import Cut, Refusal, Stall
from tests.observing.test_metrics import ASK, cost, script
from tests.observing.test_telemetry import Sdk, tokens

HELP = ToolCall("c1", "helper")
CHILD = {**ASK, "model": "test/n"}


def token_counts(sdk):
    names = ("gen_ai.request.model", "gen_ai.token.type")
    points = sdk.metrics()["gen_ai.client.token.usage"]
    return {" ".join(map(one.attributes.get, names)): one.sum for one in points}


def blocking(options):
    def helper() -> str:
        return user.generate("child", **CHILD).text

    with spectre.sync.open_runtime(tools=[helper], **options) as runtime:
        user = runtime.instance()
        return user.generate("Hi", tools=[helper], **ASK)


async def awaiting(face, options):
    async def helper() -> str:
        stream = await user.stream("child", **CHILD)
        return [event async for event in stream][-1].result.text

    async with face.open_runtime(tools=[helper], **options) as runtime:
        user = runtime.instance()
        return await user.generate("Hi", tools=[helper], **ASK)


FACES = {
    "sync": blocking,
    "aio": lambda options: asyncio.run(awaiting(spectre.aio, options)),
    "trio": lambda options: trio.run(awaiting, spectre, options),
}


@pytest.mark.parametrize("face", FACES)
def test_a_child_is_under_its_tools_span_and_is_counted_once(face):
    sdk = Sdk()
    provider = script([HELP, tokens(10, 1)], ["inner", tokens(100, 4)], ["outer", tokens(20, 2)])
    with sdk.tracer.start_as_current_span("request"):
        result = FACES[face]({"providers": [provider], **sdk.options})
    assert sdk.tree() == [
        ("request", None),
        ("invoke_agent", "request"),
        ("chat m", "invoke_agent"),
        ("execute_tool helper", "invoke_agent"),
        ("chat n", "execute_tool helper"),
        ("chat m", "invoke_agent"),
    ]
    assert (cost(sdk), float(result.usage.cost)) == ({"m": 0.33, "n": 1.04}, 1.37)
    assert token_counts(sdk) == {"m input": 30, "m output": 3, "n input": 100, "n output": 4}
    [parent], [child] = sdk.named("invoke_agent"), sdk.named("chat n")
    assert parent.attributes["spectre.usage.cost"] == 1.37
    assert "spectre.run.is_child" not in parent.attributes
    assert child.attributes["spectre.run.is_child"] is True


@pytest.mark.mock_clock
async def test_a_child_with_tools_nests_its_own_children():
    async def helper(deeper: bool = True) -> str:
        return (await user.generate("child", tools=[helper] * deeper, **CHILD)).text

    sdk, used, last = Sdk(), tokens(10, 1), ToolCall("c2", "helper", {"deeper": False})
    provider = script([HELP, used], [last, used], *[["ok", used]] * 3)
    async with spectre.open_runtime(providers=[provider], tools=[helper], **sdk.options) as runtime:
        user = runtime.instance()
        await user.generate("Hi", tools=[helper], **ASK)
    under_tools = [name for name, parent in sdk.tree() if parent == "execute_tool helper"]
    assert (under_tools, cost(sdk)) == (["invoke_agent", "chat n"], {"m": 0.22, "n": 0.33})
    assert token_counts(sdk) == {"m input": 20, "m output": 2, "n input": 30, "n output": 3}


LATER_STEPS = {
    "fails": [[Stall(5), "Half", tokens(20, 2), Cut()]],
    "ends": [[Stall(5), "Done", tokens(20, 2)]],
    "retries": [Refusal(503, retry_after=5), Refusal(503), ["Done", tokens(20, 2)]],
}


@pytest.mark.mock_clock
@pytest.mark.parametrize("step", LATER_STEPS)
async def test_a_child_that_ends_during_a_later_step_is_not_counted_in_that_step(step):
    async def helper() -> str:
        helper.stream = await user.stream("child", **CHILD)
        nursery.start_soon(read, helper.stream)
        await trio.sleep(1)
        return "left running"

    async def read(stream):
        async for _ in stream:
            pass

    sdk, child = Sdk(), [Stall(3), "inner", tokens(100, 4)]
    provider = script([HELP, tokens(10, 1)], child, *LATER_STEPS[step])
    async with (
        spectre.open_runtime(providers=[provider], tools=[helper], **sdk.options) as runtime,
        trio.open_nursery() as nursery,
    ):
        user = runtime.instance()
        await read(await user.stream("Hi", tools=[helper], **ASK))
    assert token_counts(sdk) == {"m input": 30, "m output": 3, "n input": 100, "n output": 4}
