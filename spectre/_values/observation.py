"""What an observer is told: only what is committed, and never any text."""

from enum import StrEnum

import attrs

from spectre._values.states import RunState
from spectre._values.usage import Usage


class ObservationKind(StrEnum):
    PROGRESS_COMMITTED = "progress_committed"
    ATTEMPT_SUPERSEDED = "attempt_superseded"
    TERMINAL_COMMITTED = "terminal_committed"
    STREAM_INTERRUPTED = "stream_interrupted"
    STEP_COMMITTED = "step_committed"
    WAITING_COMMITTED = "waiting_committed"


@attrs.frozen(kw_only=True)
class Observation:
    """`usage` is the Run's so far, and `output_bytes` the attempt's. `error` is a code."""

    kind: ObservationKind
    key: str
    run_id: str
    epoch: int
    state: RunState
    usage: Usage
    output_bytes: int
    request_id_digest: str | None
    cursor_digest: str | None
    error: str | None = None
    step: int = 1
