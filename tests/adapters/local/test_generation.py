import os
import signal
import subprocess
import sys
import threading

import pytest
import trio

from spectre import RemoteStatus, SpectreError, Usage
from spectre.adapter import (
    Bounds,
    ProviderCompleted,
    ProviderDelta,
    ProviderStarted,
    ProviderUsage,
)
from spectre_adapters.local._engine import Engine

ENDLESS = {"says": "abc", "forever": True, "max_position_embeddings": 10**6}
ROOMY = Bounds(max_events_per_item=10**6)


@pytest.fixture
def generations(monkeypatch):
    """The prompt of each generation that the engine began, and its ending once it has one."""
    seen = []
    generate = Engine.generate

    def spy(self, prompt, body, emit):
        seen.append(record := [body["messages"][-1]["content"]])
        record.append(generate(self, prompt, body, emit))
        return record[-1]

    monkeypatch.setattr(Engine, "generate", spy)
    return seen


async def open_endless(driver, model):
    descriptor = driver.compile(model, "endless", max_output_tokens=10**5)
    return descriptor, await driver.adapter.open(descriptor, ROOMY)


async def test_answer_comes_in_whole_characters_between_usage_reports(local, converted):
    async with local() as driver:
        events = await driver.events(converted(says="é 日🙂"))
    prompt = len("_user\nHi_\n_assistant\n")
    assert events == [
        ProviderStarted(),
        ProviderUsage(Usage(input_tokens=prompt)),
        *map(ProviderDelta, "é 日🙂"),
        ProviderUsage(Usage(input_tokens=prompt, output_tokens=11)),
        ProviderCompleted("stop"),
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_output_tokens": 1}, ("a", "length", 1)),
        ({"max_output_tokens": 4}, ("ab", "length", 4)),
        ({"max_output_tokens": 7}, ("ab日cd", "length", 7)),
        ({"max_output_tokens": 8}, ("ab日cd", "stop", 8)),
        ({"max_output_tokens": 10**15, "top_k": 10**15}, ("ab日cd", "stop", 8)),
        ({"stop": "日c"}, ("ab", "stop", 6)),
        ({"stop": ["b日x", "de"]}, ("ab日cd", "stop", 8)),
        ({"stop": "bx", "max_output_tokens": 2}, ("ab", "length", 2)),
        ({"temperature": 1e-300, "top_p": 0}, ("ab日cd", "stop", 8)),
    ],
)
async def test_answer_ends_where_it_was_told_to(local, converted, options, expected):
    async with local() as driver:
        assert await driver.ask(converted(says="ab日cd"), **options) == expected


async def test_answer_with_no_cap_runs_to_the_end_of_the_context(local, converted):
    model = converted(says="abc", forever=True, max_position_embeddings=1100)
    async with local() as driver:
        assert driver.compile(model, "Hi").default_cap is None
        assert (await driver.ask(model, "Hi"))[1:] == ("length", 1079)


async def test_prompt_and_answer_share_the_context(local, converted):
    model = converted(says="abc", forever=True, max_position_embeddings=25)
    async with local() as driver:
        assert await driver.ask(model, "Hi") == ("abca", "length", 4)
        for prompt in ("Hello!", "x" * 10**6):
            with pytest.raises(SpectreError, match="context of 25 tokens") as caught:
                await driver.ask(model, prompt)
            assert caught.value.code == "context_length_exceeded"
            assert caught.value.dispatch == "not_sent"
        assert await driver.ask(model, "Hello") == ("a", "length", 1)


async def test_sampling_options_reach_the_engine(local, converted):
    model = converted()
    async with local() as driver:

        async def ask(**options):
            return await driver.ask(model, max_output_tokens=30, **options)

        greedy = await ask(temperature=0)
        assert await ask(temperature=2, top_k=1) == greedy
        assert await ask(temperature=2, top_p=0.001) == greedy
        assert await ask(temperature=2) != greedy


async def test_cancel_is_confirmed_once_the_engine_has_stopped(local, converted, generations):
    async with local() as driver:
        descriptor, transport = await open_endless(driver, converted(**ENDLESS))
        while b"c" not in await transport.receive():
            pass
        await transport.aclose()
        assert await driver.adapter.cancel(descriptor, None) is RemoteStatus.CONFIRMED
        [[_, ended]] = generations
        assert 3 <= ended.output_tokens < 10**5


async def test_call_cancelled_in_the_queue_never_generates(local, converted, generations):
    model = converted(**ENDLESS)
    async with local(max_queued=2) as driver:
        _, transport = await open_endless(driver, model)
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(driver.ask, model, "queued")
            while driver.adapter._worker._turn.statistics().tasks_waiting < 2:  # noqa: ASYNC110
                await trio.sleep(0.001)
            with pytest.raises(SpectreError, match="max_queued") as caught:
                await driver.ask(model, "one too many")
            assert caught.value.code == "stream_capacity_exhausted"
            nursery.cancel_scope.cancel()
        assert await driver.adapter.cancel(driver.compile(model, "queued"), None) == "confirmed"
        await transport.aclose()
        assert await driver.ask(model, "next", max_output_tokens=2) == ("ab", "length", 2)
    assert [prompt for prompt, _ in generations] == ["endless", "next"]


async def test_call_cancelled_while_loading_never_generates(
    local, converted, generations, monkeypatch
):
    load, proceed = Engine.__init__, threading.Event()
    scope = trio.CancelScope()
    token = trio.lowlevel.current_trio_token()

    def slow_load(*arguments):
        token.run_sync_soon(scope.cancel)
        proceed.wait(30)
        load(*arguments)

    monkeypatch.setattr(Engine, "__init__", slow_load)
    model = converted(says="ok")
    async with local() as driver:
        with scope:
            await driver.ask(model, "cancelled")
        proceed.set()
        await driver.ask(model, "next")
    assert [prompt for prompt, _ in generations] == ["next"]


async def test_racing_calls_load_once_and_only_two_models_stay(local, converted, monkeypatch):
    loads = []
    load = Engine.__init__
    monkeypatch.setattr(Engine, "__init__", lambda *a: (loads.append(a[1]), load(*a))[1])
    a, b, c = (converted(says=text) for text in "abc")

    async def check(model, text):
        assert await driver.ask(model) == (text, "stop", 2)

    async with local() as driver:
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(check, a, "a")
        for model, text in [(b, "b"), (a, "a"), (c, "c"), (a, "a"), (b, "b")]:
            await check(model, text)
    assert loads == [a, b, c, b]


async def test_blocked_loop_overflows_and_stops_the_engine(local, converted, generations):
    async with local() as driver:
        descriptor = driver.compile(converted(**ENDLESS))
        transport = await driver.adapter.open(descriptor, Bounds(max_events_per_item=4))
        await transport.stopped.wait()
        assert (await transport.receive())[1:] == [b"a", b"b", b"c"]
        with pytest.raises(SpectreError) as caught:
            await transport.receive()
    assert caught.value.code == "provider_stream_overflow"
    assert generations[0][1].output_tokens == 4


async def test_engine_failure_ends_only_its_own_call(local, converted, monkeypatch):
    model = converted(says="ok")
    async with local() as driver:
        with monkeypatch.context() as patch:
            patch.setattr("spectre_adapters.local._reply.Detokenizer.add", lambda *_: 1 / 0)
            with pytest.raises(SpectreError, match="ZeroDivisionError"):
                await driver.ask(model)
        assert await driver.ask(model) == ("ok", "stop", 3)


async def test_no_thread_outlives_even_a_cancelled_aclose(local, converted, generations):
    driver = local()
    await open_endless(driver, model := converted(**ENDLESS))
    [thread] = [thread for thread in threading.enumerate() if thread.name == "spectre-local"]
    with trio.move_on_after(0):
        await driver.adapter.aclose()
    assert not thread.is_alive()
    assert generations[0][1].output_tokens < 10**5
    with pytest.raises(SpectreError, match="closed"):
        await driver.ask(model)


PROGRAM = """
import signal, sys, trio
from spectre import Message
from spectre.adapter import Bounds, Endpoint, Request
from spectre_adapters.local import LocalAdapter

async def main():
    adapter = LocalAdapter(Endpoint(name="local", wire={"threads": 1}))
    request = Request(model=sys.argv[1], messages=(Message("user", "Hi"),), max_output_tokens=10**5)
    descriptor = adapter.compile(request)
    assert not {"ctranslate2", "numpy", "tokenizers", "jinja2"} & set(sys.modules)
    try:
        await adapter.open(descriptor, Bounds(max_events_per_item=10**6))
        print("generating", flush=True)
        await trio.sleep_forever()
    finally:
        await adapter.aclose()

signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    trio.run(main)
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_ctrl_c_while_generating_exits_cleanly(converted):
    command = [sys.executable, "-c", PROGRAM, converted(**ENDLESS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"generating\n"
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=30) == (b"", b"")
        finally:
            process.kill()
    assert process.returncode == 130
