"""A process that runs one turn, approves its refund, and kills itself on the way.

It dies `before` or `after` the commit that moves its Run on for the nth time, and sends its parent
the place to which each such commit takes the Run.
"""

import os
import signal

import trio

import spectre
from spectre._store import statements
from spectre._store.database import Query
from spectre._store.store import Store
from tests.crash.owner import LIMITS, PRICES
from tests.crash.turn import toolbox
from tests.support.cluster import database_at

# Lease renewals and checkpoints change none of this.
_PLACE = """SELECT step, phase, fence,
    (SELECT kind FROM entries ORDER BY position DESC LIMIT 1) FROM runs"""
_MOVES = (statements.INSERT_RUN, statements.UPDATE_RUN)


class Fatal:
    """A database that sends its own process a SIGKILL."""

    def __init__(self, database, side, number, parent):
        self._database = database
        self._fatal = (side, number)
        self._parent = parent
        self._moves = 0

    def __getattr__(self, name):
        return getattr(self._database, name)

    def write(self, changes):
        before = self._place()
        moves = any(step.statement in _MOVES for change in changes for step in change.steps)
        if moves:
            self._moves += 1
            self._reach("before")
        refused = self._database.write(changes)
        if moves and (after := self._place()) == before:
            self._moves -= 1
        elif moves:
            self._parent.put(f"{after[0]} {after[1]} {after[3] or '-'}")
            self._reach("after")
        return refused

    def _place(self):
        return next(iter(self._database.read([Query(_PLACE)])[1][0]), None)

    def _reach(self, side):
        if (side, self._moves) == self._fatal:
            os.kill(os.getpid(), signal.SIGKILL)


def open_runtime(store, url, journal):
    models = [spectre.Model("m", prices=PRICES)]
    provider = spectre.Provider("plain", api="openai-chat", base_url=url, models=models)
    return spectre.open_runtime(
        providers=[provider], store=store, limits=LIMITS, tools=toolbox(journal)
    )


async def main(store, url, journal, again, *death):
    fatal = Store(Fatal(database_at(store), *death), timeout=60)
    async with open_runtime(fatal, url, journal) as runtime:
        run = await runtime.instance().start(
            "Refund me",
            model="plain/m",
            run_id="turn",
            tools=["look", "pay", "refund"],
            max_output_tokens=100,
            retry=spectre.Retry(interrupted=again, initial_delay=0.01),
            limits=spectre.Limits(max_parallel_tools=1),
        )
        while (await run.status()).state != "waiting":  # noqa: ASYNC110
            await trio.sleep(0.01)
        await run.approve("refund")
        await run.result()


def run(*arguments):
    trio.run(main, *arguments)
