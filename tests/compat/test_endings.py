"""Through the SDK too, each call ends once and truthfully, and nothing is sent twice."""

import gc
import socket
import threading
from decimal import Decimal

import anyio
import openai
import pytest
import trio
from websockets.exceptions import InvalidURI

import spectre
import spectre.sync
from spectre import Budget, Limits, Retry, Usage
from spectre.compat import openai_client
from spectre.testing import Cut, Refusal, ScriptedProvider, Stall
from tests.cli.test_ask import serving
from tests.compat.conftest import (
    ASK,
    done,
    entered,
    on_async_faces,
    on_every_face,
    read,
    take,
    text_of,
)
from tests.support.chat import END, frame

ONCE = Retry(max_attempts=1)
KEY = {"extra_headers": {"Idempotency-Key": "order-7"}}
both_ways = pytest.mark.parametrize("stream", [True, False])


def lab(server):
    return spectre.Provider("test", api="openai-chat", base_url=server.url)


async def until(condition):
    with anyio.fail_after(30):
        while not await done(condition()):  # noqa: ASYNC110
            await anyio.sleep(0.01)


async def ended(bridge):
    """The code of the one Run's error, once it has one."""

    async def error():
        return [run.error.code for run in await done(bridge.user.runs()) if run.error]

    await until(error)
    [code] = await error()
    return code


@both_ways
@on_every_face
async def test_a_cut_answer_raises_with_its_bill_and_is_not_sent_again(opened, stream):
    async def cut(request, reply):
        await reply.send(frame("Secret half"))

    chunks, models = [], [spectre.Model("m", prices=spectre.Prices(input="1", output="1"))]
    with serving(cut) as server:
        priced = spectre.Provider("test", api="openai-chat", base_url=server.url, models=models)
        async with opened(priced) as bridge:
            client = bridge.client().with_options(max_retries=5)
            with pytest.raises(openai.APIError, match="provider_truncated") as raised:
                await read(await bridge.create(client, stream=stream), chunks)
            status = await done(bridge.user.run(raised.value.body["run_id"]).status())
    assert (raised.value.code, len(server.requests)) == ("provider_truncated", 1)
    assert Decimal(raised.value.body["usage"]["cost"]) == status.usage.cost > 0
    assert type(raised.value) is (openai.APIError if stream else openai.InternalServerError)
    assert "Secret" not in str(raised.value)
    assert text_of(chunks) == "Secret half" * stream
    assert not any(chunk.choices[0].finish_reason for chunk in chunks)


@pytest.mark.parametrize(
    ("status", "kind", "code"),
    [
        (400, openai.BadRequestError, "provider_rejected"),
        (401, openai.AuthenticationError, "provider_auth_failed"),
        (408, openai.APIStatusError, "provider_unavailable"),
        (429, openai.RateLimitError, "provider_rate_limited"),
        (502, openai.InternalServerError, "provider_unavailable"),
    ],
)
@both_ways
@on_every_face
async def test_create_raises_a_refusal_and_the_sdk_never_retries(
    opened, stream, status, kind, code
):
    script = ScriptedProvider(Refusal(status, retry_after=0.01), "Too late")
    async with opened(script, retry=ONCE) as bridge:
        with pytest.raises(kind) as raised:
            await bridge.create(bridge.client().with_options(max_retries=5), stream=stream)
    assert (raised.value.code, raised.value.status_code) == (code, status)
    assert (raised.value.response.headers["retry-after"], len(script.requests)) == ("1", 1)


@both_ways
@on_every_face
async def test_spectres_own_refusals_are_the_sdks_errors(opened, stream):
    script = ScriptedProvider("Never")
    async with opened(script) as bridge:
        for options, model, status, code in [
            ({"budget": Budget(total_tokens=1)}, "test/m", 402, "budget_exhausted"),
            ({}, "nobody/m", 404, "unknown_provider"),
            ({"route": "none"}, "test/m", 404, "unknown_route"),
        ]:
            with pytest.raises(openai.APIStatusError) as raised:
                await bridge.create(bridge.client(**options), model=model, stream=stream)
            assert (raised.value.status_code, raised.value.code) == (status, code)
    with pytest.raises(openai.InternalServerError, match="runtime_closed"):
        await bridge.create(stream=stream)
    assert script.requests == []


@both_ways
@on_every_face
async def test_the_keys_allowance_refuses_a_call_before_it_is_sent(opened, stream):
    script = ScriptedProvider("Never")
    async with opened(script) as bridge:
        await done(bridge.user.set_allowance(spectre.Allowance(total_tokens=1, per="day")))
        with pytest.raises(openai.APIStatusError) as raised:
            await bridge.create(stream=stream)
    assert (raised.value.status_code, script.requests) == (402, [])


@on_every_face
async def test_a_guard_ends_a_stream_with_an_error_and_no_finish(opened):
    async with opened(ScriptedProvider("Rude"), guards={"no": lambda result: False}) as bridge:
        chunks, stream = [], await bridge.create(bridge.client(guard="no"), stream=True)
        with pytest.raises(openai.APIError, match="guard_rejected"):
            await read(stream, chunks)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None]


@pytest.mark.parametrize("reply", [[Stall()], ["Half", Stall()]])
@both_ways
@on_every_face
async def test_the_sdks_timeout_ends_the_run_and_raises_its_timeout_error(opened, stream, reply):
    script = ScriptedProvider(reply, "Too late")
    async with opened(script) as bridge:
        client = bridge.client().with_options(max_retries=5, timeout=0.2)
        with pytest.raises(openai.APITimeoutError) as raised:
            await bridge.whole(client, stream=stream)
        assert raised.value.code == await ended(bridge)
    silence = "provider_stall_timeout" if "Half" in reply else "provider_open_timeout"
    assert raised.value.code == (silence if stream else "deadline_exceeded")
    assert len(script.requests) <= 1


@both_ways
@on_every_face
async def test_a_timeout_keeps_the_clients_limits_and_the_runtimes_others(opened, stream):
    script = ScriptedProvider(["Half", Stall()], "x" * 100)
    async with opened(script, limits=Limits(max_reply_bytes=10)) as bridge:
        client = bridge.client(limits=Limits(stall_timeout=0.1))
        with pytest.raises(openai.APITimeoutError):
            await bridge.whole(client, stream=stream, timeout=1000)
        with pytest.raises(openai.APIError, match="provider_response_too_large"):
            await bridge.whole(bridge.client(limits=Limits()), stream=stream, timeout=1000)


@pytest.mark.parametrize("taken", [0, 1])
@on_every_face
async def test_closing_a_stream_cancels_its_run_and_hangs_up(opened, taken):
    async def endless(request, reply):
        await reply.send(frame("One"))
        await reply.hung_up()

    with serving(endless) as server:
        async with opened(lab(server)) as bridge:
            async with entered(await bridge.create(stream=True)) as stream:
                for _ in range(taken):
                    await take(stream)
            assert await bridge.states() == ["cancelled"]
            await until(lambda: not server.open_connections)


def test_reading_a_blocking_stream_after_its_close_is_not_a_clean_end():
    with spectre.sync.open_runtime(providers=[ScriptedProvider(["One", Stall()])]) as runtime:
        stream = openai_client(runtime.instance()).chat.completions.create(**ASK, stream=True)
        run_id = next(stream).id
        stream.close()
        with pytest.raises(openai.APIError) as raised:
            next(stream)
    assert (raised.value.code, raised.value.body["run_id"]) == ("cancelled", run_id)


def test_dropping_a_blocking_stream_cancels_its_run():
    script = ScriptedProvider(["One", Stall()])
    with spectre.sync.open_runtime(providers=[script]) as runtime:
        user = runtime.instance()
        create = openai_client(user).chat.completions.create
        run_id = next(create(**ASK, stream=True)).id
        gc.collect()
        with pytest.raises(spectre.SpectreError, match="cancelled"):
            user.run(run_id).result(30)


@on_every_face
async def test_closing_the_sdks_stream_helper_cancels_its_run(opened):
    async with opened(ScriptedProvider(["One", Stall()])) as bridge:
        async with entered(bridge.client().chat.completions.stream(**ASK)) as events:
            await take(events)
        assert await bridge.states() == ["cancelled"]


@on_every_face
async def test_a_stream_that_outlives_its_runtime_raises(opened):
    async with opened(ScriptedProvider(["One", Stall()])) as bridge:
        stream = await bridge.create(stream=True)
    with pytest.raises(openai.APIError) as raised:
        await read(stream)
    assert raised.value.code == "interrupted"


@pytest.mark.parametrize("reply", [[Stall()], ["Half", Stall()]])
@both_ways
@on_async_faces
async def test_cancelling_the_caller_cancels_the_run(opened, stream, reply):
    script = ScriptedProvider(reply)
    async with opened(script) as bridge:
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: bridge.whole(stream=stream))
            await until(lambda: script.requests)
            await anyio.sleep(0.05)
            group.cancel_scope.cancel()
        assert await ended(bridge) == "cancelled"


@on_every_face
async def test_a_slow_reader_slows_the_socket(opened):
    blocked, count = threading.Event(), 400
    padded = b": " + b"x" * 100_000 + b"\n\n" + frame("a")  # 40 MB in all, past any socket buffer

    async def flood(request, reply):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch, reply)
            for _ in range(count):
                await reply.send(padded)
            nursery.cancel_scope.cancel()
        await reply.send(frame(finish="stop") + END)

    async def watch(reply):
        before = None
        while before != reply.sent:
            before = reply.sent
            await trio.sleep(0.3)
        blocked.set()

    with serving(flood) as server:
        async with opened(lab(server)) as bridge:
            stream = await bridge.create(stream=True)
            await until(blocked.is_set)
            assert text_of(await read(stream)) == "a" * count


@pytest.mark.parametrize("second", [True, False])
@pytest.mark.parametrize("first", [True, False])
@on_every_face
async def test_an_idempotency_key_returns_the_first_answer(opened, first, second):
    script = ScriptedProvider(["Fir", "st", Usage(input_tokens=1, output_tokens=2)], "Second")
    async with opened(script) as bridge:
        assert await bridge.whole(stream=first, **KEY) == "First"
        assert await bridge.whole(stream=second, timeout=60, **KEY) == "First"
        with pytest.raises(openai.ConflictError, match="run_exists"):
            await bridge.whole(stream=second, temperature=1, **KEY)
        assert (await done(bridge.user.run("order-7").result())).text == "First"
    assert len(script.requests) == 1


@on_every_face
async def test_a_repeated_key_waits_for_an_answer_under_way(opened):
    script = ScriptedProvider(["Fir", Stall(0.2), "st"], "Second")
    async with opened(script) as bridge:
        stream = await bridge.create(stream=True, **KEY)
        assert await bridge.whole(stream=True, **KEY) == text_of(await read(stream)) == "First"


@both_ways
@on_every_face
async def test_a_repeated_key_repeats_a_failure(opened, stream):
    script = ScriptedProvider(["Half", Cut()], "Second")
    async with opened(script) as bridge:
        for _ in range(2):
            with pytest.raises(openai.APIError, match="provider_truncated"):
                await bridge.whole(stream=stream, **KEY)
    assert len(script.requests) == 1


@on_every_face
async def test_embeddings_are_sent_once_for_a_key_and_fail_as_the_sdks_errors(opened):
    async def once(request, reply):
        if request.json["input"] == ["a"]:
            await reply.whole(200, {"data": [{"index": 0, "embedding": [0.5]}]})
        else:
            await reply.whole(502, {})

    with serving(once) as server:
        async with opened(lab(server)) as bridge:
            create = bridge.client().with_options(max_retries=5).embeddings.create
            for _ in range(2):
                reply = await done(create(model="test/e", input="a", **KEY))
                assert reply.data[0].embedding == [0.5]
            with pytest.raises(openai.InternalServerError, match="provider_unavailable"):
                await done(create(model="test/e", input="b"))
    assert [request.json["input"] for request in server.requests] == [["a"], ["b"]]


AGAIN = Retry(interrupted=True, initial_delay=0.001)


@on_every_face
async def test_a_new_epoch_fails_a_stream_that_has_shown_text_and_costs_no_more(opened):
    script = ScriptedProvider(["Half", Cut()], "Whole")
    async with opened(script, retry=AGAIN) as bridge:
        with pytest.raises(openai.APIError, match="superseded") as raised:
            await bridge.whole(stream=True)
        assert await ended(bridge) == "cancelled"
    assert (raised.value.body["reason"], len(script.requests)) == ("provider_cut", 1)


@pytest.mark.parametrize(
    ("stream", "before"), [(False, "Half"), (True, spectre.ToolCall("c1", "unseen"))]
)
@on_every_face
async def test_a_new_epoch_goes_on_if_nothing_was_shown(opened, stream, before):
    async with opened(ScriptedProvider([before, Cut()], "Whole"), retry=AGAIN) as bridge:
        assert await bridge.whole(stream=stream) == "Whole"


@on_every_face
async def test_a_steer_from_elsewhere_fails_a_stream_and_ends_its_run(opened):
    async with opened(ScriptedProvider(["Half", Stall()], Stall())) as bridge:
        stream = await bridge.create(stream=True, **KEY)
        await done(bridge.user.run("order-7").steer("Shorter"))
        with pytest.raises(openai.APIError, match="superseded"):
            await read(stream)
        assert await ended(bridge) == "cancelled"


@on_every_face
async def test_no_setting_makes_the_client_open_a_socket(opened, monkeypatch):
    def dial(*address, **_):
        pytest.fail(f"the client would dial {address}")

    with serving(None) as decoy:
        for name in ("OPENAI_BASE_URL", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "WS_PROXY"):
            monkeypatch.setenv(name, decoy.url)
        for target, name in [(socket.socket, "connect"), (socket, "getaddrinfo")]:
            monkeypatch.setattr(target, name, dial)
        async with opened(ScriptedProvider(*["Here"] * 3)) as bridge:
            client = bridge.client()
            for one in (client, client.copy(), client.with_options(timeout=60)):
                assert await bridge.whole(one, stream=True) == "Here"
                for connect in (one.responses.connect, lambda: client.realtime.connect(model="m")):
                    with pytest.raises(InvalidURI, match="no-websockets"):
                        async with entered(connect()):
                            pass
    assert decoy.connections == 0
