"""The owner of a turn is killed just before and just after each of its commits."""

import contextlib
import multiprocessing
import signal
from decimal import Decimal
from pathlib import Path

import attrs
import pytest
import trio

import spectre
from tests.crash import turn, turn_owner
from tests.support import chat
from tests.support.fake import collect, text_of
from tests.support.server import serve

# Each owner is a fork of one process that has done the importing, which is most of the work.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [turn_owner.__name__, "spectre._api.runtime", "spectre_adapters.openai_chat"]
)

# Each commit, with the step, the phase and the last entry that it leaves.
COMMITS = {
    "the admission": "1 pending -",
    "the intent of step 1": "1 dispatched -",
    "the answer of step 1": "1 tools called",
    "the intent of look": "1 tools started",
    "the result of look": "1 tools returned",
    "the intent of pay": "1 tools started",
    "the result of pay": "1 tools returned",
    "the intent of step 2": "2 dispatched returned",
    "the answer of step 2": "2 tools asked",
    "the start of the wait": "2 waiting asked",
    "the approval": "2 tools approved",
    "the adoption": "2 tools approved",
    "the intent of refund": "2 tools started",
    "the result of refund": "2 tools returned",
    "the intent of step 3": "3 dispatched returned",
    "the answer of step 3": "3 completed returned",
}
# Until it is admitted, there is no Run.
KILLS = [f"{side} {commit}" for commit in COMMITS for side in ("before", "after")][1:]
IN_DOUBT = {
    "after the intent of pay": ("pay", ["look"]),
    "before the result of pay": ("pay", ["look", "pay"]),
    "after the intent of refund": ("refund", ["look", "pay"]),
    "before the result of refund": ("refund", ["look", "pay", "refund"]),
}
BILL = Decimal("0.018")  # 12 tokens in and 3 out


@attrs.define
class Scene:
    store: str
    journal: Path
    url: str = ""
    asked: list = attrs.Factory(list)  # the step of each request that the provider got

    async def answer(self, request, reply):
        self.asked.append(step := turn.step_of(request.json))
        names = turn.CALLS[step - 1]
        await reply.send(chat.frame(f"Step {step}.") + (turn.calling(names) if names else b""))
        finish = "tool_calls" if names else "stop"
        await reply.send(chat.frame(finish=finish, usage=(12, 3)) + chat.END)

    @property
    def effects(self):
        return [name for _, name in turn.effects(self.journal)]

    async def run_owner(self, side, number, *, again=True):
        """Gives its exit code, and the places that its commits took the Run to."""
        places = FORKS.SimpleQueue()
        arguments = (self.store, self.url, self.journal, again, side, number, places)
        owner = FORKS.Process(target=turn_owner.run, args=arguments)
        await trio.to_thread.run_sync(owner.start)
        with contextlib.closing(owner), contextlib.closing(places):
            try:
                await trio.lowlevel.wait_readable(owner.sentinel)
            except trio.Cancelled:
                owner.kill()
                raise
            finally:
                owner.join()
            return owner.exitcode, [places.get() for _ in iter(places.empty, True)]

    async def kill(self, when, *, again=True):
        side, commit = when.split(" ", 1)
        number = list(COMMITS).index(commit) + 1
        ending = await self.run_owner(side, number, again=again)
        assert ending == (-signal.SIGKILL, list(COMMITS.values())[: number - (side == "before")])

    async def recover(self):
        """Let another Runtime end the Run. Gives its status, once the sums are checked."""
        async with turn_owner.open_runtime(self.store, self.url, self.journal) as runtime:
            run, seen = runtime.instance().run("turn"), []
            async for event in run.follow():
                seen.append(event)
                if event.kind == "approval_needed":
                    await run.approve(event.call.id)
            returned = [event.result.call_id for event in seen if event.kind == "tool_returned"]
            assert returned == ["look", "pay", "refund"][: len(returned)]
            status, spending = await run.status(), await runtime.instance().spending()
            if status.result:
                assert text_of(await collect(run.follow())) == "Step 1.Step 2.Step 3."
        settled = [one.usage.cost or 0 for one in status.attempts if not one.held]
        assert spending.spent.cost == sum(settled)
        assert bool(spending.held.cost) == any(one.held for one in status.attempts)
        return status


@contextlib.asynccontextmanager
async def stage(store, folder):
    scene = Scene(store, folder / "journal")
    scene.journal.touch()
    with trio.fail_after(60):
        async with serve(scene.answer) as server:
            scene.url = f"{server.url}/v1"
            yield scene


async def test_the_list_of_commits_is_whole(store_url, tmp_path):
    async with stage(store_url, tmp_path) as scene:
        assert await scene.run_owner("never", 0) == (0, list(COMMITS.values()))
    assert (scene.asked, scene.effects) == ([1, 2, 3], ["look", "pay", "refund"])


@pytest.mark.parametrize("when", [when for when in KILLS if when not in IN_DOUBT])
async def test_another_owner_finishes_the_turn_and_repeats_only_what_was_lost(
    when, store_url, tmp_path
):
    async with stage(store_url, tmp_path) as scene:
        await scene.kill(when)
        status = await scene.recover()
    assert status.result.text == "Step 3."
    looks = 1 + (when == "before the result of look")
    assert scene.effects == ["look"] * looks + ["pay", "refund"]
    for step in (1, 2, 3):
        # Nothing that is stored can tell these two apart, so both leave a ledger row.
        unsent = when == f"after the intent of step {step}"
        lost = when == f"before the answer of step {step}"
        *cut, last = (one for one in status.attempts if one.step == step)
        assert (scene.asked.count(step), len(cut)) == (1 + lost, unsent + lost)
        assert (last.usage.cost, last.cause) == (BILL, "owner_lost" if cut else None)
        assert all(one.held or one.usage.cost > 0 for one in cut)


@pytest.mark.parametrize("when", IN_DOUBT)
async def test_a_tool_that_may_have_run_is_not_run_again(when, store_url, tmp_path):
    name, effects = IN_DOUBT[when]
    async with stage(store_url, tmp_path) as scene:
        await scene.kill(when)
        status = await scene.recover()
    assert (status.state, status.error.code) == ("ambiguous", "tool_in_doubt")
    assert ([call.name for call in status.calls_in_doubt], scene.effects) == ([name], effects)
    assert [one.step for one in status.attempts] == scene.asked
    assert status.usage.cost == BILL * len(scene.asked)
    assert "cut off" in status.error.messages[-1].content[-1].content[0].text


@pytest.mark.parametrize("when", ["after the start of the wait", "before the approval"])
async def test_a_run_that_waits_needs_no_owner_and_holds_no_money(when, store_url, tmp_path):
    async with stage(store_url, tmp_path) as scene:
        await scene.kill(when)
    async with spectre.open_runtime(store=store_url) as onlooker:
        [status], spending = await onlooker.instance().runs(), await onlooker.instance().spending()
    assert (status.state, [call.name for call in status.calls_to_approve]) == (
        "waiting",
        ["refund"],
    )
    assert (spending.spent.cost, spending.held.cost, scene.effects) == (
        2 * BILL,
        0,
        ["look", "pay"],
    )


async def test_without_the_option_a_lost_step_ends_the_turn_with_its_history(store_url, tmp_path):
    async with stage(store_url, tmp_path) as scene:
        await scene.kill("before the answer of step 2", again=False)
        status = await scene.recover()
    assert status.state in ("interrupted", "ambiguous")  # A checkpoint may have landed.
    assert [message.role for message in status.error.messages] == ["assistant", "tool"]
    assert (scene.asked, scene.effects) == ([1, 2], ["look", "pay"])
