import attrs
import pytest

from spectre import ToolCall, Usage
from spectre.receipts import SQLiteSink
from spectre_adapters.local import LocalAdapter
from spectre_adapters.local._convert import convert
from spectre_adapters.local._decoder import Began, Ended
from spectre_conformance import Recording, SinkSubject, Subject, run
from spectre_conformance.pytest import SinkTests
from tests.conformance.dialects import DIALECTS
from tests.support.recordings import recordings
from tests.support.tiny_model import write_tiny_model

OPTIONAL = {"numbering", "incremental-usage", "cost-usage", "push-bound", "resume", "reconcile"}


def skipped(report):
    return {outcome.check for outcome in report.outcomes if outcome.status == "skipped"}


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.api)
def test_an_http_dialect_passes_every_check_that_applies(dialect):
    report = run(dialect.subject)
    assert report.ok, str(report)
    assert skipped(report) == OPTIONAL - set(dialect.also) | {*dialect.lacks, "recordings"}


def shortest(api):
    """A real stream where there is one, and else one that is modelled on a bug report."""
    found = [case.values[0] for case in recordings(api) if case.values[0]]
    whole = [one for one in found if {"finish", "output_tokens"} <= set(one.label["expected"])]
    return min(whole, key=lambda one: ("source" not in one.label, len(one.body)), default=None)


@pytest.mark.parametrize("api", ["anthropic", "gemini", "ollama", "openai-chat"])
def test_a_dialect_passes_with_a_recording(api):
    if (stream := shortest(api)) is None:
        pytest.skip(f"there is no recording of {api}")
    expected = stream.label["expected"]
    calls = [ToolCall("made-up", **call) for call in expected.get("tool_calls", ())]
    recording = Recording(
        stream.name,
        stream.body,
        finish=expected["finish"],
        text=expected["text"],
        tool_calls=calls,
        usage=Usage(output_tokens=expected["output_tokens"]),
    )
    subject = next(dialect.subject for dialect in DIALECTS if dialect.api == api)
    report = run(attrs.evolve(subject, recordings=[recording]), "recordings")
    assert str(report).startswith("passed   recordings")


def test_the_local_adapter_passes_every_check_that_needs_no_socket(tmp_path):
    def encode(script):
        yield [Began(script.input_tokens)]
        yield from ([text.encode()] for text in script.deltas)
        yield [Ended(script.input_tokens, script.output_tokens, script.finish)]

    (model := tmp_path / "model").mkdir()
    convert(write_tiny_model(tmp_path / "source", says="Hi, world!"), model)
    wire = {"threads": 1, "cache": tmp_path / "cache"}
    report = run(
        Subject(LocalAdapter, encode, provider="own", model=str(model), wire=wire, timeout=60)
    )
    assert report.ok, str(report)
    assert skipped(report).isdisjoint(
        {"text", "white-space", "finish-reason", "chunking", "truncation", "usage", "delta-size"}
        | {"memory", "round-trip", "non-blocking", "push-bound", "cancel"}
        | {"messages", "model", "options", "parts"}
    )


class TestSQLiteSink(SinkTests):
    subject = SinkSubject(lambda folder: SQLiteSink(folder / "receipts.db"))
