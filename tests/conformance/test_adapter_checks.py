import pytest

from spectre_conformance import run
from spectre_conformance._checks import CHECKS
from tests.conformance.broken import PROOFS
from tests.conformance.planted.bugs import BUGS
from tests.conformance.toy import Pusher, subject


@pytest.mark.parametrize(("check", "finding", "broken"), PROOFS, ids=[p[0] for p in PROOFS])
def test_a_failure_names_the_rule_the_offending_item_and_the_fix(check, finding, broken):
    (outcome,) = run(broken, check).outcomes
    assert outcome.status == "failed"
    rule, found, fix = outcome.detail.splitlines()
    assert rule == f"Rule:  {CHECKS[check].rule}"
    assert finding in found
    assert fix.endswith(CHECKS[check].fix)


def test_every_check_has_a_proof():
    proved = {check for check, *_ in PROOFS} | {bug.check for bug in BUGS}
    assert set(CHECKS) - proved == {"encoder", "recordings"}  # test_subjects.py has theirs.


def test_a_check_comes_after_those_that_it_needs():
    for at, check in enumerate(CHECKS.values()):
        assert set(check.needs) <= set(list(CHECKS)[:at]), check.name


def test_the_adapters_pass_every_check_until_they_are_broken():
    outcomes = run(subject(), *{check for check, *_ in PROOFS} - {"push-bound"}).outcomes
    assert [str(outcome) for outcome in outcomes if outcome.status != "passed"] == []
    assert run(subject(Pusher), "push-bound").outcomes[0].status == "passed"
