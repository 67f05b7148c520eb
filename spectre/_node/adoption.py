"""Taking over Runs whose owner has gone. What becomes of each is for its plan to say."""

import contextvars
import functools
import logging
import math

import attrs
import trio

from spectre._catalog.catalog import Catalog
from spectre._catalog.credential import CallKey
from spectre._catalog.target import Target
from spectre._instance.instances import Instances
from spectre._node.capacity import Capacity
from spectre._node.lease import LeaseKeeper
from spectre._node.lifecycle import Lifecycle
from spectre._request.spec import Spec
from spectre._request.targets import Targets
from spectre._run.task import Assignment
from spectre._store import format, leases
from spectre._store.database import StoreError
from spectre._store.records import Orphan, Saved
from spectre._store.store import Store
from spectre._store.watches import Watches
from spectre._threads import by_size
from spectre._values.errors import SpectreError
from spectre._values.request import Operation
from spectre._values.states import Phase
from spectre._values.turn import Turn

_MOST_PER_SWEEP = 1024
_CONTEXTS_KEPT = 10_000
_KEY_SECONDS = 15.0
_SWEEP = 1.0
_SECONDS_PER_REVIVAL = 0.01  # Runs that call again after adoption do so at about 100 a second.

_log = logging.getLogger("spectre")


@attrs.define(eq=False)
class Adoption:
    """Owns the decision to take an orphan. With `enabled` off, it takes none.

    That is for a program that is about to exit, which would send another's Run only to cut it.

    An adopted Run never gets the context variables of whoever drew attention to it, such as an
    approver. It gets its own if it began to wait here, and otherwise those of `open_runtime`.
    """

    enabled: bool
    _store: Store
    _catalog: Catalog
    _tools: frozenset[str]
    _lifecycle: Lifecycle
    _capacity: Capacity
    _keeper: LeaseKeeper
    _instances: Instances
    _watches: Watches
    _sweep_due: trio.Event = attrs.Factory(trio.Event)
    _queue_ends: float = -math.inf
    _context: contextvars.Context = attrs.Factory(contextvars.copy_context)
    _contexts_of_runs: dict[str, contextvars.Context] = attrs.Factory(dict)

    def keep_context(self, uid: str) -> None:
        """Called in the task of a Run that is about to wait with no owner."""
        self._contexts_of_runs[uid] = contextvars.copy_context()
        if len(self._contexts_of_runs) > _CONTEXTS_KEPT:
            del self._contexts_of_runs[next(iter(self._contexts_of_runs))]

    def forget_context(self, uid: str) -> None:
        self._contexts_of_runs.pop(uid, None)

    @property
    def _may_adopt(self) -> bool:
        return self.enabled and not (self._lifecycle.draining or self._lifecycle.closing)

    def sweep_soon(self) -> None:
        self._sweep_due.set()

    async def sweep_when_due(self) -> None:
        """A Runtime with no provider in use only looks at its store, and adopts nothing."""
        self._sweep_due, found = trio.Event(), []
        due = trio.current_time() + min(_SWEEP, self._keeper.lease.seconds / 4)
        if (providers := tuple(self._catalog.in_use)) and self._may_adopt:
            me, tools = self._keeper.lease.owner, self._tools
            found = await self._store.read(leases.orphans, me, providers, tools, _MOST_PER_SWEEP)
            for orphan in found:
                self.consider(orphan)
        # Nobody else writes to the memory store, so it needs a look only while something is left.
        with trio.move_on_at(due if self._store.durable or found else math.inf):
            await self._sweep_due.wait()

    def consider(self, orphan: Orphan) -> None:
        """Adopt it soon, if this Runtime has room and the provider and tools that it takes."""
        # An outage, or a jump of the clock, lapses every lease. Live owners get time to say so.
        just_back = trio.current_time() < self._store.unsteady_at + self._keeper.lease.seconds
        if not self._wants(orphan) or (just_back and orphan.lapsed_at is not None):
            return
        operation = Operation(orphan.operation)
        target = self._catalog.same_endpoint(
            orphan.provider, orphan.model, orphan.profile, operation
        )
        if target is not None:
            context = self._contexts_of_runs.get(orphan.uid, self._context)
            adopt = functools.partial(self._adopt, orphan, target)
            context.run(self._instances.post, orphan.key, adopt)

    def _wants(self, orphan: Orphan) -> bool:
        taken = orphan.uid in self._capacity.in_use
        if taken or not (self._may_adopt and orphan.tools <= self._tools):
            return False
        return self._capacity.refusal(orphan.key) is None

    async def _adopt(self, orphan: Orphan, target: Target) -> None:
        try:
            await CallKey(target.credential, orphan.key).fetch(_KEY_SECONDS)
        except SpectreError:
            return  # Another Runtime may have the key, or this one at the next sweep.
        if not self._wants(orphan):
            return
        with self._capacity.slot(orphan.key, orphan.uid):
            try:
                saved = await self._store.write(leases.adopt, self._keeper.lease, orphan)
            except StoreError:
                self._keeper.request_audit()
                return
            if saved is not None:
                _log.info("run %s: adopted while %s", orphan.uid, saved.phase)
                await self._instances.recover(saved, lambda: self._restore(saved, target))
                self._watches.wake(orphan.uid)

    async def _restore(self, saved: Saved, target: Target) -> Assignment:
        deadline = trio.current_time() + saved.seconds_left
        assert saved.spec is not None
        spec = await by_size(saved.spec, format.decode, Spec, saved.spec)
        spec = spec.after(Turn(saved.entries).to_send())
        queue = 0.0
        if spec.retry.interrupted and saved.phase is Phase.DISPATCHED:
            queue = max(self._queue_ends - trio.current_time(), 0)
            self._queue_ends = trio.current_time() + queue + _SECONDS_PER_REVIVAL
        targets = await Targets.adopted(self._catalog, spec, target)
        if saved.prefix and target.model.prefill:
            await targets.continue_from(saved.prefix)
        self._watches.wake(saved.claim.uid)
        return Assignment(
            claim=saved.claim,
            key=saved.key,
            run_id=saved.run_id,
            receipts=saved.receipts,
            deadline=deadline,
            spec=spec,
            targets=targets,
            opened=saved.opened,
            wanted=saved.wanted,
            queue=queue,
            saved=saved,
        )
