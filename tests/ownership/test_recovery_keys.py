import pytest
import trio

from tests.support.cluster import open_cluster
from tests.support.fake import DONE, RESUMABLE, STARTED, Fake, usage

pytestmark = pytest.mark.mock_clock


async def test_an_orphan_waits_until_the_key_function_works_and_resumes_with_its_key():
    async def key():
        return vault["key"]

    vault, seen = {"key": "first"}, []
    fake = Fake([STARTED, "a", 5, "b", usage(1, 2), DONE], capabilities=RESUMABLE, api_key=key)
    async with open_cluster(fake) as cluster:
        owner = await cluster.worker()
        await owner.start(run_id="r")
        await trio.sleep(3)
        await owner.crash()
        vault.clear()
        heir = await cluster.worker()
        adapter = heir.engine.catalog.sources["lab"].adapter
        resume = adapter.resume
        adapter.resume = lambda *given: seen.append(adapter.endpoint.api_key()) or resume(*given)
        await trio.sleep(90)
        assert (seen, heir.slots) == ([], 0)
        vault["key"] = "second"
        assert (await heir.user.run("r").result()).text == "ab"
    assert seen == ["second"]
