"""Taking over Runs whose owner has gone."""

import logging

import trio

from spectre._instance.node import Node
from spectre._instance.supervisor import Supervisor
from spectre._session.recovery import recover
from spectre._store import leases
from spectre._store.database import StoreError
from spectre._store.records import Orphan
from spectre._values.request import Operation

_log = logging.getLogger("spectre")


def adopt_soon(node: Node, orphan: Orphan) -> None:
    """Does nothing unless this Runtime has the provider that it takes."""
    # An outage of the store lapses every lease. Owners that are alive get time to say so.
    just_back = trio.current_time() < node.store.failed_at + node.lease.seconds
    if not node.may_adopt or (just_back and orphan.lapsed_at is not None):
        return
    operation = Operation(orphan.operation)
    target = node.catalog.heir(orphan.provider, orphan.model, orphan.profile, operation)
    if target is None:
        return

    async def adopt(supervisor: Supervisor) -> None:
        if orphan.uid in node.slots or node.no_room(supervisor) or node.services.closing:
            return
        with node.slot(supervisor, orphan.uid):
            try:
                saved = await node.store.write(leases.adopt, node.lease, orphan)
            except StoreError:
                node.doubt.set()
                return
            if saved is not None:
                _log.info("run %s: adopted while %s", orphan.uid, saved.phase)
                session = recover(node.services, node.catalog, saved, target)
                node.watches.announce(orphan.uid)
                await node.own(supervisor, session)

    node.post(orphan.key, adopt)
