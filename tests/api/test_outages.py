"""What a caller is told when the store goes away in the middle of its call."""

import pytest
import trio

from spectre._store import views
from tests.support.cluster import open_cluster
from tests.support.fake import DONE, HANG, Fake, collect, raised

pytestmark = pytest.mark.mock_clock


@pytest.mark.parametrize(("timeout", "waited"), [(0, 1), (5, 5)])
async def test_a_result_keeps_its_timeout_while_the_store_is_down(timeout, waited, monkeypatch):
    async with open_cluster(Fake(["a", HANG])) as cluster:
        owner, other = await cluster.worker(), await cluster.worker()
        await owner.start(run_id="r")
        locate = views.locate

        async def locate_and_go_down(*arguments):
            uid = await locate(*arguments)
            other.link.down = True
            return uid

        monkeypatch.setattr(views, "locate", locate_and_go_down)
        began = trio.current_time()
        error = await raised(other.user.run("r").result(timeout=timeout))
        assert (error.code, trio.current_time() - began) == ("wait_timeout", waited)


async def test_a_committed_steer_rides_out_a_short_outage():
    async with open_cluster(Fake(["a", HANG], ["b", DONE])) as cluster:
        owner = await cluster.worker()
        stream = await owner.stream()
        await anext(reader := aiter(stream))

        async def outage():
            while not cluster.query("SELECT 1 FROM run_commands"):
                await trio.lowlevel.checkpoint()
            owner.link.down = True
            await trio.sleep(2)
            owner.link.down = False

        async with trio.open_nursery() as nursery:
            nursery.start_soon(outage)
            steered = await stream.steer("shorter")
        assert ((await steered.result()).text, (await anext(reader)).kind) == ("b", "superseded")


async def test_a_steer_whose_commit_loses_its_reply_happens_once():
    async with open_cluster(Fake(["a", HANG], ["b", DONE])) as cluster:
        owner = await cluster.worker()
        stream = await owner.stream()
        await anext(reader := aiter(stream))
        owner.link.lose_replies = 1
        steered = await stream.steer("shorter")
        assert ((await steered.result()).text, (await anext(reader)).kind) == ("b", "superseded")
    assert len(cluster.fake.calls) == 2


async def test_closing_a_follower_ends_its_wait_for_the_store():
    async with open_cluster(Fake(["a", HANG])) as cluster:
        owner, other = await cluster.worker(), await cluster.worker()
        await owner.start(run_id="r")
        await anext(follower := other.user.run("r").follow())
        other.link.down = True

        async def close():
            await trio.sleep(1.5)
            await follower.aclose()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(close)
            with trio.fail_after(2):
                assert await collect(follower) == []


@pytest.mark.parametrize("outage", [11, 12.5, 14])
async def test_a_runtime_that_opens_just_after_an_outage_takes_no_live_run(outage):
    async with open_cluster(Fake(["a", 20, "b", DONE])) as cluster:
        owner = await cluster.worker()
        run = await owner.start()
        await trio.sleep(1)
        owner.link.down = True
        await trio.sleep(outage)
        owner.link.down = False
        await trio.sleep(0.3)
        await cluster.worker()
        assert (await run.result()).text == "ab"
