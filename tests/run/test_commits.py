"""What a Run costs its store, in commits. Each one is a wait for the disk."""

import pytest

import spectre
from tests.support.cluster import open_cluster
from tests.support.fake import DONE, Fake, collect, raised, settle, usage

pytestmark = pytest.mark.mock_clock

ANSWER = ["Hello,", " world", usage(5, 2), DONE]


def lookup() -> str:
    return "Found."


def count_commits(cluster, link):
    commits = []
    link.after_write = lambda: commits.append(cluster.query("SELECT phase FROM runs")[0][0])
    return commits


async def commits_of(how, *scripts, **options):
    guards = {"any": lambda result: True}
    async with open_cluster(Fake(*scripts), tools=[lookup], guards=guards) as cluster:
        worker = await cluster.worker()
        await settle()
        commits = count_commits(cluster, worker.link)
        handle = await getattr(worker, how)(**options)
        if how != "generate":
            await collect(handle.follow() if how == "start" else handle)
        await settle()
        return list(commits)


async def test_generate_commits_its_intent_with_its_reservation():
    assert await commits_of("generate", ANSWER) == ["dispatched", "completed"]


@pytest.mark.parametrize("how", ["stream", "start"])
async def test_a_run_whose_caller_holds_a_handle_is_pending_first(how):
    assert await commits_of(how, ANSWER) == ["pending", "dispatched", "completed"]


async def test_an_answer_is_stored_before_a_guard_sees_it():
    commits = await commits_of("generate", ANSWER, guard="any")
    assert commits == ["dispatched", "answered", "completed"]


async def test_an_allowance_that_another_runtime_has_just_set_holds():
    async with open_cluster(Fake(ANSWER)) as cluster:
        worker, operator = await cluster.worker(), await cluster.worker()
        await worker.generate()  # It has met no allowance, so it no longer looks for one.
        await operator.user.set_allowance(spectre.Allowance(total_tokens=7))
        assert (await worker.failure()).code == "budget_exhausted"
        assert len(cluster.fake.calls) == 1


@pytest.mark.parametrize("closes", [False, True])
async def test_a_generate_whose_admission_lost_its_reply_holds_no_bill(closes):
    async with open_cluster(Fake(ANSWER)) as cluster:
        worker = await cluster.worker()
        await settle()
        worker.link.lose_replies = 1
        assert (await worker.failure(run_id="r")).code == "store_unavailable"
        if closes:
            await worker.close()
        error = await raised((await cluster.worker()).user.run("r").result())
        assert (error.code, cluster.fake.calls) == ("interrupted", [])
        assert [(one.dispatch, one.held) for one in error.attempts] == [("not_sent", False)]
