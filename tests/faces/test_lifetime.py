"""However a program leaves a Runtime, its Runs end and nothing hangs."""

import asyncio
import signal
import subprocess
import sys

import anyio
import pytest

import spectre
import spectre.aio
import spectre.sync
from spectre.testing import ScriptedProvider, Stall

M = "test/m"
PRELUDE = """
import asyncio, os, signal, sys, threading, time, spectre.aio, spectre.sync
from spectre.testing import ScriptedProvider, Stall
options = dict(providers=[ScriptedProvider(["a", Stall()])], store=sys.argv[1])
"""


def stalling():
    return [ScriptedProvider(["a", Stall()])]


def states(store):
    with spectre.sync.open_runtime(store=store) as runtime:
        return [status.state for status in runtime.runs()]


def child(code, store):
    return subprocess.run(
        [sys.executable, "-c", PRELUDE + code, store],
        capture_output=True,
        text=True,
        timeout=30,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def test_a_cancelled_anyio_scope_waits_for_a_stream_and_for_the_runtime(tmp_path):
    async def main():
        opening = spectre.aio.open_runtime(providers=stalling(), store=tmp_path / "runs.db")
        with anyio.CancelScope() as outer:
            async with opening as runtime:
                with anyio.CancelScope() as inner:
                    async with await runtime.instance().stream("hi", model=M) as stream:
                        async for _ in stream.text():
                            inner.cancel()
                assert stream._core._source.ended
                outer.cancel()
        assert opening._portal.closed.done()
        assert inner.cancelled_caught
        assert outer.cancelled_caught

    asyncio.run(main())


def test_a_cancelled_open_has_closed_when_it_raises(tmp_path):
    async def main():
        opening = spectre.aio.open_runtime(store=tmp_path / "runs.db")
        task = asyncio.create_task(opening.__aenter__())
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert opening._portal.closed.done() if task.cancelled() else not await opening.__aexit__()

    asyncio.run(main())


UNCLOSED = {
    "sync": """
runtime = spectre.sync.open_runtime(**options).__enter__()
next(runtime.instance().start("hi", model="test/m").follow())
""",
    "aio": """
async def main():
    runtime = await spectre.aio.open_runtime(**options).__aenter__()
    await anext((await runtime.instance().start("hi", model="test/m")).follow())
asyncio.run(main())
""",
}


@pytest.mark.parametrize("kind", UNCLOSED)
def test_a_runtime_left_open_is_closed_at_exit(kind, tmp_path):
    done = child(UNCLOSED[kind], tmp_path / "runs.db")
    assert (done.returncode, done.stderr) == (0, "")
    assert states(tmp_path / "runs.db") == ["interrupted"]


FORK = """
with spectre.sync.open_runtime(**options) as runtime:
    if not os.fork():
        signal.alarm(10)
        sys.exit(7)
    print(os.waitstatus_to_exitcode(os.wait()[1]), runtime.runs())
"""


def test_a_forked_child_leaves_the_block_and_the_parent_goes_on():
    assert child(FORK, ":memory:").stdout == "7 []\n"


CTRL_C = """
from spectre.receipts import Receipts

class Sink:
    lookup = print

    def append(self, receipt):
        if receipt.kind == "attempt_terminal":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.2)
            print("delivered")

try:
    with spectre.sync.open_runtime(**options, receipts=Receipts(Sink())) as runtime:
        next(runtime.instance().start("hi", model="test/m").follow())
except KeyboardInterrupt:
    print("raised")
"""


def test_ctrl_c_while_closing_is_raised_once_closed():
    assert child(CTRL_C, ":memory:").stdout.split() == ["delivered", "raised"]


def test_a_pipe_of_another_runtime_is_refused():
    with (
        spectre.sync.open_runtime() as one,
        spectre.sync.open_runtime(providers=stalling()) as other,
        pytest.raises(spectre.SpectreError, match="another Runtime's"),
    ):
        other.instance().listen(one.audio_pipe(), model=M)


def test_a_ctrl_c_that_lands_on_another_thread_ends_a_blocking_call(tmp_path):
    program = """
with spectre.sync.open_runtime(**options) as runtime:
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    runtime.instance().generate("hi", model="test/m")
"""
    assert child(program, tmp_path / "runs.db").stderr.endswith("KeyboardInterrupt\n")
