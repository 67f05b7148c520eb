import asyncio
import threading

import pytest
import trio

import spectre
import spectre.aio
import spectre.sync
from spectre.testing import ScriptedProvider

M = "test/m"


def script(*names):
    return ScriptedProvider(
        [spectre.ToolCall(f"c{n}", name) for n, name in enumerate(names)], "Done"
    )


def test_plain_tools_run_together_in_threads_and_can_be_approved(face):
    both = threading.Barrier(2, timeout=20)

    @spectre.tool(approval=True)
    def meet() -> bool:
        both.wait()
        return trio.lowlevel.in_trio_task() or threading.current_thread() is threading.main_thread()

    async def test():
        async with face.open(script("meet", "meet"), tools=[meet]) as runtime:
            run = await face(runtime.instance().start("hi", model=M, tools=[meet]))
            async with face.block(run.follow()) as events:
                while (event := await face.next(events)).kind != "result":
                    if event.kind == "approval_needed":
                        await face(run.approve(event.call.id))
            return [one.content[0].text for one in event.result.messages[1].content]

    assert face.run(test) == ["false", "false"]


def test_a_plain_tool_can_see_a_cancel(face):
    began, saw = threading.Event(), threading.Event()

    def work(context: spectre.ToolContext) -> None:
        began.set()
        while not (context.cancelled or saw.wait(0.005)):
            pass
        saw.set()

    async def test():
        async with face.open(script("work"), tools=[work]) as runtime:
            run = await face(runtime.instance().start("hi", model=M, tools=[work]))
            await face.eventually(began.is_set)
            await face(run.cancel())
            await face.eventually(saw.is_set)
            return await face(run.status())

    status = face.run(test)
    assert (status.state, [call.name for call in status.calls_in_doubt]) == ("cancelled", ["work"])


async def where() -> int:
    return id(asyncio.get_running_loop())


def test_an_async_tool_runs_on_the_loop_that_opened_the_runtime():
    async def main():
        async with spectre.aio.open_runtime(providers=[script("where")], tools=[where]) as runtime:
            result = await runtime.instance().generate("hi", model=M, tools=[where])
        assert result.messages[1].content[0].content[0].text == str(await where())

    asyncio.run(main())


def test_blocking_code_refuses_an_async_tool():
    with pytest.raises(spectre.SpectreError, match='"where" is async'):
        spectre.sync.open_runtime(tools=[where]).__enter__()


def test_an_idempotent_tool_whose_task_is_cancelled_runs_once():
    runs = []

    @spectre.tool(idempotent=True)
    async def stopped() -> None:
        runs.append(1)
        raise asyncio.CancelledError

    async def main():
        provider = script("stopped")
        async with spectre.aio.open_runtime(providers=[provider], tools=[stopped]) as runtime:
            return await runtime.instance().generate("hi", model=M, tools=[stopped])

    assert (asyncio.run(main()).messages[1].content[0].is_error, runs) == (True, [1])
