"""The periodic checkpoint of every live Run."""

import attrs

from spectre._instance.instances import Instances
from spectre._ownership.lease import LeaseKeeper
from spectre._run import checkpoint
from spectre._store.store import Store

_RUNS_PER_WRITE = 256  # so that other writers get a turn in between


@attrs.frozen
class Checkpoints:
    _store: Store
    _instances: Instances
    _keeper: LeaseKeeper

    async def save_all(self) -> None:
        live = self._instances.live
        uids = list(live)
        for start in range(0, len(uids), _RUNS_PER_WRITE):
            runs = filter(None, map(live.get, uids[start : start + _RUNS_PER_WRITE]))
            backlogs = {run.claim: backlog for run in runs if (backlog := run.backlog)}
            if not await checkpoint.save(self._store, backlogs):
                self._keeper.request_audit()
