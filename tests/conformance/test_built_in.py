import pytest

from spectre.receipts import SQLiteSink
from spectre_adapters.local import LocalAdapter
from spectre_adapters.local._convert import convert
from spectre_adapters.local._decoder import Began, Ended
from spectre_conformance import SinkSubject, Subject, run
from spectre_conformance.pytest import SinkTests
from tests.conformance.dialects import DIALECTS
from tests.support.tiny_model import write_tiny_model

OPTIONAL = {"numbering", "incremental-usage", "cost-usage", "push-bound", "resume", "reconcile"}


def skipped(report):
    return {outcome.check for outcome in report.outcomes if outcome.status == "skipped"}


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.api)
def test_an_http_dialect_passes_every_check_that_applies(dialect):
    report = run(dialect.subject)
    assert report.ok, str(report)
    assert skipped(report) == OPTIONAL - set(dialect.also)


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
    assert skipped(report) == OPTIONAL - {"push-bound"} | {
        *("event-at-limit", "event-past-limit"),
        *("streaming", "one-request", "flow-control", "hang-up"),
    }


class TestSQLiteSink(SinkTests):
    subject = SinkSubject(lambda folder: SQLiteSink(folder / "receipts.db"))
