import threading

import anyio
import pytest

import spectre
import spectre.sync
from tests.support.fake import DONE, Fake


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_async_key_function_runs_on_the_loop_that_opened_the_runtime(face, wrapped):
    async def key():
        await anyio.sleep(0.001)
        threads.append(threading.get_ident())
        return "k"

    async def test():
        fake = Fake([DONE], profiles={"p": (lambda: key()) if wrapped else key})
        async with face.open(fake.provider) as runtime:
            await face(runtime.instance().generate("hi", model="lab/m", profile="p"))

    threads = []
    if face.module is not spectre.sync:
        face.run(test)
        assert threads == [threading.get_ident()]
    elif not wrapped:
        with pytest.raises(spectre.SpectreError, match="async key function"):
            face.run(test)
    else:
        face.run(test)
        assert len(threads) == 1


def test_a_plain_key_function_blocks_neither_the_host_nor_the_runtime(face):
    def key():
        threads.append(threading.current_thread())
        return "k"

    async def test():
        async with face.open(Fake([DONE], api_key=key).provider) as runtime:
            await face(runtime.instance().generate("hi", model="lab/m"))

    threads = []
    face.run(test)
    [thread] = threads
    assert thread is not threading.current_thread()
    assert thread.name != "spectre"
