"""Many Runs that want an owner at once, and Runs that no Runtime can take."""

import asyncio

import pytest
import trio

import spectre
from spectre._ownership import adoption
from tests.support.cluster import open_cluster
from tests.support.fake import DONE, HANG, MODEL, Fake, asks, settle, usage

pytestmark = pytest.mark.mock_clock


class Asking(Fake):
    """It asks for these calls in each Run's first step, and answers in the second."""

    def __init__(self, *calls, **provider):
        super().__init__([usage(10, 2), asks(*calls)], ["Done.", usage(20, 3), DONE], **provider)

    def script_for(self, request):
        return self.scripts[len(request.messages) > 1]


def approved_tool(slow_key=None):
    ran = []

    @spectre.tool(approval=True, idempotent=True)
    async def act(context: spectre.ToolContext) -> str:
        ran.append(context.key)
        await trio.sleep(HANG if context.key == slow_key else 0)
        return "ok"

    return act, ran


async def leave_waiting(cluster, keys, tools, model=MODEL, **options):
    """A waiting Run for each of these keys, whose Runtime has closed. Returns their addresses."""
    owner, addresses = await cluster.worker(**options), []
    for key in keys:
        run = await owner.runtime.instance(key).start("hi", model=model, tools=tools)
        addresses.append((key, run.id))
    await settle()
    await owner.close()
    return addresses


async def approve(cluster, addresses):
    operator = await cluster.worker(providers=[], tools=[])
    for key, run_id in addresses:
        await operator.runtime.instance(key).run(run_id).approve("c1")


async def test_keys_take_turns_at_adoption():
    act, ran = approved_tool()
    async with open_cluster(Asking("act"), tools=[act]) as cluster:
        await approve(cluster, await leave_waiting(cluster, ["busy"] * 40 + ["other"], [act]))
        await cluster.worker()
        await trio.sleep(2)
    assert len(ran) == 41
    assert ran.index("other") < 10


async def test_a_backlog_longer_than_a_page_hides_no_other_keys_run(monkeypatch):
    monkeypatch.setattr(adoption, "_PAGE", 4)
    act, ran = approved_tool(slow_key="busy")
    async with open_cluster(Asking("act"), tools=[act]) as cluster:
        await approve(cluster, await leave_waiting(cluster, ["busy"] * 12 + ["other"], [act]))
        await cluster.worker(limits=spectre.Limits(max_streams_per_instance=2))
        await trio.sleep(2)
    assert sorted(ran) == ["busy", "busy", "other"]


@pytest.mark.parametrize("trouble", ["hangs", "raises"])
async def test_orphans_do_not_pile_up_on_a_key_function_or_hold_up_closing(trouble):
    async def key():
        if is_broken:
            fetches.append(trio.current_time())
            await trio.sleep(HANG if trouble == "hangs" else 0)
            raise ValueError
        return "key"

    (act, ran), is_broken, fetches = approved_tool(), False, []
    async with open_cluster(Asking("act", api_key=key), tools=[act]) as cluster:
        await approve(cluster, await leave_waiting(cluster, [f"k{n}" for n in range(30)], [act]))
        is_broken, heir = True, await cluster.worker()
        await trio.sleep(2.5)
        closing_at = trio.current_time()
        await heir.close()
        assert trio.current_time() == closing_at
    assert (0 < len(fetches) <= 12, ran) == (True, [])


async def test_decisions_that_come_together_read_no_more_than_those_that_come_apart():
    act, _ = approved_tool()
    async with open_cluster(Asking(*["act"] * 12), tools=[act]) as cluster:
        addresses = await leave_waiting(cluster, ["user"] * 2, [act])
        operator = await cluster.worker(providers=[], tools=[])
        apart, together = (operator.user.run(run_id) for _, run_id in addresses)
        queries, read = [], operator.link.read
        operator.link.read = lambda asked: queries.extend(asked) or read(asked)
        for number in range(1, 13):
            await apart.approve(f"c{number}")
        one_by_one = len(queries)
        async with trio.open_nursery() as nursery:
            for number in range(1, 13):
                nursery.start_soon(together.approve, f"c{number}")
        assert len(queries) - one_by_one < 1.5 * one_by_one
        assert (await together.status()).calls_to_approve == ()


@pytest.mark.parametrize("erase", ["delete", "prune"])
@pytest.mark.parametrize("owner_left", ["to wait", "by crashing"])
async def test_a_run_whose_tool_no_runtime_has_can_be_cancelled_and_erased(owner_left, erase):
    async def dropped() -> str:
        await trio.sleep(HANG)

    act, ran = approved_tool()
    fake = Asking("act" if owner_left == "to wait" else "dropped")
    async with open_cluster(fake, tools=[act, dropped]) as cluster:
        await (owner := await cluster.worker()).start(tools=[act, dropped], run_id="r")
        await settle()
        await owner.crash()
        user = (await cluster.worker(tools=[act])).user
        if owner_left == "to wait":
            await user.run("r").approve("c1")
        await trio.sleep(30)
        await user.run("r").cancel()
        await (user.run("r").delete() if erase == "delete" else user.prune())
        assert (list(await user.runs()), ran, len(fake.calls)) == ([], [], 1)
        assert cluster.query("SELECT COUNT(*) FROM entries") == [(0,)]


async def test_a_step_that_was_waiting_for_its_key_when_its_owner_died_is_not_in_doubt():
    async def key():
        await trio.sleep(HANG if looked and not crashed else 0)
        return "key"

    async def look() -> str:
        looked.append(True)
        return "ok"

    looked, crashed = [], False
    async with open_cluster(fake := Asking("look", api_key=key), tools=[look]) as cluster:
        await (owner := await cluster.worker()).start(tools=[look], run_id="r")
        await trio.sleep(1)
        assert (looked, len(fake.calls)) == ([True], 1)
        await owner.crash()
        crashed = True
        result = await (await cluster.worker()).user.run("r").result()
    assert (result.text, result.usage.total_tokens, len(fake.calls)) == ("Done.", 35, 2)
    assert [attempt.held for attempt in result.attempts] == [False, False]


@pytest.mark.sqlite_only
async def test_orphans_whose_key_fails_do_not_keep_their_users_other_runs_out():
    async def key():
        if is_broken:
            raise ValueError
        return "k"

    (act, ran), is_broken = approved_tool(), False
    bad, good = Asking("act", api_key=key, name="bad"), Asking("act")
    async with open_cluster(good, tools=[act], providers=[bad.provider, good.provider]) as cluster:
        waiting = await leave_waiting(cluster, ["user"] * 70, [act], "bad/m")
        waiting += await leave_waiting(cluster, ["user"], [act])
        await approve(cluster, waiting)
        is_broken = True
        await cluster.worker()
        await trio.sleep(30)
    assert ran == ["user"]


@pytest.mark.parametrize(
    "error", [asyncio.CancelledError(), BaseExceptionGroup("", [SystemExit(1)])], ids=repr
)
async def test_a_key_function_that_raises_anything_only_delays_an_adoption(error):
    def key():
        if is_broken:
            raise error
        return "k"

    (act, ran), is_broken = approved_tool(), False
    async with open_cluster(Asking("act", api_key=key), tools=[act]) as cluster:
        await approve(cluster, await leave_waiting(cluster, ["user"], [act]))
        is_broken = True
        await cluster.worker()
        await trio.sleep(3)
        is_broken = False
        await trio.sleep(5)
    assert ran == ["user"]
