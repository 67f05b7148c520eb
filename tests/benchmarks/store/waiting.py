"""A fleet whose Runs wait for a rate: how well it keeps to it, and what the waiting costs."""

import os
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.benchmarks.store.quota import Quota

_OVERLOAD = 5
_SECONDS_OFFERED, _KILL_AT = 12, 6
_TOKENS_OF_A_CALL = 165  # on average
_HEAVY = ["heavy-1", "heavy-2", "heavy-3"]
_PATIENCE = 180
_TOGETHER = 0.1  # Runs that are called at once reach the provider in any order, within this time.


def overload(bench, delay, binding, **rate):
    """Three keys offer five times the rate, and now and then a light key makes one call."""
    quota = Quota(**rate)
    allowed = min(quota.requests, quota.tokens / _TOKENS_OF_A_CALL) / quota.per
    with quota.serving() as url, tempfile.NamedTemporaryFile("r") as journal:
        fleet = bench.fleet(delay=delay, provider=url, rate=rate)
        load = {"seconds": _SECONDS_OFFERED, "keys": _HEAVY, "journal": journal.name}
        for worker in fleet.workers:
            # The first is killed, and the light keys' calls are made at the last.
            light = {"light_every": 1.5} if worker is fleet.workers[-1] else {}
            fleet.tell(worker, "offer", each_second=_OVERLOAD * allowed / 3, **load, **light)
        time.sleep(_KILL_AT)
        fleet.workers[0].kill()
        give_up = time.monotonic() + _PATIENCE
        live = "SELECT 1 FROM spectre.runs WHERE owner IS NOT NULL LIMIT 1"
        while bench.query(fleet, live) and time.monotonic() < give_up:
            time.sleep(0.5)
        acknowledged = [line.split() for line in journal]
    states = dict(bench.query(fleet, "SELECT run_id, state FROM spectre.runs"))
    print(f"with {binding} as the limit: {dict(Counter(states.values()))}")

    refused = sum(not one.served for one in quota.arrivals)
    words = f"{refused} of {len(quota.arrivals):,} requests got a 429 (under 1%)"
    yield words, refused < len(quota.arrivals) / 100

    yield f"{(used := quota.used()):.1%} of the quota was used (above 90%)", used > 0.9

    # An answer that was under way at the killed worker is begun again.
    lost = sum(states.get(run_id) != "completed" for _, run_id, *_ in acknowledged)
    yield f"{lost} of {len(acknowledged):,} acknowledged Runs did not complete (none)", not lost

    arrived = {one.run_id: one.at for one in quota.arrivals if one.served}
    light = [(*map(float, at), arrived[one]) for key, one, *at in acknowledged if key not in _HEAVY]

    def ahead(waits):
        served = (quota.served(start, end) for start, end in waits)
        return sorted(sum(one.key in _HEAVY for one in each) for each in served)

    every = ahead((asked, sent) for asked, _, sent in light)
    print(f"heavy calls served between a light `start` and its request: {every}")
    # Calls that were on their way when it was queued, or were called with it, did not overtake it.
    most = ahead((queued + _TOGETHER, sent - _TOGETHER) for _, queued, sent in light)[-1]
    turns = 2 * len(_HEAVY)
    yield f"at most {most} of them overtook it in the queue (two turns: {turns})", most <= turns


def idle(bench, delay, runs=10_000, seconds=10):
    """One worker has all the Runs. The database's share is that of all its processes."""
    fleet = bench.fleet(delay=delay, workers=1, rate={"requests": 1, "per": 86_400})
    backends = "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"

    def shares():
        pids = [pid for (pid,) in bench.query(fleet, f"{backends} AND pid <> pg_backend_pid()")]
        before = _cpu_seconds(pids)
        [worker] = fleet.ask_all("idle", seconds=seconds)
        return worker, (_cpu_seconds(pids) - before) / seconds

    print("with no Runs, the worker took {:.1%} of a core, and PostgreSQL {:.1%}".format(*shares()))
    fleet.ask_all("load", seconds=0.001, at_once=1)
    began = time.monotonic()
    fleet.ask_all("start", count=runs)
    print(f"{runs:,} Runs were queued in {time.monotonic() - began:.0f} s")
    time.sleep(3)
    worker, database = shares()
    assert bench.query(fleet, "SELECT count(*) FROM spectre.queue") == [(runs,)]
    words = f"with those, the worker took {worker:.1%}, and PostgreSQL {database:.1%} (under 5%)"
    yield words, worker + database < 0.05


def _cpu_seconds(pids):
    stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    return sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")
