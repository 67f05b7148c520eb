"""The chat example as it is deployed: a model server, uvicorn workers and a load balancer."""

import contextlib
import math
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import anyio.from_thread
import trio

from tests.support.chat import END, frame
from tests.support.server import serve

EXAMPLE = Path(__file__).parents[3] / "docs" / "examples" / "chat"


def eventually(look):
    deadline = time.monotonic() + 30
    while not (seen := look()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.03)
    return seen


class Model:
    """An OpenAI-compatible server that says what the test tells it to."""

    def __init__(self, portal):
        self._portal = portal
        self._calls = []
        self.prompts = []

    async def handle(self, request, reply):
        send, receive = trio.open_memory_channel(math.inf)
        self._calls.append(send)
        self.prompts.append([message["content"] for message in request.json["messages"]])
        async for data in receive:
            await reply.send(data)

    def say(self, call, text, usage=None):
        """Add to the reply of a call, counted from 1. With `usage`, end it."""
        eventually(lambda: len(self._calls) >= call)
        ending = frame(finish="stop", usage=usage) + END if usage else b""
        self.send(call, frame(text) + ending, last=bool(usage))

    def send(self, call, data, *, last):
        self._portal.call(self._calls[call - 1].send, data)
        if last:
            self._portal.call(self._calls[call - 1].aclose)


@contextlib.contextmanager
def model_server():
    with anyio.from_thread.start_blocking_portal("trio") as portal:
        model = Model(portal)
        with portal.wrap_async_context_manager(serve(model.handle)) as server:
            model.url = f"{server.url}/v1"
            yield model


class Uvicorn:
    def __init__(self, log):
        self._log = log

    @property
    def log(self):
        return self._log.read_text()

    def port(self, workers=1):
        eventually(lambda: self.log.count("startup complete") == workers)
        return int(eventually(lambda: re.search(r"127\.0\.0\.1:(\d+) \(Press", self.log))[1])


@contextlib.contextmanager
def uvicorn(log, model, *options):
    """The store is beside `log`."""
    command = [sys.executable, "-m", "uvicorn", "app:app", "--app-dir", EXAMPLE, "--port", "0"]
    command += ["--timeout-graceful-shutdown", "1", *options]
    kept = {name: value for name, value in os.environ.items() if not name.startswith("CHAT_")}
    environment = {**kept, "CHAT_BASE_URL": model.url, "PYTHONUNBUFFERED": "1"}
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, cwd=log.parent, env=environment, stdout=output, stderr=output
        ) as process,
    ):
        try:
            yield Uvicorn(log)
        finally:
            process.terminate()
            process.wait()
            print(log.read_text())


class Balancer:
    """Passes each connection to the port that is `target` when its request begins."""

    def __init__(self, portal, target):
        self.target = target
        self._portal = portal
        self._live = set()
        self.serving, self.port = portal.start_task(self._listen)

    def drop_connections(self):
        self._portal.call(lambda: [scope.cancel() for scope in self._live])

    async def _listen(self, task_status):
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        task_status.started(listeners[0].socket.getsockname()[1])
        await trio.serve_listeners(self._relay, listeners)

    async def _relay(self, browser):
        async def copy(source, sink):
            with contextlib.suppress(trio.BrokenResourceError):
                async for data in source:
                    await sink.send_all(data)
            tasks.cancel_scope.cancel()

        with contextlib.suppress(trio.BrokenResourceError):
            if first := await browser.receive_some():
                worker = await trio.open_tcp_stream("127.0.0.1", self.target)
                async with worker, trio.open_nursery() as tasks:
                    self._live.add(tasks.cancel_scope)
                    await worker.send_all(first)
                    tasks.start_soon(copy, browser, worker)
                    tasks.start_soon(copy, worker, browser)


@contextlib.contextmanager
def balancer(target):
    with anyio.from_thread.start_blocking_portal("trio") as portal:
        front = Balancer(portal, target)
        try:
            yield front
        finally:
            front.serving.cancel()
