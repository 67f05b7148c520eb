"""A Run whose owner is alive in another process."""

from tests.crash.scene import HIDING, stage


async def test_second_process_follows_with_no_gap_or_repeat(store_url):
    async with stage(store_url, pieces=HIDING) as scene:
        for side in scene.sides:
            job = await side.say_first_piece()
            job.advance(2)
            assert (await side.hear("delta")).text == " dear"
            job.finish()
            assert (await side.outcome()).epoch == 1


async def test_second_process_steers_and_then_cancels(store_url):
    async with stage(store_url) as scene:
        for side, remote_status in zip(scene.sides, ["confirmed", "closed"], strict=True):
            await side.say_first_piece()
            assert await side.run.steer("In short") == 2
            assert (await side.hear("superseded")).partial_text == "Hello,"
            (await side.provider.job(1)).advance()
            assert (await side.hear("delta")).epoch == 2
            await side.run.cancel()
            last = await side.outcome()
            assert (last.kind, last.epoch, last.remote_status) == ("cancelled", 2, remote_status)
        assert [job.status for job in scene.resumable.provider.jobs] == ["cancelled"] * 2
