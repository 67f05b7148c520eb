"""A Runtime's periodic duties."""

import heapq
import logging
import math
from collections.abc import Awaitable, Callable

import trio

from spectre._instance import courier
from spectre._instance.adoption import adopt_soon
from spectre._instance.node import Node
from spectre._session.endings import crash
from spectre._store import balances, commands, housekeeping, leases, runs
from spectre._store.database import StoreError
from spectre._store.records import Fenced

_COMMAND_POLL = 0.2
_RUNS_PER_CHECKPOINT = 256  # so that other writers get a turn in between
_SWEEP = 1.0
_RENEW_AGAIN = 0.25  # a Runtime that opens after an outage does not know to leave our Runs alone
_ADOPTIONS_PER_SWEEP = 1024
_IDLE_KEYS_KEPT = 10_000

_log = logging.getLogger("spectre")


def start(node: Node, nursery: trio.Nursery) -> None:
    limits = node.limits
    nursery.start_soon(_repeat, node, _audit, 0)
    nursery.start_soon(_repeat, node, _report_progress, 0)
    if node.services.receipts is not None:
        nursery.start_soon(_repeat, node, courier.deliver_when_due, 0)
    if node.store.durable:
        nursery.start_soon(_repeat, node, _checkpoint, limits.checkpoint_interval)
        nursery.start_soon(_repeat, node, _fetch_commands, 0)
        nursery.start_soon(_repeat, node, _renew, limits.lease / 3, _RENEW_AGAIN)
        nursery.start_soon(_repeat, node, _sweep, min(_SWEEP, limits.lease / 2))
    else:
        nursery.start_soon(_repeat, node, _expire, 0)


@trio.lowlevel.enable_ki_protection
async def _repeat(
    node: Node, duty: Callable[[Node], Awaitable[None]], interval: float, again: float = math.inf
) -> None:
    failing = False
    while True:
        due = trio.current_time() + interval
        try:
            await duty(node)
            failing = False
        except Exception as error:  # noqa: BLE001 - a duty is tried again
            if not failing:
                cause = error if isinstance(error, StoreError) else crash(error)
                _log.warning("%s failed: %s", duty.__name__.strip("_"), cause)
            failing = True
            due = trio.current_time() + min(interval or _SWEEP, again)
        await trio.sleep_until(due)


async def _checkpoint(node: Node) -> None:
    uids = list(node.tenures)
    for start in range(0, len(uids), _RUNS_PER_CHECKPOINT):
        await _save(node, uids[start : start + _RUNS_PER_CHECKPOINT])


async def _save(node: Node, uids: list[str]) -> None:
    unsaved = {
        tenure.claim: (progress, point)
        for uid in uids
        if (tenure := node.tenures.get(uid))
        and tenure.session.transcript.current
        and (point := (progress := tenure.session.progress).unsaved())
    }
    if not unsaved:
        return
    points = {claim: point for claim, (_, point) in unsaved.items()}
    for claim in await node.store.write(runs.checkpoint, points):
        del unsaved[claim]
        node.doubt.set()
    for progress, point in unsaved.values():
        progress.saved(point)


async def _report_progress(node: Node) -> None:
    """The only reason for which the memory store ever takes a checkpoint."""
    while not node.lane.observers:
        await node.lane.joined.park()
    await trio.sleep(node.limits.progress_interval)
    await _checkpoint(node)
    for tenure in node.tenures.values():
        node.lane.progress(tenure.session)


async def _fetch_commands(node: Node) -> None:
    with trio.move_on_after(_COMMAND_POLL):
        await node.commanded.wait()
    node.commanded = trio.Event()
    if node.tenures:
        for uid, command in (await node.store.read(commands.pending_for, node.lease.owner)).items():
            if (tenure := node.tenures.get(uid)) is not None:
                tenure.mailbox.deliver(command)


async def _renew(node: Node) -> None:
    if not node.slots:
        return
    if await node.store.write(leases.hold, node.lease):
        node.doubt.set()


async def _audit(node: Node) -> None:
    await node.doubt.wait()
    node.doubt = trio.Event()
    # The store works in order, so it judges these as they stand now.
    tenures, tended = list(node.tenures.values()), frozenset(node.slots)
    try:
        owned = await node.store.write(leases.audit, node.lease, tended)
    except StoreError:
        node.doubt.set()
        raise
    for tenure in tenures:
        if tenure.claim.uid not in owned:
            tenure.mailbox.stop(Fenced())
    await _sweep(node)


async def _sweep(node: Node) -> None:
    """A Runtime with no provider in use only looks at its store, and adopts nothing."""
    providers = tuple(node.catalog.in_use)
    if providers and node.may_adopt:
        me = node.lease.owner
        for orphan in await node.store.read(leases.orphans, me, providers, _ADOPTIONS_PER_SWEEP):
            adopt_soon(node, orphan)


async def _expire(node: Node) -> None:
    expiring, idle = node.expiring, node.idle_keys
    while not expiring or expiring[0][0] > trio.current_time():
        with trio.move_on_at(expiring[0][0] if expiring else math.inf):
            await node.expires_sooner.park()
    due = []
    while expiring and expiring[0][0] <= trio.current_time():
        _, uid, key = heapq.heappop(expiring)
        due.append(uid)
        idle[key] = None
        idle.move_to_end(key)
    await node.store.write(housekeeping.expire, due)
    if oldest := [idle.popitem(last=False)[0] for _ in range(len(idle) - _IDLE_KEYS_KEPT)]:
        await node.store.write(balances.forget, oldest)
