"""`UIMessageStream` from FastAPI and uvicorn, read by the `ai` package."""

import asyncio
import json
import socket
from pathlib import Path

import fastapi
import pytest
import uvicorn

import spectre
import spectre.aio
from spectre.testing import Cut, ScriptedProvider, Stall
from spectre.web import UIMessageStream

HERE = Path(__file__).parent
PACKAGES = HERE.parents[2] / ".cache" / "npm"
TRICKY = "a\n\ndata: [DONE]\r\n\0\u2028 <b>é😀"
SCENES = {
    "plain": [["\n", TRICKY, Stall(0.05), "!\n", spectre.Usage(input_tokens=7, output_tokens=30)]],
    "tool": [[spectre.ToolCall("c1", "weather", {"city": "Oslo"})]],
    "rewritten": [["Hello, world"]],
    "cut": [["Once", Cut()]],
    "rejected": [["Rude"]],
    "steered": [["Old", Stall()], "New"],
    "stopped": [["Old", Stall()]],
    "resumed": [["Old", Stall()], "New"],
}


class DropsGreetingAtTheEnd:
    def sanitize(self, text):
        return text.removeprefix("Hello, ")

    def init_stream(self):
        return None

    def sanitize_chunk(self, state, text):
        return text

    def finish_stream(self, state):
        return ""


def application(user, **options):
    app = fastapi.FastAPI()

    @app.post("/chat")
    async def chat(body: dict):
        run_id = body["messages"][-1]["id"]
        policy = {"extensions": "greeting", "guard": "polite"}
        await user.start("Hi", model=f"{run_id}/m", run_id=run_id, **policy)
        return await resume(run_id)

    @app.get("/chat/{run_id}/stream")
    async def resume(run_id: str):
        return UIMessageStream(user.run(run_id), heartbeat=0.02, show_usage=True, **options)

    @app.post("/chat/{run_id}/{command}")
    async def control(run_id: str, command: str):
        run = user.run(run_id)
        await (run.steer("Again") if command == "steer" else run.cancel())

    return app


async def play(package, **options):
    providers = [ScriptedProvider(*replies, name=name) for name, replies in SCENES.items()]
    async with spectre.aio.open_runtime(
        providers=providers,
        extensions={"greeting": DropsGreetingAtTheEnd()},
        guards={"polite": lambda result: result.text != "Rude"},
    ) as runtime:
        app = application(runtime.instance(), **options)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        listener = socket.create_server(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        node = await asyncio.create_subprocess_exec(
            "node", HERE / "chat.mjs", PACKAGES, package, url, stdout=asyncio.subprocess.PIPE
        )
        try:
            output, _ = await asyncio.wait_for(node.communicate(), 40)
        finally:
            if node.returncode is None:
                node.kill()
                await node.wait()
            server.should_exit = True
            await serving
    assert node.returncode == 0
    return json.loads(output)


@pytest.mark.parametrize(("package", "reset_step"), [("ai7", True), ("ai7", False), ("ai6", False)])
def test_the_sdk_ends_with_the_committed_message(package, reset_step):
    chats = asyncio.run(play(package, reset_step=reset_step))
    answers = {}
    for scene, chat in chats.items():
        question, answers[scene] = chat["messages"]
        assert (question["role"], answers[scene]["metadata"]["run_id"]) == ("user", scene)
        assert chat["status"] == ("error" if scene in ("cut", "rejected") else "ready")

    def parts(scene):
        first, *rest = answers[scene]["parts"]
        assert first["type"] == "step-start"
        assert "streaming" not in [part.get("state") for part in rest]
        return [part.get("text", part["type"]) for part in rest]

    def replaced(old, new):
        return [new] if reset_step else [old, "data-reset", new]

    assert (parts("plain"), chats["plain"]["finish"]) == ([f"{TRICKY}!"], "stop")
    assert answers["plain"]["metadata"]["usage"]["output_tokens"] == 30
    assert (parts("tool"), chats["tool"]["finish"]) == (["tool-weather"], "tool-calls")
    assert answers["tool"]["parts"][1]["input"] == {"city": "Oslo"}
    assert parts("rewritten") == replaced("Hello, world", "world")
    assert parts("steered") == parts("resumed") == replaced("Old", "New")
    assert (parts("stopped"), answers["stopped"]["metadata"]["outcome"]) == (["Old"], "cancelled")
    assert (parts("cut"), answers["cut"]["metadata"]["outcome"]) == (["Once"], "failed")
    assert parts("rejected") == ([] if reset_step else ["Rude", "data-reset"])
    assert chats["cut"]["error"] == "The answer could not be completed."
