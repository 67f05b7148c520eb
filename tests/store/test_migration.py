"""A migration beside other processes. `released` tests that what was stored comes through it."""

import contextlib
import io
import json
import os
import signal
import sqlite3
import subprocess
import sys
import tarfile
from decimal import Decimal
from pathlib import Path

import psycopg
import pytest
import trio

import spectre
from spectre._api.engine import Engine
from spectre._store import postgres, schema
from tests.store.kept import restoring
from tests.support.fake import raised
from tests.support.postgres import query

CHECKOUT = Path(__file__).parents[2]
_TABLES = "runs epochs attempts chunks balances outbox"


def select(store, sql):
    if "://" in store:
        return query(f"{store}?options=-csearch_path%3Dspectre", sql)
    with contextlib.closing(sqlite3.connect(store)) as connection:
        return connection.execute(sql).fetchall()


def contents(store, tables):
    return {
        name: sorted(select(store, f"SELECT * FROM {name}"), key=repr) for name in tables.split()
    }


@pytest.fixture
def old_store(store_url):
    restoring.restore(store_url)
    restoring.multiply(store_url, 600)  # more than one batch
    return store_url


async def count_runs(store):
    async with spectre.open_runtime(store=store) as runtime:
        return len(await runtime.runs(limit=1000))


_DIES = """
import os, signal, sys, spectre.sync
from spectre._store import schema
steps = (*schema._VERSION_2[:-1], lambda script: os.kill(os.getpid(), signal.SIGKILL))
schema._MIGRATIONS = (schema._VERSION_1, steps)
with spectre.sync.open_runtime(store=sys.argv[1]):
    pass
"""


async def test_a_migration_that_is_killed_leaves_the_old_store_as_it_was(old_store):
    tables = f"{_TABLES} spectre_schema owners commands allowances"
    before = contents(old_store, tables)
    died = await trio.run_process([sys.executable, "-c", _DIES, old_store], check=False)
    assert died.returncode == -signal.SIGKILL
    assert contents(old_store, tables) == before
    assert await count_runs(old_store) == len(before["runs"])


async def test_runtimes_that_start_together_migrate_once(old_store, monkeypatch):
    found, counts, migrate = [], [], schema.migrate
    [(runs,)] = select(old_store, "SELECT COUNT(*) FROM runs")
    # The others wait for longer than they would for any other writer.
    monkeypatch.setattr("spectre._store.sqlite._BUSY_SECONDS", 0.05)

    def slowly(script, current):
        found.append(current)
        if current == 1:
            trio.from_thread.run(trio.sleep, 0.5)
        migrate(script, current)

    async def start():
        counts.append(await count_runs(old_store))

    if "://" not in old_store:
        select(old_store, "PRAGMA journal_mode = WAL")
    monkeypatch.setattr(schema, "migrate", slowly)
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(start)
    assert (found, counts) == ([1, schema.VERSION, schema.VERSION], [runs] * 3)


_RELEASED_WORKER = """
import sys, trio, spectre
from tests.support.fake import DONE, STARTED, open_lab

async def main():
    limits = spectre.Limits(commit_timeout=1, lease=0.5, checkpoint_interval=0.05)
    scripts = ["a", DONE], [STARTED, "Half ", gate := trio.Event(), "more", DONE]
    async with open_lab(*scripts, store=sys.argv[1], limits=limits) as lab:
        await lab.generate(run_id="done")
        live, user = await lab.start(run_id="live"), lab.user
        await trio.sleep(0.3)
        print("ready", flush=True)
        await trio.to_thread.run_sync(sys.stdin.readline)
        gate.set()
        for action in (
            live.result, lab.generate, live.cancel, user.prune, user.run("done").delete,
            lambda: lab.runtime.prune(older_than=0), lambda: user.run("done").resolve(billed=True),
        ):
            try:
                print(await action())
            except spectre.SpectreError as error:
                print(error.code)
        print(len(lab.fake.calls), "calls")

trio.run(main)
"""


@pytest.fixture(scope="module", params=["a007785", "97e9d39"])
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    command = ["git", "archive", request.param, "spectre", "adapters", "tests/support"]
    archive = subprocess.run(command, cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout does not have that release in its history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    (folder / "tests/__init__.py").touch()
    return folder


def test_a_released_worker_that_is_still_running_can_change_no_run_or_bill(store_url, release):
    with subprocess.Popen(
        [sys.executable, "-c", _RELEASED_WORKER, store_url],
        cwd=release,
        env={**os.environ, "PYTHONPATH": f"{release}{os.pathsep}{release / 'adapters'}"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as worker:
        assert worker.stdout.readline() == "ready\n"
        assert trio.run(count_runs, store_url) == 2
        # All that it can do to its Runs is to give them up.
        tables, runs = "epochs attempts balances run_commands pieces", "SELECT phase FROM runs"
        migrated = contents(store_url, tables), sorted(select(store_url, runs))
        said, _ = worker.communicate("\n", timeout=60)
    assert said.splitlines() == ["store_unavailable"] * 7 + ["2 calls"]
    assert (contents(store_url, tables), sorted(select(store_url, runs))) == migrated


@pytest.mark.postgres
async def test_a_transaction_that_is_in_the_way_is_named_and_loses_nothing(
    postgres_url, monkeypatch
):
    restoring.restore(postgres_url)
    brief = postgres._BEGIN_MIGRATING.replace("'3s'", "'20ms'")
    monkeypatch.setattr(postgres, "_BEGIN_MIGRATING", brief)
    with psycopg.connect(postgres_url) as backup:
        [(runs,)] = backup.execute("SELECT COUNT(*) FROM spectre.runs").fetchall()
        with pytest.raises(spectre.SpectreError, match=r"is as it was .* stop the older workers"):
            await count_runs(postgres_url)
    assert await count_runs(postgres_url) == runs


async def test_old_bills_are_reported_and_held_ones_are_listed(store_url):
    restoring.restore(store_url)
    bills = [
        json.loads(usage)
        for (usage,) in select(store_url, "SELECT usage FROM attempts WHERE standing = 'settled'")
    ]
    held = {
        id for (id,) in select(store_url, "SELECT run_id FROM attempts WHERE standing = 'held'")
    }
    async with Engine(store=store_url, adopts=False).running() as engine:
        runtime = spectre.Runtime(engine)
        dispatched = select(store_url, "SELECT run_id FROM runs WHERE phase = 'dispatched'")
        abandoned = {id for (id,) in dispatched} - {"handed over"}
        [whole], spending = await runtime.spend_report(by=()), await runtime.spending("forever")
        assert {run.id for run in await runtime.runs(held=True)} == held | abandoned
    assert held - abandoned
    assert abandoned - held
    estimated = sum(Decimal(bill["cost"] or 0) for bill in bills if bill["quality"] != "provider")
    assert whole.estimated.cost == estimated > 0
    assert (whole.exact.cost + estimated, whole.held) == (spending.spent.cost, spending.held)
    assert whole.unpriced_attempts == spending.unpriced_attempts


async def test_looking_at_a_store_neither_migrates_nor_creates_it(store_url):
    async def look():
        async with Engine(store=store_url, adopts=False, may=schema.May.ONLY_OPEN).running():
            pass

    assert (await raised(look())).code == "store_unavailable"
    restoring.restore(store_url)
    before = contents(store_url, f"{_TABLES} spectre_schema owners")
    assert (await raised(look())).code == "store_outdated"
    assert contents(store_url, f"{_TABLES} spectre_schema owners") == before
