"""Declaring a server in Python and in the deployment file, and using it from the command line."""

import json
import subprocess
import sys

import pytest

import spectre
from spectre._config import load
from spectre.mcp import Server
from tests.cli.test_ask import serving
from tests.mcp.effects_server import command, records
from tests.mcp.trial import is_alive, obedient

URL = "https://tools.example/mcp"


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        ({}, "either a command or a url"),
        ({"command": ["x"], "url": URL}, "either a command or a url"),
        ({"command": "x --key secret"}, "a list of the program"),
        ({"command": []}, "a list of the program"),
        ({"command": ["x"], "env": {"secret": 1}}, "env must be"),
        ({"command": ["x"], "headers": {}}, "only a server with a url"),
        ({"url": URL, "env": {}}, "only a server with a command"),
        ({"url": "secret"}, "url must be"),
        ({"url": "http://h:secret"}, "url must be"),
        ({"url": URL, "headers": {"A": "secret\n"}}, "headers must be"),
        ({"url": URL, "listing_headers": {}}, "go with a function"),
        ({"url": "http://tools.example", "headers": {"A": "secret"}}, "unencrypted"),
        ({"url": URL, "only": []}, "only must be"),
        ({"url": URL, "approval": None}, "approval must be"),
        ({"url": URL, "approval": lambda **_: True}, "approval must be"),
        ({"url": URL, "timeout": 0}, "timeout must be"),
        ({"url": URL, "name": "my files"}, "name must be"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_quoted(terms, words):
    with pytest.raises(spectre.SpectreError, match=words) as caught:
        Server(**{"name": "files"} | terms)
    assert "secret" not in caught.value.message


def test_its_repr_has_no_secret():
    assert "secret" not in repr(Server("a", url=f"{URL}?secret", headers={"A": "secret"}))
    assert "secret" not in repr(Server("a", command=["x", "secret"], env={"A": "secret"}))


def test_the_sdk_is_not_imported_until_it_is_needed_and_its_absence_is_named():
    program = """if True:
        import sys, spectre
        assert "trio" not in sys.modules
        server = spectre.mcp.Server("files", command=["x"])
        import spectre.sync
        assert "mcp" not in sys.modules
        sys.modules["mcp"] = None
        try:
            spectre.sync.open_runtime(tools=[server]).__enter__()
        except spectre.SpectreError as error:
            print(error.code, error)
    """
    said = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert said.startswith('missing_extra MCP server "files" needs: pip install ".[mcp]"')


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('comand = ["x"]', 'mcp.files.comand: is not a known key: did you mean "command"'),
        ('command = "x secret"', "mcp.files.command: must be a list"),
        ('command = ["x"]\nenv.A = "${secret}"', "mcp.files.env.A: has a malformed reference"),
        (f'url = "{URL}"\napproval = 1', "mcp.files.approval: must be a list"),
        ("trusted = true", "either a command or a url"),
    ],
)
def test_a_mistake_in_the_file_names_its_place(tmp_path, text, words):
    (file := tmp_path / "spectre.toml").write_text(f"[mcp.files]\n{text}")
    with pytest.raises(spectre.SpectreError, match=words) as caught:
        load(file)
    assert caught.value.code == "invalid_config"
    assert "secret" not in caught.value.message


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("ITS", "its own")
    (tmp_path / "other").mkdir()
    with serving(obedient) as provider:
        (path := tmp_path / "spectre.toml").write_text(f"""
            providers.lab = {{ api = "openai-chat", endpoint.base_url = "{provider.url}" }}
            [mcp.bank]
            command = {json.dumps(command("."))}
            env.TOKEN = "${{env:ITS}}"
            timeout = "1m"
            [mcp.guarded]
            command = {json.dumps(command("."))}
            cwd = "other"
            approval = ["pay"]
            [mcp.down]
            command = ["true"]
            env.TOKEN = "${{env:UNSET_X}}"
        """)
        yield path


async def test_a_program_names_the_files_servers(file, tmp_path):
    async with spectre.open_runtime(file) as runtime:
        user = runtime.instance()
        result = await user.generate("bank_environment", model="lab/m", tools=["bank"])
    assert '"TOKEN": "its own"' in result.text
    assert f'"cwd": "{tmp_path}"' in result.text


def test_ask_starts_only_the_server_that_it_names(file, tmp_path, cli):
    ended = cli("ask", "-c", file, "-m", "lab/m", "--tools", "bank", 'bank_pay {"amount": 5}')
    assert (ended.code, ended.out) == (0, "Let me see.\n\nIt said paid.\n")
    assert ended.err[:-1] == ['Calling bank_pay {"amount": 5}']
    [effect] = records(tmp_path, "effect")
    assert not is_alive(effect["pid"])
    assert records(tmp_path / "other", "start") == []


def test_chat_keeps_one_server_for_all_its_turns(file, tmp_path, cli):
    lines = b'bank_pay\nbank_pay {"amount": "x"}\nbank_look\n'
    ended = cli("chat", "-c", file, "-m", "lab/m", "--tools", "bank", "--json", stdin=lines)
    paid, wrong, seen = (json.loads(line)["text"] for line in ended.out.splitlines())
    assert (ended.code, paid, seen) == (0, "It said paid.", "It said seen.")
    assert "arguments are wrong" in wrong
    assert any(line.startswith("The call failed: The arguments") for line in ended.err)
    assert len(records(tmp_path, "start")) == 1


def test_explain_shows_a_servers_tools(file, cli):
    ended = cli("explain", "-c", file, "-m", "lab/m", "--tools", "bank", "--json", "Hi")
    assert json.loads(ended.out)["body"]["tools"][0]["function"]["name"] == "bank_pay"


def test_commands_that_need_no_server_start_none(file, tmp_path, cli):
    assert cli("check", file).out.endswith("3 MCP servers\n")
    assert cli("models", "-c", file).code == 0
    assert cli("explain", "-c", file, "-m", "lab/m", "Hi").code == 0
    cli("ask", "-c", file, "-m", "lab/m", "bank_pay")
    assert records(tmp_path, "start") == records(tmp_path / "other", "start") == []


@pytest.mark.parametrize("verb", ["ask", "chat"])
@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("bnak", 2, 'did you mean "bank"'),
        ("guarded", 2, "need approval"),
        ("down", 4, "needs the variable UNSET_X"),
    ],
)
def test_a_server_that_a_command_cannot_use_is_explained(file, cli, verb, name, code, words):
    ended = cli(verb, "-c", file, "-m", "lab/m", "--tools", name, "Hi")
    assert ended.code == code
    assert words in " ".join(ended.err)
