"""Keeps a store as this version writes it: `python -m tests.store.kept.make`.

Run it for each release that changes what is stored. A file that is here is never changed.
"""

import importlib.metadata
import logging
import tempfile

import trio
import trio.testing

import spectre
from spectre.receipts import Receipts
from tests.store.kept.provider import JOB, OPTIONS, Server, Sink, open_kept, turns
from tests.store.kept.restoring import STORES
from tests.support.fake import raised

VERSION = importlib.metadata.version("spectre-runtime")


async def fill_with_turns(cluster):
    """Returns their owner, which is in the middle of a tool."""

    def call(name, **arguments):
        return spectre.ToolCall(name, name, arguments)

    searched = spectre.Usage(input_tokens=1000, output_tokens=5, parts={"web_search": 1})
    options = turns(call("look"), ["Sent.", searched], call("refund", order=7), call("mail"))
    owner = await cluster.worker(**options)
    for run_id in ("finished", "to approve", "in a tool"):
        await owner.runtime.instance("turns").start(
            "Where is it?", model="test/m", tools=options["tools"], run_id=run_id
        )
        await trio.sleep(1)
    return owner


async def fill(cluster, nursery):
    async def stuck(result):
        await trio.sleep_forever()

    owner = await cluster.worker(guards={"gate": stuck})
    user = owner.user
    await user.set_allowance(spectre.Allowance(cost=5, per="day"))
    await owner.runtime.set_allowance(spectre.Allowance(total_tokens=100_000, per="month"))
    await owner.runtime.set_default_allowance(spectre.Allowance(cost=1))

    async def start(plan, run_id, **options):
        run = await user.start(plan, run_id=run_id, **OPTIONS, **options)
        await trio.sleep(1)
        return run

    await start("whole", "completed", system="Be kind", temperature=0.5)
    await (await start("stall", "cancelled")).cancel("enough")
    await (await start("stall", "steered")).steer("whole")
    await raised((await start("silent", "held", limits=spectre.Limits(open_timeout=1))).result())
    await owner.runtime.run_job(JOB, key="jobs")

    receipts = Receipts(Sink(refuses="attempt_terminal"), mode="required", include_text=True)
    audited = await cluster.worker(receipts=receipts)
    await audited.generate("whole", run_id="receipted", **OPTIONS)

    await start("whole", "answered", guard="gate")
    await start("busy", "waiting")
    for run_id in ("orphan", "to cancel", "to steer"):
        await start("stall", run_id)
    await (await fill_with_turns(cluster)).crash()
    await audited.crash()
    await owner.crash()
    onlooker = (await cluster.worker(providers=[])).user
    await onlooker.run("to cancel").cancel("enough")
    nursery.start_soon(onlooker.run("to steer").steer, "whole")
    await trio.sleep(1)


def literal(value):
    if isinstance(value, bytes):
        return f"CAST({literal(value.decode())} AS BLOB)"
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return "NULL" if value is None else repr(value)


def dump(cluster):
    yield f"-- A store that Spectre {VERSION} wrote, from make.py. Never edit it.\n"
    for kind, name, sql in cluster.query("SELECT type, name, sql FROM sqlite_master"):
        if sql is not None:
            yield f"{sql};\n"
        if kind == "table":
            for row in cluster.query(f"SELECT * FROM {name}"):
                yield f"INSERT INTO {name} VALUES ({', '.join(map(literal, row))});\n"


async def main(store):
    async with open_kept(store, Server()) as cluster, trio.open_nursery() as nursery:
        await fill(cluster, nursery)
        text = "".join(dump(cluster))
        nursery.cancel_scope.cancel()
    return text


if __name__ == "__main__":
    logging.disable()  # The crashes are staged.
    with tempfile.TemporaryDirectory() as folder:
        clock = trio.testing.MockClock(autojump_threshold=0)
        text = trio.run(main, f"{folder}/runs.db", clock=clock)
    with (STORES / f"{VERSION}.sql").open("x", encoding="utf-8") as file:
        file.write(text)
