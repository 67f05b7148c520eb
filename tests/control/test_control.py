import pytest
import trio

import spectre
from spectre import Budget, Message, RemoteStatus
from spectre._store import format
from spectre._store.records import Steer
from tests.support.cluster import open_cluster
from tests.support.fake import (
    DONE,
    HANG,
    RESUMABLE,
    STARTED,
    Fake,
    collect,
    kinds,
    open_lab,
    raised,
    settle,
    text_of,
    usage,
)

pytestmark = pytest.mark.mock_clock

SECOND = ["Second", usage(20, 1), DONE]


async def test_a_cancel_is_committed_before_the_provider_hears_and_is_idempotent():
    async with open_lab([STARTED, "Once", HANG]) as lab:
        states = []

        async def on_cancel():
            states.append((await run.status()).state)
            return RemoteStatus.CONFIRMED

        lab.fake.on_cancel = on_cancel
        run = await lab.start()
        await settle()
        await run.cancel("Stop was pressed")
        await run.cancel("again")
        status = await run.status()
    assert (states, lab.fake.cancels) == (["cancelled"], ["req-1"])
    assert (status.remote_status, status.error.partial_text) == ("confirmed", "Once")
    assert status.error.message.endswith("Stop was pressed")


async def fail():
    raise OSError


@pytest.mark.parametrize("on_cancel", [fail, trio.sleep_forever])
async def test_a_remote_cancel_that_fails_is_ambiguous(on_cancel):
    async with open_lab(["Once", HANG]) as lab:
        lab.fake.on_cancel = on_cancel
        stream = await lab.stream()
        reader = aiter(stream)
        await anext(reader)
        await stream.cancel()
        [event] = await collect(reader)
    assert (event.kind, event.remote_status) == ("cancelled", "ambiguous")


async def test_a_call_that_never_reached_the_model_costs_nothing():
    async def not_started():
        return RemoteStatus.NOT_STARTED

    async with open_lab([HANG]) as lab:
        lab.fake.on_cancel = not_started
        run = await lab.start()
        await settle()
        await run.cancel()
        assert (await run.status()).usage.total_tokens == 0


async def test_a_steer_ends_the_old_stream_and_continues_the_conversation():
    limits = spectre.Limits(max_streams=1)
    async with open_lab(["<think>x</think>First", HANG], SECOND, limits=limits) as lab:
        old = await lab.stream("Tell me")
        reader = aiter(old)
        await anext(reader)
        new = await old.steer("Shorter")
        [superseded] = await collect(reader)
        assert len(lab.fake.calls) == 1
        events = await collect(new)
    assert (superseded.partial_text, superseded.next_epoch) == ("First", 2)
    assert (superseded.remote_status, superseded.usage.quality) == ("closed", "estimated")
    assert (new.run_id, new.epoch, events[0].epoch, events[0].sequence) == (old.run_id, 2, 2, 1)
    result = events[-1].result
    assert text_of(events) == result.text == "Second"
    assert result.usage.input_tokens == superseded.usage.input_tokens + 20
    assert lab.fake.calls[1].request.messages == (
        Message("user", "Tell me"),
        Message("assistant", "First"),
        Message("user", "Shorter"),
    )


async def test_a_steer_before_dispatch_makes_one_call():
    async with open_lab(SECOND) as lab:
        old = await lab.stream()
        new = await old.steer("Shorter")
        assert (await new.result()).usage.input_tokens == 20
        [event] = await collect(old)
    assert (event.remote_status, len(lab.fake.calls)) == ("not_started", 1)


async def test_an_old_handle_acts_on_its_own_epoch_only():
    async with open_lab(["First", HANG], [5, *SECOND]) as lab:
        async with await lab.stream() as old:
            await anext(reader := aiter(old))
            new = await old.steer("Shorter")
            await old.cancel()
            assert (await raised(old.steer("Again"))).code == "stale_epoch"
            assert (await raised(old.result())).kind == "superseded"
        del reader
        assert (await new.result()).text == "Second"


async def test_a_refused_steer_leaves_the_original_running():
    async with open_lab(["First", 5, " half", DONE]) as lab:
        stream = await lab.stream(budget=Budget(attempts=1))
        head = await anext(reader := aiter(stream))
        assert (await raised(stream.steer("Shorter"))).code == "budget_exhausted"
        assert (await raised(stream.steer(" "))).code == "invalid_request"
        events = [head, *await collect(reader)]
    assert text_of(events) == events[-1].result.text == "First half"
    assert len(events[-1].result.attempts) == 1


async def test_steers_share_the_deadline():
    async with open_lab(["First", HANG]) as lab:
        run = await lab.start(budget=Budget(duration=50))
        await trio.sleep(30)
        assert await run.steer("Shorter") == 2
        assert (await raised(run.result())).code == "deadline_exceeded"
    assert trio.current_time() == 50


async def test_generate_follows_a_steer_of_its_run(nursery):
    async with open_lab(["First", HANG], SECOND) as lab:

        @nursery.start_soon
        async def steer():
            await trio.sleep(1)
            await lab.user.run("r").steer("Shorter", epoch=1)

        assert (await lab.generate(run_id="r")).text == "Second"


@pytest.mark.parametrize("turns", range(12))
async def test_a_steer_whose_caller_is_cancelled_leaves_no_stream_unowned(turns):
    async with open_lab(["First", 5, DONE], SECOND) as lab:
        old, new = await lab.stream(), []
        await anext(reader := aiter(old))
        async with trio.open_nursery() as nursery:

            @nursery.start_soon
            async def steer():
                new.append(await old.steer("Shorter"))

            for _ in range(turns):
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
        last = (await collect(reader))[-1]
        for stream in new:
            await stream.result()
        await trio.sleep(1)
        state = (await lab.user.run(old.run_id).status()).state
        assert lab.slots == 0
    assert state == ("completed" if new or last.kind == "result" else "cancelled")


async def test_commands_from_another_runtime_take_effect_within_a_second():
    async with open_cluster(Fake(["First", HANG], ["Second", HANG])) as cluster:
        owner, other = await cluster.worker(), await cluster.worker(providers=[])
        await anext(reader := aiter(await owner.stream(run_id="r")))
        run, began = other.user.run("r"), trio.current_time()
        assert await run.steer("Shorter") == 2
        assert kinds(await collect(reader)) == ["superseded"]
        await run.cancel()
        assert trio.current_time() - began < 1
        assert cluster.fake.connections == 0
        status = await run.status()
    assert (status.state, status.epoch, status.error.partial_text) == ("cancelled", 2, "Second")


async def test_a_refusal_reaches_the_runtime_that_steered():
    async with open_cluster(Fake(["First", 5, DONE])) as cluster:
        owner, other = await cluster.worker(), await cluster.worker()
        await owner.start(run_id="r", budget=Budget(attempts=1))
        await settle()
        assert (await raised(other.user.run("r").steer("Shorter"))).code == "budget_exhausted"
        assert (await other.user.run("r").result()).text == "First"


async def test_a_committed_cancel_beats_an_answer_that_its_owner_has_in_hand():
    async with open_cluster(Fake(["a", gate := trio.Event(), [usage(3, 1), DONE]])) as cluster:
        owner, other = await cluster.worker(), await cluster.worker()
        run = await owner.start(run_id="r")
        await settle()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(other.user.run("r").cancel)
            await settle()
            gate.set()
        error = await raised(run.result())
    assert (error.kind, error.usage.quality, error.usage.total_tokens) == (
        "cancelled",
        "provider",
        4,
    )


async def test_a_steer_that_no_owner_takes_up_is_withdrawn():
    async with open_cluster(Fake([STARTED, "a", 100, DONE], capabilities=RESUMABLE)) as cluster:
        owner, onlooker = await cluster.worker(), await cluster.worker(providers=[])
        await owner.start(run_id="r")
        await trio.sleep(1)
        await owner.crash()
        assert (await raised(onlooker.user.run("r").steer("Shorter"))).code == "wait_timeout"
        assert (await (await cluster.worker()).user.run("r").result()).text == "a"


async def test_a_steer_that_is_refused_while_text_flows_loses_none_of_it():
    words = [f"{n} " for n in range(200)]
    async with open_lab([words[0], 0.001, *words[1:], DONE]) as lab:
        run = await lab.start(budget=Budget(attempts=1))
        async with run.follow() as follower:
            first = await anext(follower)
            await trio.sleep(0.001)
            assert (await raised(run.steer("shorter"))).code == "budget_exhausted"
            events = [first, *await collect(follower)]
    assert text_of(events) == events[-1].result.text == "".join(words)


async def test_a_steer_that_arrives_twice_is_applied_once():
    async with open_cluster(Fake(["First", HANG], [1, *SECOND])) as cluster:
        worker = await cluster.worker()
        run = await worker.start()
        await settle()
        (task,) = worker.engine.instances.live.values()
        assert await run.steer("again") == 2
        ((stored,),) = cluster.query("SELECT command FROM run_commands")
        task.mailbox.deliver(format.decode(Steer, stored))
        assert (await run.result()).text == "Second"
    assert len(cluster.fake.calls) == 2
