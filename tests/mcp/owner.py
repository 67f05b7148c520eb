"""A process that begins a Run and is killed: `python -m tests.mcp.owner FOLDER TOOL`."""

import sys

import trio

import spectre
from tests.mcp.effects_server import command
from tests.mcp.trial import open_trial


def open_bank(folder, *mode):
    server = spectre.mcp.Server("bank", command=command(folder, *mode), trusted=True)
    return open_trial(server, store=f"{folder}/runs.db", limits=spectre.Limits(lease=2))


async def main(folder, tool):
    async with open_bank(folder, "stubborn") as trial:
        await trial.start(tool, {"amount": 5, "hold": True}, run_id="r")
        await trio.sleep(60)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
