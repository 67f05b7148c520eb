"""A Runtime's ownership of one Run, which spans its epochs there."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

import attrs
import trio

from spectre._session.audio import AudioPipe
from spectre._session.mailbox import InterruptHalt, Mailbox
from spectre._session.outlet import Outlet
from spectre._session.review import Registry
from spectre._session.watches import Watches
from spectre._store.database import StoreError, Tx
from spectre._store.records import Claim, ReceiptPolicy
from spectre._store.store import Store
from spectre._values.receipts import Receipts

if TYPE_CHECKING:
    from spectre._session.session import Session

_P = ParamSpec("_P")
_T = TypeVar("_T")

_RETRY_PAUSE = 0.25


@attrs.define(eq=False)
class Services:
    """What sessions share. `successors` holds the outlet that each local steer is waiting with."""

    store: Store
    registry: Registry
    receipts: Receipts | None
    mail: trio.Event = attrs.Factory(trio.Event)
    """Set when the outbox may have something new."""
    watches: Watches = attrs.Factory(Watches)
    successors: dict[str, Outlet] = attrs.Factory(dict)
    closing: bool = False
    block: trio.CancelScope = attrs.Factory(trio.CancelScope)
    """Around the body of `open_runtime`."""
    order_to_exit: BaseException | None = None

    def abort(self, order_to_exit: BaseException) -> None:
        """Unwind the body of `open_runtime`, which then raises this."""
        self.closing = True
        self.order_to_exit = self.order_to_exit or order_to_exit
        self.block.cancel()


@attrs.define(eq=False)
class Tenure:
    services: Services
    claim: Claim
    key: str
    run_id: str
    receipts: ReceiptPolicy | None
    deadline: float
    commit_timeout: float
    audio: AudioPipe | None = None
    mailbox: Mailbox = attrs.Factory(Mailbox)
    steered_by: str | None = None
    session: "Session" = attrs.field(init=False)

    async def write(
        self,
        operation: Callable[Concatenate[Tx, Claim, _P], _T],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> _T:
        """A fenced write. A paid answer is worth waiting for, so a short outage is ridden out."""
        give_up = trio.current_time() + self.commit_timeout
        while True:
            try:
                return await self.services.store.write(operation, self.claim, *args, **kwargs)
            except StoreError as error:
                leaving = isinstance(self.mailbox.halt, InterruptHalt) or self.services.closing
                if leaving or not error.retryable or trio.current_time() + _RETRY_PAUSE > give_up:
                    raise
            finally:
                self.services.mail.set()
            await trio.sleep(_RETRY_PAUSE)
