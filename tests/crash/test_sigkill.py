"""An owner is killed at each boundary. `Side.outcome` checks what holds at all of them."""

from decimal import Decimal

import pytest
import trio

import spectre
from tests.crash.owner import OPTIONS
from tests.crash.scene import HIDING, PIECES, stage, until

# 12 tokens in and 3 out, at the owner's prices.
BILL = Decimal("0.018")


async def test_stream_killed_before_dispatch_is_never_sent(store_url):
    async with stage(store_url, "unread") as scene:
        await scene.kill()
        async with scene.restart():
            for side in scene.sides:
                last = await side.outcome()
                assert (last.kind, last.remote_status) == ("interrupted", "not_started")
                assert (side.provider.calls, await side.money()) == ([], (0, 0))


async def test_started_run_killed_before_dispatch_is_sent_once(store_url):
    # Told to wait ten minutes, the owner rests with its second attempt reserved and unsent.
    async with stage(store_url, gated=False, refusals={"generate": 503}) as scene:
        for side in scene.sides:

            async def is_waiting(side=side):
                return len((await side.run.status()).attempts) == 2

            await until(is_waiting)
        await scene.kill()
        for side in scene.sides:
            side.provider.refusals.clear()
        async with scene.restart():
            for side in scene.sides:
                attempts = (await side.outcome()).result.attempts
                assert [attempt.dispatch for attempt in attempts] == ["refused", "answered"]
                assert await side.money() == (BILL, 0)


async def test_run_killed_after_dispatch_is_ambiguous_and_keeps_its_reservation(store_url):
    async with stage(store_url) as scene:
        for side in scene.sides:
            await side.provider.job()
        before = [await side.money() for side in scene.sides]
        await scene.kill()
        async with scene.restart():
            for side, money in zip(scene.sides, before, strict=True):
                assert (await side.outcome()).kind == "ambiguous"
                assert (side.provider.calls, await side.money()) == (["generate"], money)
                await side.run.resolve(billed=False)
                assert await side.money() == (0, 0)


@pytest.mark.parametrize("pieces", [PIECES, HIDING], ids=["mid-text", "inside a hidden block"])
async def test_run_killed_while_answering_is_resumed_if_it_can_be(store_url, pieces):
    async with stage(store_url, pieces=pieces) as scene:
        resumable, plain = scene.sides
        job = await resumable.say_first_piece()
        await plain.say_first_piece()
        reserved = await resumable.money()
        await scene.kill()
        job.advance()
        async with scene.restart() as runtime:
            await resumable.provider.until(lambda: resumable.provider.resumed_after)
            assert await resumable.money() == reserved
            job.finish()
            resumed = await resumable.outcome()
            assert (resumed.epoch, resumable.provider.resumed_after) == (2, [2])

            last = await plain.outcome()
            assert (last.kind, last.partial_text) == ("interrupted", "Hello,")
            assert last.usage.quality == "estimated"
            assert await plain.money() == (last.usage.cost, 0) > (0, 0)

            resumable.provider.gated = False
            whole = await runtime.instance().generate("Greet me", model="resumable/m", **OPTIONS)
        for field in ("text", "reasoning", "finish", "usage", "message"):
            assert getattr(resumed.result, field) == getattr(whole, field)
        assert await resumable.money() == (whole.usage.cost, 0)


async def test_recovery_that_is_refused_a_resume_reconciles(store_url):
    async with stage(store_url, pieces=HIDING, refusals={"resume": 400}) as scene:
        side = scene.resumable
        job = await side.say_first_piece()
        await scene.plain.say_first_piece()
        await scene.kill()
        job.finish()
        async with scene.restart():
            result = (await side.outcome()).result
        assert side.provider.calls == ["generate", "resume", "poll"]
        assert (result.usage.quality, await side.money()) == ("provider", (result.usage.cost, 0))


async def test_run_killed_between_the_milestones_is_guarded_and_committed(store_url):
    async with stage(store_url, "block", gated=False) as scene:
        for side in scene.sides:
            await side.hear("inference_completed")
        await scene.kill()
        async with scene.restart():
            for side in scene.sides:
                assert (await side.outcome()).epoch == 1
                assert (side.provider.calls, await side.money()) == (["generate"], (BILL, 0))
        assert sorted(result.run_id for result in scene.guarded) == ["plain", "resumable"]


async def test_cancel_pending_at_the_kill_is_obeyed(store_url):
    async with stage(store_url) as scene:
        jobs = [await side.say_first_piece() for side in scene.sides]
        await scene.freeze()
        for side in scene.sides:

            async def is_cancelled(side=side):
                return (await side.run.status()).state == "cancelled"

            async with trio.open_nursery() as nursery:
                nursery.start_soon(side.run.cancel, "enough")
                await until(is_cancelled)
                nursery.cancel_scope.cancel()
        await scene.kill()
        assert jobs[0].status == "in_progress"
        async with scene.restart():
            endings = [await side.outcome() for side in scene.sides]
        assert [last.remote_status for last in endings] == ["confirmed", "closed"]
        for last in endings:
            assert (last.kind, last.partial_text) == ("cancelled", "Hello,")
            assert last.usage.cost > 0
        assert scene.resumable.provider.calls == ["generate", "cancel", "poll"]


async def test_steer_pending_at_the_kill_begins_one_new_epoch(store_url):
    verdicts = []

    async def steer(side, pending):
        try:
            verdicts.append(await side.run.steer("In short", epoch=1))
        except spectre.SpectreError as error:
            verdicts.append(error.code)
            pending.set()

    async with stage(store_url) as scene:
        jobs = [await side.say_first_piece() for side in scene.sides]
        await scene.freeze()
        async with trio.open_nursery() as nursery:
            for side in scene.sides:
                side.provider.gated = False
                # Of two steers, the one that is refused proves that the other is committed.
                pending = trio.Event()
                nursery.start_soon(steer, side, pending)
                nursery.start_soon(steer, side, pending)
                await pending.wait()
            await scene.kill()
            async with scene.restart():
                endings = [await side.outcome() for side in scene.sides]
        assert verdicts == ["stale_epoch", "stale_epoch", 2, 2]
        assert jobs[0].status == "cancelled"
        for side, last in zip(scene.sides, endings, strict=True):
            first, second = last.result.attempts
            assert (last.epoch, second.usage.cost) == (2, BILL)
            assert first.usage.cost > 0
            assert "In short" in str(side.provider.jobs[1].body)
