"""What can happen to a Run. Each move ends with one of these, and the plan is told of it."""

from typing import TypeAlias

import attrs

from spectre._errors.error import SpectreError
from spectre._request.targets import Targets, Way
from spectre._run.outlet import Outlet
from spectre._run.review import Rejection
from spectre._store.records import NewEpoch, Steer
from spectre._values.result import Result


class Reserved:
    """An attempt is reserved or queued, and nothing has been sent for it."""


class Adopted:
    """The Run has a new owner."""


class CaughtUp:
    """The Run has dealt with any command or receipts that its last owner left."""


class Resumed:
    """A new epoch has replayed what was saved of the call."""


class Replied:
    """The provider has completed its answer."""


@attrs.frozen
class CallFailed:
    error: SpectreError


@attrs.frozen
class TryRefused:
    """The target or the ledger would not take another try. The fields are those of `TryAgain`."""

    way: Way
    error: SpectreError | None
    replaces_text: bool


@attrs.frozen
class NotReconciled:
    """The provider would not say how the call ended. `error` is why we lost its connection."""

    error: SpectreError | None


@attrs.frozen
class CallHadFailed:
    """We asked the provider how a lost call ended, and it said that the call failed."""

    error: SpectreError


class CallsMoved:
    """A step is stored, or some of its tool calls have begun, ended or been decided."""


class AnswerStored:
    """The last step's answer is stored, and has not been reviewed."""


@attrs.frozen
class Accepted:
    """The answer has passed its review."""

    result: Result


@attrs.frozen
class Rejected:
    """The answer breaks the schema, or a guard rejected it."""

    rejection: Rejection


# The rest can cut any move short.


@attrs.frozen
class Failed:
    """A limit, a guard or a bug has failed the Run, and a retry would not help."""

    error: SpectreError


@attrs.frozen
class SteerApplied:
    """A steer has committed the next epoch. Between steps, it has no `targets` to call."""

    steer: Steer
    epoch: NewEpoch
    outlet: Outlet | None
    targets: Targets | None


@attrs.frozen
class Cancelled:
    reason: str


class Closing:
    """The Runtime is closing."""


class Fenced:
    """Another Runtime owns the Run now."""


@attrs.frozen
class StoreLost:
    """The store has been away for all of `commit_timeout`."""

    error: SpectreError


Setback: TypeAlias = CallFailed | TryRefused | NotReconciled | CallHadFailed
Stop: TypeAlias = Failed | Cancelled | Closing | Fenced | StoreLost
News: TypeAlias = (
    Reserved
    | Adopted
    | CaughtUp
    | Resumed
    | Replied
    | Setback
    | CallsMoved
    | AnswerStored
    | Accepted
    | Rejected
    | SteerApplied
    | Stop
)


class Interruption(Exception):
    """Cuts the current move short.

    It is not a `SpectreError`, so no handler of those catches it.
    """

    def __init__(self, news: SteerApplied | Stop) -> None:
        self.news = news
