"""SIGKILL of a Run's owner while its server, which ignores SIGTERM, is at work on a call."""

import sys
from pathlib import Path

import trio

from tests.mcp.effects_server import records
from tests.mcp.owner import open_bank
from tests.mcp.trial import is_alive, recorded, until, words
from tests.support.fake import raised


async def kill_in_mid_call(folder, tool, record):
    command = [sys.executable, "-m", "tests.mcp.owner", str(folder), tool]
    owner = await trio.lowlevel.open_process(command, cwd=Path(__file__).parents[2])
    try:
        server = (await recorded(folder, record))["pid"]
    finally:
        owner.kill()
        await owner.wait()
    with trio.fail_after(30):  # It would last a minute by itself.
        await until(lambda: not is_alive(server))
    (folder / "release").touch()


async def test_the_server_dies_too_and_its_effect_is_not_repeated(tmp_path):
    await kill_in_mid_call(tmp_path, "pay", "effect")
    async with open_bank(tmp_path) as trial:
        error = await raised(trial.runtime.instance("ada").run("r").result())
        assert [call.name for call in error.calls_in_doubt] == ["bank_pay"]
        assert await trial.text("look") == "seen"
    assert len(records(tmp_path, "effect")) == 1


async def test_a_trusted_read_is_made_again_by_a_runtime_that_has_only_just_opened(tmp_path):
    await kill_in_mid_call(tmp_path, "look", "call")
    async with open_bank(tmp_path) as trial:
        await trial.runtime.instance("ada").run("r").result()
        assert words(trial.told) == "seen"
    assert len(records(tmp_path, "call")) == 2
