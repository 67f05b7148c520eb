import subprocess

import click
import pytest

from spectre._cli import spectre
from tests.cli.test_ask import command


def walk(one, path=()):
    yield pytest.param(one, path, id=" ".join(("spectre", *path)))
    for name, child in getattr(one, "commands", {}).items():
        yield from walk(child, (*path, name))


@pytest.mark.parametrize(("one", "path"), list(walk(spectre)))
def test_every_command_and_option_is_explained(one, path, cli):
    ended = cli(*path, "--help")
    assert (ended.code, ended.err) == (0, [])
    assert one.help.split(".")[0] in " ".join(ended.out.split())
    assert [p.name for p in one.params if isinstance(p, click.Option) and not p.help] == []


def test_help_loads_no_heavy_library_and_survives_an_unwritable_stdout():
    heavy = {"anyio", "httpx", "jsonschema", "psycopg", "readline", "rich", "spectre_adapters"}
    prelude = f"import sys; sys.modules.update(dict.fromkeys({heavy}))"
    with open(__file__) as read_only:
        ended = subprocess.run(
            command(["--help"], prelude), stdout=read_only, stderr=subprocess.PIPE, text=True
        )
    [sentence] = ended.stderr.splitlines()
    assert ended.returncode == 1
    assert sentence.startswith("spectre: ")
