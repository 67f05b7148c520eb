"""The suite as pytest tests. It needs no plugin."""

from typing import ClassVar

import pytest

from spectre_conformance._checks import CHECKS, SINK_CHECKS
from spectre_conformance._runner import run
from spectre_conformance._subject import SinkSubject, Subject

__all__ = ["AdapterTests", "SinkTests"]


class AdapterTests:
    """Subclass this as `TestYours` and set `subject`, to get one test for each check."""

    subject: ClassVar[Subject]

    @pytest.mark.parametrize("check", list(CHECKS))
    def test_conforms(self, check: str) -> None:
        _test(self.subject, check)


class SinkTests:
    """As `AdapterTests`, for a receipt sink."""

    subject: ClassVar[SinkSubject]

    @pytest.mark.parametrize("check", list(SINK_CHECKS))
    def test_conforms(self, check: str) -> None:
        _test(self.subject, check)


def _test(subject: Subject | SinkSubject, check: str) -> None:
    (outcome,) = run(subject, check).outcomes
    if outcome.status == "skipped":
        pytest.skip(f"{check}: {outcome.detail}")
    if outcome.status == "failed":
        pytest.fail(outcome.detail, pytrace=False)
