from decimal import Decimal

import attrs
import pytest
import trio

import spectre
from spectre import Allowance, Job, Model, Prices, TokenCount
from spectre.adapter import ProviderCompleted
from tests.support.cluster import open_cluster
from tests.support.fake import DONE, HANG, MODEL, Fake, open_lab, raised, refusal, reset, usage

pytestmark = pytest.mark.mock_clock

PRICED = [Model("m", prices=Prices(input=1000, output=10_000))]
OK = [1, "ok", 2, usage(10, 2), DONE]
JOB = Job(task="t", model=MODEL, input="hi", max_output_tokens=10, reuse_for=600)


async def test_an_answer_is_reused_within_its_time_and_a_hit_does_not_extend_it():
    async with open_cluster(Fake(OK, models=PRICED)) as cluster:
        one, other = (await cluster.worker()).runtime, (await cluster.worker()).runtime
        first = await one.run_job(JOB)
        await trio.sleep(599)
        hit = await other.run_job(JOB)
        await trio.sleep(2)
        again = await other.run_job(JOB)
        spent = (await one.spending()).spent.cost
    assert [done.reused for done in (first, hit, again)] == [False, True, False]
    assert (first.cost, first.avoided_cost) == (Decimal("0.03"), 0)
    assert (hit.cost, hit.avoided_cost, hit.avoided_usage.total_tokens) == (0, first.cost, 12)
    assert (hit.result, hit.expires_at) == (first.result, first.expires_at)
    assert (first.expires_at - first.created_at).total_seconds() == 600
    assert (first.measurement.first_token, first.measurement.phases["generate"]) == (1, 3)
    assert (hit.measurement.first_token, hit.input_count) == (None, None)
    assert (spent, len(cluster.fake.calls)) == (Decimal("0.06"), 2)


async def test_the_memory_store_keeps_an_answer_past_retention():
    async with open_lab(OK) as lab:
        await lab.runtime.run_job(JOB)
        await trio.sleep(300)
        assert (await lab.runtime.run_job(JOB)).reused


@pytest.mark.parametrize(("stored", "asked"), [(None, None), (None, 600), (600, None)])
async def test_reuse_needs_the_consent_of_both_callers(stored, asked):
    async with open_lab(OK) as lab:
        await lab.runtime.run_job(attrs.evolve(JOB, reuse_for=stored))
        assert not (await lab.runtime.run_job(attrs.evolve(JOB, reuse_for=asked))).reused


@pytest.mark.parametrize(
    ("change", "same"),
    [
        ({"task": "u"}, False),
        ({"revision": "2"}, False),
        ({"input": "ho"}, False),
        ({"instructions": "Be brief"}, False),
        ({"max_output_tokens": 11}, False),
        ({"context": [spectre.Chunk("a", "A")]}, False),
        ({"context": [spectre.Chunk("a", "A")], "max_context_bytes": 0}, True),
        ({"max_cost": 5, "max_input_tokens": 99, "reuse_for": 60}, True),
    ],
)
async def test_the_fingerprint_covers_only_what_can_change_the_answer(change, same):
    async with open_lab(OK, models=PRICED) as lab:
        first = await lab.runtime.run_job(JOB)
        second = await lab.runtime.run_job(attrs.evolve(JOB, **change))
    assert (second.fingerprint == first.fingerprint, second.reused) == (same, same)


async def test_other_weights_or_another_key_get_their_own_answer():
    async with open_lab(OK) as lab:
        await lab.runtime.run_job(JOB)
        assert not (await lab.runtime.run_job(JOB, key="other")).reused
        lab.fake.identity = {"digest": "new"}
        assert not (await lab.runtime.run_job(JOB)).reused


async def test_of_many_callers_one_pays_and_the_rest_wait():
    done = []

    async def run(worker):
        done.append(await worker.runtime.run_job(attrs.evolve(JOB, reuse_for=None), wait=True))

    async with open_cluster(Fake(OK)) as cluster:
        workers = [await cluster.worker() for _ in range(3)]
        async with trio.open_nursery() as nursery:
            for worker in workers * 40:
                nursery.start_soon(run, worker)
    assert (sum(not one.reused for one in done), len(cluster.fake.calls)) == (1, 1)


@pytest.mark.parametrize("wait", [False, 1])
async def test_a_job_goes_on_without_its_caller_and_is_in_flight_meanwhile(wait):
    async with open_lab(OK) as lab:
        with trio.move_on_after(0.5):
            await lab.runtime.run_job(JOB)
        error = await raised(lab.runtime.run_job(JOB, wait=wait))
        assert (error.code, error.retryable) == ("job_in_flight", True)
        assert (await lab.runtime.run_job(JOB, wait=5)).reused


@pytest.mark.parametrize("script", [["half", reset()], [reset()]])
async def test_a_job_in_doubt_never_expires_and_runs_again_once_resolved(script):
    async with open_lab(script, OK, retry=spectre.Retry(unknown=True)) as lab:
        assert (await raised(lab.runtime.run_job(JOB))).code == "provider_truncated"
        await trio.sleep(10**6)
        await lab.runtime.prune(older_than=0)
        error = await raised(lab.runtime.run_job(JOB, wait=True))
        assert (error.code, error.retryable, len(lab.fake.calls)) == ("job_in_flight", False, 1)
        await lab.runtime.instance().run(error.run_id).resolve()
        assert (await lab.runtime.run_job(JOB)).result.text == "ok"


async def test_a_crash_leaves_the_job_in_doubt():
    async with open_cluster(Fake([HANG], OK)) as cluster:
        owner, heir = await cluster.worker(), await cluster.worker()
        with trio.move_on_after(1):
            await owner.runtime.run_job(JOB)
        await owner.crash()
        error = await raised(heir.runtime.run_job(JOB, wait=True))
    assert ("ended as ambiguous" in error.message, len(cluster.fake.calls)) == (True, 1)


CUT = [1, "cu", ProviderCompleted(spectre.Finish.LENGTH)]


@pytest.mark.parametrize(
    "change", [{"revision": "2"}, {"max_output_tokens": 20}, {"max_cost": 5}], ids=str
)
async def test_an_incomplete_answer_stands_until_the_revision_or_a_limit_changes(change):
    finish = spectre.Finish.LENGTH
    script, job = [1, "cu", ProviderCompleted(finish)], attrs.evolve(JOB, reuse_for=None)
    async with open_cluster(Fake(script, OK, models=PRICED)) as cluster:
        runtime = (await cluster.worker()).runtime
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(lambda: runtime.run_job(job, wait=True))
        await trio.sleep(1000)
        again = await runtime.run_job(job)
        assert (again.result.finish, again.reused, again.expires_at) == (finish, True, None)
        assert len(cluster.fake.calls) == 1
        assert (await runtime.run_job(attrs.evolve(job, **change))).result.text == "ok"


@pytest.mark.parametrize("change", [{"revision": "2"}, {"max_cost": 5}], ids=str)
@pytest.mark.parametrize("finish", [spectre.Finish.LENGTH, spectre.Finish.CONTENT_FILTER])
async def test_an_unasked_cut_raises_again_without_paying(finish, change):
    job = attrs.evolve(JOB, max_output_tokens=None, reuse_for=None)
    async with open_cluster(Fake(["cu", ProviderCompleted(finish)], OK, models=PRICED)) as cluster:
        runtime = (await cluster.worker()).runtime
        first = await raised(runtime.run_job(job))
        await trio.sleep(1000)
        again = await raised(runtime.run_job(job))
        for error in (first, again):
            assert (error.code, error.reason) == ("incomplete_output", finish)
            assert (error.partial_text, error.attempts[0].usage) == ("cu", first.usage)
        assert (len(cluster.fake.calls), again.usage.cost) == (1, 0)
        assert (await runtime.run_job(attrs.evolve(job, **change))).result.text == "ok"


async def test_an_answer_that_an_allowance_cut_short_is_replaced_once_there_is_room():
    job = attrs.evolve(JOB, max_output_tokens=None)
    async with open_lab(CUT, OK) as lab:
        await lab.runtime.set_allowance(Allowance(total_tokens=10))
        for _ in range(2):
            assert (await raised(lab.runtime.run_job(job))).partial_text == "cu"
        await lab.runtime.set_allowance(Allowance(total_tokens=1000))
        assert (await lab.runtime.run_job(job)).result.text == "ok"


async def test_an_answer_is_not_saved_if_the_server_changed_during_the_call():
    async def restart():
        await trio.sleep(2)
        lab.fake.identity = {"started": "2"}

    async with open_lab(OK) as lab, trio.open_nursery() as nursery:
        lab.fake.identity = {"started": "1"}
        nursery.start_soon(restart)
        first = await lab.runtime.run_job(JOB)
        assert (first.result.details, first.expires_at) == ({"server_changed": True}, None)
        lab.fake.identity = {"started": "1"}
        assert [(await lab.runtime.run_job(JOB)).reused for _ in range(2)] == [False, True]


async def test_a_job_is_measured_whether_it_is_paid_for_reused_or_failed():
    async with open_lab([1, "a", 2, "b", 4, DONE], [5, "c"]) as lab:
        paid, reused = [(await lab.runtime.run_job(JOB)).measurement for _ in range(2)]
        other = attrs.evolve(JOB, input="ho")
        failed, in_doubt = [(await raised(lab.runtime.run_job(other))).measurement for _ in "12"]
    assert (paid.first_token, paid.output_span, paid.total) == (1, 2, 7)
    assert (paid.ended_at - paid.started_at).total_seconds() == 7
    assert [one.called for one in (paid, reused, failed, in_doubt)] == [True, False, True, False]
    assert (reused.output_span, failed.phases["generate"]) == (None, 5)


async def test_a_job_is_held_to_the_window_that_the_server_states():
    async with open_lab(OK) as lab:
        lab.fake.count = TokenCount(600, spectre.CountBasis.ESTIMATE, window=100)
        await lab.runtime.run_job(JOB)
        error = await raised(lab.runtime.run_job(attrs.evolve(JOB, input="word " * 100)))
    assert [call.request.context_tokens for call in lab.fake.calls] == [100]
    assert (error.code, "takes 100" in error.message) == ("request_rejected", True)


@pytest.mark.parametrize("status", [401, 429])
async def test_a_refusal_frees_the_job_and_its_money(status):
    once = spectre.Retry(max_attempts=1)
    async with open_lab(refusal(status), OK, models=PRICED, retry=once) as lab:
        await lab.runtime.set_allowance(Allowance(cost="0.11", per="day"))
        assert (await raised(lab.runtime.run_job(JOB))).status == status
        assert (await lab.runtime.run_job(JOB)).cost == Decimal("0.03")


@pytest.mark.parametrize(
    ("count", "bound", "expected"),
    [
        (TokenCount(70), 90, (70, "provider")),
        (None, 90, (90, "bound")),
        (TokenCount(70, spectre.CountBasis.ESTIMATE), 90, (90, "bound")),
        (refusal(429), None, (5, "estimate")),
        (None, None, (5, "estimate")),
    ],
)
async def test_the_best_count_is_labelled_and_reserved(count, bound, expected):
    async with open_lab(OK, models=[Model("m", input_token_bound=bound)]) as lab:
        lab.fake.count = count
        tight = attrs.evolve(JOB, max_input_tokens=expected[0] - 1)
        assert f"(by the {expected[1]})" in (await raised(lab.runtime.run_job(tight))).message
        await lab.runtime.set_allowance(Allowance(total_tokens=expected[0] + 9))
        assert (await raised(lab.runtime.run_job(JOB))).code == "budget_exhausted"
        await lab.runtime.set_allowance()
        assert attrs.astuple((await lab.runtime.run_job(JOB)).input_count)[:2] == expected
        assert [call.request.context_tokens for call in lab.fake.calls] == [expected[0] + 10]


async def test_a_refused_count_sends_nothing_and_shows_no_key():
    fake = Fake(OK, api_key="sk-secret-value")
    fake.count = spectre.SpectreError("provider_error", "bad key sk-secret-value", status=401)
    async with open_lab(fake=fake) as lab:
        error = await raised(lab.runtime.run_job(JOB))
    assert (error.dispatch, "secret" in error.message, fake.calls) == ("not_sent", False, [])


async def test_max_cost_needs_prices_unless_the_model_is_self_hosted():
    capped = attrs.evolve(JOB, max_cost="0.1")
    async with open_lab(OK, models=PRICED) as lab:
        assert (await raised(lab.runtime.run_job(capped))).code == "budget_exhausted"
    async with open_lab(OK) as lab:
        assert (await raised(lab.runtime.run_job(capped))).code == "price_required"
    async with open_lab(fake=Fake(OK, self_hosted=True)) as lab:
        assert (await lab.runtime.run_job(capped)).cost is None


async def test_another_profile_does_not_pay_for_the_job_again():
    async with open_lab(fake=Fake(OK, api_key="one", profiles={"spare": "two"})) as lab:
        await lab.runtime.run_job(JOB)
        assert (await lab.runtime.run_job(attrs.evolve(JOB, profile="spare"))).reused


async def test_a_bound_that_the_prompt_plainly_passes_is_not_believed():
    async with open_lab(OK, models=[Model("m", input_token_bound=90)]) as lab:
        count = (await lab.runtime.run_job(attrs.evolve(JOB, input="word" * 1000))).input_count
    assert (count.tokens >= 1000, count.basis) == (True, "estimate")
