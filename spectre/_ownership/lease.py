"""Keeping the store's idea of which Runs are ours the same as our own."""

import contextlib
import math
import secrets
import threading
import time
from collections.abc import Iterable, Iterator

import attrs
import trio

from spectre._instance.instances import Instances
from spectre._run.capacity import Capacity
from spectre._store import leases, runs
from spectre._store.database import StoreError
from spectre._store.records import Claim, Lease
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
    _renewal_due: trio.Event = attrs.Factory(trio.Event)
    _renewed_at: float = -math.inf  # by `time.monotonic`

    async def renew_when_due(self) -> None:
        """Renew the lease, and ask for an audit, since a write that timed out may land later."""
        self._renewal_due, due = trio.Event(), trio.current_time() + self.lease.seconds / 3
        if self._capacity.in_use:
            await self._store.write(leases.extend, self.lease)
        self._renewed_at = time.monotonic()  # With no Run, the next admission renews it.
        if self._capacity.ever_used:
            self.request_audit()
        with trio.move_on_at(due):
            await self._renewal_due.wait()

    @contextlib.contextmanager
    def renewing_from_a_thread(self) -> Iterator[None]:
        """Renew the lease from a thread, while a call that cannot await blocks the loop."""
        done, change = threading.Event(), leases.extension(self.lease)
        interval = self.lease.seconds / 3

        def renew() -> None:
            # Many short calls in a row block the loop just as one long call does.
            while not done.wait(max(self._renewed_at + interval - time.monotonic(), 0)):
                self._renewed_at = time.monotonic()
                self._store.commit_from_a_thread(change)

        if self._capacity.in_use and self._store.durable:
            trio.lowlevel.start_thread_soon(renew, lambda _outcome: None)
        try:
            yield
        finally:
            done.set()

    def renew_soon(self) -> None:
        self._renewal_due.set()

    def request_audit(self) -> None:
        """The store may say that we own a Run that we do not drive, or the reverse."""
        self._audit_due.set()

    async def audit_when_due(self) -> bool:
        """Stop the Runs that were taken from us, and release those that nobody here drives.

        Returns whether it found any.
        """
        await self._audit_due.wait()
        self._audit_due = trio.Event()
        # Runs may begin or end during the read, so note which are ours both before it and after it.
        live, tended = dict(self._instances.live), set(self._capacity.in_use)
        try:
            owned = await self._store.read(leases.fences, self.lease.owner)
            lost = [run for uid, run in live.items() if owned.get(uid) != run.claim.fence]
            for run in lost:
                run.mailbox.fence()
            tended |= self._capacity.in_use
            untended = [Claim(uid, self.lease.owner, owned[uid]) for uid in owned.keys() - tended]
            await self._take_back_intents(untended)
            await self._store.write_each(leases.disclaim, untended)
        except StoreError:
            self.request_audit()
            raise
        return bool(lost or untended)

    async def _take_back_intents(self, claims: Iterable[Claim]) -> None:
        """Only we know that these were never sent, and their next owner would hold their bills."""
        never_driven = set(self._capacity.never_driven)
        if unsent := [claim for claim in claims if claim.uid in never_driven]:
            await self._store.write_each(runs.take_back_intent, unsent)

    async def resign(self) -> None:
        if self._capacity.ever_used and self._store.durable:
            with contextlib.suppress(StoreError):
                if self._capacity.never_driven:
                    me = self.lease.owner
                    owned = await self._store.read(leases.fences, me)
                    await self._take_back_intents(Claim(uid, me, owned[uid]) for uid in owned)
                await self._store.write(leases.resign, self.lease.owner)
