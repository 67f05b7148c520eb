"""The protocol of 2026, which has no sessions, against the official SDK's server."""

import contextlib
import sys
from pathlib import Path

import pytest
import trio

from spectre.mcp import Server
from tests.mcp.trial import LOOSE_GENERATORS, first, free_port, listening, open_trial, recorded

pytestmark = LOOSE_GENERATORS

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("over", ["stdio", "http", "http for each user"])
async def test_questions_progress_cancels_and_changes(over, tmp_path, caplog):
    command, port = [sys.executable, "-m", "tests.mcp.sdk_server", str(tmp_path)], free_port()
    async with contextlib.AsyncExitStack() as stack:
        if over == "stdio":
            server = Server("new", command=command, cwd=ROOT)
        else:
            await stack.enter_async_context(listening([*command, str(port)], port, cwd=ROOT))
            headers = {"Authorization": "ada"}
            if over != "http":
                headers = lambda context: {"Authorization": context.key}  # noqa: E731
            server = Server("new", url=f"http://127.0.0.1:{port}/mcp", headers=headers)
        trial = await stack.enter_async_context(open_trial(server))
        assert await trial.text("version") >= "2026"
        if over != "stdio":
            assert await trial.text("whoami", {"region": "Oslo"}) == "ada in Oslo"

        assert "(elicitation), which was refused" in await trial.error("ask")
        assert "(elicitation), which was refused" in caplog.text

        run = await trial.start("hold")
        assert (await first(run, "tool_progress")).value["message"] == "Half"
        await run.cancel()
        await recorded(tmp_path, "cancel")

        await trial.text("grow")
        with trio.fail_after(30):  # Sooner than the listing is read again anyway.
            while "new_new" not in await trial.listing():
                pass
        assert await trial.text("new") == "new"
