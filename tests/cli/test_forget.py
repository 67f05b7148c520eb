"""`spectre forget`."""

import json
import subprocess

import pytest
import trio

import spectre
from spectre._store import balances
from spectre.testing import ScriptedProvider, Stall
from tests.cli.test_ask import command
from tests.cli.test_labels import config  # noqa: F401
from tests.cli.test_runs import ANSWER, fill


def test_no_key_is_forgotten_unless_it_is_named(cli, store):
    fill(store, ("default", "a", ANSWER))
    assert [cli("forget").code, cli("forget", "--key", "").code] == [2, 2]
    missed = cli("forget", "--key", "defualt")
    assert (missed.code, "had no Runs" in missed.err[0]) == (0, True)
    assert len(cli("runs", "list").rows) == 1
    assert cli("forget", "--key", "default").out == 'Forgot the key "default".\n'
    assert b"Hello" not in store.read_bytes()


async def test_runs_that_are_live_in_another_process_are_ended_and_erased(store_url):
    provider = ScriptedProvider("Kept", ["Half", Stall()], rate=spectre.Rate(concurrent=1))
    async with spectre.open_runtime(providers=[provider], store=store_url) as runtime:
        await runtime.instance("bob").generate("Hi", model="test/m")
        ada = runtime.instance("ada")
        for _ in range(2):
            await ada.start("Hi", model="test/m")
        assert len(await ada.runs(state="queued")) == 1
        arguments = ["forget", "--key", "ada", "--store", store_url, "--json"]
        ended = await trio.run_process(
            command(arguments, ""), capture_stdout=True, stdin=subprocess.DEVNULL
        )
        assert json.loads(ended.stdout) == {"forgotten": "ada", "had_runs": True}
        assert [run.key for run in await runtime.runs()] == ["bob"]
        assert {row.key for row in await runtime.spend_report()} == {None, "bob"}
        assert len(provider.requests) == 2


@pytest.mark.usefixtures("config")
def test_a_forget_that_was_cut_off_refuses_calls_until_it_is_run_again(cli, store):
    async def begin():
        async with spectre.open_runtime(store=store) as runtime:
            await runtime._engine.store.write(balances.refuse_new_runs, "default")

    trio.run(begin)
    refused = cli("ask", "Hi")
    assert (refused.code, "`spectre forget`" in refused.err[0]) == (7, True)
    assert [cli("forget", "--key", "default").code, cli("ask", "Hi").code] == [0, 0]
