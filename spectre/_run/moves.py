"""What a Run can do. The plan chooses each of these, and the Run's task makes it."""

from typing import TypeAlias

import attrs

from spectre._errors.error import SpectreError
from spectre._request.targets import Way
from spectre._run import news
from spectre._run.review import Rejection
from spectre._values.result import Result


class AwaitEarlierTurns:
    """Wait until every turn that came before this one in its conversation has ended."""


class FitPrompt:
    """Put the conversation's history before the prompt, and have its window's summary made."""


class AwaitRoom:
    """Wait in the queue until the attempt can be reserved, and reserve it."""


class AwaitReader:
    """Wait until somebody reads the Stream, or awaits its Result."""


class Call:
    """Commit the intent, unless the reservation had it, send the request, and read the reply."""


@attrs.frozen
class TryAgain:
    """Settle the attempt that ended with `error`, reserve another, and wait for `pause` seconds.

    An attempt that was simply lost has no `error`. One that `replaces_text` begins an epoch.
    """

    way: Way
    error: SpectreError | None
    pause: float = 0
    replaces_text: bool = False


@attrs.frozen
class BeginEpoch:
    steered: news.SteerApplied


# Steps and tools.


class StoreStep:
    """Commit an answer that asks for tools or is paused, with its bill and its calls."""


class StartCalls:
    """Commit the intent to run the calls that are due, and start them."""


class AwaitCalls:
    """Wait until a call that is running ends."""


class StoreResults:
    """Commit the results of the calls that have ended."""


@attrs.frozen
class StopCalls:
    """Cut off the calls that are running, and tell the plan of the `cause` again.

    If they `may_finish`, they get `shutdown_grace` first. With `stores`, their results are kept.
    """

    cause: news.Stop
    may_finish: bool
    stores: bool


class Wait:
    """Give the Run up until its calls are approved or denied."""


class NextStep:
    """Reserve for a request that has the results of the last step's calls."""


# Going on from another owner.


class CatchUp:
    """Obey a command that is pending, or have required receipts delivered."""


class Detach:
    """Begin an epoch that runs on without a reader, since its reader went with the last owner."""


class Resume:
    """Begin an epoch that replays the saved output of a call that is still running."""


class Listen:
    """Read the rest of a resumed call."""


@attrs.frozen
class Reconcile:
    """Ask the provider how the call ended. `error` is why we lost its connection."""

    error: SpectreError | None


# The answer.


class CompleteAtOnce:
    """Sanitize an answer that nothing could reject, and commit it as the outcome."""


class StoreAnswer:
    """Commit the provider's whole answer."""


class Review:
    """Sanitize the stored answer, and hold it to the schema and the guards."""


@attrs.frozen
class Repair:
    """Send a rejected answer back, with the reason."""

    rejection: Rejection


@attrs.frozen
class KeepAnswer:
    """Commit that the answer passed its review, so that no repair will replace it."""

    result: Result


@attrs.frozen
class Complete:
    result: Result


# Ending in any other way.


@attrs.frozen
class Fail:
    error: SpectreError


@attrs.frozen
class Cancel:
    reason: str


@attrs.frozen
class Interrupt:
    """End a Run that no owner can go on with."""

    cause: str


class HandOver:
    """Leave the Run for another Runtime to adopt."""


class AwaitOutcome:
    """Pass the new owner's outcome on to the Stream."""


@attrs.frozen
class GiveUp:
    """Tell the Stream that no outcome could be committed."""

    error: SpectreError


Last: TypeAlias = Fail | Cancel | Interrupt | HandOver | AwaitOutcome | GiveUp
"""If one of these crashes, the Run's supervisor takes over. A crash in any other is `Failed`."""

Move: TypeAlias = (
    AwaitEarlierTurns
    | FitPrompt
    | AwaitRoom
    | AwaitReader
    | Call
    | TryAgain
    | BeginEpoch
    | StoreStep
    | StartCalls
    | AwaitCalls
    | StoreResults
    | StopCalls
    | Wait
    | NextStep
    | CatchUp
    | Detach
    | Resume
    | Listen
    | Reconcile
    | CompleteAtOnce
    | StoreAnswer
    | Review
    | Repair
    | KeepAnswer
    | Complete
    | Last
)
