"""An owner's writes to its Run."""

from collections.abc import Awaitable, Callable
from typing import Concatenate, ParamSpec, TypeVar

import attrs
import trio

from spectre._run.mailbox import Interruption, Mailbox
from spectre._run.plan import Happened
from spectre._store.database import StoreError
from spectre._store.records import Claim, Fenced
from spectre._store.store import Store
from spectre._store.tx import Tx

_P = ParamSpec("_P")
_T = TypeVar("_T")

_RETRY_PAUSE = 0.25


@attrs.frozen
class Writer:
    """Holds the claim. Trouble with the store leaves here only as an `Interruption`.

    So a `SpectreError` from a write is always a rule's refusal, such as a spent budget.
    """

    _store: Store
    _claim: Claim
    _mailbox: Mailbox
    _patience: float

    async def __call__(
        self,
        operation: Callable[Concatenate[Tx, Claim, _P], Awaitable[_T]],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> _T:
        """A paid answer is worth waiting for, so a short outage is ridden out."""
        give_up = trio.current_time() + self._patience
        while True:
            try:
                return await self._store.write(operation, self._claim, *args, **kwargs)
            except Fenced:
                raise Interruption(Happened.FENCED) from None
            except StoreError as error:
                late = trio.current_time() + _RETRY_PAUSE > give_up
                if late or self._mailbox.closing or not error.retryable:
                    raise Interruption(Happened.STORE_LOST, error) from None
            await trio.sleep(_RETRY_PAUSE)
