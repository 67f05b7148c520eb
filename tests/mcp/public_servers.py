"""Servers that other people wrote. `make test-mcp` installs them, and runs this."""

import contextlib
import json
import os
import signal
from pathlib import Path

import pytest

import spectre
from spectre.mcp import Server
from tests.mcp.trial import (
    LOOSE_GENERATORS,
    first,
    free_port,
    is_alive,
    listening,
    open_trial,
    until,
    words,
)
from tests.support.fake import raised

pytestmark = LOOSE_GENERATORS

INSTALLED = Path(__file__).parents[2] / ".cache" / "mcp"
EVERYTHING = INSTALLED / "node_modules/@modelcontextprotocol/server-everything/dist/index.js"
# It has no setting for its address, and would listen on every interface.
ON_LOOPBACK = (
    "data:text/javascript,import {Server} from 'node:net'; const own = Server.prototype.listen;"
    "Server.prototype.listen = function (port, ...rest) {"
    " return own.call(this, Number(port), '127.0.0.1', ...rest); };"
)
LONG = ("trigger-long-running-operation", {"duration": 60, "steps": 600})


def over_stdio(pid_file, **terms):
    noting_its_id = ["sh", "-c", 'echo $$ >"$0"; exec "$@"', pid_file]
    return Server("all", command=[*noting_its_id, "node", EVERYTHING, "stdio"], **terms)


def serving_everything(port):
    command = ["node", "--import", ON_LOOPBACK, str(EVERYTHING), "streamableHttp"]
    return listening(command, port, env={"PATH": os.environ["PATH"], "PORT": str(port)})


@pytest.mark.parametrize("over", ["stdio", "http", "http for each user"])
async def test_everything(over, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    async with contextlib.AsyncExitStack() as stack:
        if over == "stdio":
            server = over_stdio(tmp_path / "pid", env={"OWN": "its own"})
        else:
            await stack.enter_async_context(serving_everything(port := free_port()))
            headers = None if over == "http" else lambda context: {"X-User": context.key}
            server = Server("all", url=f"http://127.0.0.1:{port}/mcp", headers=headers)
        trial = await stack.enter_async_context(open_trial(server))
        listing = await trial.listing()
        assert listing["all_get-sum"].parameters["required"] == ["a", "b"]
        assert "left out" not in caplog.text
        assert "5" in await trial.text("get-sum", {"a": 2, "b": 3})
        assert await trial.text("echo", {"message": "Blåbær\n🫐"}) == "Echo: Blåbær\n🫐"
        parts = (await trial.call("get-tiny-image")).content
        [image] = [part for part in parts if isinstance(part, spectre.Image)]
        assert image.data.startswith(b"\x89PNG")
        weather = await trial.text("get-structured-content", {"location": "Chicago"})
        assert "temperature" in json.loads(weather)
        assert "demo://" in await trial.text("get-resource-links", {"count": 1})
        assert "Invalid resourceId" in await trial.error(
            "get-resource-reference", {"resourceId": -1}
        )
        # It offers its questions only to a client that says it can answer them.
        assert not [name for name in listing if "elicitation" in name or "sampling" in name]
        if over == "stdio":
            seen = await trial.text("get-env")
            assert "its own" in seen
            assert "sk-secret" not in seen
            await trial.text("toggle-simulated-logging")  # Its timer keeps the process alive.
        run = await trial.start(*LONG)
        assert (await first(run, "tool_progress")).value["total"] == 600
        await run.cancel()
        assert await trial.text("echo", {"message": "again"}) == "Echo: again"
    assert over != "stdio" or not is_alive(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize("trusted", [False, True])
async def test_everything_is_killed_in_mid_call_and_restarted(tmp_path, trusted):
    async with open_trial(over_stdio(tmp_path / "pid", trusted=trusted)) as trial:
        await first(run := await trial.start(*LONG), "tool_progress")
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
        if trusted:
            await run.result()
            assert "was not answered" in words(trial.told)
        else:
            assert (await raised(run.result())).code == "tool_in_doubt"
        assert await trial.text("echo", {"message": "back"}) == "Echo: back"


async def test_everything_is_killed_behind_its_url_and_found_again():
    port, hello = free_port(), {"message": "back"}
    async with open_trial(Server("all", url=f"http://127.0.0.1:{port}/mcp")) as trial:
        assert (await raised(trial.listing())).code == "tool_server_unavailable"
        async with serving_everything(port) as process:
            await first(run := await trial.start(*LONG), "tool_progress")
            process.kill()
            assert (await raised(run.result())).code == "tool_in_doubt"
            await until(lambda: process.poll() is not None)
            assert "was not run" in await trial.error("echo", hello)
        for _ in range(2):  # The second has never heard of our session.
            async with serving_everything(port):
                assert await trial.text("echo", hello) == "Echo: back"


async def test_time():
    server = Server("time", command=[INSTALLED / "venv/bin/mcp-server-time"])
    async with open_trial(server) as trial:
        assert set(await trial.listing()) == {"time_get_current_time", "time_convert_time"}
        noon = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
        assert "T21:00:00+09:00" in await trial.text("convert_time", noon)
        assert "timezone" in await trial.error("get_current_time", {"timezone": "Mars/Olympus"})
