import attrs
import pytest
import trio

import spectre
from spectre._jobs.batch import Batch, Line
from spectre.adapter import ProviderCompleted
from tests.jobs.test_runner import JOB, OK, PRICED
from tests.support.cluster import open_cluster
from tests.support.fake import HANG, Fake, refusal

pytestmark = pytest.mark.mock_clock


async def after_another_worker(*scripts, crash=False, patience=60):
    """The statuses of a batch whose first job another worker has, and the calls that were made."""
    outcomes = []

    async def report(outcome):
        outcomes.append((outcome.line.number, outcome.status))

    async with open_cluster(Fake(*scripts, models=PRICED)) as cluster:
        other, worker = await cluster.worker(), await cluster.worker()
        with trio.move_on_after(0.01):
            await other.runtime.run_job(JOB)
        if crash:
            await other.crash()
        batch = Batch(worker.engine.jobs, "default", report, keep_incomplete=True)
        await batch.add(Line(1, JOB))
        await batch.add(Line(2, attrs.evolve(JOB, input="ho")))
        await batch.run(1, patience)
    return outcomes, len(cluster.fake.calls)


async def test_another_workers_job_is_waited_for_last():
    assert await after_another_worker([20, *OK], OK) == ([(2, "paid"), (1, "reused")], 2)


async def test_the_wait_is_bounded():
    assert await after_another_worker([HANG], OK) == ([(2, "paid"), (1, "in_flight")], 2)


async def test_an_incomplete_answer_that_was_waited_for_is_not_paid_again():
    cut = [20, "cu", ProviderCompleted(spectre.Finish.LENGTH)]
    assert await after_another_worker(cut, OK) == ([(2, "paid"), (1, "incomplete")], 2)


async def test_a_dead_workers_unsent_job_counts_as_paid_by_the_one_that_sends_it():
    outcomes, _ = await after_another_worker(refusal(429), OK, crash=True)
    assert outcomes == [(2, "paid"), (1, "paid")]
