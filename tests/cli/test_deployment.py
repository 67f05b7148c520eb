import json

import pytest

from tests.cli.test_ask import serving
from tests.support.chat import answer

FILE = """
store = "runs.db"

[providers.a]
api = "openai-chat"
endpoint.base_url = "URL"
profiles.default.api_key = "${env:A_API_KEY}"
profiles.eu.api_key = "euro-key"
models.small = { max_output_tokens = 5, prices = { input = 0.1, output = 2 } }
models.big = {}

[providers.openai]

[routes.chat]
tiers = [{ name = "only", targets = ["a/small", "a/big"] }]
"""


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "spectre.toml"
    path.write_text(FILE.replace("URL", "https://a.invalid"))
    return path


@pytest.fixture
def server(config):
    with serving(answer("ok")) as server:
        config.write_text(FILE.replace("URL", server.url))
        yield server


def test_check_needs_no_key_and_makes_no_store(cli, config, monkeypatch):
    assert cli("check", config).out == f"{config} is valid: 2 providers, 2 models, 1 route\n"
    monkeypatch.setenv("SPECTRE_CONFIG", str(config))
    assert json.loads(cli("check", "--json").out)["models"] == ["a/small", "a/big"]
    assert list(config.parent.iterdir()) == [config]


def test_check_names_a_mistake(cli, config):
    config.write_text("[limits]\nleese = 1")
    ended = cli("check", "--config", config, "--json")
    message = f'{config}: limits.leese: is not a known key: did you mean "lease"?'
    assert (ended.code, ended.err) == (2, [f"spectre: {message}"])
    assert json.loads(ended.out)["error"] == {"code": "invalid_config", "message": message}


def test_models_lists_what_is_declared(cli, on_terminal, config):
    ended = cli("models", "-c", config)
    assert ended.rows == [
        ["a/small", "generate", "active", "-", "5", "$0.1 in, $2 out", "chat", "-"],
        ["a/big", "generate", "active", "-", "-", "-", "chat", "-"],
    ]
    assert "openai" in ended.err[0]
    assert on_terminal("models", "-c", config).out.startswith("MODEL")
    small, _ = json.loads(cli("models", "-c", config, "--json").out)
    assert (small["prices"]["input"], small["routes"]) == ("0.1", ["chat"])


def test_check_and_models_show_rates(cli, config):
    text = config.read_text().replace("big = {}", "big.rate = { requests = 1, concurrent = 2 }")
    text = text.replace('"openai-chat"', '"openai-chat"\nrate = { tokens = 40_000, per = "1h" }')
    config.write_text(text.replace("[providers.openai]", "[providers.openai]\nrate.concurrent = 8"))
    own, shared = "1 request per 60 s, 2 at once", "40,000 tokens per 3,600 s"
    assert cli("check", config).out.splitlines()[1:] == [
        f"each model of a: {shared}",
        f"a/big: {own}",
        "each model of openai: 8 at once",
    ]
    listed = cli("models", "-c", config)
    assert [row[-1] for row in listed.rows] == [shared, own]
    assert "8 at once" in listed.err[0]
    rate = {"requests": None, "tokens": 40_000, "per": 3600, "concurrent": None}
    assert json.loads(cli("check", config, "--json").out)["rates"]["a"] == rate
    assert json.loads(cli("models", "-c", config, "--json").out)[0]["rate"] == rate


def test_explain_needs_no_key_and_touches_nothing(cli, config, server):
    asked = ("explain", "-c", config, "--route", "chat", "--max-output-tokens", 6, "Hi")
    found = json.loads(cli(*asked, "--json").out)
    assert (found["model"], found["body"]["max_tokens"], found["error"]) == ("a/big", 6, None)
    assert found["alternatives"][0]["error"]["code"] == "request_rejected"
    assert cli(*asked).rows[0] == ["a/big", "default", "chosen"]
    assert (server.connections, list(config.parent.iterdir())) == (0, [config])


def test_explain_shows_a_rejection_and_fails(cli, config):
    ended = cli("explain", "-c", config, "-m", "a/small", "--max-output-tokens", 6, "Hi")
    assert ended.code == 2
    assert ["max_output_tokens", "rejected", "the model's declared maximum is 5"] in ended.rows


def test_ask_takes_a_route_and_the_files_store(cli, config, server, monkeypatch):
    monkeypatch.setenv("A_API_KEY", "main-key")
    monkeypatch.setenv("SPECTRE_MODEL", "a/big")
    monkeypatch.setenv("SPECTRE_STORE", "elsewhere.db")
    assert cli("ask", "-c", config, "--route", "chat", "Hi").out == "ok\n"
    assert cli("runs", "list", "-c", config).rows[0][2:4] == ["completed", "a/small"]
    monkeypatch.setenv("SPECTRE_CONFIG", str(config))
    assert "elsewhere.db" in cli("usage").err[0]
    monkeypatch.delenv("SPECTRE_STORE")
    assert json.loads(cli("usage", "--json").out)["spent"]["cost"] == "0.0000045"


def test_options_choose_the_key(cli, config, server, monkeypatch):
    monkeypatch.setenv("MINE", "my-key")
    for options in (["--profile", "eu"], ["--api-key-env", "MINE"]):
        assert cli("ask", "-c", config, "-m", "a/big", *options, "Hi").code == 0
    sent = [request.headers["authorization"] for request in server.requests]
    assert sent == ["Bearer euro-key", "Bearer my-key"]


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ([], "--model or --route"),
        (["--route", "caht"], 'did you mean "chat"'),
        (["--route", "chat", "-m", "a/big"], "give it alone"),
        (["-m", "a/big", "--profile", "e"], 'did you mean "eu"'),
    ],
)
def test_a_bad_choice_is_exit_code_2(cli, config, options, cure):
    ended = cli("explain", "-c", config, *options, "Hi")
    assert (ended.code, cure in ended.err[0]) == (2, True)


@pytest.mark.parametrize("command", [["check"], ["models"], ["ask", "--route", "chat", "Hi"]])
def test_a_missing_config_is_asked_for(cli, command):
    ended = cli(*command)
    assert (ended.code, "--config" in ended.err[0]) == (2, True)
