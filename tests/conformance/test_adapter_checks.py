import pytest

from spectre_conformance import run
from spectre_conformance._checks import CHECKS
from tests.conformance.broken import PROOFS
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
    assert {check for check, *_ in PROOFS} == set(CHECKS)


def test_the_adapters_pass_every_check_until_they_are_broken():
    outcomes = run(subject()).outcomes
    assert [str(o) for o in outcomes if o.status != "passed" and o.check != "push-bound"] == []
    assert run(subject(Pusher), "push-bound").outcomes[0].status == "passed"
