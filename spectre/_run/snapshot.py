"""A live Run as other tasks may see it."""

import attrs

from spectre._request.compile import Compiled
from spectre._request.spec import Spec
from spectre._store.records import Opened, RunSummary
from spectre._values.attempt import Settlement
from spectre._values.result import Finish
from spectre._values.states import Phase


@attrs.frozen(kw_only=True)
class Snapshot(RunSummary):
    """`settlement` is what its attempt would be billed if it ended now."""

    phase: Phase
    spec: Spec
    compiled: Compiled
    opened: Opened
    settlement: Settlement
    finish: Finish | None
