import pytest
import trio

from tests.support.cluster import open_cluster
from tests.support.fake import (
    DONE,
    HANG,
    MODEL,
    RESUMABLE,
    STARTED,
    Fake,
    collect,
    kinds,
    open_lab,
    raised,
)

pytestmark = pytest.mark.mock_clock


async def test_an_observer_sees_throttled_progress_and_each_ending_after_its_commit():
    slow = [STARTED, *[1.1, "secret "] * 11, HANG]
    async with open_lab(slow, ["secret", DONE]) as lab, lab.user.observe() as observer:
        run = await lab.start()
        await trio.sleep(0.1)
        await lab.runtime.instance("other").generate("hi", model=MODEL)
        progress = [await anext(observer), await anext(observer)]
        assert trio.current_time() == 10
        await run.steer("Shorter")
        superseded, terminal = await anext(observer), await anext(observer)
        assert (await run.status()).state == terminal.state == "completed"
    assert [(p.kind, p.output_bytes) for p in progress] == [
        ("progress_committed", n) for n in (28, 63)
    ]
    assert kinds([superseded, terminal]) == ["attempt_superseded", "terminal_committed"]
    assert (terminal.run_id, terminal.epoch, len(progress[0].request_id_digest)) == (run.id, 2, 64)
    for private in ("secret", "req-1"):
        assert private not in repr([*progress, superseded, terminal])


async def test_an_observer_that_never_reads_keeps_the_newest_and_slows_nothing():
    async with open_lab([DONE]) as lab, lab.runtime.observe() as observer:
        for number in range(260):
            await lab.generate(run_id=str(number))
        assert trio.current_time() == 0
    assert [seen.run_id for seen in await collect(observer)] == [str(n) for n in range(4, 260)]
    assert observer.dropped == 4


async def test_an_observer_is_told_of_a_handover_and_then_ends():
    async with open_cluster(Fake([STARTED, "a", HANG], capabilities=RESUMABLE)) as cluster:
        worker = await cluster.worker()
        async with worker.runtime.observe() as observer:
            await worker.start()
            await trio.sleep(1)
            await worker.close()
            assert kinds(await collect(observer)) == ["stream_interrupted"]


async def test_an_observer_that_was_not_entered_says_so():
    async with open_lab() as lab:
        assert "async with" in (await raised(anext(lab.runtime.observe()))).message
