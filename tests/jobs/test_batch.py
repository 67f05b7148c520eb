from collections import Counter

import attrs
import pytest
import trio
import trio.lowlevel

import spectre
from spectre._jobs.batch import Batch, Line
from spectre.adapter import ProviderCompleted, ProviderFailed
from tests.jobs.test_runner import JOB, OK, PRICED
from tests.support.cluster import open_cluster
from tests.support.fake import HANG, Fake, open_lab, refusal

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
        batch = Batch(worker.engine.jobs, worker.engine.capacity, "default", report, print)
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


def bad_gateway():
    return refusal(502, dispatch=spectre.Dispatch.UNKNOWN)


async def run_batch(lab, jobs=100, width=8, first=0, **options):
    """The count of each status, what the user was told, and the outages."""
    counts, said = Counter(), []

    async def report(outcome):
        counts[outcome.status] += 1

    batch = Batch(lab.engine.jobs, lab.engine.capacity, "default", report, said.append, **options)
    for number in range(first, jobs):
        await batch.add(Line(number, attrs.evolve(JOB, input=str(number))))
    await batch.run(width, 60)
    return counts, said, [outage.message for outage in batch.outages]


async def test_an_outage_costs_one_window_and_its_probes_and_the_rest_is_done_later():
    async with open_lab(*[OK] * 16, bad_gateway()) as lab:
        counts, said, [outage] = await run_batch(lab)
        assert counts == {"paid": 16, "in_doubt": 8 + 4}
        assert [words.rpartition("waiting ")[2] for words in said] == ["2 s", "4 s", "8 s", "16 s"]
        assert "lab/m has failed 12 jobs in a row" in outage

        lab.fake.scripts = [OK]
        assert await run_batch(lab) == ({"reused": 16, "in_doubt": 12, "paid": 72}, [], [])
        assert (await run_batch(lab, retry_in_doubt=True))[0] == {"reused": 88, "paid": 12}
        assert (len(lab.fake.calls), await lab.runtime.runs(held=True)) == (112, [])


async def test_a_batch_widens_again_once_a_probe_is_answered():
    async with open_lab(*[bad_gateway()] * 9, OK) as lab:
        began = trio.current_time()
        counts, _, outages = await run_batch(lab, jobs=50)
        assert (counts, outages) == ({"in_doubt": 9, "paid": 41}, [])
        assert trio.current_time() - began == pytest.approx(2 + 4 + 9 * 3)


async def test_scattered_failures_stop_nothing():
    async with open_lab(*[OK, OK, OK, bad_gateway()] * 25) as lab:
        assert await run_batch(lab) == ({"paid": 75, "in_doubt": 25}, [], [])


async def test_no_job_is_sent_before_retry_after():
    async with open_lab(
        refusal(429, retry_after=120), OK, retry=spectre.Retry(max_attempts=1)
    ) as lab:
        began = trio.current_time()
        assert (await run_batch(lab, jobs=2, width=1))[0] == {"failed": 1, "paid": 1}
        assert trio.current_time() - began == pytest.approx(120 + 3)


async def test_a_wait_that_is_too_long_stops_the_batch():
    async with open_lab(refusal(429, retry_after=7200), OK) as lab:
        counts, _, [outage] = await run_batch(lab, width=1)
    assert (counts, "asks for a wait of 7,200 s" in outage) == ({"failed": 1}, True)


async def test_a_job_that_falls_into_doubt_is_not_retried_by_the_same_batch():
    async def ignore(outcome):
        pass

    async with open_lab(bad_gateway()) as lab:
        batch = Batch(
            lab.engine.jobs,
            lab.engine.capacity,
            "default",
            ignore,
            print,
            retry_in_doubt=True,
        )
        for number in range(3):
            await batch.add(Line(number, JOB))
        await batch.run(1, 60)
        assert len(lab.fake.calls) == 1


@pytest.mark.parametrize(
    "scripts",
    [
        [["cu", ProviderFailed(spectre.SpectreError("provider_error", "it broke"))]],
        [*[bad_gateway()] * 5, OK] * 20,
    ],
    ids=["each fails for good after it has begun", "one in six is answered"],
)
async def test_other_kinds_of_outage_stop_the_batch_too(scripts):
    async with open_lab(*scripts) as lab:
        counts, _, outages = await run_batch(lab)
    assert (counts["in_doubt"] <= 20, len(outages)) == (True, 1)


async def test_stored_answers_are_given_during_an_outage():
    async with open_lab(*[OK] * 20, bad_gateway()) as lab:
        await run_batch(lab, first=80)
        assert (await run_batch(lab))[0] == {"in_doubt": 12, "reused": 20}


async def test_jobs_that_always_fail_do_not_block_the_rest_for_good():
    async with open_lab(refusal(500), retry=spectre.Retry(max_attempts=1)) as lab:
        assert (await run_batch(lab, jobs=20, width=1))[0] == {"failed": 7}
        lab.fake.scripts = [*[OK] * (7 + 13), refusal(500)]
        assert (await run_batch(lab, jobs=20, width=1))[0] == {"paid": 13, "failed": 7}
        assert (await run_batch(lab, jobs=20, first=7))[0] == {"reused": 13}


async def test_the_job_of_a_batch_that_was_just_killed_is_retried_at_the_users_word():
    async with open_cluster(Fake([HANG], OK, models=PRICED)) as cluster:
        killed, heir = await cluster.worker(), await cluster.worker()
        with trio.move_on_after(1):
            await killed.runtime.run_job(attrs.evolve(JOB, input="0"))
        await killed.crash()
        assert (await run_batch(heir, jobs=1, retry_in_doubt=True))[0] == {"paid": 1}
