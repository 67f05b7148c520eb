"""Labels on calls, and the commands that limit, report and list by them."""

import csv
import json

import pytest

from tests.cli.test_ask import serving
from tests.support.chat import END, frame

FILE = """
[providers.lab]
api = "openai-chat"
endpoint.base_url = "{url}"
models.m = {{ max_output_tokens = 10, prices = {{ input = 1000, output = 10000 }} }}
"""


@pytest.fixture
def config(store, tmp_path, monkeypatch):
    """Each answer of `lab/m` costs $0.03."""

    async def answer(_request, reply):
        await reply.send(frame("ok") + frame(finish="stop", usage=(10, 2)) + END)

    with serving(answer) as server:
        (path := tmp_path / "spectre.toml").write_text(FILE.format(url=server.url))
        monkeypatch.setenv("SPECTRE_CONFIG", str(path))
        monkeypatch.setenv("SPECTRE_MODEL", "lab/m")
        yield path


@pytest.fixture
def ask(cli, config):
    return lambda *labels: cli("ask", "Hi", *(f"--label={label}" for label in labels))


@pytest.mark.parametrize("command", ["ask", "chat"])
def test_a_call_gets_its_labels_and_priority(command, cli, config):
    marks = ("--label", "tenant=a=b", "--label", "feature=é", "--priority", "background")
    assert cli("explain", "Hi", *marks).code == cli(command, "Hi", *marks).code == 0
    [run] = json.loads(cli("runs", "list", "--json").out)
    assert (run["labels"], run["priority"]) == ({"tenant": "a=b", "feature": "é"}, "background")
    rows = cli("runs", "show", run["id"]).rows
    assert rows[10:13] == [
        ["priority", "background"],
        ["label", "feature=é"],
        ["label", "tenant=a=b"],
    ]


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        (["acme"], "NAME=VALUE"),
        (["=acme"], "label's name"),
        (["key=a"], "other than key"),
        (["t="], "1 to 128"),
        (["t=\x1b[2J"], "printable"),
        (["t=\udcff"], "printable"),
        (["t=" + "x" * 129], "1 to 128"),
        (["t=a", "t=b"], "two values"),
        ([f"t{n}=a" for n in range(9)], "8 labels"),
    ],
)
def test_a_bad_label_is_refused_before_a_store_is_made(labels, words, ask, store):
    ended = ask(*labels)
    assert (ended.code, words in ended.err[0], store.exists()) == (2, True, False)


@pytest.mark.parametrize("command", ["runs list", "usage", "report", "allowance --cost 1"])
@pytest.mark.parametrize("more", ["--key ada", "--label f=b"])
def test_a_label_is_not_silently_combined_with_another_choice(command, more, cli, store):
    ended = cli(*command.split(), "--label", "t=a", *more.split())
    assert (ended.code, "--label" in ended.err[0], store.exists()) == (2, True, False)


def test_a_labels_allowance_is_set_kept_shown_and_removed(cli, ask):
    acme = ("--label", "tenant=acme")
    ended = cli("allowance", *acme, "--cost", "0.13", "--per", "month")
    assert (ended.rows, ended.err) == ([["month", "$0.13", "-"]], ["Label tenant=acme."])
    assert [ask("tenant=acme").code, ask("tenant=other").code] == [0, 0]
    used = json.loads(cli("usage", *acme, "--json").out)
    assert used["label"] == {"name": "tenant", "value": "acme"}
    assert (used["spent"]["cost"], used["remaining"]["cost"]) == ("0.03", "0.1")
    cli("allowance", *acme, "--cost", "0.03", "--per", "month")
    refused = ask("tenant=acme")
    assert (refused.code, "tenant=acme" in refused.err[0]) == (5, True)
    assert cli("allowance", *acme, "--per", "month", "--remove").rows == []
    assert ask("tenant=acme").code == 0
    assert len(cli("runs", "list", *acme).rows) == 2


def test_a_report_is_grouped_by_labels_and_restricted_to_one(cli, ask):
    ask("tenant=acme", "cost_centre=x"), ask("tenant=acme"), ask("tenant=bolt"), ask()
    rows = cli("report", "--by", "tenant").rows
    assert [row[:2] for row in rows] == [["-", "1"], ["acme", "2"], ["bolt", "1"]]
    rows = cli("report", "--by", "cost_centre,key", "--label", "tenant=acme").rows
    assert [row[:3] for row in rows] == [["-", "default", "1"], ["x", "default", "1"]]
    found = json.loads(cli("report", "--by", "tenant", "--json").out)
    assert [row["labels"]["tenant"] for row in found] == [None, "acme", "bolt"]
    assert cli("report", "--by", "tenant,tenat").err == [
        'Nothing in this report has a label named "tenat".'
    ]


def test_a_label_stays_text_and_never_takes_a_figures_place(cli, ask, on_terminal):
    ask("attempts==1+1"), ask("attempts=007"), ask("attempts=[red]x"), ask()
    rows = csv.DictReader(cli("report", "--by", "attempts", "--csv").out.splitlines())
    assert [(row["labels.attempts"], row["attempts"]) for row in rows] == [
        (value, "1") for value in ("", "'007", "'=1+1", "[red]x")
    ]
    last = json.loads(cli("report", "--by", "attempts", "--json").out)[-1]
    assert (last["labels"], last["attempts"]) == ({"attempts": "[red]x"}, 1)
    assert "[red]x" in on_terminal("report", "--by", "attempts").out


def test_a_forgotten_keys_spending_is_reported_under_no_key(cli, ask):
    ask("tenant=acme")
    cli("forget", "--key", "default")
    by = ("report", "--by", "key,tenant")
    assert cli(*by).rows[0][:3] == ["(forgotten)", "acme", "1"]
    assert cli(*by, "--csv").out.splitlines()[1].startswith(",acme,1,")
    assert json.loads(cli(*by, "--json").out)[0]["key"] is None
