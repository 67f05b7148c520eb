import sys

import pytest

MODULE = """
from spectre.receipts import SQLiteSink
from spectre_conformance import SinkSubject, Subject
from tests.conformance.toy import Toy, encode

class Mute(Toy):
    fields = set()

class Hostile:
    def __repr__(self):
        return "\\x1b[2J"

    async def lookup(self, receipt_id):
        return self

sound = Subject(Toy, encode, provider="none")
broken = Subject(Mute, encode, provider="none")
sink = SinkSubject(lambda folder: SQLiteSink(folder / "receipts.db"))
hostile = SinkSubject(lambda folder: Hostile())
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "my_subjects.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    sys.modules.pop("my_subjects", None)


def test_a_sound_adapter_in_the_current_folder_passes(cli):
    ended = cli("conformance", "my_subjects:sound")
    assert ended.code == 0
    assert "passed   chunking\n" in ended.out
    assert " 0 failed, " in ended.out


def test_a_failure_exits_with_1_and_says_what_to_do(cli):
    ended = cli("conformance", "my_subjects:broken")
    assert ended.code == 1
    lines = ended.out.splitlines()
    assert lines[1] == "FAILED   capabilities"
    assert [line.split()[0] for line in lines[2:5]] == ["Rule:", "Found:", "Fix:"]


def test_checks_can_be_selected(cli):
    ended = cli("conformance", "my_subjects:broken", "text", "chunking")
    assert ended.code == 0
    assert ended.out == "passed   text\npassed   chunking\n2 passed, 0 failed, 0 skipped\n"


def test_an_unknown_check_is_bad_usage_and_the_real_ones_are_listed(cli):
    ended = cli("conformance", "my_subjects:sound", "chunks")
    assert (ended.code, ended.out) == (2, "")
    assert "there is no check 'chunks': use one of setup, " in " ".join(ended.err)


def test_a_sink_is_checked_too(cli):
    ended = cli("conformance", "my_subjects:sink")
    assert (ended.code, ended.out.splitlines()[-1]) == (0, "5 passed, 0 failed, 0 skipped")


def test_control_characters_in_a_finding_do_not_reach_the_terminal(cli):
    assert "Found: ␛[2J" in cli("conformance", "my_subjects:hostile").out


@pytest.mark.parametrize(
    ("name", "cure"),
    [
        ("my_subjects", "MODULE:SUBJECT"),
        ("no_such_module:subject", "ModuleNotFoundError"),
        ("my_subjects:missing", "check the name"),
        ("my_subjects:Mute", "name a Subject or a SinkSubject"),
    ],
)
def test_a_bad_name_is_bad_usage(cli, name, cure):
    ended = cli("conformance", name)
    assert (ended.code, ended.out) == (2, "")
    assert cure in " ".join(ended.err)
