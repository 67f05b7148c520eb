"""Cancelling a job only while that is free."""

from collections.abc import Container

from spectre._store import commands, jobs, rows
from spectre._store.records import Cancel
from spectre._store.tx import Tx
from spectre._values.states import Phase


async def cancel_job(tx: Tx, uid: str, *, key: str, among: Container[str], reason: str) -> None:
    """Cancel the Run if its id is `among` these, and it is neither being sent nor billed.

    The test and the cancel are one write, so a job whose turn has just come is left to finish.
    """
    run = await tx.run(rows.by_uid(uid))
    if run is None or run.instance != key or run.run_id not in among:
        return
    if run.phase is Phase.PENDING and not jobs.in_doubt(run):
        commands.cancel(tx, run, None, Cancel(reason))
