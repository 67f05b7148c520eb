import gc

import pytest
import trio

import spectre
from tests.support.cluster import open_cluster
from tests.support.fake import (
    DONE,
    HANG,
    MODEL,
    Fake,
    collect,
    kinds,
    open_lab,
    raised,
    settle,
    text_of,
)

pytestmark = pytest.mark.mock_clock

WORDS = ["Ünï ", "côdé ", "🐢 ", "text ", "here"]
PACED = [*(step for word in WORDS for step in (0.3, word)), DONE]


async def test_a_started_run_drains_itself_whatever_its_followers_do():
    async with open_lab(PACED, limits=spectre.Limits(max_buffer_events=1)) as lab:
        run = await lab.start()
        async with run.follow() as events:
            await anext(events)
        async with run.follow() as idle:
            head = await anext(idle)
            assert (await run.result()).text == "".join(WORDS)
            assert text_of([head, *await collect(idle)]) == "".join(WORDS)


async def test_reconnecting_after_every_event_leaves_no_gap_and_no_repeat():
    async with open_cluster(Fake(PACED)) as cluster:
        workers = [await cluster.worker(), await cluster.worker(providers=[])]
        await workers[0].start(run_id="r")
        events = []
        while not events or events[-1].kind != "result":
            run = workers[len(events) % 2].user.run("r")
            async with run.follow(after=events[-1].cursor if events else None) as follower:
                events.append(await anext(follower))
        assert await collect(run.follow(after=events[-1].cursor)) == []
    assert text_of(events) == "".join(WORDS)
    assert kinds(events).count("inference_completed") == 1


async def test_a_follower_elsewhere_is_under_a_second_behind():
    async with open_cluster(Fake([3.01, "a", HANG])) as cluster:
        owner, other = await cluster.worker(), await cluster.worker()
        await owner.start(run_id="r")
        async with other.user.run("r").follow() as events:
            assert (await anext(events)).text == "a"
        assert trio.current_time() < 4.01


async def test_a_follower_is_told_to_clear_its_text_between_epochs():
    async with open_lab(["First", HANG], ["Second", DONE]) as lab:
        run = await lab.start()
        async with run.follow() as follower:
            first = await anext(follower)
            await run.steer("Shorter")
            events = [first, *await collect(follower)]
        later, newest = await collect(run.follow(first.cursor)), await collect(run.follow())
    assert [(event.kind, event.epoch) for event in events] == [
        ("delta", 1),
        ("superseded", 1),
        ("delta", 2),
        ("inference_completed", 2),
        ("result", 2),
    ]
    assert [event.sequence for event in events] == [1, 2, 3, 4, 5]
    assert (kinds(later), text_of(newest)) == (kinds(events[1:]), "Second")


async def test_a_cursor_from_anywhere_else_is_refused():
    async with open_lab(["é", DONE]) as lab:
        one, two = await lab.start(run_id="one"), await lab.start()
        cursor = (await collect(one.follow()))[0].cursor
        uid = cursor.split(".")[0]
        assert (await raised(collect(two.follow(cursor)))).code == "invalid_cursor"
        for bad in ("", "nonsense", 7, f"{uid}.9.0.0", f"{uid}.1.1.0"):
            assert (await raised(collect(one.follow(bad)))).code == "invalid_cursor"
        await one.delete()
        again = await lab.start(run_id="one")
        assert (await raised(collect(again.follow(cursor)))).code == "invalid_cursor"


async def test_followers_are_bounded_and_a_dropped_one_frees_its_seat():
    async with open_lab(["a", HANG], limits=spectre.Limits(max_waiters=1)) as lab:
        run = await lab.start()
        await anext(follower := run.follow())
        assert (await raised(anext(run.follow()))).code == "too_many_waiters"
        del follower
        gc.collect()
        await settle()
        assert (await anext(run.follow())).text == "a"


async def test_repeating_a_run_id_makes_no_second_call():
    async with open_cluster(Fake([5, "a", DONE]), limits=spectre.Limits(max_streams=1)) as cluster:
        one, two = await cluster.worker(), await cluster.worker()
        for worker in (one, one, two):
            await worker.start(run_id="r")
        with trio.move_on_after(1):
            await two.generate(run_id="r")
        assert (await two.generate(run_id="r", budget=spectre.Budget(attempts=9))).text == "a"
        for clash in (
            two.start("other", run_id="r"),
            two.start(run_id="r", temperature=1),
            two.stream(run_id="r"),
        ):
            assert (await raised(clash)).code == "run_exists"
    assert len(cluster.fake.calls) == 1


async def test_one_key_cannot_reach_anothers_runs():
    async with open_lab(["a", HANG], ["b", DONE]) as lab:
        stream = await lab.stream(run_id="r")
        await anext(reader := aiter(stream))
        other = lab.runtime.instance("other")
        run = other.run("r")
        uses = (
            run.status(),
            run.result(),
            run.cancel(),
            run.steer("x"),
            run.resolve(),
            run.delete(),
        )
        for use in (*uses, anext(run.follow())):
            assert (await raised(use)).code == "run_not_found"
        assert (await raised(other.resume(stream))).code == "stale_stream_handle"
        assert (await other.runs(), await other.prune()) == ([], 0)
        assert (await other.generate("hi", model=MODEL, run_id="r")).text == "b"
        status = await lab.user.run("r").status()
        assert (status.state, status.usage.output_tokens) == ("running", 1)
        await reader.aclose()


async def test_runs_are_deleted_by_id_key_and_age_and_the_ledger_stays():
    async with open_cluster(
        Fake(["secret", DONE], ["secret", DONE], [], ["secret", DONE], [HANG])
    ) as cluster:
        worker = await cluster.worker()
        user, runtime = worker.user, worker.runtime
        await worker.generate(run_id="by-id")
        await worker.generate(run_id="old")
        await worker.failure(run_id="held")
        await trio.sleep(100)
        await worker.generate(run_id="new")
        live = await worker.start(run_id="live")
        await settle()
        before = await user.spending()

        assert (await raised(live.delete())).code == "run_active"
        await user.run("by-id").delete()
        assert await runtime.prune(older_than=50) == 1
        assert {run.id for run in await runtime.runs()} == {"held", "new", "live"}
        assert [run.id for run in await runtime.runs(state="running")] == ["live"]
        assert await user.prune() == 2
        assert await user.spending() == before
        assert cluster.query("SELECT COUNT(*) FROM epochs") == [(1,)]
        assert cluster.query("SELECT COUNT(*) FROM attempts") == [(5,)]

        await user.run("held").resolve(billed=False)
        assert (await user.spending()).held.total_tokens == before.held.total_tokens / 2
