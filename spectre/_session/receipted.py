"""The barrier of required receipts."""

import contextlib

import trio

from spectre._session.tenure import Tenure
from spectre._store import outbox
from spectre._store.database import StoreError
from spectre._values.errors import SpectreError

_POLL = 0.2


async def acknowledged(tenure: Tenure) -> None:
    """Return once the sink has every receipt of this Run so far."""
    services, uid = tenure.services, tenure.claim.uid
    if services.receipts is None:
        raise SpectreError(
            "receipt_unacknowledged",
            "this Run requires receipts, and the Runtime that adopted it has no sink: give every "
            "Runtime the same receipts=",
        )
    deadline = min(tenure.deadline, trio.current_time() + tenure.commit_timeout)
    with services.watches.add(uid, seats=None) as watch, trio.move_on_at(deadline):
        while True:
            with contextlib.suppress(StoreError):
                if not await services.store.read(outbox.is_waiting, uid):
                    return
            await watch.wait(_POLL)
    raise SpectreError(
        "receipt_unacknowledged",
        "the sink did not acknowledge a required receipt, so nothing was sent: check the sink",
    )
