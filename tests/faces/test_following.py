"""A live Run hands its output straight to a follower that waits in another thread."""

import asyncio
import gc
import os
import signal

import anyio
import pytest

import spectre
import spectre.aio
import spectre.sync
from spectre.testing import ScriptedProvider, Stall

M = "test/m"
SLOWLY = ["a", Stall(0.02), "b", Stall(0.02), "c", Stall()]


async def read_until(face, events, text):
    seen = ""
    while seen != text:
        seen += (await face.next(events)).text


@pytest.mark.parametrize("pause", [0, 0.05], ids=["waiting", "busy"])
def test_text_arrives_while_the_run_goes_on_and_so_does_its_ending(face, pause):
    async def main():
        async with face.open(ScriptedProvider(SLOWLY, ["d", Stall(0.02), "e", Stall()])) as runtime:
            run = await face(runtime.instance().start("hi", model=M))
            async with face.block(run.follow()) as events:
                await read_until(face, events, "a")
                await anyio.sleep(pause)
                await read_until(face, events, "bc")
                await face(run.steer("Again"))
                assert (await face.next(events)).kind == "superseded"
                await read_until(face, events, "de")
                await face(run.cancel())
                assert [event.kind for event in await face.all(events)] == ["cancelled"]

    face.run(main)


def test_a_follower_that_is_dropped_between_tokens_frees_its_place(face):
    async def main():
        limits = spectre.Limits(max_waiters=1)
        async with face.open(ScriptedProvider(SLOWLY), limits=limits) as runtime:
            run = await face(runtime.instance().start("hi", model=M))
            await read_until(face, run.follow(), "abc")

            async def has_room():
                gc.collect()
                try:
                    async with face.block(run.follow()):
                        return True
                except spectre.SpectreError:
                    return False

            await face.eventually(has_room)

    face.run(main)


@pytest.mark.parametrize("closed", ["follower", "runtime"])
def test_closing_wakes_a_reader_that_waits_for_the_next_token(closed):
    async def main():
        async with spectre.aio.open_runtime(providers=[ScriptedProvider(["a", Stall()])]) as rt:
            events = (await rt.instance().start("hi", model=M)).follow()
            await anext(events)
            reading = asyncio.ensure_future(anext(events, None))
            await asyncio.sleep(0.02)
            if closed == "follower":
                await events.aclose()
                assert await reading is None
                return
            rt._portal.close()  # The Runtime is gone before this loop has another turn.
            rt._portal._thread.join()
        assert (await reading).error.code == "interrupted"

    asyncio.run(main())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("followed", [False, True])
def test_a_forked_child_that_reads_on_gets_an_error_and_does_not_hang(followed):
    with spectre.sync.open_runtime(providers=[ScriptedProvider(["a", Stall()])]) as runtime:
        user = runtime.instance()
        events = (
            user.start("hi", model=M).follow() if followed else iter(user.stream("hi", model=M))
        )
        assert next(events).text == "a"
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(10)
            try:
                list(events)
            except spectre.SpectreError as error:
                os._exit(0 if error.code == "runtime_closed" else 1)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
