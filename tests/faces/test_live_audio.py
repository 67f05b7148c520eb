import contextlib
import queue
import threading

import pytest
import trio

import spectre
from tests.speech.realtime import one_turn, serve


@pytest.fixture
def lab():
    """A realtime server in a thread of its own, since only one face has Trio running."""
    started = queue.SimpleQueue()

    async def main():
        async with serve(one_turn) as server:
            started.put((server.url, trio.lowlevel.current_trio_token(), stop := trio.Event()))
            await stop.wait()

    thread = threading.Thread(target=trio.run, args=[main], daemon=True)
    thread.start()
    url, token, stop = started.get(timeout=10)
    yield spectre.Provider("lab", api="openai-chat", base_url=url)
    token.run_sync_soon(stop.set)
    thread.join()


@pytest.mark.parametrize(("broken", "last"), [(False, "result"), (True, "cancelled")])
def test_leaving_a_pipe_ends_or_cancels_its_transcription(face, lab, broken, last):
    async def test():
        async with face.open(lab) as runtime:
            pipe = runtime.audio_pipe()
            async with face.block(runtime.instance().listen(pipe, model="lab/m")) as stream:
                with contextlib.suppress(OSError), pipe:
                    await face(pipe.send(bytes(9600)))
                    if broken:
                        raise OSError("the microphone is gone")
                return await face.all(stream)

    events = face.run(test)
    assert events[-1].kind == last
    assert broken or events[-1].result.text == "9600 bytes"
