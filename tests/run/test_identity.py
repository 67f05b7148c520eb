"""A Run's code sees its own caller's context variables, or else those of `open_runtime`."""

import contextvars

import pytest
import trio

import spectre
from tests.support.cluster import open_cluster
from tests.support.fake import DONE, Fake, asks, collect

pytestmark = pytest.mark.mock_clock

signed_in = contextvars.ContextVar("signed_in")


def watchers(seen):
    @spectre.tool(approval=True)
    async def refund() -> str:
        seen.append(signed_in.get())
        return "Paid."

    return {"tools": [refund], "guards": {"note": lambda result: seen.append(signed_in.get())}}


@pytest.mark.parametrize(("restarts", "expected"), [(False, "ada"), (True, "the service")])
async def test_an_approved_run_never_acts_as_its_approver(restarts, expected):
    options = watchers(seen := [])
    signed_in.set("the service")
    async with open_cluster(Fake([asks("refund")], [DONE]), **options) as cluster:
        worker, spare = await cluster.worker(), await cluster.worker()
        signed_in.set("ada")
        await worker.start(run_id="r", tools=["refund"], guard="note")
        await trio.sleep(1)
        if restarts:
            await worker.close()
            worker = spare
        signed_in.set("an administrator")
        await worker.user.run("r").approve("c1")
        await worker.user.run("r").result()
    assert seen == [expected] * 2


async def test_an_orphan_never_acts_as_the_follower_that_found_it():
    options = watchers(seen := [])
    signed_in.set("the service")
    retry = spectre.Retry(interrupted=True)
    async with open_cluster(Fake(["Ha", 100], [DONE]), retry=retry, **options) as cluster:
        owner, heir = await cluster.worker(), await cluster.worker()
        signed_in.set("ada")
        await owner.start(run_id="r", guard="note")
        await trio.sleep(1.1)
        await owner.close()
        signed_in.set("a follower")
        await collect(heir.user.run("r").follow())
    assert seen == ["the service"]
