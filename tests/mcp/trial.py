"""A Runtime with a real server, and a model that calls whatever its prompt names."""

import contextlib
import json
import os
import socket
import subprocess
from pathlib import Path

import attrs
import pytest
import trio

import spectre
from tests.mcp.effects_server import records
from tests.support.chat import END, answer, frame
from tests.support.fake import DONE, MODEL, Fake, asks, usage

OK = ["Done.", usage(10, 2), DONE]
# The SDK and httpx2 leave the generators of a body that they stop reading for Trio to close.
LOOSE_GENERATORS = pytest.mark.filterwarnings(
    "ignore:Async generator 'http(x|core)2:ResourceWarning"
)


@attrs.define
class Trial:
    runtime: spectre.Runtime
    fake: Fake
    server: spectre.mcp.Server

    def wants(self, *calls):
        """Script the next turn. The tools are named as their server names them."""
        named = [(f"{self.server.name}_{name}", arguments) for name, arguments in calls]
        self.fake.scripts = [OK] * len(self.fake.calls) + [[asks(*named)]] * bool(calls) + [OK]

    async def start(self, tool, arguments=None, key="ada", **options):
        self.wants((tool, arguments or {}))
        user = self.runtime.instance(key)
        return await user.start("hi", model=MODEL, tools=[self.server], **options)

    async def call(self, tool, arguments=None, **options):
        """What the model is told."""
        await (await self.start(tool, arguments, **options)).result()
        return self.told

    async def text(self, tool, arguments=None, **options):
        result = await self.call(tool, arguments, **options)
        assert not result.is_error, words(result)
        return words(result)

    async def error(self, tool, arguments=None, **options):
        result = await self.call(tool, arguments, **options)
        assert result.is_error, words(result)
        return words(result)

    @property
    def told(self):
        return self.fake.calls[-1].request.messages[-1].content[0]

    async def listing(self):
        self.wants()
        run = await self.runtime.instance().start("hi", model=MODEL, tools=[self.server.name])
        await run.result()
        return {tool.name: tool for tool in self.fake.calls[-1].request.tools}


def words(result):
    return "\n".join(part.text for part in result.content if part.kind == "text")


@contextlib.asynccontextmanager
async def open_trial(server, **options):
    fake = Fake(OK)
    async with spectre.open_runtime(
        providers=[fake.provider], tools=[server], **options
    ) as runtime:
        yield Trial(runtime, fake, server)


async def until(holds):
    with trio.fail_after(60):
        while not (found := holds()):  # noqa: ASYNC110 - it is another process's doing
            await trio.sleep(0.02)
    return found


async def recorded(folder, kind, count=1):
    await until(lambda: len(records(folder, kind)) >= count)
    return records(folder, kind)[count - 1]


def is_alive(pid):
    """A zombie is dead, though in a container nobody may collect it."""
    try:
        os.kill(pid, 0)
        return not Path("/proc").exists() or ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as held:
        return held.getsockname()[1]


@contextlib.asynccontextmanager
async def listening(command, port, **options):
    """Run a program until the block ends, from when it listens on this port of loopback."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, **options) as process:  # noqa: ASYNC220
        try:
            await until(lambda: process.poll() is not None or _is_open(port))
            assert process.returncode is None
            yield process
        finally:
            process.kill()


def _is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def first(run, kind):
    async with run.follow() as events:
        async for event in events:
            if event.kind == kind:
                return event
    raise AssertionError(f"the Run had no {kind} event")


async def obedient(request, reply):
    """A provider whose prompt is a tool's name and arguments, and whose answer is the result."""
    last = request.json["messages"][-1]
    if last["role"] == "tool":
        await answer(f"It said {last['content']}.")(request, reply)
        return
    name, _, arguments = last["content"].partition(" ")
    call = {"index": 0, "id": "c1", "function": {"name": name, "arguments": arguments or "{}"}}
    delta = {"content": "Let me see.", "tool_calls": [call]}
    chunk = {"id": "chat-1", "choices": [{"index": 0, "delta": delta}]}
    await reply.send(f"data: {json.dumps(chunk)}\n\n".encode() + frame(finish="tool_calls") + END)
