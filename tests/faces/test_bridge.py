"""What only a caller outside Trio can do: cancel an asyncio task, use threads, press Ctrl-C."""

import asyncio
import concurrent.futures
import gc
import signal
import subprocess
import sys
import threading

import pytest
import trio

import spectre
import spectre.aio
import spectre.sync
from spectre.testing import ScriptedProvider, Stall
from tests.support.fake import DONE, Fake

M = "test/m"


def test_cancelling_generate_cancels_its_run_before_it_returns():
    async def main():
        provider = ScriptedProvider(["a", Stall()])
        async with spectre.aio.open_runtime(providers=[provider]) as runtime:
            user = runtime.instance()
            task = asyncio.create_task(user.generate("hi", model=M, run_id="r"))
            while not provider.requests:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            return await user.run("r").status()

    assert asyncio.run(main()).error.code == "cancelled"


def test_a_call_cancelled_at_any_moment_leaves_no_stream_open():
    async def main():
        async with spectre.aio.open_runtime(providers=[ScriptedProvider()]) as runtime:
            for step in range(60):
                task = asyncio.create_task(runtime.instance().stream("hi", model=M))
                await asyncio.sleep(0)
                threading.Event().wait(step / 20_000)
                task.cancel()
                await asyncio.wait([task])
                assert task.cancelled() or not await task.result().aclose()
            return await runtime.drain(10)

    assert asyncio.run(main())


@pytest.mark.parametrize("followed", [False, True])
def test_a_read_that_times_out_loses_no_event(followed):
    words = [f"{n}," for n in range(50)]

    async def main():
        provider = ScriptedProvider([step for word in words for step in (Stall(0.002), word)])
        async with spectre.aio.open_runtime(providers=[provider]) as runtime:
            user, events = runtime.instance(), []
            if followed:
                items = (await user.start("hi", model=M)).follow()
            else:
                items = aiter(await user.stream("hi", model=M))
            while not events or events[-1].kind != "result":
                try:
                    async with asyncio.timeout(0.001):
                        events.append(await anext(items))
                except TimeoutError:
                    continue
            return events

    events = asyncio.run(main())
    assert "".join(event.text for event in events if event.kind == "delta") == "".join(words)


def test_closing_the_runtime_ends_the_calls_that_wait_on_it():
    async def main():
        async with spectre.aio.open_runtime(providers=[ScriptedProvider(["a", Stall()])]) as rt:
            run = await rt.instance().start("hi", model=M)
            await anext(run.follow())
            waits = [run.result(), rt.audio_pipe(max_bytes=2).send(b"abcd")]
            tasks = list(map(asyncio.create_task, waits))
            await asyncio.sleep(0.05)
        return [error.code for error in await asyncio.gather(*tasks, return_exceptions=True)]

    assert asyncio.run(main()) == ["interrupted", "runtime_closed"]


def test_many_threads_share_one_runtime():
    words = [f"{n}," for n in range(200)]

    def ask(number):
        with runtime.instance(f"u{number % 3}").stream("hi", model=M) as stream:
            return "".join(stream.text())

    limits = spectre.Limits(max_buffer_events=4)
    with (
        spectre.sync.open_runtime(
            providers=[ScriptedProvider(*[words] * 48)], limits=limits
        ) as runtime,
        concurrent.futures.ThreadPoolExecutor(16) as pool,
    ):
        assert list(pool.map(ask, range(48))) == ["".join(words)] * 48


def test_calling_the_runtime_from_its_own_thread_is_an_error_and_not_a_deadlock():
    def opening(endpoint):
        with pytest.raises(spectre.SpectreError) as caught:
            runtime.spending()
        codes.append(caught.value.code)
        return Fake([DONE]).provider.api(endpoint)

    codes = []
    with spectre.sync.open_runtime(providers=[spectre.Provider("lab", api=opening)]) as runtime:
        runtime.instance().generate("hi", model="lab/m")
    assert set(codes) == {"invalid_request"}


CHILD = """
import asyncio, sys, spectre.aio, spectre.sync
from spectre.testing import ScriptedProvider, Stall
options = dict(providers=[ScriptedProvider(["a", Stall()])], store=sys.argv[2])

async def main():
    async with spectre.aio.open_runtime(**options) as runtime:
        async with await runtime.instance().stream("hi", model="test/m") as stream:
            async for text in stream.text():
                print(text, flush=True)

if sys.argv[1] == "aio":
    asyncio.run(main())
with spectre.sync.open_runtime(**options) as runtime:
    with runtime.instance().stream("hi", model="test/m") as stream:
        for text in stream.text():
            print(text, flush=True)
"""


@pytest.mark.parametrize("kind", ["aio", "sync"])
def test_ctrl_c_commits_a_cancel_and_then_leaves(kind, tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", CHILD, kind, tmp_path / "runs.db"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        assert child.stdout.readline() == b"a\n"
        child.send_signal(signal.SIGINT)
        assert child.communicate()[1].endswith(b"KeyboardInterrupt\n")
    with spectre.sync.open_runtime(store=tmp_path / "runs.db") as runtime:
        (status,) = runtime.runs()
    assert (status.error.code, status.error.partial_text) == ("cancelled", "a")


def interrupt_next_handover(monkeypatch, runtime, *, handed_over):
    portal = runtime._portal

    def tell(*args):
        monkeypatch.undo()
        if handed_over:
            portal.tell(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(portal, "tell", tell)


@pytest.mark.parametrize("handed_over", [False, True])
def test_ctrl_c_as_a_call_is_handed_over_leaves_nothing_running(handed_over, monkeypatch):
    with spectre.sync.open_runtime(providers=[ScriptedProvider(["a", Stall()])]) as runtime:
        interrupt_next_handover(monkeypatch, runtime, handed_over=handed_over)
        with pytest.raises(KeyboardInterrupt):
            runtime.instance().generate("hi", model=M)
        assert runtime.drain(5)


@pytest.mark.parametrize("handed_over", [False, True])
def test_ctrl_c_as_a_read_is_handed_over_loses_no_event(handed_over, monkeypatch):
    with spectre.sync.open_runtime(providers=[ScriptedProvider("a")]) as runtime:
        events = runtime.instance().start("hi", model=M).follow()
        interrupt_next_handover(monkeypatch, runtime, handed_over=handed_over)
        with pytest.raises(KeyboardInterrupt):
            next(events)
        assert [event.kind for event in events] == ["delta", "inference_completed", "result"]


def test_the_trio_runtime_names_the_face_to_use_under_asyncio():
    with pytest.raises(spectre.SpectreError, match=r"use spectre\.aio"):
        asyncio.run(spectre.open_runtime().__aenter__())


def test_a_read_that_ctrl_c_cut_short_does_not_stall_the_stream(monkeypatch):
    def interrupted(_outlet):
        monkeypatch.undo()
        raise KeyboardInterrupt

    options = {"providers": [ScriptedProvider(list("abcd"))]}
    with spectre.sync.open_runtime(**options, limits=spectre.Limits(max_buffer_events=1)) as rt:
        stream = rt.instance().stream("hi", model=M)
        texts, outlet = stream.text(), stream._core._source
        assert next(texts) == "a"
        while not (outlet.ready() and outlet._credit):
            threading.Event().wait(0.005)
        monkeypatch.setattr(type(outlet), "_grant_credit", interrupted)
        with pytest.raises(KeyboardInterrupt):
            next(texts)
        assert list(texts) == ["c", "d"]


@pytest.mark.parametrize("turns", range(4))
def test_a_bare_reader_cancelled_around_its_first_read_frees_its_slot(turns):
    async def main():
        provider = ScriptedProvider(["a", Stall()])
        async with spectre.aio.open_runtime(providers=[provider]) as runtime:

            async def handler():
                texts = (await runtime.instance().stream("hi", model=M)).text()
                task = asyncio.current_task()
                task.get_loop().call_later(turns / 2000, task.cancel) if turns else task.cancel()
                async for _ in texts:
                    pass

            await asyncio.wait([asyncio.create_task(handler())])
            gc.collect()
            return await runtime.drain(10), [run.state for run in await runtime.runs()]

    assert asyncio.run(main()) == (True, ["cancelled"])


def test_guards_that_hang_take_no_thread_from_a_lookup_or_from_another_guard():
    release, entered = threading.Event(), threading.Semaphore(0)

    def hangs(result):
        entered.release()
        release.wait(60)

    async def looks_up(result):
        await trio.socket.getaddrinfo("localhost", 80)

    guards = {"hangs": hangs, "looks_up": looks_up, "plain": lambda result: None}
    provider = ScriptedProvider(*[["a"]] * 71)
    with spectre.sync.open_runtime(providers=[provider], guards=guards) as runtime:
        try:
            for _ in range(70):
                runtime.instance().start("hi", model=M, guard="hangs")
            assert all(entered.acquire(timeout=20) for _ in range(64))
            run = runtime.instance("other").start("hi", model=M, guard=["looks_up", "plain"])
            assert run.result(timeout=20).finish == "stop"
        finally:
            release.set()
