"""Every TOML example loads, and every command is parsed and run, among the files that it names."""

import contextlib
import json
import shlex
import tomllib
from pathlib import Path

import click
import pytest

from spectre import ToolCall
from spectre._cli import spectre
from spectre.testing import Cut
from tests.cli.test_runs import fill
from tests.cli.test_turns import leave
from tests.docs.manual import ROOT, written_in

# These install or download. Each has the file that runs it, and the words that do so there.
ELSEWHERE = {
    "make demo": ("Makefile", "spectre ask"),
    "make test": (".ci/run", "set -- test"),
    "pip install '.[local]'": (".ci/run", "[local]"),
    "spectre ask 'Why is the sky blue?'": (".ci/run", "spectre ask"),
}
PIPED = {"git diff": b"-old\n+new\n"}


def commands(example):
    lines = example.text.replace("\\\n", " ").splitlines()
    if example.language == "console":
        lines = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def parse(arguments):
    command, context = spectre, None
    while isinstance(command, click.Group):
        context = click.Context(command, context)
        _, command, arguments = command.resolve_command(context, arguments)
    command.make_context(command.name, list(arguments), context)


def first_toml(page):
    return next(example.text for example in written_in("toml") if example.page.name == page)


@pytest.fixture
def files(server):
    Path("spectre.toml").write_text(first_toml("configuration.md"))
    Path("questions.txt").write_text("Why?\nAnd then?\n")
    job = tomllib.loads(first_toml("jobs.md")) | {"model": "a/m"}
    Path("questions.jsonl").write_text(json.dumps(job))
    fill("runs.db", ("ada", "order-17", Cut()))
    leave("runs.db", *(ToolCall(f"call-{n}", "refund", {"order": n}) for n in (1, 2)))


@pytest.mark.parametrize("example", written_in("toml"), ids=str)
def test_a_toml_example_loads(example, server, cli):
    Path("example.toml").write_text(example.text)
    is_job = "task" in tomllib.loads(example.text)
    ended = cli(*(["job", "plan"] if is_job else ["check"]), "example.toml")
    assert ended.code == 0, ended.err


@pytest.mark.parametrize("example", written_in("sh", "console"), ids=str)
def test_the_commands_run(example, files, cli, monkeypatch):
    # The command line's page sets it once, for all that follows.
    monkeypatch.setenv("SPECTRE_STORE", "runs.db")
    assert commands(example)
    for words in commands(example):
        if shlex.join(words) in ELSEWHERE:
            if words[0] == "spectre":
                parse(words[1:])
        elif words[0] == "export":
            monkeypatch.setenv(*words[1].split("=", 1))
        else:
            run(words, cli)


def run(words, cli):
    stdin, stdout = b"", None
    with contextlib.ExitStack() as stack:
        if "|" in words:
            at = words.index("|")
            stdin, words = PIPED[shlex.join(words[:at])], words[at + 1 :]
        if words[-2:-1] == [">"]:
            stdout, words = stack.enter_context(open(words[-1], "w")), words[:-2]
        if words[-2:-1] == ["<"]:
            stdin, words = Path(words[-1]).read_bytes(), words[:-2]
        assert words[0] == "spectre", f"nothing runs {shlex.join(words)}: add it to ELSEWHERE"
        ended = cli(*words[1:], stdin=stdin or b"Hello\n" * (words[1] == "chat"), stdout=stdout)
    assert ended.code == 0, (words, ended.err)


@pytest.mark.parametrize("command", ELSEWHERE)
def test_what_is_left_out_is_in_the_manual_and_runs_elsewhere(command):
    written = [words for one in written_in("sh", "console") for words in commands(one)]
    assert shlex.split(command) in written
    file, words = ELSEWHERE[command]
    assert words in (ROOT / file).read_text()
