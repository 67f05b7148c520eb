"""Every command finds its store in the same way, and none spends outside it."""

import json

import pytest

import spectre.sync
from spectre import SpectreError
from tests.cli.test_ask import at, serving
from tests.support.chat import answer

ALLOWANCE = 'allowances.store = { total_tokens = 1000, per = "day" }\n'


@pytest.fixture
def server():
    with serving(answer("Tokyo is 東京.")) as server:
        yield server


@pytest.fixture(params=["ask", "chat", "job"])
def spend(request, cli, server, tmp_path):
    """Makes one call with a command that spends."""
    job = tmp_path / "job.json"
    job.write_text(json.dumps({"task": "t", "model": "lab/m", "input": "Hi"}))
    if request.param == "job":
        words = ("job", "run", job, *at(server)[2:])
    else:
        words = (request.param, *at(server, "lab/m"), "Hi")
    return lambda *more, **options: cli(*words, *more, **options)


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "spectre.toml").write_text("")
    return path


@pytest.mark.parametrize("with_file", [False, True])
def test_store_in_the_variable_is_booked_and_obeyed(cli, spend, server, store, config, with_file):
    more = ("--config", config) if with_file else ()
    assert spend(*more).code == 0
    assert json.loads(cli("usage", "--json", *more).out)["spent"]["total_tokens"] == 7
    cli("runs", "prune", "--key", "default")
    cli("allowance", "--total-tokens", "0")
    assert (spend(*more).code, len(server.requests)) == (5, 1)


@pytest.mark.parametrize(("given", "used"), [(True, "file.db"), (False, "runs.db")])
def test_stores_rank_alike_for_all(cli, spend, store, config, monkeypatch, given, used):
    config.write_text('store = "file.db"')
    monkeypatch.setenv("SPECTRE_CONFIG", str(config))
    more = ("--config", config) if given else ()
    assert spend(*more).code == 0
    assert [path.name for path in config.parent.glob("*.db")] == [used]
    assert len(cli("runs", "list", *more).rows) == 1


@pytest.mark.parametrize("memory", ["", 'store = ":memory:"\n'])
def test_files_allowance_needs_a_store(cli, spend, server, config, tmp_path, memory):
    config.write_text(memory + ALLOWANCE)
    for ended in (spend("--config", config), cli("check", config)):
        assert ended.code == 2
        assert "allowances: need a store" in ended.err[0]
    assert server.requests == []
    assert spend("--config", config, "--store", tmp_path / "runs.db").code == 0


def test_files_allowance_needs_a_store_in_python_too(config):
    config.write_text(ALLOWANCE)
    with pytest.raises(SpectreError, match="need a store"), spectre.sync.open_runtime(config):
        pass
    with spectre.sync.open_runtime(config, store=":memory:") as runtime:
        assert runtime.spending().remaining.total_tokens == 1000


def test_file_gets_utf8_whatever_the_locale(spend, tmp_path):
    with open(path := tmp_path / "answer.txt", "w", encoding="cp1252") as stdout:
        assert spend(stdout=stdout).code == 0
    assert path.read_bytes().decode() == "Tokyo is 東京.\n"
