"""The suite against bugs that were planted in two sound adapters.

The whole suite takes a second, so most bugs meet only their own check here, and those that it
needs. `python -m tests.conformance.planted` gives every bug the whole suite.
"""

import pytest

from spectre_conformance import run
from spectre_conformance._checks import CHECKS
from tests.conformance.planted import on_httpx, on_kit, zenith
from tests.conformance.planted.bugs import BUGS

pytestmark = [
    pytest.mark.usefixtures("leaks"),
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
]

CAUGHT = [bug for bug in BUGS if bug.check]
# These would break many checks.
FAR_REACHING = {
    "kit: posts an empty body",
    "kit: ignores tool calls",
    "kit: strips each delta",
    "kit: tries again by itself",
    "httpx: reads an error as success",
    "httpx: decodes each item by itself",
    "httpx: lets raise_for_status out",
    "httpx: reads the whole reply first",
    "httpx: uses the blocking client",
    "httpx: uses asyncio",
}


@pytest.mark.parametrize("module", [on_kit, on_httpx], ids=["kit", "httpx"])
def test_without_a_bug_an_adapter_passes_every_check_that_catches_one(module):
    report = run(zenith.subject(module.Zenith))
    assert report.ok, str(report)
    passed = {outcome.check for outcome in report.outcomes if outcome.status == "passed"}
    assert passed >= {bug.check for bug in CAUGHT if bug.module is module}


@pytest.mark.parametrize("bug", CAUGHT, ids=lambda bug: bug.name)
def test_a_bug_gives_one_failure_with_the_advice_that_fits_it(bug):
    checks = () if bug.name in FAR_REACHING else (bug.check,)
    report = run(zenith.subject(bug.adapter(), timeout=4), *checks)
    failures = [outcome for outcome in report.outcomes if outcome.status == "failed"]
    assert [failure.check for failure in failures] == [bug.check], str(report)
    assert failures[0].detail.endswith(CHECKS[bug.check].fix)


def test_nine_bugs_in_ten_are_caught():
    assert {bug.name for bug in CAUGHT} >= FAR_REACHING
    assert len(CAUGHT) >= 0.9 * len(BUGS) >= 40
