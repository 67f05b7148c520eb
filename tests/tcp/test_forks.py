import contextlib
import os
import socket
import stat
import sys

import pytest
import trio

import spectre
from tests.support.chat import frame
from tests.support.fake import MODEL
from tests.support.server import serve

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it lists sockets in /proc")


@contextlib.contextmanager
def sockets_shared_with_a_child(port):
    """Copy our connections to this port, as a fork does."""
    with contextlib.ExitStack() as copies:
        found = 0
        for name in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError), contextlib.ExitStack() as unwanted:
                if not stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                    continue
                copy = unwanted.enter_context(socket.socket(fileno=os.dup(int(name))))
                if copy.getpeername() == ("127.0.0.1", port):
                    copies.push(unwanted.pop_all())
                    found += 1
        assert found
        yield


async def test_a_cancel_reaches_the_provider_though_a_fork_holds_the_socket():
    async def handler(request, reply):
        await reply.send(frame("a"))
        await reply.hung_up()

    async with serve(handler) as server:
        provider = spectre.Provider("lab", api="openai-chat", base_url=server.url)
        async with spectre.open_runtime(providers=[provider]) as runtime:
            stream = await runtime.instance().stream("hi", model=MODEL)
            await anext(reader := aiter(stream))
            with sockets_shared_with_a_child(server.port), trio.fail_after(10):
                await reader.aclose()
                await server.all_closed()
