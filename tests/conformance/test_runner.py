import os
import subprocess
import sys
from pathlib import Path

import pytest
import trio

from spectre import SpectreError
from spectre_conformance import Recording, SinkSubject, Subject, run
from spectre_conformance._checks import CHECKS, SINK_CHECKS
from tests.conformance.toy import Toy, ToyDecoder, encode, subject

ROOT = Path(__file__).parents[2]


class Crashes(ToyDecoder):
    def text(self, text):
        raise KeyError("choices")


class Strips(ToyDecoder):
    def text(self, text):
        super().text(text.strip())


class Spins(ToyDecoder):
    def text(self, text):
        while True:
            pass


class Waits(Toy):
    async def open(self, descriptor, bounds):
        await trio.sleep_forever()


def test_a_crash_is_reported_with_its_place_and_item_and_the_rest_still_run():
    report = run(subject(Crashes), "text", "capabilities")
    assert not report
    assert "KeyError('choices') from text (test_runner.py:" in str(report)
    assert """given b'["text", "Say "]""" in str(report)
    assert str(report).endswith("passed   capabilities\n1 passed, 1 failed, 0 skipped")


def test_a_check_that_presumes_a_failed_one_is_not_run():
    report = run(subject(Strips))
    assert [outcome.check for outcome in report.outcomes if outcome.status == "failed"] == ["text"]
    assert "skipped  hang-up: not checked until text passes" in str(report)


def test_a_fault_outside_the_selected_checks_fails_one_of_them_with_its_own_advice():
    first, second = run(subject(Strips), "truncation", "delta-size").outcomes
    assert (first.check, first.status) == ("truncation", "failed")
    assert first.detail.endswith(CHECKS["text"].fix)
    assert str(second) == "skipped  delta-size: not checked until truncation passes"


def test_an_exception_that_several_checks_meet_is_reported_once():
    class Fussy(ToyDecoder):
        def text(self, text):
            assert text.strip()
            super().text(text)

    assert str(run(subject(Fussy), "white-space", "memory")).splitlines()[-2:] == [
        "skipped  memory: not checked until white-space passes",
        "0 passed, 1 failed, 1 skipped",
    ]


def test_code_that_blocks_the_loop_is_pointed_to():
    assert ", in text (test_runner.py:" in str(run(subject(Spins, timeout=0.5), "event-types"))


@pytest.mark.parametrize("kind", [Spins, Waits])
def test_an_adapter_that_never_returns_fails(kind):
    assert "still busy or waiting" in str(run(subject(kind, timeout=0.1), "round-trip"))


async def test_the_suite_can_be_run_from_inside_an_event_loop():
    assert run(subject(), "round-trip").outcomes[0].status == "passed"


def test_without_a_provider_nothing_is_opened():
    report = run(Subject(Waits, encode, provider="none"))
    assert report.ok, str(report)
    assert "skipped  round-trip: the Subject has no provider to open" in str(report)


@pytest.mark.parametrize(
    ("mistake", "cure"),
    [
        (lambda: run(Toy), "pass Subject"),
        (lambda: run(subject(), "lookup"), "use one of setup, capabilities, "),
        (lambda: Subject(Toy, [b"data"]), "neither an instance nor a list"),
        (lambda: Subject(Toy, encode, provider="tcp"), "use http, own or none"),
        (lambda: Subject(Toy, encode, base_url="http://127.0.0.1"), 'add provider="own"'),
        (lambda: Subject(Toy, encode, timeout=float("nan")), "up to 3600 seconds"),
        (lambda: Subject(Toy, encode, keys="secret"), "two different keys"),
        (lambda: Subject(Toy, encode, keys=["secret"]), "two different keys"),
        (lambda: Subject(Toy, encode, finishes=["refusal"]), "list some of stop, "),
        (lambda: Subject(Toy, encode, content_type="a\r\nb"), "no header can carry"),
        (lambda: Subject(Toy, encode, intercept={}), "a function of a request"),
        (lambda: Subject(Toy, encode, recordings=[b"data"]), "a list of Recording"),
        (lambda: Recording("a", "data", finish="stop"), "binary mode"),
        (lambda: Recording("a", b"data"), "either finish= or error="),
        (lambda: Recording("a", b"data", finish="done"), "use one of stop, "),
        (lambda: Recording("a", b"data", finish="stop", tool_calls=[{}]), "spectre.ToolCall"),
        (lambda: Recording("a", b"data", finish="stop", usage={}), "spectre.Usage"),
        (lambda: SinkSubject(object()), "a function that makes a sink"),
        (lambda: SinkSubject(dict, timeout=0), "up to 3600 seconds"),
    ],
)
def test_a_mistake_in_the_call_names_its_cure(mistake, cure):
    with pytest.raises(SpectreError, match=cure):
        mistake()


def test_the_base_class_gives_a_test_for_each_check_without_any_plugin(tmp_path, monkeypatch):
    (tmp_path / "test_mine.py").write_text(
        "from spectre_conformance.pytest import AdapterTests\n"
        "from tests.conformance.test_runner import Strips, subject\n"
        "class TestMine(AdapterTests):\n"
        "    subject = subject(Strips)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    command = [sys.executable, "-m", "pytest", "-v"]
    out = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert f"collected {len(CHECKS)} items" in out
    for line in (
        "[text] FAILED",
        "[setup] PASSED",
        "[hang-up] SKIPPED",
        "Found: the text",
        " 1 failed",
    ):
        assert line in out
    command += "-k", "truncation"
    out = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "[truncation] FAILED" in out


def test_every_check_is_documented():
    page = (ROOT / "docs" / "conformance.md").read_text()
    assert [name for name in (*CHECKS, *SINK_CHECKS) if f"`{name}`" not in page] == []
