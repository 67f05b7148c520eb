import copy
import gc
import pickle

import pytest
import trio

import spectre
from spectre.adapter import ProviderCompleted, ProviderReasoning
from tests.support.fake import DONE, HANG, collect, kinds, open_lab, raised, settle, text_of, usage

pytestmark = pytest.mark.mock_clock


async def test_a_stream_yields_deltas_then_both_milestones():
    async with open_lab(["Hel", "lo", [usage(3, 2), DONE]]) as lab:
        stream = await lab.stream()
        events = await collect(stream)
    assert kinds(events) == ["delta", "delta", "usage", "inference_completed", "result"]
    assert [event.sequence for event in events] == [1, 2, 3, 4, 5]
    assert {(event.run_id, event.epoch) for event in events} == {(stream.run_id, 1)}
    assert events[0].content_class == "provisional"
    assert not hasattr(events[3], "text")
    result = events[-1].result
    assert (result.text, result.finish, result.model) == ("Hello", "stop", "lab/m")
    assert result.usage == spectre.Usage(input_tokens=3, output_tokens=2)
    assert result.message == spectre.Message("assistant", "Hello")


async def test_an_empty_reply_is_a_success():
    async with open_lab([DONE]) as lab:
        assert (await lab.generate()).text == ""


async def test_timings_count_from_the_dispatch():
    async with open_lab([2, "a", 3, DONE]) as lab:
        stream = await lab.stream()
        await trio.sleep(7)
        timings = (await stream.result()).timings
    assert timings == spectre.Timings(first_token=2, last_token=2, total=5)


async def test_reasoning_is_streamed_only_on_request_and_always_kept():
    async with open_lab([ProviderReasoning("hmm"), "a", DONE]) as lab:
        quiet, asked = await lab.events(), await lab.events(include_reasoning=True)
    assert "reasoning" not in kinds(quiet)
    assert (asked[0].kind, asked[0].text) == ("reasoning", "hmm")
    assert quiet[-1].result.reasoning == "hmm"


async def test_tool_calls_appear_only_in_the_result():
    call = spectre.ToolCall("c1", "tide", {"port": "north"})
    async with open_lab([ProviderCompleted(spectre.Finish.TOOL_CALLS, (call,))]) as lab:
        events = await lab.events()
    assert kinds(events) == ["inference_completed", "result"]
    assert events[-1].result.tool_calls == events[-1].result.message.content == (call,)


async def test_the_provider_is_opened_on_first_demand():
    async with open_lab(["a", DONE]) as lab:
        stream = await lab.stream()
        await trio.sleep(20)
        assert lab.fake.calls == []
        assert (await lab.user.run(stream.run_id).status()).state == "pending"
        assert (await stream.result()).text == "a"


async def test_a_stream_that_nobody_reads_fails_and_frees_its_slot():
    async with open_lab(["a", DONE]) as lab:
        stream = await lab.stream()
        await trio.sleep(31)
        assert lab.slots == 0
        [event] = await collect(stream)
    assert (event.kind, event.error.code) == ("failed", "consumer_never_attached")
    assert (event.remote_status, event.error.dispatch) == ("not_started", "not_sent")
    assert lab.fake.calls == []


async def test_a_second_reader_is_turned_away_and_disturbs_nothing():
    async def read_too():
        async with stream:
            [second] = await collect(stream)
        assert (second.kind, second.error.code) == ("already_consumed", "already_consumed")
        assert (await raised(collect(stream.text()))).code == "already_consumed"

    async with open_lab(["a", 1, "b", DONE]) as lab:
        stream = await lab.stream()
        first = aiter(stream)
        head = await anext(first)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(read_too)
        rest = await collect(first)
    assert text_of([head, *rest]) == rest[-1].result.text == "ab"


async def test_a_stream_claimed_for_its_result_cannot_be_enumerated():
    async with open_lab(["a", DONE]) as lab:
        stream = await lab.stream()
        await stream.result()
        assert kinds(await collect(stream)) == ["already_consumed"]
        assert (await stream.result()).text == "a"


async def test_text_raises_with_what_is_known_of_a_failure():
    async with open_lab(["Half an", " answer"]) as lab:
        seen = []

        async def read():
            async for text in (await lab.stream()).text():
                seen.append(text)

        error = await raised(read())
    assert "".join(seen) == error.partial_text == "Half an answer"
    assert (error.code, error.kind, error.dispatch) == ("provider_truncated", "failed", "answered")
    assert (error.usage.quality, error.usage.output_tokens) == ("estimated", 4)
    assert pickle.loads(pickle.dumps(error)).usage == error.usage


async def test_result_drives_a_reply_far_larger_than_the_buffer():
    async with open_lab([*["x"] * 500, DONE]) as lab:
        assert (await lab.generate(limits=spectre.Limits(max_buffer_events=1))).text == "x" * 500


async def test_result_waits_beside_a_reader():
    async with open_lab(["a", 5, "b", DONE]) as lab:
        stream = await lab.stream()
        reader = aiter(stream)
        await anext(reader)
        result = await stream.result()
        assert (await collect(reader))[-1].result == result


async def test_a_timeout_removes_its_waiter_and_nothing_else():
    async with open_lab([10, "a", DONE], limits=spectre.Limits(max_waiters=1)) as lab:
        stream = await lab.stream()
        for _ in range(3):
            with pytest.raises(TimeoutError) as timeout:
                await stream.result(timeout=1)
            assert timeout.value.code == "wait_timeout"
        assert (await stream.result()).text == "a"


async def test_waiters_are_bounded():
    async with open_lab([10, DONE], limits=spectre.Limits(max_waiters=2)) as lab:
        stream = await lab.stream()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stream.result)
            nursery.start_soon(lab.user.run(stream.run_id).result)
            await settle()
            assert (await raised(stream.result())).code == "too_many_waiters"


async def test_a_stream_keeps_only_its_result_after_retention():
    async with open_lab(["a", DONE]) as lab:
        stream = await lab.stream()
        await stream.result()
        await trio.sleep(59)
        assert (await lab.user.run(stream.run_id).result()).text == "a"
        await trio.sleep(2)
        assert kinds(await collect(stream)) == ["stream_expired"]
        assert (await stream.result()).text == "a"
        assert (await raised(lab.user.run(stream.run_id).result())).code == "run_not_found"


async def by_break(stream):
    async with stream:
        async for _ in stream:
            break


async def by_exception(stream):
    with pytest.raises(ZeroDivisionError):  # noqa: PT012
        async with stream:
            async for _ in stream:
                raise ZeroDivisionError


async def by_cancel_scope(stream):
    with trio.move_on_after(1):
        async with stream:
            await collect(stream)


async def by_block_after_a_peek(stream):
    await anext(reader := aiter(stream))
    async with stream:
        assert reader


async def by_bare_break(stream):
    async for _ in stream:
        break
    gc.collect()
    await settle()


async def by_bare_text_break(stream):
    async for _ in stream.text():
        break
    gc.collect()
    await settle()


@pytest.mark.parametrize(
    "stop",
    [
        by_break,
        by_block_after_a_peek,
        by_exception,
        by_cancel_scope,
        by_bare_break,
        by_bare_text_break,
    ],
)
async def test_stopping_early_cancels(stop):
    async with open_lab(["Once", HANG]) as lab:
        stream = await lab.stream()
        await stop(stream)
        assert (lab.slots, lab.fake.connections) == (0, 0)
        error = await raised(stream.result())
    assert (error.kind, error.partial_text, error.usage.output_tokens) == ("cancelled", "Once", 1)


async def test_leaving_the_block_unread_sends_nothing():
    async with open_lab(["a", DONE]) as lab:
        async with await lab.stream() as stream:
            pass
        status = await lab.user.run(stream.run_id).status()
    assert (status.state, status.remote_status, lab.fake.calls) == ("cancelled", "not_started", [])


async def test_a_cancelled_read_loses_no_event():
    async with open_lab(["a", 2.5, "b", 2.5, DONE]) as lab:
        reader, events = aiter(await lab.stream()), []
        while not events or events[-1].kind != "result":
            with trio.move_on_after(1):
                events.append(await anext(reader))
    assert text_of(events) == "ab"
    assert [event.sequence for event in events] == [1, 2, 3, 4]


async def test_cancelling_generate_cancels_its_run():
    async with open_lab(["a", HANG]) as lab:
        with trio.move_on_after(1):
            await lab.generate(run_id="r")
        assert (await lab.user.run("r").status()).state == "cancelled"
        assert lab.fake.connections == 0


async def test_a_stream_hides_its_token_and_cannot_be_copied():
    async with open_lab([DONE]) as lab, await lab.stream() as stream:
        assert stream._ticket.token not in repr(stream) + repr(stream._ticket)
        for duplicate in (pickle.dumps, copy.copy, copy.deepcopy):
            with pytest.raises(TypeError, match="bearer token"):
                duplicate(stream)


async def test_a_call_may_name_its_own_retention():
    async with open_lab([DONE]) as lab:
        for seconds in (500, 5):
            await lab.generate(run_id=str(seconds), limits=spectre.Limits(retention=seconds))
        await trio.sleep(6)
        assert [run.id for run in await lab.user.runs()] == ["500"]
