"""The runtime, the transport and a dialect together, over real sockets."""

import socket
import tracemalloc

import pytest
import trio

import spectre
from spectre import Limits
from tests.support.chat import END, answer, frame, open_chat
from tests.support.fake import collect, raised, settle, text_of


async def test_calls_share_one_connection():
    async with open_chat(answer("Hel", "lo")) as (lab, server):
        results = [await lab.generate(system="Be brief", max_output_tokens=9) for _ in range(3)]
    assert [(r.text, r.usage.total_tokens) for r in results] == [("Hello", 7)] * 3
    assert server.connections == 1
    assert set(server.requests[0].json) == {
        "model",
        "messages",
        "stream",
        "stream_options",
        "max_tokens",
    }


@pytest.mark.parametrize("ending", ["end", "cut", "reset"])
async def test_a_body_cut_mid_answer_fails_with_its_partial_text(ending):
    seen = trio.Event()

    async def handler(request, reply):
        await reply.send(frame("The answer is"))
        await seen.wait()
        await getattr(reply, ending)()

    async with open_chat(handler) as (lab, server):
        async for event in await lab.stream():
            last = event
            seen.set()
    assert (last.kind, last.error.code) == ("failed", "provider_truncated")
    assert (last.partial_text, last.usage.quality) == ("The answer is", "estimated")
    assert (last.usage.output_tokens, len(server.requests)) == (4, 1)


@pytest.mark.parametrize("filler", [b": keep-alive\n\n", frame("")], ids=["comment", "empty delta"])
@pytest.mark.parametrize(("first", "code"), [("", "open"), ("a", "stall")])
async def test_a_stall_times_out_however_it_is_padded(filler, first, code):
    async def handler(request, reply):
        await reply.send(frame(first))
        for _ in range(1000):
            await reply.send(filler)
            await trio.sleep(0.01)

    limits = Limits(**{f"{code}_timeout": 0.2})
    async with open_chat(handler, limits=limits) as (lab, server):
        assert (await lab.failure()).code == f"provider_{code}_timeout"
        await server.all_closed()


@pytest.mark.parametrize("ending", ["hung_up", "reset"])
async def test_a_whole_answer_survives_a_server_that_never_ends_its_body(ending):
    async def handler(request, reply):
        await reply.send(frame("a") + frame(finish="stop"))
        await trio.sleep(0.05)
        await getattr(reply, ending)()

    async with open_chat(handler, limits=Limits(max_duration=1.5)) as (lab, _):
        result = await lab.generate()
    assert (result.text, result.usage.quality) == ("a", "estimated")


async def test_an_endless_line_is_refused_in_bounded_memory():
    async def handler(request, reply):
        await reply.send(b"data: ")
        for _ in range(2000):
            await reply.send(b"x" * 65536)

    async with open_chat(answer("warm")) as (lab, _):
        await lab.generate()
    async with open_chat(handler, limits=Limits(max_parser_residual_bytes=500_000)) as (
        lab,
        server,
    ):
        tracemalloc.start()
        try:
            error = await lab.failure()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        await server.all_closed()
    assert error.code == "provider_stream_overflow"
    assert peak < 5_000_000


async def test_a_slow_reader_stops_the_servers_writes():
    replies, frames = [], 1000
    padded = frame("x" * 1000) + b":" + b"p" * 50_000 + b"\n\n"

    async def handler(request, reply):
        replies.append(reply)
        for _ in range(frames):
            await reply.send(padded)
        await reply.send(END)

    async with open_chat(handler, limits=Limits(max_buffer_events=2)) as (lab, _):
        reader = aiter(await lab.stream())
        head = await anext(reader)
        await trio.testing.wait_all_tasks_blocked(0.1)
        assert replies[0].sent < frames * len(padded) / 3
        assert text_of([head, *await collect(reader)]) == "x" * 1000 * frames


async def test_a_burst_in_one_write_trips_no_limit():
    async def handler(request, reply):
        await reply.send(frame("ab") * 20_000 + frame("é" * 100_000) + END)

    async with open_chat(handler) as (lab, _):
        assert text_of(await lab.events()) == "ab" * 20_000 + "é" * 100_000


@pytest.mark.parametrize("stop", [None, ValueError, KeyboardInterrupt])
async def test_stopping_early_closes_the_socket_and_leaves_no_task(stop):
    async def handler(request, reply):
        await reply.send(frame("Once"))
        await reply.hung_up()

    async def read(stream):
        async with stream:
            async for _ in stream:
                if stop:
                    raise stop
                break

    async with open_chat(handler) as (lab, server):
        await settle()
        before = trio.lowlevel.current_statistics().tasks_living
        stream = await lab.stream()
        if stop:
            with pytest.raises(stop):
                await read(stream)
        else:
            await read(stream)
        await server.all_closed()
        await settle()
        assert (trio.lowlevel.current_statistics().tasks_living, lab.slots) == (before, 0)
        assert (await raised(stream.result())).kind == "cancelled"


async def test_a_refused_connection_is_retried_and_names_the_address():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        provider = spectre.Provider("lab", api="openai-chat", base_url=f"http://{address}")
        retry = spectre.Retry(initial_delay=0.001)
        async with spectre.open_runtime(providers=[provider], retry=retry) as runtime:
            error = await raised(runtime.instance().generate("hi", model="lab/m"))
    assert (error.code, error.dispatch, len(error.attempts)) == (
        "provider_unreachable",
        "not_sent",
        3,
    )
    assert address in error.message


async def test_streams_that_flow_side_by_side_end_each_in_its_own_way():
    """With this many, their tokens are gathered and read while their tasks sleep."""
    endings, flowing = {}, trio.Event()

    async def handler(request, reply):
        way = request.json["messages"][0]["content"]
        for _ in range(5):
            await reply.send(frame("ab"))
            await trio.sleep(0.02)
            if len(server.requests) == 40:
                flowing.set()
            await flowing.wait()
        if way == "whole":
            await reply.send(frame(finish="stop") + END)
        elif way == "cut":
            await reply.cut()
        else:
            await reply.send(frame("x" * 100 if way == "long" else "!"))
            await reply.hung_up()

    async def read(way, number):
        text, stream = "", await lab.stream(way, limits=Limits(max_reply_bytes=50))
        async for event in stream:
            if event.kind == "delta" and (text := text + event.text).endswith("!"):
                await stream.cancel()
        endings[way, number] = text, event.kind if event.kind == "result" else event.error.code

    expected = {
        "whole": ("ab" * 5, "result"),
        "cut": ("ab" * 5, "provider_truncated"),
        "long": ("ab" * 5, "provider_response_too_large"),
        "left": ("ab" * 5 + "!", "cancelled"),
    }
    async with open_chat(handler) as (lab, server), trio.open_nursery() as nursery:
        for way in expected:
            for number in range(10):
                nursery.start_soon(read, way, number)
    assert endings == {(way, n): expected[way] for way in expected for n in range(10)}


async def test_text_that_arrives_while_a_steer_is_weighed_is_kept_if_that_is_refused(tmp_path):
    done = trio.Event()

    async def handler(request, reply):
        while not done.is_set():
            await reply.send(frame(f"{len(sent)},"))
            sent.append(f"{len(sent)},")
            await trio.sleep(0.001)
        await reply.send(frame(finish="stop") + END)

    sent = []
    async with open_chat(handler, store=str(tmp_path / "runs.db")) as (lab, _):
        run = await lab.start(budget=spectre.Budget(attempts=1))
        while len(sent) < 5:  # noqa: ASYNC110
            await trio.sleep(0.01)
        for _ in range(10):
            assert (await raised(run.steer("more"))).code == "budget_exhausted"
        done.set()
        assert (await run.result()).text == "".join(sent)
