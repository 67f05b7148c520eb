"""Batches in the store's queue."""

import attrs
import pytest
import trio

import spectre
from spectre import Limits, Rate
from spectre._jobs.batch import Batch, Line
from tests.jobs.test_batch import run_batch
from tests.jobs.test_runner import JOB, OK, PRICED
from tests.support.cluster import open_cluster
from tests.support.fake import Fake, refusal

pytestmark = pytest.mark.mock_clock


class Strict(Fake):
    """Refuses a request with 429 if it is over the rate."""

    def __init__(self, requests, per):
        super().__init__(models=PRICED, rate=Rate(requests=requests, per=per))
        self.requests, self.per, self.served, self.refused = requests, per, [], 0

    def script_for(self, request):
        now = trio.current_time()
        if sum(at > now - self.per for at, _ in self.served) >= self.requests:
            self.refused += 1
            return refusal(429)
        self.served.append((now, request.messages[-1].text))
        return OK


async def test_two_batches_under_a_rate_get_no_429_and_fail_no_line():
    async def work(worker, first):
        counts, said, outages = await run_batch(worker, first=first, jobs=first + 15)
        assert (counts, len(said), outages) == ({"paid": 15}, 1, [])

    async with open_cluster(fake := Strict(5, 10)) as cluster, trio.open_nursery() as nursery:
        for first in (0, 15):
            nursery.start_soon(work, await cluster.worker(), first)
    assert (len(fake.served), fake.refused) == (30, 0)
    assert fake.served[-1][0] - fake.served[0][0] < 60


async def test_a_chat_call_of_the_same_key_overtakes_a_batch():
    async with open_cluster(fake := Strict(1, 5)) as cluster, trio.open_nursery() as nursery:
        nursery.start_soon(run_batch, await cluster.worker(), 8)
        chat = (await cluster.worker()).runtime.instance("default")
        await trio.sleep(2)
        assert len(await chat.runs(state="queued")) == 7
        await chat.generate("chat", model="lab/m")
    assert [text for _, text in fake.served].index("chat") == 1


async def test_a_job_that_times_out_in_the_queue_asks_again():
    async with open_cluster(fake := Strict(1, 10), limits=Limits(queue_timeout=4)) as cluster:
        counts, _, outages = await run_batch(await cluster.worker(), jobs=4)
    assert (counts, outages, len(fake.calls)) == ({"paid": 4}, [], 4)


async def test_a_batch_that_is_wider_than_the_queue_fails_no_line():
    async with open_cluster(Strict(1, 5), limits=Limits(max_queued=1)) as cluster:
        assert (await run_batch(await cluster.worker(), jobs=4))[0] == {"paid": 4}


async def test_a_batch_gives_up_when_no_turn_comes_in_its_patience():
    async with open_cluster(Strict(1, 3600), limits=Limits(queue_timeout=25)) as cluster:
        counts, _, [outage] = await run_batch(await cluster.worker(), jobs=10, width=1)
    assert counts == {"paid": 1, "failed": 1}
    assert "no room for this batch (queue_timeout)" in outage


@pytest.mark.parametrize("at_once", [False, True])
async def test_a_stopped_batch_leaves_nothing_for_another_worker_to_pay_for(at_once):
    reported = []

    async def report(outcome):
        reported.append(outcome.status)

    async with open_cluster(fake := Strict(1, 30)) as cluster:
        worker, heir = await cluster.worker(), await cluster.worker()
        batch = Batch(worker.engine.jobs, worker.engine.capacity, "default", report, print)
        for number in range(6):
            await batch.add(Line(number, attrs.evolve(JOB, input=str(number))))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(batch.run, 4, 60)
            await trio.sleep(4 if at_once else 1)  # The first job takes three seconds.
            batch.stopping, stopped = True, trio.current_time()
            if at_once:
                nursery.cancel_scope.cancel()
        assert trio.current_time() - stopped < 2.5
        await worker.close()
        await trio.sleep(45)
        assert (reported, len(fake.calls)) == (["paid"], 1)
        assert {run.state for run in await heir.runtime.runs()} == {"completed", "cancelled"}

        fake.requests = 100
        roomy = attrs.evolve(fake.provider, rate=Rate(requests=100))
        again = await run_batch(await cluster.worker(providers=[roomy]), jobs=6)
        assert again[0] == {"reused": 1, "paid": 5}


async def test_a_stopped_batch_cancels_no_other_callers_run():
    async def ignore(outcome):
        pass

    async with open_cluster(Strict(1, 10)) as cluster:
        worker, other = await cluster.worker(), await cluster.worker()
        await worker.generate()
        beside = await worker.start()
        batch = Batch(worker.engine.jobs, worker.engine.capacity, "default", ignore, print)
        await batch.add(Line(1, JOB))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(other.runtime.run_job, JOB)
            await trio.sleep(1)
            nursery.start_soon(batch.run, 1, 60)
            await trio.sleep(1)
            batch.stopping = True
        await beside.result()
        assert {run.state for run in await other.runtime.runs()} == {spectre.RunState.COMPLETED}
