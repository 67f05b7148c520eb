"""`spectre report`, `spectre allowance` and held bills, and money in a deployment file."""

import csv
import io
import json
import threading
from decimal import Decimal

import pytest
import trio

import spectre
import spectre.sync
from spectre import Model, Prices, Usage
from spectre._values.labels import Whose
from spectre.testing import Refusal, ScriptedProvider
from tests.support.fake import raised

PRICED = [Model("m", prices=Prices(input=1000, output=10_000))]
OK = ["ok", Usage(input_tokens=10, output_tokens=2)]


def spend(store, replies):
    """`replies` are pairs of a key and what the provider says to it. Returns the failures."""
    provider = ScriptedProvider(*(reply for _, reply in replies), models=PRICED)
    failures = []
    with spectre.sync.open_runtime(providers=[provider], store=store) as runtime:
        for key, _ in replies:
            try:
                runtime.instance(key).generate("hi", model="test/m", max_output_tokens=10)
            except spectre.SpectreError as error:
                failures.append(error.message)
    return failures


def test_a_report_is_a_table_json_or_csv(cli, on_terminal, store_url, monkeypatch):
    monkeypatch.setenv("SPECTRE_STORE", store_url)
    spend(store_url, [("ada", OK), ("ada", Refusal(502)), ("bob", OK)])
    assert on_terminal("report", "--by", "key").out.splitlines() == [
        "KEY  ATTEMPTS  IN  OUT  EXACT  ESTIMATED  HELD",
        "ada  2         10  2    $0.03  $0         $0.105",
        "bob  1         10  2    $0.03  $0         $0",
    ]
    [row] = json.loads(cli("report", "--key", "ada", "--json").out)
    assert (row["model"], row["exact_cost"], row["held_tokens"]) == ("test/m", "0.03", 15)
    [same] = csv.DictReader(io.StringIO(cli("report", "--key", "ada", "--csv").out))
    assert same == {name: str(value) for name, value in row.items()}
    assert json.loads(cli("report", "--until", "2020-01-01", "--json").out) == []
    assert cli("report", "--since", "May").code == cli("report", "--csv", "--json").code == 2


def test_a_key_stays_text_in_a_spreadsheet_and_a_terminal(cli, store):
    keys = ["=1+1", " @cmd", "-2", "007", "'quoted", 'a,"b"', "two\nlines\x1b[2J", "日本"]
    keys += ["TRUE", "Mar-1", "user-1"]
    spend(store, [(key, OK) for key in keys])
    out = cli("report", "--by", "key", "--csv").out
    cells = {row["key"] for row in csv.DictReader(io.StringIO(out))}
    assert {"'=1+1", "' @cmd", "'-2", "'007", "''quoted", 'a,"b"', "日本"} < cells
    assert {"'TRUE", "'Mar-1", "user-1"} < cells
    assert (len(cells), "\x1b" in out + cli("report").out) == (len(keys), False)
    assert {row["key"] for row in json.loads(cli("report", "--json").out)} == set(keys)


async def test_runs_go_on_while_a_report_is_under_way(store_url):
    provider, reading, done = ScriptedProvider(OK, OK), threading.Event(), threading.Event()

    def take(rows):
        reading.set()
        done.wait(30)

    async with (
        spectre.open_runtime(providers=[provider], store=store_url) as runtime,
        trio.open_nursery() as nursery,
    ):
        await runtime.instance().generate("hi", model="test/m")
        nursery.start_soon(runtime._engine.accounts.scan_report, take, Whose(), ["key"], None, None)
        await trio.to_thread.run_sync(reading.wait, 30)
        assert (await runtime.instance().generate("hi", model="test/m")).text == "ok"
        assert len(nursery.child_tasks) == 1
        done.set()


def test_held_bills_are_listed_and_resolved_together(cli, store):
    spend(store, [("ada", Refusal(502)), ("bob", Refusal(502)), ("cy", Refusal(502)), ("cy", OK)])
    cli("runs", "prune", "--key", "ada")
    listed = cli("runs", "list", "--held").rows
    assert [(row[1], row[-1]) for row in listed] == [(key, "held") for key in ("cy", "bob", "ada")]
    assert cli("runs", "resolve", "--held", "--key", "cy", "--billed").out == "Resolved 1 Run.\n"
    assert cli("runs", "resolve", "--held", "--not-billed", "--json").out == '{"resolved": 2}\n'
    assert [row[2] for row in cli("usage").rows[:2]] == ["$0.135", "$0"]
    for mistake in (["--billed"], ["--held"], ["x", "--held", "--billed"], ["--held", "--cost", 1]):
        assert cli("runs", "resolve", *mistake).code == 2


def test_an_allowance_is_set_shown_and_removed(cli, store):
    assert cli("allowance").code == 3
    assert cli("allowance", "--cost", "5").rows == [["forever", "$5", "-"]]
    both = cli("allowance", "--total-tokens", 9, "--per", "day").rows
    assert both == [["day", "-", "9"], ["forever", "$5", "-"]]
    assert "store's allowance for the day" in spend(store, [("ada", OK)])[0]
    assert cli("allowance", "--remove", "--per", "day").rows == both[1:]
    cli("allowance", "--each-key", "--cost", "2")
    cli("allowance", "--key", "ada", "--cost", "1")
    left = [
        json.loads(cli("usage", "--key", key, "--json").out)["remaining"] for key in ("ada", "b")
    ]
    assert [amount["cost"] for amount in left] == ["1", "2"]
    assert cli("allowance", "--cost", "lots").code == 2


FILE = """
prices = "genai-prices"
[allowances]
store = [{ cost = 500, per = "month" }, { cost = 20.5, per = "day" }]
each_key = { total_tokens = 2000.0 }
keys."a b" = { cost = "0.000001" }
[providers.lab]
api = "ollama"
endpoint.base_url = "http://127.0.0.1:1"
wire.num_ctx = 4096.0
[providers.lab.models.m]
max_output_tokens = 200.0
[providers.lab.models.m.prices]
input = 1
output = 2
fees.web_search = 0.01
tiers = [{ above = 200000.0, prices = { input = 2 } }]
"""


async def test_a_deployment_file_sets_prices_and_allowances(tmp_path):
    (path := tmp_path / "spectre.toml").write_text(FILE)
    provider = ScriptedProvider(OK, name="openai")
    async with spectre.open_runtime(path, providers=[provider], store=":memory:") as runtime:
        assert (await runtime.instance("x").generate("hi", model="openai/gpt-4o")).usage.cost > 0
        error = await raised(runtime.instance("a b").generate("hi", model="openai/gpt-4o"))
        assert error.code == "budget_exhausted"
        assert (await runtime.instance("x").spending()).remaining.total_tokens == 1988
        assert Decimal(20) < (await runtime.spending()).remaining.cost < Decimal("20.5")
        model = runtime.models()["lab/m"]
    assert (model.max_output_tokens, model.prices.tiers[0].above) == (200, 200_000)
    assert model.prices.fees == {"web_search": Decimal("0.01")}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("allowances.total = { cost = 1 }", "allowances.total: is not a known key"),
        ("allowances.store = [{ cost = 1 }, { cost = 2 }]", "two allowances for one period"),
        ("allowances.store.total_tokens = 1.5", "total_tokens: must be a whole number"),
        ('prices = "list"', "prices: must be one of genai-prices"),
    ],
)
def test_a_mistake_in_the_file_is_named(cli, tmp_path, text, words):
    (path := tmp_path / "spectre.toml").write_text(text)
    assert words in cli("check", "--config", path).err[0]


@pytest.mark.parametrize(
    ("entry", "periods"), [('{ cost = 1, per = "day" }', ["day", "forever"]), ("[]", [])]
)
def test_a_file_leaves_the_periods_that_it_does_not_name(cli, store, tmp_path, entry, periods):
    (path := tmp_path / "spectre.toml").write_text(f"allowances.store = {entry}")
    cli("allowance", "--cost", "5")
    with spectre.sync.open_runtime(path, store=store):
        assert [row[0] for row in cli("allowance").rows] == periods


def test_the_list_of_models_has_published_prices(cli, tmp_path):
    text = 'prices = "genai-prices"\nproviders.openai.models = ["gpt-4o"]'
    (path := tmp_path / "spectre.toml").write_text(text)
    assert cli("models", "--config", path).rows[0][5] == "$2.5 in, $10 out"
