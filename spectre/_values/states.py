"""The life of a Run.

A Run moves through three live phases, and each move is committed before it is acted on:

- `pending`: an attempt is reserved, and nothing has been sent for it.
- `dispatched`: the intent to send is durable, so the provider may have the request. A Run never
  goes back to `pending` with the same attempt; that is why nothing is sent twice.
- `answered`: the provider's whole answer is stored. Commands come too late.

It then takes one outcome, from which there is no move.
"""

from collections.abc import Mapping
from enum import StrEnum

from spectre._values.events import EventKind


class Phase(StrEnum):
    PENDING = "pending"
    DISPATCHED = "dispatched"
    ANSWERED = "answered"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"
    AMBIGUOUS = "ambiguous"


_STOPPED = {Phase.FAILED, Phase.CANCELLED, Phase.INTERRUPTED}

MOVES: Mapping[Phase, frozenset[Phase]] = {
    Phase.PENDING: frozenset(
        {
            Phase.DISPATCHED,
            Phase.PENDING,  # a steer
            *_STOPPED,
        }
    ),
    Phase.DISPATCHED: frozenset(
        {
            Phase.ANSWERED,
            Phase.PENDING,  # a retry or a steer, with a new attempt
            Phase.DISPATCHED,  # a new epoch continues the same provider call
            Phase.AMBIGUOUS,
            *_STOPPED,
        }
    ),
    Phase.ANSWERED: frozenset({Phase.COMPLETED, Phase.FAILED, Phase.INTERRUPTED}),
}

COMMANDABLE = frozenset({Phase.PENDING, Phase.DISPATCHED})


class RunState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"
    AMBIGUOUS = "ambiguous"


def is_live(phase: Phase) -> bool:
    return phase in MOVES


def state_of(phase: Phase) -> RunState:
    return RunState.RUNNING if phase in (Phase.DISPATCHED, Phase.ANSWERED) else RunState(phase)


def outcome_of(kind: EventKind) -> Phase:
    return Phase.COMPLETED if kind is EventKind.RESULT else Phase(kind)
