"""The periodic checkpoint of every live Run."""

import attrs

from spectre._instance.instances import Instances
from spectre._ownership.lease import LeaseKeeper
from spectre._run import checkpoint
from spectre._run.capacity import Capacity
from spectre._store import runs
from spectre._store.records import Claim
from spectre._store.store import Store

_RUNS_PER_WRITE = 256  # so that other writers get a turn in between


@attrs.define(eq=False)
class Checkpoints:
    """Owns the record of which tools' progress is stored."""

    _store: Store
    _instances: Instances
    _capacity: Capacity
    _keeper: LeaseKeeper
    _stored: dict[Claim, dict[str, str]] = attrs.Factory(dict)

    async def save_all(self) -> None:
        live = self._instances.live
        uids = list(self._capacity.unqueued)
        for start in range(0, len(uids), _RUNS_PER_WRITE):
            some = filter(None, map(live.get, uids[start : start + _RUNS_PER_WRITE]))
            backlogs = {run.claim: backlog for run in some if (backlog := run.backlog)}
            if backlogs and not await checkpoint.save(self._store, backlogs):
                self._keeper.request_audit()
        await self._save_tool_progress()

    async def _save_tool_progress(self) -> None:
        live = filter(None, map(self._instances.live.get, self._capacity.unqueued))
        newest = {run.claim: dict(told) for run in live if (told := run.tool_progress)}
        changes = [
            runs.tool_progress(claim, told)
            for claim, told in newest.items()
            if told != self._stored.get(claim)
        ]
        for start in range(0, len(changes), _RUNS_PER_WRITE):
            await self._store.commit(changes[start : start + _RUNS_PER_WRITE])
        self._stored = newest
