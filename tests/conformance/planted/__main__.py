"""`python -m tests.conformance.planted` runs the whole suite on every planted bug."""

import sys
import warnings

from spectre_conformance import run
from tests.conformance.planted import zenith
from tests.conformance.planted.bugs import BUGS

warnings.simplefilter("ignore", ResourceWarning)
caught = surprises = 0
for bug in BUGS:
    report = run(zenith.subject(bug.adapter(), timeout=4))
    failed = [outcome.check for outcome in report.outcomes if outcome.status == "failed"]
    caught += bool(failed)
    surprises += failed != ([bug.check] if bug.check else [])
    print(f"{', '.join(failed) or 'MISSED':20} {bug.name}", flush=True)
print(f"{caught} of {len(BUGS)} caught, {surprises} not as expected")
sys.exit(bool(surprises))
