import subprocess
import sys
from pathlib import Path

import pytest
import trio

from spectre import SpectreError
from spectre_conformance import SinkSubject, Subject, run
from spectre_conformance._checks import CHECKS, SINK_CHECKS
from tests.conformance.toy import Toy, ToyDecoder, encode, subject

ROOT = Path(__file__).parents[2]


class Crashes(ToyDecoder):
    def text(self, text):
        raise KeyError("choices")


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


@pytest.mark.parametrize("kind", [Spins, Waits])
def test_an_adapter_that_never_returns_fails(kind):
    assert "still busy or waiting" in str(run(subject(kind, timeout=0.1), "round-trip"))


async def test_the_suite_can_be_run_from_inside_an_event_loop():
    assert run(subject(), "round-trip").outcomes[0].status == "passed"


def test_without_a_provider_nothing_is_opened():
    report = run(Subject(Waits, encode, provider="none"))
    assert report.ok, str(report)
    assert "skipped  round-trip: the Subject has no provider to open" in str(report)


def test_an_encoder_that_gives_text_is_told_so():
    assert "must give bytes for each wire event" in str(run(Subject(Toy, lambda _: ["a"]), "text"))


@pytest.mark.parametrize(
    ("mistake", "cure"),
    [
        (lambda: run(Toy), "pass Subject"),
        (lambda: run(subject(), "lookup"), "use one of capabilities, "),
        (lambda: Subject(Toy, [b"data"]), "neither an instance nor a list"),
        (lambda: Subject(Toy, encode, provider="tcp"), "use http, own or none"),
        (lambda: Subject(Toy, encode, base_url="http://127.0.0.1"), 'add provider="own"'),
        (lambda: Subject(Toy, encode, timeout=float("nan")), "up to 3600 seconds"),
        (lambda: SinkSubject(object()), "a function that makes a sink"),
        (lambda: SinkSubject(dict, timeout=0), "up to 3600 seconds"),
    ],
)
def test_a_mistake_in_the_call_names_its_cure(mistake, cure):
    with pytest.raises(SpectreError, match=cure):
        mistake()


def test_the_base_class_gives_a_test_for_each_check_without_any_plugin(tmp_path, monkeypatch):
    (tmp_path / "test_mine.py").write_text(
        "from spectre_conformance import Subject\n"
        "from spectre_conformance.pytest import AdapterTests\n"
        "from tests.conformance.toy import Toy, encode\n"
        "class Mute(Toy):\n"
        "    fields = set()\n"
        "class TestMine(AdapterTests):\n"
        "    subject = Subject(Mute, encode, provider='none')\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    command = [sys.executable, "-m", "pytest", "-v"]
    out = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert f"collected {len(CHECKS)} items" in out
    for line in "[capabilities] FAILED", "[text] PASSED", "[hang-up] SKIPPED", "Found: the fields":
        assert line in out


def test_every_check_is_documented():
    page = (ROOT / "docs" / "conformance.md").read_text()
    assert [name for name in (*CHECKS, *SINK_CHECKS) if f"`{name}`" not in page] == []
