import contextvars
import functools
import inspect
import pickle
import sys

import anyio
import anyio.lowlevel
import pytest

import spectre
from spectre.receipts import Receipts
from spectre.testing import Cut, ScriptedProvider, Stall
from tests.support.fake import DONE, MODEL, Fake, kinds, text_of

M = "test/m"
REQUEST_ID = contextvars.ContextVar("request_id", default=None)


def everywhere(test):
    def run(face, **fixtures):
        face.run(functools.partial(test, face, **fixtures))

    run.__signature__ = inspect.signature(test)
    return run


async def state(face, user, run_id):
    return (await face(user.run(run_id).status())).state


@everywhere
async def test_a_stream_is_enumerated_once(face):
    async with face.open(ScriptedProvider(["<think>no</think>", "Hel", "lo"])) as runtime:
        async with face.block(runtime.instance().stream("hi", model=M)) as stream:
            assert isinstance(stream, face.module.Stream)
            events = await face.all(stream)
            assert kinds(await face.all(stream)) == ["already_consumed"]
        assert await face(stream.result()) == events[-1].result
    assert text_of(events) == "Hello"
    assert kinds(events)[-2:] == ["inference_completed", "result"]
    assert [event.sequence for event in events] == list(range(1, len(events) + 1))
    with pytest.raises(TypeError):
        pickle.dumps(stream)


@everywhere
async def test_text_raises_for_a_cut_answer(face):
    async with face.open(ScriptedProvider(["half", Cut()])) as runtime:
        texts = face.iterate((await face(runtime.instance().stream("hi", model=M))).text())
        assert await face.next(texts) == "half"
        with pytest.raises(spectre.SpectreError) as caught:
            await face.next(texts)
        assert await face.next(texts) is None
    assert (caught.value.code, caught.value.partial_text) == ("provider_truncated", "half")


@everywhere
async def test_a_slow_reader_stops_the_provider_and_loses_nothing(face):
    fake = Fake([*(f"{n}," for n in range(3000)), DONE])
    async with face.open(fake.provider, limits=spectre.Limits(max_buffer_events=8)) as runtime:
        texts = face.iterate((await face(runtime.instance().stream("hi", model=MODEL))).text())
        first = await face.next(texts)
        await face.eventually(lambda: fake.calls[0].reads >= 9)
        await anyio.sleep(0.05)
        assert fake.calls[0].reads == 9
        assert first + "".join(await face.all(texts)) == "".join(f"{n}," for n in range(3000))


@pytest.mark.parametrize("how", ["block", "dropped"])
@everywhere
async def test_stopping_early_cancels(face, how):
    async with face.open(ScriptedProvider(["a", Stall()])) as runtime:
        user = runtime.instance()
        stream = await face(user.stream("hi", model=M))
        events = face.iterate(stream)
        await face.next(events)
        if how == "block":
            async with face.block(stream):
                pass
        else:
            del events
        with pytest.raises(spectre.SpectreError, match="stopped early"):
            await face(stream.result(timeout=10))


@everywhere
async def test_steer_and_cancel(face):
    async with face.open(ScriptedProvider(["a", Stall()], ["b", Stall()])) as runtime:
        first = await face(runtime.instance().stream("hi", model=M))
        events = face.iterate(first)
        await face.next(events)
        second = await face(first.steer("again"))
        assert (second.epoch, (await face.next(events)).kind) == (2, "superseded")
        events = face.iterate(second)
        assert (await face.next(events)).text == "b"
        await face(second.cancel())
        assert kinds(await face.all(events)) == ["cancelled"]


@everywhere
async def test_a_run_is_followed_from_a_cursor_in_a_second_runtime(face, tmp_path):
    provider, store = ScriptedProvider(["one", Stall(0.05), " two"]), tmp_path / "runs.db"
    async with face.open(provider, store=store) as one, face.open(store=store) as two:
        run = await face(one.instance("u").start("hi", model=M, run_id="r"))
        async with face.block(run.follow()) as follower:
            first = await face.next(follower)
        async with face.block(two.instance("u").run("r").follow(after=first.cursor)) as follower:
            assert first.text + text_of(await face.all(follower)) == "one two"
        assert [status.id for status in await face(two.runs())] == ["r"]
        await face(run.delete())
        assert await face(two.instance("u").runs()) == []


@everywhere
async def test_a_closed_follower_gives_none_of_the_events_that_it_had_queued(face):
    async with face.open(ScriptedProvider("one two")) as runtime:
        run = await face(runtime.instance().start("hi", model=M))
        await face(run.result())
        async with face.block(run.follow()) as follower:
            assert (await face.next(follower)).text == "one two"
        assert await face.all(follower) == []


@everywhere
async def test_a_timeout_ends_only_the_wait(face):
    async with face.open(ScriptedProvider([Stall()])) as runtime:
        user = runtime.instance()
        run = await face(user.start("hi", model=M))
        with pytest.raises(TimeoutError):
            await face(run.result(timeout=0.01))
        assert await state(face, user, run.id) in ("pending", "running")


@everywhere
async def test_an_exception_leaves_as_itself_and_handles_then_say_closed(face):
    mine = ValueError()
    with pytest.raises(ValueError) as caught:  # noqa: PT011, PT012
        async with face.open(ScriptedProvider(["a", Stall()])) as runtime:
            user = runtime.instance()
            stream = await face(user.stream("hi", model=M))
            events = face.iterate(stream)
            await face.next(events)
            raise mine
    assert caught.value is mine
    assert kinds(await face.all(events)) == ["interrupted"]
    for use in (runtime.instance, user.spending, lambda: runtime.explain("hi", model=M)):
        with pytest.raises(spectre.SpectreError, match="Runtime is closed"):
            await face(use())


@everywhere
async def test_a_runtime_that_cannot_open_says_why(face, tmp_path):
    with pytest.raises(spectre.SpectreError, match="folder exists"):
        async with face.open(store=tmp_path / "missing" / "runs.db"):
            pass


@everywhere
async def test_guards_and_sinks_are_the_hosts_code_and_see_its_context(face):
    seen, receipts = [], []

    async def guard(result):
        await anyio.lowlevel.checkpoint()
        seen.append((REQUEST_ID.get(), (await user.spending()).per))
        return "no"

    def blocking_guard(result):
        seen.append((REQUEST_ID.get(), user.spending().per))
        return "no"

    class Sink:
        lookup = put_payload = get_payload = print

        async def append(self, receipt):
            await anyio.lowlevel.checkpoint()
            receipts.append(receipt.kind)

    guards = {"g": blocking_guard if face.module is spectre.sync else guard}
    async with face.open(ScriptedProvider("a"), guards=guards, receipts=Receipts(Sink())) as rt:
        user = rt.instance()
        REQUEST_ID.set("req-7")
        with pytest.raises(spectre.SpectreError, match="rejected the answer: no"):
            await face(user.generate("hi", model=M, guard="g"))
    assert (seen, receipts[-1]) == ([("req-7", "forever")], "attempt_terminal")


@everywhere
async def test_prepared_calls_jobs_allowances_and_observers(face):
    async with face.open(ScriptedProvider("a", "b")) as runtime:
        user, job = runtime.instance(), spectre.Job(task="t", model=M, input="hi", reuse_for=60)
        async with face.block(user.observe()) as observer:
            prepared = runtime.prepare("hi", model=runtime.bind(M))
            assert (await face(user.generate(prepared))).text == "a"
            assert (await face.next(observer)).state == "completed"
        assert [(await face(runtime.run_job(job))).reused for _ in "12"] == [False, True]
        await face(user.set_allowance(spectre.Allowance(total_tokens=1)))
        with pytest.raises(spectre.SpectreError, match="allowance"):
            await face(user.generate(prepared))
        assert await face(runtime.drain(1))


@everywhere
async def test_a_pipe_is_closed_by_its_block(face):
    async with face.open() as runtime:
        with runtime.audio_pipe(sample_rate=8000) as pipe:
            await face(pipe.send(b"ab"))
        with pytest.raises(spectre.SpectreError, match="it was closed"):
            await face(pipe.send(b"cd"))


@everywhere
async def test_a_key_function_that_exits_does_so_in_its_caller(face):
    async with face.open(Fake([DONE], api_key=lambda: sys.exit("set KEY")).provider) as runtime:
        with pytest.raises(SystemExit, match="set KEY"):
            await face(runtime.instance().generate("hi", model=MODEL))
