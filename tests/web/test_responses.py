import asyncio
import contextlib
import functools
import json
import subprocess
import sys

import anyio
import fastapi
import httpx
import pytest
import trio

import spectre
import spectre.aio
import spectre.sync
from spectre.testing import Cut, ScriptedProvider, Stall
from spectre.web import EventStream, UIMessageStream
from tests.support.chat import open_chat
from tests.web.asgi import Visit, get, parse, visit

either_format = pytest.mark.parametrize("response", [EventStream, UIMessageStream])
ONE_SEAT = spectre.Limits(max_waiters=1)


def on_both_loops(test):
    @pytest.mark.parametrize("face", [spectre, spectre.aio], ids=["trio", "aio"])
    @functools.wraps(test)
    def run(face, **arguments):
        async def main():
            with anyio.fail_after(30):
                await test(face, **arguments)

        trio.run(main) if face is spectre else asyncio.run(main())

    return run


@contextlib.asynccontextmanager
async def started(face, *replies, limits=None, **options):
    model = spectre.Model("m", prices=spectre.Prices(input="0.01", output="0.01"))
    provider = ScriptedProvider(*replies, models=[model])
    async with face.open_runtime(providers=[provider], limits=limits) as runtime:
        yield await runtime.instance().start("Hi", model="test/m", **options)


@on_both_loops
async def test_the_last_event_has_the_committed_text(face):
    call = spectre.ToolCall("c1", "weather", {"city": "Oslo"})
    async with (
        started(face, ["Use\n", Stall(0.02), "<think> tags.\n", call]) as run,
        visit(EventStream(run)) as seen,
    ):
        await seen.returned.wait()
    *deltas, last = seen.events
    assert "".join(data["text"] for _, data in deltas) == "Use\n"
    calls = [{"id": "c1", "name": "weather", "arguments": {"city": "Oslo"}}]
    committed = {"text": "Use\n<think> tags.\n", "finish": "tool_calls", "tool_calls": calls}
    assert last == ("result", {"epoch": 1, "step": 1, **committed})
    assert (seen.status, seen.complete) == (200, True)
    assert dict(seen.headers)[b"x-accel-buffering"] == b"no"
    assert b"no-transform" in dict(seen.headers)[b"cache-control"]


@on_both_loops
async def test_a_steer_is_a_reset_also_for_a_client_that_was_away(face):
    async with started(face, ["Old", Stall()], "New") as run:
        async with visit(EventStream(run)) as before:
            await before.until(b"Old")
        await run.steer("Again")
        after = await get(EventStream(run), before.cursor)
    assert [(name, data["epoch"], data.get("text")) for name, data in after.events] == [
        ("reset", 2, None),
        ("delta", 2, "New"),
        ("result", 2, "New"),
    ]


@on_both_loops
async def test_each_id_resumes_with_no_gap_or_repeat_and_the_last_ends_reconnecting(face):
    async with started(face, "abcdéfghi", limits=spectre.Limits(max_delta_bytes=4)) as run:
        whole = await get(EventStream(run))
        *ids, last = [event.id for event in parse(whole.body)]
        assert len(ids) >= 3
        for done, cursor in enumerate(ids, 1):
            assert (await get(EventStream(run, after=cursor))).events == whole.events[done:]
            assert (await get(EventStream(run, after=ids[0]), cursor)).events == whole.events[done:]
        over = await get(EventStream(run), last)
    assert (over.status, over.body, over.complete) == (204, b"", True)


@either_format
@on_both_loops
async def test_a_disconnect_frees_the_seat_and_is_not_a_stop(face, response):
    async with started(face, ["Hello", Stall()], limits=ONE_SEAT) as run:
        for _ in range(3):
            async with visit(response(run)) as seated:
                await seated.until(b"Hello")
                refused = await get(response(run))
                assert (refused.status, dict(refused.headers)[b"retry-after"]) == (429, b"1")
        assert (await run.status()).state == "running"


@on_both_loops
async def test_a_client_that_left_at_once_still_gets_a_status_for_middleware_to_see(face):
    async with started(face, Stall()) as run:
        hasty = Visit()
        hasty.left.set()
        assert (await hasty.call(EventStream(run))).status == 200


@on_both_loops
async def test_a_request_cancelled_at_any_point_frees_the_seat(face):
    async with started(face, ["Hello", Stall()], limits=ONE_SEAT) as run:
        for turns in range(30):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(get, EventStream(run))
                for _ in range(turns):
                    await anyio.lowlevel.checkpoint()
                tasks.cancel_scope.cancel()
        await run.cancel()
        assert (await get(EventStream(run))).events[-1][0] == "cancelled"


@pytest.mark.mock_clock
async def test_a_client_that_never_reads_loses_its_seat():
    async with started(spectre, ["Hello", Stall()], limits=ONE_SEAT) as run:
        deaf = Visit()
        deaf.reading = False
        await deaf.call(EventStream(run))
        assert (await run.status()).state == "running"
        assert (await get(EventStream(run), method="HEAD")).status == 200


@on_both_loops
async def test_a_send_that_fails_is_a_disconnect(face):
    async def broken(message):
        raise ConnectionResetError

    async with started(face, Stall(), limits=ONE_SEAT) as run:
        gone = Visit()
        gone.send = broken
        await gone.call(EventStream(run))
        assert (await get(EventStream(run), method="HEAD")).status == 200


@either_format
@on_both_loops
async def test_heartbeats_fill_a_silence_and_lose_no_text(face, response):
    async with (
        started(face, ["a", Stall()], ["b", Stall(0.01), "c", Stall(0.01), "d"]) as run,
        visit(response(run, heartbeat=0.005)) as seen,
    ):
        await seen.until(b'"a"')
        await seen.until(b"\n\n:\n\n:\n\n")
        await run.steer("Again")
        await seen.returned.wait()
    if response is EventStream:
        texts = [data["text"] for name, data in seen.events if name == "delta"]
    else:
        texts = [chunk.get("delta", "") for chunk in seen.chunks]
    assert "".join(texts) == "abcd"


@on_both_loops
async def test_refusals_have_a_status_and_a_code(face):
    async with face.open_runtime(providers=[ScriptedProvider("é")]) as runtime:
        run = await runtime.instance("ada").start("Hi", model="test/m", run_id="r")
        inside_a_character = (await get(EventStream(run))).cursor.removesuffix(".2.2") + ".1.0"
        refused = [
            await get(EventStream(runtime.instance("bob").run("r"))),
            await get(EventStream(run), "\xff\r\nx: y"),
            await get(EventStream(run), inside_a_character),
        ]
    refused.append(await get(EventStream(run)))
    assert [(seen.status, json.loads(seen.body)["error"]["code"]) for seen in refused] == [
        (404, "run_not_found"),
        (400, "invalid_cursor"),
        (400, "invalid_cursor"),
        (503, "runtime_closed"),
    ]
    for seen in refused:
        types = [value for name, value in seen.headers if name == b"content-type"]
        assert types == [b"application/json"]


@on_both_loops
async def test_a_worker_that_closes_claims_no_outcome_for_anothers_run(face, tmp_path):
    store, sse, ui = tmp_path / "runs.db", Visit(), Visit()
    async with face.open_runtime(providers=[ScriptedProvider(Stall())], store=store) as owner:
        await owner.instance().start("Hi", model="test/m", run_id="r")
        async with anyio.create_task_group() as tasks, face.open_runtime(store=store) as other:
            tasks.start_soon(sse.call, EventStream(other.instance().run("r")))
            tasks.start_soon(ui.call, UIMessageStream(other.instance().run("r")))
            await sse.until(b"retry")
            await ui.until(b"start")
    assert (sse.events, sse.complete) == ([], True)
    assert [chunk["type"] for chunk in ui.chunks] == ["start", "start-step", "error"]


@either_format
async def test_a_providers_words_reach_the_browser_only_on_request(response):
    async def refuse(request, reply):
        await reply.whole(400, {"error": {"message": "org-SECRET"}}, {"x-request-id": "SECRET-1"})

    async with open_chat(refuse) as (lab, _server):
        run = await lab.runtime.instance().start("Hi", model="lab/m")
        hidden = await get(response(run))
        shown = await get(response(run, error_message=str))
    assert b"The answer could not be completed." in hidden.body
    assert b"SECRET" not in hidden.body
    assert b"org-SECRET" in shown.body


@either_format
@pytest.mark.parametrize("ending", [[], [Cut()]], ids=["result", "failed"])
async def test_cost_is_sent_only_on_request(response, ending):
    usage = spectre.Usage(input_tokens=7, output_tokens=3)
    async with started(spectre, ["Hello", usage, *ending]) as run:
        assert b"usage" not in (await get(response(run))).body
        shown = await get(response(run, show_usage=True))
    assert b'"input_tokens":7,"output_tokens":3,"cost":"0.0000001' in shown.body


@either_format
@on_both_loops
async def test_fastapi_passes_it_through_with_cookies_middleware_and_tasks(face, response):
    app, afterwards = fastapi.FastAPI(), []

    @app.middleware("http")
    async def stamp(request, proceed):
        answer = await proceed(request)
        answer.headers["x-stamp"] = "1"
        return answer

    @app.get("/")
    async def follow(tasks: fastapi.BackgroundTasks) -> response:
        tasks.add_task(afterwards.append, "ran")
        answer = response(run)
        answer.set_cookie("seen", "yes")
        return answer

    async with (
        started(face, "Hello") as run,
        httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test") as client,
    ):
        got = await client.get("/")
        assert got.content == (await get(response(run))).body
    assert (got.headers["x-stamp"], got.cookies["seen"], afterwards) == ("1", "yes", ["ran"])
    assert "content-length" not in got.headers


def test_it_works_without_starlette():
    program = """
import sys
sys.modules["starlette"] = None
import spectre, spectre.testing, spectre.web, trio

async def main():
    async def send(message):
        sys.stdout.buffer.write(message.get("body", b""))

    async with spectre.open_runtime(providers=[spectre.testing.ScriptedProvider("Hi")]) as runtime:
        app = spectre.web.EventStream(await runtime.instance().start("Hi", model="test/m"))
        await app({"type": "http", "method": "GET", "headers": []}, trio.sleep_forever, send)

trio.run(main)
"""
    body = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
    assert [event.event for event in parse(body)] == ["delta", "result"]


@either_format
async def test_wrong_arguments_are_refused_at_once(response):
    with (
        spectre.sync.open_runtime() as blocking,
        pytest.raises(spectre.SpectreError, match=r"run must be a Run of spectre or spectre\.aio"),
    ):
        response(blocking.instance().run("r"))
    async with spectre.open_runtime() as runtime:
        wrong = [("heartbeat", 0), ("heartbeat", None), ("error_message", "Sorry")]
        wrong += [("reasoning", "no"), ("show_tool_results", "no")]
        if response is UIMessageStream:
            wrong += [("message_id", ""), ("after_step", "1"), ("after_step", -1)]
        for name, value in wrong:
            with pytest.raises(spectre.SpectreError, match=f"{name} must be"):
                response(runtime.instance().run("r"), **{name: value})


@pytest.mark.parametrize("guard", [lambda result: False, lambda result: 1 / 0])
async def test_the_ai_sdk_takes_back_a_text_that_failed_its_guard(guard):
    provider = ScriptedProvider(["Rude", Stall(0.2)])
    async with spectre.open_runtime(providers=[provider], guards={"polite": guard}) as runtime:
        run = await runtime.instance().start("Hi", model="test/m", guard="polite")
        async with visit(UIMessageStream(run)) as seen:
            await seen.returned.wait()
    assert seen.body.index(b"Rude") < seen.body.index(b"reset-step")
