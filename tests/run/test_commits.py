"""What a Run costs its store, in commits. Each one is a wait for the disk."""

import pytest

from tests.support.cluster import open_cluster
from tests.support.fake import DONE, Fake, collect, settle, usage

pytestmark = pytest.mark.mock_clock

ANSWER = ["Hello,", " world", usage(5, 2), DONE]


def lookup() -> str:
    return "Found."


def count_commits(cluster, link):
    commits = []
    link.after_write = lambda: commits.append(cluster.query("SELECT phase FROM runs")[0][0])
    return commits


@pytest.mark.parametrize("how", ["generate", "stream", "start"])
async def test_a_run_with_no_tools_makes_four_commits(how):
    async with open_cluster(Fake(ANSWER), tools=[lookup]) as cluster:
        worker = await cluster.worker()
        await settle()
        commits = count_commits(cluster, worker.link)
        handle = await getattr(worker, how)()
        if how != "generate":
            await collect(handle.follow() if how == "start" else handle)
        await settle()
        assert commits == ["pending", "dispatched", "answered", "completed"]
