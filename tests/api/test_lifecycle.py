import asyncio
import logging

import pytest
import trio

import spectre
from tests.support.fake import DONE, HANG, MODEL, collect, open_lab, raised, refusal, settle

pytestmark = pytest.mark.mock_clock


def tasks():
    return trio.lowlevel.current_statistics().tasks_living


async def test_capacity_is_bounded_per_key_and_per_runtime():
    limits = spectre.Limits(max_streams=3, max_streams_per_instance=2)
    async with open_lab([HANG], limits=limits) as lab:
        first, _ = await lab.stream(), await lab.stream()
        error = await raised(lab.stream())
        assert error.code == "stream_capacity_exhausted"
        assert "max_streams_per_instance" in error.message
        other = lab.runtime.instance("other")
        await other.stream("hi", model=MODEL)
        assert "raise max_streams" in (await raised(other.stream("hi", model=MODEL))).message
        await first.cancel()
        await other.stream("hi", model=MODEL)


@pytest.mark.parametrize(
    "script",
    [["a", DONE], ["a"], [HANG], ["a", HANG], refusal(400, retryable=False), ["a", KeyError()]],
    ids=["success", "cut", "silence", "stall", "refusal", "adapter crash"],
)
async def test_no_task_or_slot_outlives_a_run(script):
    async with open_lab(script, limits=spectre.Limits(max_streams=1)) as lab:
        await settle()
        before = tasks()
        for _ in range(2):
            assert (await lab.events())[-1].kind in ("result", "failed")
        await settle()
        assert (tasks(), lab.slots, lab.fake.connections) == (before, 0, 0)


async def test_a_sessions_crash_fails_its_own_run_and_logs_no_message(caplog):
    secret = "a secret prompt"
    async with open_lab([5, "fine", DONE], ["a", KeyError(secret)]) as lab:
        other = await lab.start()
        await settle()
        with caplog.at_level(logging.DEBUG):
            error = await lab.failure()
        assert (error.code, error.partial_text) == ("internal_error", "a")
        assert (await other.result()).text == "fine"
    assert "KeyError" in error.message
    assert "KeyError" in caplog.text
    assert secret not in caplog.text + error.message


@pytest.mark.parametrize("turns", range(8))
async def test_a_caller_cancelled_during_admission_leaves_nothing_behind(turns):
    async with open_lab(["a", DONE]) as lab:
        streams = []
        async with trio.open_nursery() as nursery:

            @nursery.start_soon
            async def call():
                streams.append(await lab.stream(run_id="r"))

            for _ in range(turns):
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
        await settle()
        assert lab.slots == len(streams) == len(await lab.user.runs())
        stream = streams[0] if streams else await lab.stream(run_id="r")
        assert (await stream.result()).text == "a"


@pytest.mark.parametrize(
    "error", [ValueError(), KeyboardInterrupt(), ExceptionGroup("g", [OSError()])]
)
async def test_an_exception_leaves_the_block_as_the_same_object(error):
    with pytest.raises(type(error)) as caught:  # noqa: PT012
        async with open_lab(["a", HANG]) as lab:
            await lab.start()
            await settle()
            raise error
    assert caught.value is error
    assert (lab.slots, lab.fake.connections) == (0, 0)


async def test_a_cancelled_block_still_ends_its_runs():
    with trio.move_on_after(5) as scope:
        async with open_lab(["a", HANG]) as lab:
            reader = aiter(await lab.stream())
            await anext(reader)
            await trio.sleep_forever()
    assert scope.cancelled_caught
    [event] = await collect(reader)
    assert (event.kind, event.partial_text, event.remote_status) == ("interrupted", "a", "closed")


async def test_closing_tells_every_waiter_the_outcome():
    errors = []

    async def wait(handle):
        errors.append(await raised(handle.result()))

    async with trio.open_nursery() as nursery, open_lab(["a", HANG]) as lab:
        nursery.start_soon(wait, await lab.stream())
        nursery.start_soon(wait, await lab.start())
        await settle()
    assert [error.kind for error in errors] == ["interrupted"] * 2


async def test_handles_raise_once_the_runtime_is_closed():
    async with open_lab(["a", DONE]) as lab:
        user, stream, run = lab.user, await lab.stream(), await lab.start()
    for use in (
        user.generate("hi", model=MODEL),
        user.spending(),
        stream.result(),
        stream.cancel(),
        stream.steer("more"),
        collect(stream),
        run.result(),
        run.status(),
    ):
        assert (await raised(use)).code == "runtime_closed"


async def test_drain_refuses_new_calls_and_lets_the_rest_finish():
    async with open_lab([5, "a", DONE]) as lab:
        run = await lab.start()
        assert not await lab.runtime.drain(1)
        assert (await raised(lab.start())).code == "runtime_closed"
        assert await lab.runtime.drain(10)
        assert (await run.result(timeout=0)).text == "a"


@pytest.mark.parametrize("order", [KeyboardInterrupt(), SystemExit(3)])
async def test_ctrl_c_in_a_sessions_task_ends_every_run_and_comes_out_of_the_block(order):
    with pytest.raises(type(order)) as caught:  # noqa: PT012
        async with open_lab(["a", HANG], ["b", 1, BaseExceptionGroup("", [order])]) as lab:
            readers = [aiter(await lab.stream()), aiter(await lab.stream())]
            for reader in readers:
                await anext(reader)
            await trio.sleep_forever()
    assert caught.value is order
    assert [(await anext(reader)).kind for reader in readers] == ["interrupted"] * 2


async def test_a_foreign_cancellation_in_a_session_fails_only_its_run():
    async with open_lab(["a", asyncio.CancelledError()], [DONE]) as lab:
        assert (await lab.failure()).code == "internal_error"
        assert (await lab.generate()).finish == "stop"


async def test_closing_the_memory_store_during_a_guard_claims_no_handover():
    async def stuck(result):
        await trio.sleep_forever()

    async with open_lab(["a", DONE], guards={"g": stuck}) as lab:
        await anext(reader := aiter(await lab.stream(guard="g")))
        await settle()
    last = (await collect(reader))[-1]
    assert (last.kind, last.remote_status, last.usage.output_tokens) == (
        "interrupted",
        "confirmed",
        1,
    )
