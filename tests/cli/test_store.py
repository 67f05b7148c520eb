"""`spectre store`, and what the other commands may do to a store."""

import pytest
import trio

import spectre
from spectre.testing import ScriptedProvider
from tests.store.kept import restoring
from tests.store.test_migration import select


@pytest.mark.parametrize(
    "command",
    [
        *("runs list", "usage", "report", "allowance", "allowance --cost 5", "store restored"),
        *("ask Hi --model lab/m", "chat Hi --model lab/m"),
    ],
)
def test_only_upgrade_migrates_a_store(cli, store, command):
    restoring.restore(store := str(store))
    refused = cli(*command.split())
    assert (refused.code, "spectre store upgrade" in refused.err[0]) == (3, True)
    assert select(store, "SELECT version FROM spectre_schema") == [(1,)]
    assert cli("store", "upgrade").code == 0
    assert cli("runs", "list").rows


def test_restored_ends_the_runs_that_were_live(cli, store):
    @spectre.tool(approval=True)
    def refund() -> str:
        return "Paid."

    async def leave_one_waiting():
        provider = ScriptedProvider(spectre.ToolCall("c1", "refund", {}))
        async with spectre.open_runtime(
            providers=[provider], tools=[refund], store=store
        ) as runtime:
            run = await runtime.instance().start("hi", model="test/m", tools=[refund], run_id="r")
            while (await run.status()).state != "waiting":  # noqa: ASYNC110
                await trio.sleep(0.01)

    trio.run(leave_one_waiting)
    assert cli("store", "restored").code == 0
    assert [row[2] for row in cli("runs", "list").rows] == ["ambiguous"]
    assert cli("runs", "approve", "r", "c1").code == 7


def test_a_restart_keeps_an_operators_change_until_the_file_changes(cli, store, tmp_path):
    async def restart(tokens):
        config.write_text(f"[allowances]\nkeys.ada = {{ total_tokens = {tokens} }}\n")
        async with spectre.open_runtime(config, store=store) as runtime:
            return (await runtime.instance("ada").spending()).remaining.total_tokens

    config = tmp_path / "spectre.toml"
    assert trio.run(restart, 1000) == 1000
    assert cli("allowance", "--key", "ada", "--total-tokens", "0").code == 0
    assert [trio.run(restart, tokens) for tokens in (1000, 2000)] == [0, 2000]


def test_a_connection_string_is_neither_made_a_file_nor_shown(cli, tmp_path):
    (config := tmp_path / "spectre.toml").write_text('store = "host=db password=hunter2"')
    for place in (["--store", "host=db password=hunter2"], ["--config", str(config)]):
        refused = cli("allowance", "--cost", "5", *place)
        assert (refused.code, "hunter2" in str(refused.err)) == (2, False)
    assert not list(tmp_path.glob("*hunter2*"))
