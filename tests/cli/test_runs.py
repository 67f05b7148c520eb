import contextlib
import json
import os
import sqlite3

import pytest
import trio

import spectre
from spectre._catalog.presets import PRESETS, Preset
from spectre.testing import Cut, ScriptedProvider, Stall
from tests.support.server import serve

MODEL = spectre.Model("m", prices=spectre.Prices(input=1, output=2))
ANSWER = ["Hello", spectre.Usage(input_tokens=10, output_tokens=5)]


def fill(store, *runs):
    """Each of `runs` is a key, an id and a scripted reply."""

    async def run():
        provider = ScriptedProvider(*(reply for _, _, reply in runs), models=[MODEL])
        async with spectre.open_runtime(providers=[provider], store=store) as runtime:
            for key, run_id, _ in runs:
                with contextlib.suppress(spectre.SpectreError):
                    await runtime.instance(key).generate(
                        "Hi", model="test/m", run_id=run_id, max_output_tokens=100, sanitizer=None
                    )

    trio.run(run)


def sql(store, statement):
    with contextlib.closing(sqlite3.connect(store)) as database, database:
        return database.execute(statement).fetchall()


@pytest.fixture
def filled(store):
    fill(store, ("default", "a", ANSWER), ("ada", "b", ["Half", Cut()]), ("ada", "c", Cut()))
    return store


@pytest.fixture
def ids(cli):
    return lambda *options: "".join(row[0] for row in cli("runs", "list", *options).rows)


def test_a_pipe_gets_one_line_of_tabbed_fields_for_each_run(filled, cli):
    ended = cli("runs", "list")
    c, b, a = ended.rows
    assert (ended.code, ended.err) == (0, [])
    assert a[:4] + a[5:] == ["a", "default", "completed", "test/m", "15", "$0.00002"]
    assert (b[5][0], c[5:]) == ("~", ["-", "held"])


def test_a_list_is_filtered_and_says_when_it_is_cut_or_empty(filled, cli, ids):
    assert (ids("--key", "ada"), ids("--state", "completed")) == ("cb", "a")
    assert (ids("--limit", 1), cli("runs", "list", "--limit", 3).err) == ("c", [])
    assert "raise --limit" in cli("runs", "list", "--limit", 2).err[0]
    empty = cli("runs", "list", "--key", "eve")
    assert (empty.code, empty.out, empty.err) == (0, "", ["No Runs match."])


def test_only_show_gives_the_text(filled, cli):
    c, _, a = json.loads(cli("runs", "list", "--json").out)
    assert (c["held"], c["attempts"][0]["dispatch"]) == (True, "unknown")
    assert (a["usage"]["cost"], a["finish"], "text" in a) == ("0.00002", "stop", False)
    shown = json.loads(cli("runs", "show", "a", "--json").out)
    lists = ("tool_calls", "calls_to_approve", "calls_to_answer", "calls_in_doubt")
    calls = {name: [] for name in lists}
    assert (shown.pop("system"), len(shown.pop("prompt")), len(shown.pop("steps"))) == (None, 1, 1)
    assert shown == a | {"text": "Hello", "partial_text": None} | calls
    rows = cli("runs", "show", "b", "--key", "ada").rows
    assert dict(row for row in rows if len(row) == 2)["error"].startswith("provider_truncated: ")
    assert rows[-1] == ["Half"]


def test_stored_text_is_never_markup_an_escape_or_another_row(store, cli, on_terminal):
    key, run_id = "[/b]:smile:\x1b[2J", "[red]x\ty\nz\x9b"
    fill(store, (key, run_id, "[bold]Hi\x1b]0;t\x07"))
    safe = ["[red]x␉y␊z�", "[/b]:smile:␛[2J"]
    assert [row[:2] for row in cli("runs", "list").rows] == [safe]
    heading, row = on_terminal("runs", "list").out.splitlines()
    assert (heading.split()[:2], row.split()[:2]) == (["ID", "KEY"], safe)
    assert on_terminal("runs", "show", run_id, "--key", key).out.endswith("[bold]Hi␛]0;t␇\n")
    [exact] = json.loads(cli("runs", "list", "--json").out)
    assert (exact["key"], exact["id"]) == (key, run_id)


def test_a_narrow_terminal_drops_columns_before_it_breaks_an_id(store, on_terminal, monkeypatch):
    fill(store, ("ada", "x" * 33, ANSWER))
    monkeypatch.setenv("COLUMNS", "80")
    _, row = on_terminal("runs", "list").out.splitlines()
    assert row.split() == ["x" * 33, "ada", "completed", "15", "$0.00002"]


def test_a_closed_pipe_ends_a_list_quietly(filled, cli):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as stdout:
        ended = cli("runs", "list", stdout=stdout)
    assert (ended.code, ended.err) == (141, [])


@pytest.mark.parametrize("command", ["show b", "cancel b", "resolve c --billed", "prune --id b"])
def test_another_keys_run_is_not_found(command, filled, cli):
    ended = cli("runs", *command.split())
    assert (ended.code, ended.out) == (6, "")
    assert "check --key" in ended.err[0]


@pytest.mark.parametrize("command", ["runs list", "runs prune --key a", "runs cancel a", "usage"])
def test_a_store_is_never_created(command, store, cli):
    ended = cli(*command.split())
    assert (ended.code, len(ended.err), store.exists()) == (3, 1, False)
    store.touch()
    assert (cli(*command.split()).code, store.read_bytes()) == (3, b"")


def test_what_is_not_a_store_is_one_sentence(tmp_path, cli):
    (tmp_path / "notes").write_text("Not a database. " * 20)
    for path, code in [(tmp_path / "notes", 3), (tmp_path, 3), ("", 2), ("db://a:secret@b", 2)]:
        ended = cli("runs", "list", "--store", path)
        [sentence] = ended.err
        assert (ended.code, "secret" in sentence) == (code, False)


@pytest.mark.parametrize(
    ("statement", "tokens", "cost"),
    [
        ("--not-billed", 0, "0"),
        ("--input-tokens 1000 --output-tokens 500", 500, "0.002"),
        ("--input-tokens 0 --output-tokens 7 --cost 1.5", 7, "1.5"),
        ("--cost 20", None, "20"),
    ],
)
def test_resolve_books_the_stated_bill(statement, tokens, cost, filled, cli):
    ended = cli("runs", "resolve", "c", "--key", "ada", "--json", *statement.split())
    run = json.loads(ended.out)
    assert (ended.code, ended.err, run["held"]) == (0, [], False)
    assert (run["usage"]["output_tokens"], run["usage"]["cost"]) == (tokens, cost)


def test_billed_books_the_reservation_and_a_second_statement_changes_nothing(filled, cli):
    first = cli("runs", "resolve", "c", "--key", "ada", "--json", "--billed")
    assert json.loads(first.out)["usage"]["output_tokens"] == 100
    second = cli("runs", "resolve", "c", "--key", "ada", "--json", "--not-billed")
    assert (second.code, second.out) == (0, first.out)
    assert "unchanged" in second.err[0]


def test_a_held_bill_can_be_resolved_after_its_run_is_pruned(filled, cli):
    cli("runs", "prune", "--key", "ada")
    assert cli("runs", "resolve", "c", "--key", "ada", "--not-billed").code == 0
    assert ["held", "0", "$0"] in cli("usage").rows


def test_vague_or_contradictory_orders_change_nothing(filled, cli):
    before = cli("runs", "list", "--json").out
    resolve = ("resolve", "c", "--key", "ada")
    for arguments in [
        resolve,
        (*resolve, "--billed", "--not-billed"),
        (*resolve, "--billed", "--cost", "1"),
        (*resolve, "--input-tokens", "1"),
        *((*resolve, "--cost", cost) for cost in ("", "-1", "nan")),
        ("prune",),
        ("prune", "--id", "a", "--older-than", "1d"),
        *(("prune", "--older-than", age) for age in ("", "7", "0d", "-1d", "1y")),
        # What an unset shell variable gives.
        ("prune", "--key", ""),
        ("prune", "--key", "", "--older-than", "1s"),
        ("prune", "--key", "ada", "--id", ""),
    ]:
        ended = cli("runs", *arguments)
        assert (ended.code, len(ended.err)) == (2, 1), arguments
    assert cli("runs", "list", "--json").out == before


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ("--id a", "cb"),
        ("--id b --key ada", "ca"),
        ("--key ada", "a"),
        ("--older-than 3d", "cba"),
        ("--older-than 47h", "c"),
        ("--older-than 1d --key ada", "ca"),
    ],
)
def test_prune_deletes_what_is_named_and_age_spares_a_held_bill(options, left, filled, cli, ids):
    sql(
        filled, "UPDATE runs SET created_at = created_at - 172800, updated_at = updated_at - 172800"
    )
    assert json.loads(cli("runs", "prune", "--json", *options.split()).out) == {
        "deleted": 3 - len(left)
    }
    assert ids() == left


def test_an_answered_run_cannot_be_cancelled(filled, cli):
    ended = cli("runs", "cancel", "a")
    assert (ended.code, ended.rows[0][2]) == (7, "completed")
    assert "too late" in ended.err[0]


async def test_a_live_run_can_be_cancelled_but_not_resolved_or_pruned(store, cli):
    async def command(*arguments):
        return await trio.to_thread.run_sync(cli, "runs", *arguments)

    provider = ScriptedProvider(["Once ", Stall()])
    async with spectre.open_runtime(providers=[provider], store=store) as runtime:
        run = await runtime.instance().start("Hi", model="test/m", run_id="a")
        assert (await command("resolve", "a", "--billed")).code == 7
        assert (await command("prune", "--id", "a")).code == 7
        for _ in range(2):
            ended = await command("cancel", "a", "--reason", "it rambles")
            assert (ended.code, ended.rows[0][2], ended.err) == (0, "cancelled", [])
        with pytest.raises(spectre.SpectreError, match="it rambles"):
            await run.result()


async def test_cancel_says_when_no_owner_has_stopped_a_call(store, cli, monkeypatch, tmp_path):
    monkeypatch.setattr("spectre._control.commands._WAIT_FOR_OWNER", 0.2)
    monkeypatch.setitem(PRESETS, "lab", Preset("openai-chat", base_url="http://127.0.0.1:9"))
    async with (
        spectre.open_runtime(store=tmp_path / "live.db") as runtime,
        await runtime.instance().stream("Hi", model="lab/m", run_id="a"),  # It is never read.
    ):
        sql(tmp_path / "live.db", f"VACUUM INTO '{store}'")
    sql(store, "UPDATE runs SET owner = '', phase = 'dispatched'")
    cancelled = await trio.to_thread.run_sync(cli, "runs", "cancel", "a")
    assert cancelled.code == 0
    assert "no owner has stopped" in cancelled.err[0]


async def test_no_command_sends_an_orphan_that_was_never_sent(store, cli, monkeypatch, tmp_path):
    async def command(*arguments):
        return await trio.to_thread.run_sync(cli, *arguments)

    async def refuse(request, reply):
        await reply.whole(400, {})

    # Any adoption would come well within the cancel's wait for an owner.
    monkeypatch.setattr("spectre._ownership.adoption._SWEEP", 0.02)
    monkeypatch.setattr("spectre._control.commands._WAIT_FOR_OWNER", 0.2)
    async with serve(refuse) as server:
        monkeypatch.setitem(PRESETS, "lab", Preset("openai-chat", base_url=server.url))
        async with (
            spectre.open_runtime(store=tmp_path / "live.db") as runtime,
            await runtime.instance().stream("Hi", model="lab/m", run_id="a"),
            await runtime.instance().stream("Hi", model="lab/m", run_id="b"),
        ):
            sql(tmp_path / "live.db", f"VACUUM INTO '{store}'")
        sql(store, "UPDATE runs SET owner = '', detached = 1")

        cancelled = await command("runs", "cancel", "a")
        assert (cancelled.code, cancelled.rows[0][2]) == (0, "cancelled")
        assert cancelled.err == []  # Nothing was sent, so it needs no owner to stop it.
        for rest in ("runs show b", "runs resolve a --not-billed", "runs prune --id a", "usage"):
            assert (await command(*rest.split())).code == 0
        [b] = (await command("runs", "list")).rows
        assert (b[2], server.requests) == ("pending", [])

        # The bait was good: waiting on it does send it.
        async with spectre.open_runtime(store=store) as runtime:
            with pytest.raises(spectre.SpectreError, match="400"):
                await runtime.instance().run("b").result(timeout=10)
