"""A pipe in a prompt is gathered before its Run is admitted."""

import contextlib

import pytest
import trio
import trio.testing

import spectre
from spectre import File, Image, Message, SpectreError, Text, ToolCall, ToolResult
from spectre.testing import ScriptedProvider

M = "test/m"
WAV = "audio/wav"
FRAME = Image(data=b"png", media_type="image/png")


@contextlib.asynccontextmanager
async def scene(*replies, **options):
    provider = ScriptedProvider(*(replies or ["Heard."]))
    async with spectre.open_runtime(providers=[provider], **options) as runtime:
        yield runtime, runtime.instance("ada"), provider


def asking(*pipes):
    return [Message("user", ["What?", *(File(stream=pipe, media_type=WAV) for pipe in pipes)])]


def recorded(data):
    return File(data=data, media_type=WAV)


async def holding(runtime, *parts):
    with runtime.pipe() as pipe:
        for part in parts:
            await pipe.send(part)
    return pipe


async def error_of(call):
    with pytest.raises(SpectreError) as caught:
        await call
    return caught.value


@pytest.mark.mock_clock
async def test_a_recording_larger_than_its_pipe_arrives_as_one_file():
    async with scene() as (runtime, user, provider), trio.open_nursery() as nursery:
        pipe, data = runtime.pipe(max_bytes=10), bytes(range(251))

        async def feed():
            with pipe:
                await pipe.send(data[:100])
                await trio.sleep(5)
                assert (provider.requests, await user.runs()) == ([], [])
                await pipe.send(recorded(data[100:]))

        nursery.start_soon(feed)
        live = File(stream=pipe, media_type=WAV, name="a.wav")
        await user.generate([{"role": "user", "content": [live]}], model=M)
    [message] = provider.requests[0].messages
    assert message.content == (File(data=data, media_type=WAV, name="a.wav"),)


@pytest.mark.mock_clock
async def test_other_parts_keep_their_places_among_the_bytes():
    other = File(data=b"%PDF", media_type="application/pdf")
    async with scene() as (runtime, user, _):
        pipe = await holding(runtime, b"a", bytearray(b"b"), FRAME, "Then:", b"c", other)
        await user.conversation("c").generate(asking(pipe), model=M)
        kept = (await user.conversation("c").messages())[0].content
    assert kept == (Text("What?"), recorded(b"ab"), FRAME, Text("Then:"), recorded(b"c"), other)


@pytest.mark.mock_clock
async def test_one_task_may_feed_two_pipes_by_turns():
    async with scene() as (runtime, user, provider), trio.open_nursery() as nursery:
        left, right = runtime.pipe(max_bytes=2), runtime.pipe(max_bytes=2)

        async def feed():
            with left, right:
                for _ in range(3):
                    await right.send(b"rrr")
                    await left.send(b"lll")

        nursery.start_soon(feed)
        await user.generate(asking(left, right), model=M)
    assert provider.requests[0].messages[0].content[1:] == (recorded(b"l" * 9), recorded(b"r" * 9))


@pytest.mark.mock_clock
async def test_a_pipe_in_a_result_of_the_history_is_gathered():
    async with scene() as (runtime, user, provider):
        live = File(stream=await holding(runtime, b"ab"), media_type=WAV)
        history = [
            Message("user", "Listen."),
            Message("assistant", ToolCall("c1", "record")),
            Message("tool", ToolResult("c1", live)),
        ]
        await user.generate(history, model=M)
    assert provider.requests[0].messages[-1].content[0].content == (recorded(b"ab"),)


async def test_a_conversation_stores_and_resends_what_was_gathered(tmp_path):
    async with scene(store=tmp_path / "runs.db") as (runtime, user, _):
        pipe = await holding(runtime, b"ab")
        await user.conversation("c").generate(asking(pipe), model=M)
    async with scene(store=tmp_path / "runs.db") as (_, user, provider):
        await user.conversation("c").generate("And?", model=M)
    assert provider.requests[0].messages[0].content == (Text("What?"), recorded(b"ab"))


@pytest.mark.mock_clock
async def test_a_repeated_run_id_is_compared_on_what_was_gathered():
    async with scene() as (runtime, user, provider):
        options = {"model": M, "run_id": "one"}
        await user.generate(asking(await holding(runtime, b"a", b"b")), **options)
        await user.generate([Message("user", ["What?", recorded(b"ab")])], **options)
        other = user.generate(asking(await holding(runtime, b"xy")), **options)
        assert (await error_of(other)).code == "run_exists"
    assert len(provider.requests) == 1


@pytest.mark.parametrize("part", [bytes(100), "", FRAME], ids=["bytes", "empty text", "image"])
@pytest.mark.mock_clock
async def test_a_source_with_no_end_is_stopped_at_the_size_of_a_request(part):
    async with scene() as (runtime, user, provider), trio.open_nursery() as nursery:
        pipe, sent = runtime.pipe(max_bytes=200), []

        async def feed():
            with pytest.raises(SpectreError, match="a call has read it"):  # noqa: PT012
                while True:
                    sent.append(await pipe.send(part))

        nursery.start_soon(feed)
        call = user.generate(asking(pipe), model=M, limits=spectre.Limits(max_request_bytes=5000))
        assert (await error_of(call)).code == "request_too_large"
    assert 20 < len(sent) < 60
    assert provider.requests == []


@pytest.mark.parametrize(
    ("pause", "options", "seconds", "named"),
    [
        (1000, {}, 300, "stall_timeout"),
        (200, {}, 3600, "max_duration"),
        (7, {"budget": spectre.Budget(duration=20)}, 20, "Budget.duration"),
    ],
)
@pytest.mark.mock_clock
async def test_a_pipe_that_is_never_closed_meets_a_time_limit(pause, options, seconds, named):
    async with scene() as (runtime, user, _), trio.open_nursery() as nursery:
        pipe, began = runtime.pipe(), trio.current_time()

        async def drip():
            with contextlib.suppress(SpectreError):
                while True:
                    await pipe.send(b"a")
                    await trio.sleep(pause)

        nursery.start_soon(drip)
        error = await error_of(user.generate(asking(pipe), model=M, **options))
        assert (error.code, error.dispatch) == ("deadline_exceeded", "not_sent")
        assert named in error.message
        assert trio.current_time() - began == pytest.approx(seconds)
        assert await user.runs() == []


@pytest.mark.mock_clock
async def test_an_interrupt_wins_over_what_was_sent_and_ends_the_other_pipes():
    async with scene() as (runtime, user, provider), trio.open_nursery() as nursery:
        pipe, other = runtime.pipe(), runtime.pipe()

        async def barge_in():
            await trio.testing.wait_all_tasks_blocked()
            await pipe.send(b"ab")
            pipe.close()
            pipe.interrupt()

        nursery.start_soon(barge_in)
        assert (await error_of(user.start(asking(pipe, other), model=M))).code == "cancelled"
        assert (await error_of(other.send(b"a"))).code == "pipe_closed"
    assert provider.requests == []


@pytest.mark.mock_clock
async def test_cancelling_the_call_ends_its_pipe():
    async with scene() as (runtime, user, _):
        pipe = runtime.pipe()
        with trio.move_on_after(1):
            await user.stream(asking(pipe), model=M)
        assert (await error_of(pipe.send(b"a"))).code == "pipe_closed"


@pytest.mark.mock_clock
async def test_a_mistake_is_refused_at_once_and_leaves_the_pipe_for_another_call():
    async with scene() as (runtime, user, provider):
        pipe, began = runtime.pipe(), trio.current_time()
        await pipe.send(b"ab")
        assert "nowhere" in (await error_of(user.generate(asking(pipe), model="nowhere/m"))).message
        assert (await error_of(user.generate(asking(pipe, pipe), model=M))).code == "pipe_closed"
        for method in (runtime.prepare, runtime.explain):
            with pytest.raises(SpectreError, match="cannot wait for a pipe"):
                method(asking(pipe), model=M)
        with pytest.raises(SpectreError, match="use listen"):
            await user.transcribe(File(stream=pipe, media_type=WAV), model=M)
        assert trio.current_time() == began
        pipe.close()
        await user.generate(asking(pipe), model=M)
        assert "serves only one" in (await error_of(user.generate(asking(pipe), model=M))).message
    assert [one.messages[0].content[1] for one in provider.requests] == [recorded(b"ab")]


@pytest.mark.mock_clock
async def test_mistakes_are_named():
    async with scene() as (runtime, user, _):
        pipe = runtime.pipe()
        for fields in ({}, {"media_type": WAV, "data": b"a"}, {"media_type": WAV, "url": "u"}):
            with pytest.raises(SpectreError, match="stream= needs its media_type"):
                File(stream=pipe, **fields)
        with pytest.raises(SpectreError, match=r"runtime\.pipe"):
            File(stream=[b"a"], media_type=WAV)
        with pytest.raises(SpectreError, match="cannot be saved"):
            asking(pipe)[0].to_dict()
        for part in (7, ToolCall("c", "f"), File(stream=pipe, media_type=WAV)):
            with pytest.raises(SpectreError, match="sent into a pipe"):
                await pipe.send(part)
        with pytest.raises(SpectreError, match="nothing in it"):
            await user.generate(asking(await holding(runtime, b"")), model=M)


@pytest.mark.mock_clock
async def test_a_part_waits_for_room_and_a_large_one_goes_in_alone():
    async with scene() as (runtime, user, provider):
        pipe = runtime.pipe(max_bytes=500)
        await pipe.send("a" * 1000)
        for part in (FRAME, b"b"):
            with trio.move_on_after(1) as scope:
                await pipe.send(part)
            assert scope.cancelled_caught
        pipe.close()
        await user.generate([Message("user", File(stream=pipe, media_type=WAV))], model=M)
    assert provider.requests[0].messages[0].content == (Text("a" * 1000),)


@pytest.mark.mock_clock
async def refused_as(code, call):
    assert (await error_of(call)).code == code


@pytest.mark.mock_clock
async def test_forgetting_a_key_ends_its_calls_that_are_gathering_and_no_others():
    async with scene() as (runtime, user, provider):
        hers, his = runtime.pipe(), runtime.pipe()
        async with trio.open_nursery() as nursery:
            turn = user.conversation("c").start(asking(hers), model=M)
            nursery.start_soon(refused_as, "key_forgotten", turn)
            nursery.start_soon(lambda: runtime.instance("bob").generate(asking(his), model=M))
            await hers.send(b"secret")
            await trio.sleep(1)
            await user.forget()
            await trio.sleep(1)
            await refused_as("pipe_closed", hers.send(b"more"))
            with his:
                await his.send(b"his")
        assert await user.conversations() == []
    assert [one.messages[0].content[1] for one in provider.requests] == [recorded(b"his")]


@pytest.mark.mock_clock
@pytest.mark.parametrize("how", ["start", "generate"])
async def test_a_drain_waits_for_a_call_that_is_gathering_and_refuses_a_new_one(how):
    async with scene() as (runtime, user, _), trio.open_nursery() as nursery:
        with runtime.pipe() as pipe:
            nursery.start_soon(lambda: getattr(user, how)(asking(pipe), model=M, run_id="r"))
            await trio.sleep(1)
            assert not await runtime.drain(timeout=5)
            await refused_as("runtime_closed", user.generate(asking(runtime.pipe()), model=M))
            await pipe.send(b"a")
        assert await runtime.drain(timeout=5)
        assert (await user.run("r").status()).state == "completed"


@pytest.mark.mock_clock
async def test_a_call_that_is_gathering_has_a_stream_and_keeps_it_for_its_run():
    async with scene("A", "B", limits=spectre.Limits(max_streams=1)) as (runtime, user, _):
        async with trio.open_nursery() as nursery:
            with runtime.pipe() as pipe:
                nursery.start_soon(lambda: user.generate(asking(pipe), model=M))
                await trio.sleep(1)
                for prompt in ("Hi", asking(runtime.pipe())):
                    await refused_as("stream_capacity_exhausted", user.generate(prompt, model=M))
                await pipe.send(b"a")
        await trio.sleep(1)
        await refused_as("invalid_request", user.generate(asking(await holding(runtime)), model=M))
        assert (await user.generate("Hi", model=M)).text == "B"


@pytest.mark.parametrize("is_bare", [False, True])
async def test_a_person_cannot_answer_with_a_stream(is_bare):
    question = spectre.Tool("record", waits=True)
    async with scene(ToolCall("c1", "record"), "Thanks.") as (runtime, user, _):
        run, pipe = await user.start("Listen.", model=M, tools=[question]), runtime.pipe()
        async with run.follow() as events:
            while (await anext(events)).kind != "answer_needed":
                pass
        live = pipe if is_bare else File(stream=pipe, media_type=WAV)
        await refused_as("invalid_request", run.answer("c1", live))
        await run.answer("c1", recorded(b"a"))
        assert (await run.result()).text == "Thanks."


@pytest.mark.parametrize("is_bare", [False, True])
async def test_a_tool_cannot_return_a_stream(is_bare):
    async def record():
        return runtime.pipe() if is_bare else File(stream=runtime.pipe(), media_type=WAV)

    async with scene(ToolCall("c1", "record"), "Sorry.", tools=[record]) as (runtime, user, lab):
        await user.generate("Listen.", model=M, tools=[record])
    [result] = lab.requests[1].messages[-1].content
    assert result.is_error
    assert "cannot be a live stream" in result.content[0].text
