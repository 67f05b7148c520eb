"""Writes `recorded` with the code of the first release, which is checked out at RELEASE:

    PYTHONPATH=RELEASE:RELEASE/adapters python tests/store/released/record.py

It refuses any other code. Run it only to add a case: a test that fails here has found a break.
"""

# ruff: noqa: E402
import functools
import json
import logging
import os
import subprocess
import tempfile
from pathlib import Path

import trio
import trio.testing

import spectre
import tests

# The release's own `tests.support` fits its code, and only this folder comes from here.
tests.__path__.append(str(Path(__file__).resolve().parents[2]))

from tests.store.kept.make import dump
from tests.store.released import history, identities, receipts, reopening
from tests.support import postgres
from tests.support.cluster import open_cluster
from tests.support.fake import Fake

RELEASE = "a007785"
_HEADER = "-- A store that Spectre 0.1.0 wrote, from record.py. Never edit it.\n"
_WIDTH = 160
# Besides those that followers were given: the start, and for one Run some that nobody could have.
_START = "1.0.0"
_MADE_UP = {"unsanitized": ["1.2.0", "1.3.0", "1.999.0", "2.0.0", "1.0.3"]}


def _run(function, *arguments, **options):
    clock = trio.testing.MockClock(autojump_threshold=0)
    return trio.run(functools.partial(function, *arguments, **options), clock=clock)


def _layout(value, indent=""):
    """JSON with each value on one line where it fits."""
    line, inner = json.dumps(value, ensure_ascii=False), indent + " "
    if len(line) <= _WIDTH or not isinstance(value, dict | list):
        return line
    if isinstance(value, list):
        items = [inner + _layout(one, inner) for one in value]
    else:
        items = [f"{inner}{_layout(name)}: {_layout(one, inner)}" for name, one in value.items()]
    return f"{line[0]}\n" + ",\n".join(items) + f"\n{indent}{line[-1]}"


def _write(name, text):
    (reopening.RECORDED / name).write_text(text, encoding="utf-8")


def _pg_dump(url):
    pg_dump = postgres.program("postgres").with_name("pg_dump")
    command = [pg_dump, "--inserts", "--no-owner", "--schema=spectre", url]
    readable = os.environ | {"PGOPTIONS": "-c bytea_output=escape"}
    lines = subprocess.check_output(command, env=readable, encoding="utf-8").splitlines(True)
    # Lines that start with a backslash are for psql, which does not load this.
    return [line for line in lines if not line.startswith(("--", "\\", "\n"))]


async def _fill(store):
    async with open_cluster(Fake(), store=store) as cluster, history.played(cluster) as cursors:
        if "://" in store:
            _write("postgres.sql", "".join([_HEADER, *_pg_dump(store)]))
        else:
            _write("sqlite.sql", "".join([_HEADER, *list(dump(cluster))[1:]]))
        places = {
            run_id: [_START, *(one.partition(".")[2] for one in given), *_MADE_UP.get(run_id, ())]
            for run_id, given in sorted(cursors.items())
        }
        return history.blobs(cluster), places


def _on_one_kind(empty):
    def reopened(function):
        with empty() as store:
            reopening.restore(store)
            return _run(function, store)

    def followed(wait):
        with empty() as store:
            return _run(reopening.followed, store, reopening.restore(store), places, wait=wait)

    with empty() as store:
        blobs, places = _run(_fill, store)
    cursors = followed(0)
    assert cursors == followed(120)
    functions = (reopening.as_found, reopening.carried_on, reopening.delivered)
    return {"blobs": blobs, "cursors": cursors} | {f.__name__: reopened(f) for f in functions}


class _SQLiteFile(tempfile.TemporaryDirectory):
    def __enter__(self):
        return f"{super().__enter__()}/runs.db"


def main():
    checkout = Path(spectre.__file__).parents[1]
    if subprocess.call(["git", "diff", "--quiet", RELEASE], cwd=checkout):
        raise SystemExit(f"{checkout} is not commit {RELEASE}: put that first in PYTHONPATH")
    logging.disable()  # The crashes are staged.
    functions = (identities.calls, identities.jobs, identities.providers, identities.local)
    found = {function.__name__: _run(function) for function in (*functions, receipts.receipts)}
    on_sqlite = _on_one_kind(_SQLiteFile)
    for name, value in (found | on_sqlite).items():
        _write(f"{name}.json", _layout(value) + "\n")
    with postgres.Server() as server:
        on_postgres = _on_one_kind(server.empty)
    assert not (unequal := [name for name in on_sqlite if on_sqlite[name] != on_postgres[name]]), (
        f"the two stores differ in {unequal}"
    )


if __name__ == "__main__":
    main()
