import contextlib
import json
import random
import re
import ssl
import sys
from decimal import Decimal
from pathlib import Path

import httpx
import pytest
import trio
import trio.testing
import trustme
from websockets.frames import Opcode

import spectre
from spectre_adapters._speech import live
from spectre_adapters.http import _websocket as websocket
from tests.speech.realtime import SECOND, finish_turn, one_turn, serve

BY_MINUTE = spectre.Prices(audio_minute="0.60")  # a cent a second
ONCE = spectre.Retry(max_attempts=1)


def provider(url, name="lab", model="m", prices=BY_MINUTE, api="openai-chat", **more):
    models = [spectre.Model(model, kind="transcribe", prices=prices)]
    return spectre.Provider(name, api=api, base_url=url, api_key="sk-secret", models=models, **more)


@contextlib.asynccontextmanager
async def scene(script, ssl_context=None, http_client=None, **declared):
    async with (
        serve(script, ssl_context) as server,
        spectre.open_runtime(
            providers=[provider(server.url, **declared)], http_client=http_client
        ) as runtime,
    ):
        yield runtime, server


async def listen(runtime, audio=bytes(SECOND), **options):
    """A Stream over audio that is all there already."""
    with runtime.audio_pipe() as pipe:
        await pipe.send(audio)
    options = options if "route" in options else {"model": "lab/m", "retry": ONCE, **options}
    return await runtime.instance().listen(pipe, **options)


async def result_of(runtime, *args, **options):
    return await (await listen(runtime, *args, **options)).result()


async def error_of(runtime, *args, **options):
    with pytest.raises(spectre.SpectreError) as caught:
        await result_of(runtime, *args, **options)
    return caught.value


async def test_hypotheses_are_revised_and_finals_come_in_spoken_order():
    async def script(peer):
        await peer.accept()
        await peer.hear_all()
        await peer.commit("a", 100, 900)
        await peer.delta("a", "Wreck")
        await peer.delta("a", " a nice")
        await peer.commit("b", 1000, 1500)
        await peer.complete("b", "Please.")
        await peer.complete("a", "Recognise speech.", languages=[{"code": "en"}])
        await peer.complete("a", "A repeat.")
        await peer.commit("c")
        await peer.clear()
        await peer.delta("c", "Tha")
        await peer.complete("c", "Thanks.")
        await peer.wait()

    async with scene(script) as (runtime, server):
        events = [event async for event in await listen(runtime)]
        await server.peers[0].gone.wait()
    assert [(e.kind, e.text) for e in events if e.kind in ("hypothesis", "delta")] == [
        ("hypothesis", "Wreck"),
        ("hypothesis", "Wreck a nice"),
        ("hypothesis", "Wreck a nice Please."),
        ("delta", "Recognise speech. Please."),
        ("hypothesis", ""),
        ("hypothesis", " Tha"),
        ("delta", " Thanks."),
        ("hypothesis", ""),
    ]
    result = events[-1].result
    assert result.text == "Recognise speech. Please. Thanks."
    assert result.speech.language == "en"
    assert [(s.start, s.end) for s in result.speech.segments] == [(0.1, 0.9), (1, 1.5), (None,) * 2]
    assert result.usage == spectre.Usage(audio_seconds=3, cost="0.03")
    assert server.peers[0].controls[-1].opcode is Opcode.CLOSE


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses"])
@pytest.mark.parametrize(
    ("model", "language", "turns"),
    [
        ("gpt-4o-transcribe", {"language": "de"}, {"type": "server_vad"}),
        ("gpt-live-transcribe", {"languages": ["de"]}, None),
    ],
)
async def test_the_session_is_configured_for_its_model(api, model, language, turns):
    async with scene(one_turn, api=api, model=model, headers={"X-Team": "a"}) as (runtime, server):
        await result_of(runtime, model=f"lab/{model}", language="de", hint="Köln")
    [peer] = server.peers
    assert peer.request.path == "/v1/realtime?intent=transcription"
    assert peer.request.headers["authorization"] == "Bearer sk-secret"
    assert peer.request.headers["x-team"] == "a"
    assert peer.update["session"]["audio"]["input"] == {
        "format": {"type": "audio/pcm", "rate": 24_000},
        "transcription": {"model": model, "prompt": "Köln", **language},
        "turn_detection": turns,
    }


async def test_close_delivers_every_byte_however_it_was_cut():
    chance = random.Random(1)
    audio = chance.randbytes(20_000)
    async with scene(one_turn) as (runtime, server), trio.open_nursery() as nursery:
        pipe = runtime.audio_pipe(max_bytes=1001)

        async def feed():
            with pipe:
                for at in range(0, len(audio), 777):
                    await pipe.send(audio[at : at + 777])

        stream = await runtime.instance().listen(pipe, model="lab/m")
        nursery.start_soon(feed)
        assert (await stream.result()).text == "20000 bytes"
    assert server.peers[0].audio == audio


@pytest.mark.parametrize("audio", [b"", bytes(SECOND)], ids=["no audio", "silence"])
async def test_a_last_commit_that_finds_nothing_is_no_failure(audio):
    async def script(peer):
        await peer.accept()
        await peer.hear_all()
        await peer.error("input_audio_buffer_commit_empty", "buffer too small")
        await peer.clear()
        await peer.wait()

    async with scene(script) as (runtime, _):
        result = await result_of(runtime, audio)
    assert (result.text, result.usage.audio_seconds) == ("", len(audio) / SECOND)


async def test_interrupt_cancels_the_run_and_bills_what_was_sent():
    async def script(peer):
        await peer.accept()
        await peer.hear(SECOND)
        await peer.delta("a", "Hel")
        await peer.wait()

    async with scene(script) as (runtime, server):
        pipe = runtime.audio_pipe()
        await pipe.send(bytes(SECOND))
        async for event in await runtime.instance().listen(pipe, model="lab/m"):
            if event.kind == "hypothesis":
                pipe.interrupt()
        await server.peers[0].gone.wait()
        spending = await runtime.instance().spending()
    assert (event.kind, event.partial_text) == ("cancelled", "")
    assert (event.usage.audio_seconds, event.usage.quality) == (1, "estimated")
    assert (spending.spent.cost, spending.held.cost) == (Decimal("0.01"), 0)


async def test_interrupt_wins_over_audio_in_a_closed_pipe():
    async with scene(one_turn) as (runtime, server):
        with runtime.audio_pipe() as pipe:
            await pipe.send(bytes(SECOND))
        stream = await runtime.instance().listen(pipe, model="lab/m")
        pipe.interrupt()
        with pytest.raises(spectre.SpectreError) as caught:
            await stream.result()
    assert (caught.value.kind, caught.value.usage.cost) == ("cancelled", 0)
    assert not any(peer.audio for peer in server.peers)


async def test_a_server_that_takes_no_audio_stops_the_sender_but_not_the_text():
    stuck, resume, sent, total = trio.Event(), trio.Event(), 0, 12_000_000

    async def script(peer):
        await peer.accept()
        await stuck.wait()
        peer.protocol.send_ping(b"there?")
        await peer.delta("last", "still here")
        await resume.wait()
        await finish_turn(peer)

    async def feed():
        nonlocal sent
        with pipe:
            while sent < total:
                await pipe.send(bytes(SECOND))
                sent += SECOND

    async def notice():
        while sent <= SECOND:
            await trio.testing.wait_all_tasks_blocked(0.05)
        await trio.testing.wait_all_tasks_blocked(0.05)
        stuck.set()

    async with scene(script) as (runtime, server), trio.open_nursery() as nursery:
        pipe = runtime.audio_pipe(max_bytes=SECOND)
        stream = await runtime.instance().listen(pipe, model="lab/m")
        nursery.start_soon(feed)
        nursery.start_soon(notice)
        async for event in stream:
            if event.kind == "hypothesis" and event.text:
                assert sent < total * 0.75
                resume.set()
    assert event.result.text == f"{total} bytes"
    assert (Opcode.PONG, b"there?") in [(f.opcode, f.data) for f in server.peers[0].controls]


async def _close(peer):
    peer.protocol.send_close(1000, "bye")
    await peer.flush()
    await peer.wait()


async def _cut(peer):
    pass


async def _cut_with_a_turn_open(peer):
    await peer.commit("b")
    await peer.clear()


async def _fail_a_turn(peer):
    error = {"type": "server_error", "message": "no good, sk-secret"}
    kind = "conversation.item.input_audio_transcription.failed"
    await peer.send(kind, item_id="b", content_index=0, error=error)
    await peer.wait()


def _say(text):
    async def say(peer):
        await peer.text(text)
        await peer.wait()

    return say


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        (_close, "provider_truncated"),
        (_cut, "provider_truncated"),
        (_cut_with_a_turn_open, "provider_truncated"),
        (_fail_a_turn, "provider_error"),
        (_say("<html>"), "provider_protocol_error"),
        (_say('{"type": "input_audio_buffer.committed"}'), "provider_protocol_error"),
        (_say(" " * 100_001), "provider_stream_overflow"),
    ],
)
async def test_a_session_that_breaks_off_fails_and_keeps_its_text(ending, code):
    async def script(peer):
        await peer.accept()
        await peer.hear_all()
        await peer.commit("a")
        await peer.complete("a", "Hello.")
        await ending(peer)

    limits = spectre.Limits(max_parser_residual_bytes=100_000)
    async with scene(script) as (runtime, server):
        error = await error_of(runtime, bytes(2 * SECOND), limits=limits, retry=spectre.Retry())
    assert (error.code, error.dispatch, error.partial_text) == (code, "answered", "Hello.")
    assert (error.usage.cost, error.usage.quality) == (Decimal("0.02"), "estimated")
    assert "sk-secret" not in error.message
    assert len(server.peers) == 1


async def test_a_clear_that_was_not_asked_for_ends_nothing():
    async def script(peer):
        await peer.accept()
        await peer.hear(2)
        await peer.send("input_audio_buffer.cleared")

    async with scene(script) as (runtime, _):
        pipe = runtime.audio_pipe()
        await pipe.send(bytes(2))
        with pytest.raises(spectre.SpectreError, match="broke off"):
            await (await runtime.instance().listen(pipe, model="lab/m")).result()
        with pytest.raises(spectre.SpectreError, match="its Run has ended"):
            await pipe.send(bytes(2))


async def test_fragments_are_joined_and_a_long_turn_is_split():
    text = "naïve " * 50 + "end"

    async def script(peer):
        await peer.accept()
        await peer.hear_all()
        kind = "conversation.item.input_audio_transcription.completed"
        event = {"type": kind, "item_id": "a", "transcript": text}
        data = json.dumps(event, ensure_ascii=False).encode()
        middle = data.index("ï".encode()) + 1
        peer.protocol.send_text(data[:middle], fin=False)
        peer.protocol.send_ping(b"")
        peer.protocol.send_continuation(data[middle:], fin=True)
        await peer.text('{"type": "something.new"}')
        await peer.clear()
        await peer.wait()

    limits = spectre.Limits(max_delta_bytes=16, max_events_per_item=2)
    async with scene(script) as (runtime, _):
        assert (await result_of(runtime, limits=limits)).text == text


async def test_a_quiet_connection_is_pinged(monkeypatch):
    async def script(peer):
        await peer.accept()
        assert (await peer.frame()).opcode is Opcode.PING
        pipe.close()
        await finish_turn(peer)

    monkeypatch.setattr(websocket, "_PING_SECONDS", 0.02)
    async with scene(script) as (runtime, _):
        pipe = runtime.audio_pipe()
        stream = await runtime.instance().listen(pipe, model="lab/m")
        assert (await stream.result()).text == "0 bytes"


@pytest.mark.parametrize(
    ("status", "code", "words"),
    [
        (401, "provider_auth_failed", "Nope"),
        (404, "provider_rejected", "Nope"),
        (429, "provider_rate_limited", "Nope"),
        (502, "provider_unavailable", "Nope"),
        (307, "provider_rejected", "/elsewhere"),
        (200, "provider_protocol_error", "instead of opening a WebSocket"),
        (101, "provider_protocol_error", "not to a WebSocket"),
    ],
)
async def test_a_refused_upgrade_is_the_usual_error_and_costs_nothing(status, code, words):
    async def script(peer):
        body = "" if status == 101 else '{"error": {"message": "Nope"}}'
        await peer.refuse(status, body, Location="/elsewhere", **{"Retry-After": "7"})

    async with scene(script) as (runtime, _):
        error = await error_of(runtime)
        spending = await runtime.instance().spending()
    assert (error.code, error.dispatch) == (code, "refused")
    assert words in error.message
    assert status < 300 or (error.status, error.retry_after) == (status, 7)
    assert (spending.spent.cost, spending.held.cost) == (0, 0)


@pytest.fixture
def trust(tmp_path, monkeypatch):
    """A server's TLS context, from an authority that the client trusts."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "right.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "right.pem"))
    return context


async def test_tls_is_verified(trust, tmp_path, monkeypatch):
    trustme.CA().cert_pem.write_to_path(tmp_path / "wrong.pem")
    async with scene(one_turn, trust) as (runtime, server):
        assert (await result_of(runtime)).text == "48000 bytes"
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "wrong.pem"))
        assert (await error_of(runtime)).code == "tls_failed"
    assert [peer.request is not None for peer in server.peers] == [True, False]


async def test_the_users_client_carries_the_session_and_stays_open():
    async with (
        httpx.AsyncClient(headers={"x-mine": "1"}, timeout=0.001) as client,
        scene(one_turn, http_client=client) as (runtime, server),
    ):
        assert (await result_of(runtime)).text == "48000 bytes"
        await server.peers[0].gone.wait()
        assert not client.is_closed
    assert server.peers[0].request.headers["x-mine"] == "1"


async def test_a_proxy_is_tunnelled_through(trust, monkeypatch):
    requests = []

    async def relay(source, sink):
        with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            async for data in source:
                await sink.send_all(data)

    async def tunnel(client):
        requests.append(await client.receive_some())
        async with await trio.open_tcp_stream("127.0.0.1", httpx.URL(server.url).port) as target:
            await client.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
            async with trio.open_nursery() as both:
                both.start_soon(relay, client, target)
                both.start_soon(relay, target, client)

    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{listener.socket.getsockname()[1]}")
    async with scene(one_turn, trust) as (runtime, server), trio.open_nursery() as nursery:
        await nursery.start(trio.serve_listeners, tunnel, [listener])
        assert (await result_of(runtime)).text == "48000 bytes"
        nursery.cancel_scope.cancel()
    [request] = requests
    assert request.startswith(b"CONNECT ")
    assert b"sk-secret" not in request


async def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "wsproto", None)
    async with scene(one_turn) as (runtime, server):
        error = await error_of(runtime)
    assert (error.code, server.peers) == ("missing_extra", [])
    assert ".[realtime]" in error.message


async def test_another_sample_rate_is_rejected_before_connecting():
    async with scene(one_turn) as (runtime, server):
        with pytest.raises(spectre.SpectreError, match="only 24000 Hz"):
            await runtime.instance().listen(runtime.audio_pipe(sample_rate=16_000), model="lab/m")
    assert server.peers == []


@contextlib.asynccontextmanager
async def route(first_script):
    chain = spectre.Route("speech", [spectre.Tier("all", ["a/m", "b/m"])], retry=ONCE)
    async with serve(first_script) as first, serve(one_turn) as second:
        providers = [provider(first.url, "a"), provider(second.url, "b")]
        async with spectre.open_runtime(providers=providers, routes=[chain]) as runtime:
            yield runtime, second


async def _unavailable(peer):
    await peer.refuse(503)


async def _fail_the_update(peer):
    await peer.upgrade()
    await peer.error(None, "The server had an error", "server_error")
    await peer.wait()


async def _cut_after_upgrade(peer):
    await peer.upgrade()


async def _never_accept(peer):
    await peer.upgrade()
    await peer.wait()


@pytest.mark.parametrize(
    "script", [_unavailable, _cut, _cut_after_upgrade, _fail_the_update, _never_accept]
)
async def test_a_route_falls_back_before_audio_is_sent_and_loses_none(script, monkeypatch):
    async def first(peer):
        monkeypatch.undo()
        await script(peer)

    if script is _never_accept:
        monkeypatch.setattr(live, "_ACCEPT_SECONDS", 0.3)
    async with route(first) as (runtime, _):
        result = await result_of(runtime, route="speech")
        spending = await runtime.instance().spending()
    assert (result.model, result.text) == ("b/m", "48000 bytes")
    assert (spending.spent.cost, spending.held.cost) == (Decimal("0.01"), 0)


async def test_a_route_never_falls_back_once_audio_is_sent():
    async def script(peer):
        await peer.accept()
        await peer.hear(2)
        await peer.error("rate_limit_exceeded", "Slow down")
        await peer.wait()

    async with route(script) as (runtime, second):
        error = await error_of(runtime, route="speech")
    assert (error.code, error.dispatch, second.peers) == ("provider_rate_limited", "answered", [])


async def test_a_budget_cuts_the_audio_and_keeps_the_text_that_it_paid_for():
    budget = spectre.Budget(cost="0.02")
    async with scene(one_turn) as (runtime, _):
        error = await error_of(runtime, bytes(2 * SECOND + 2), budget=budget)
        exact = await result_of(runtime, bytes(2 * SECOND), budget=budget)
    assert (error.code, error.partial_text) == ("budget_exceeded", "96000 bytes")
    assert error.usage.cost == exact.usage.cost == Decimal("0.02")


async def test_an_allowance_is_spent_and_a_refused_call_leaves_its_pipe():
    async with scene(one_turn) as (runtime, server):
        user = runtime.instance()
        await user.set_allowance(spectre.Allowance(cost="0.03"))
        await result_of(runtime, bytes(2 * SECOND))
        assert (await error_of(runtime, bytes(2 * SECOND))).code == "budget_exceeded"
        with runtime.audio_pipe() as pipe:
            await pipe.send(bytes(2))
        with pytest.raises(spectre.SpectreError) as caught:
            await user.listen(pipe, model="lab/m")
        assert (caught.value.code, len(server.peers)) == ("budget_exhausted", 2)
        assert (await user.spending()).spent.cost == Decimal("0.03")
        stream = await runtime.instance("other").listen(pipe, model="lab/m")
        assert (await stream.result()).text == "2 bytes"


async def test_an_allowance_of_tokens_shortens_the_audio_and_holds_only_that_much():
    async with scene(one_turn) as (runtime, _):
        await runtime.instance().set_allowance(spectre.Allowance(total_tokens=100))
        stream = await listen(runtime)
        assert (await runtime.instance().spending()).held.total_tokens == 88  # four seconds
        assert (await stream.result()).text == f"{SECOND} bytes"


@pytest.mark.parametrize("counted", [True, False])
async def test_tokens_add_up_over_turns_and_are_the_bill_only_if_all_are_counted(counted):
    tokens = {"type": "tokens", "input_tokens": 10, "output_tokens": 3, "total_tokens": 13}

    async def script(peer):
        await peer.accept()
        await peer.hear_all()
        await peer.complete("a", "One.", tokens)
        kind = "conversation.item.input_audio_transcription.completed"
        event = {"type": kind, "item_id": "b", "transcript": "Two."}
        await peer.text(json.dumps({**event, "usage": tokens if counted else None}))
        await peer.clear()
        await peer.wait()

    async with scene(script, prices=spectre.Prices(input="1", output="10")) as (runtime, _):
        usage = (await result_of(runtime, bytes(2 * SECOND))).usage
    if counted:
        assert usage == spectre.Usage(input_tokens=20, output_tokens=6, cost="0.00008")
    else:
        assert (usage.quality, usage.input_tokens) == ("estimated", 34)


async def test_the_manuals_example_captions_and_passes_on_the_providers_error(capsys):
    async def script(peer):
        await peer.accept()
        await peer.hear(2)
        await peer.delta("last", "Hel")
        if len(server.peers) == 1:
            await finish_turn(peer)
        await peer.error("insufficient_quota", "")
        await peer.wait()

    def microphone(seconds):
        send, receive = trio.open_memory_channel(seconds)
        with send:
            for chunk in [bytes(SECOND)] * seconds:
                send.send_nowait(chunk)
        return receive

    page = (Path(__file__).parents[2] / "docs" / "transcription.md").read_text()
    async with scene(script) as (runtime, server):
        names = {"spectre": spectre, "runtime": runtime, "user": runtime.instance()}
        exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
        assert (await names["caption"](microphone(1), "lab/m")).text == "48000 bytes"
        with pytest.raises(spectre.SpectreError, match="quota"):
            await names["caption"](microphone(1000), "lab/m")
    assert capsys.readouterr().out.startswith("Hel\n48000 bytes\n")
