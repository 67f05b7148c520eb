"""Keeping the store's idea of which Runs are ours the same as our own."""

import contextlib
import secrets

import attrs
import trio

from spectre._instance.instances import Instances
from spectre._node.capacity import Capacity
from spectre._store import leases
from spectre._store.database import StoreError
from spectre._store.records import Lease
from spectre._store.store import Store


def new_lease(seconds: float) -> Lease:
    return Lease(secrets.token_hex(12), seconds)


@attrs.define(eq=False)
class LeaseKeeper:
    """Owns this Runtime's lease, and knows when its Runs need to be checked against the store."""

    lease: Lease
    _store: Store
    _capacity: Capacity
    _instances: Instances
    _audit_due: trio.Event = attrs.Factory(trio.Event)

    async def renew(self) -> None:
        if not self._capacity.in_use:
            return
        if await self._store.write(leases.hold, self.lease):
            self.request_audit()

    def request_audit(self) -> None:
        """The store may say that we own a Run that we do not drive, or the reverse."""
        self._audit_due.set()

    async def audit_when_due(self) -> None:
        """Release the Runs that nobody here drives, and stop those that were taken from us."""
        await self._audit_due.wait()
        self._audit_due = trio.Event()
        # The store works in order, so it judges these as they stand now.
        live, tended = dict(self._instances.live), frozenset(self._capacity.in_use)
        try:
            owned = await self._store.write(leases.audit, self.lease, tended)
        except StoreError:
            self.request_audit()
            raise
        for uid in live.keys() - owned:
            live[uid].mailbox.fence()

    async def resign(self) -> None:
        if self._capacity.ever_used and self._store.durable:
            with contextlib.suppress(StoreError):
                await self._store.write(leases.resign, self.lease.owner)
