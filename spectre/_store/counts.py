"""How many Runs of the whole store stand still, for gauges."""

from typing import NamedTuple

from spectre._store.tx import Tx


class Counts(NamedTuple):
    queued: int
    waiting: int
    held: int


# Each part reads an index of only the rows that it counts. The held Runs are those that
# `views.held_places` lists.
_COUNT = """SELECT
    (SELECT COUNT(*) FROM runs WHERE state = 'queued'),
    (SELECT COUNT(*) FROM runs WHERE state = 'waiting'),
    (SELECT COUNT(*) FROM (
        SELECT uid FROM attempts WHERE standing = 'held'
        UNION SELECT uid FROM runs
        WHERE owner IN (SELECT id FROM leases WHERE expires_at < ?) AND phase = 'dispatched'
    ) AS held)"""


async def count(tx: Tx) -> Counts:
    await tx.prefetch()  # for the clock
    return Counts(*map(int, (await tx.all(_COUNT, tx.now))[0]))
