"""Leases go by the store's clock, which can be set, and which runs on while a machine sleeps."""

import pytest
import trio

from tests.support import cluster as clusters
from tests.support.cluster import open_cluster
from tests.support.fake import DONE, Fake, raised

pytestmark = pytest.mark.mock_clock

SLOW = ["a", *[1, "b"] * 30, DONE]


def set_clock(monkeypatch, seconds):
    monkeypatch.setattr(clusters, "MIDNIGHT", clusters.MIDNIGHT + seconds)


@pytest.mark.parametrize("step", [4, 7, 60, 3_000, -60])
@pytest.mark.parametrize("when", [0.1, 3.2])
async def test_a_step_of_the_clock_cuts_no_live_run(step, when, monkeypatch):
    async with open_cluster(Fake(SLOW)) as cluster:
        workers = [await cluster.worker() for _ in range(2)]
        for number, worker in enumerate(workers):
            await worker.start(run_id=str(number))
        await trio.sleep(when)
        set_clock(monkeypatch, step)
        for number, other in enumerate(reversed(workers)):
            assert len((await other.user.run(str(number)).result()).text) == 31
        assert cluster.query("SELECT fence FROM runs") == [(1,), (1,)]


async def test_owners_renew_at_once_for_a_runtime_that_opens_after_the_step(monkeypatch):
    async with open_cluster(Fake(SLOW)) as cluster:
        await (await cluster.worker()).start(run_id="r")
        await trio.sleep(0.1)
        set_clock(monkeypatch, 60)
        await trio.sleep(0.3)
        assert len((await (await cluster.worker()).user.run("r").result()).text) == 31


async def test_a_dead_owners_run_is_still_adopted_a_lease_after_the_step(monkeypatch):
    async with open_cluster(Fake(SLOW)) as cluster:
        owner, other = await cluster.worker(), await cluster.worker()
        await owner.start(run_id="r")
        await trio.sleep(2)
        await owner.crash()
        set_clock(monkeypatch, 60)
        stepped_at = trio.current_time()
        assert (await raised(other.user.run("r").result())).code == "interrupted"
        assert 10 <= trio.current_time() - stepped_at < 12
