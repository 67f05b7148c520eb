"""Requests, bodies and statuses, with our transport and with a user's client."""

import gc
import gzip
import socket
import tracemalloc
import zlib
from contextlib import aclosing

import httpx
import pytest
import trio

from spectre import SpectreError
from spectre.adapter import Bounds, Descriptor, Endpoint
from spectre_adapters.http._adapter import HttpAdapter
from tests.support.server import serve

CALL = Descriptor(body={"say": "hé"}, path="/chat")


class Dialect(HttpAdapter):
    compile = decoder = None


@pytest.fixture(params=["ours", "users"])
async def connect(request):
    # A timeout and a redirect policy that would break the adapter's rules if they applied.
    client = httpx.AsyncClient(timeout=1e-9, follow_redirects=True, verify=False)
    adapters = []

    def connect(url, **settings):
        settings.setdefault("http_client", client if request.param == "users" else None)
        adapters.append(Dialect(Endpoint(name="p", base_url=url, **settings)))
        return adapters[-1]

    async with client:
        yield connect
        for adapter in adapters:
            await adapter.aclose()
        assert not client.is_closed


async def read(adapter, into=None, call=CALL, **bounds):
    items = [] if into is None else into
    async with aclosing(await adapter.open(call, Bounds(**bounds))) as transport:
        while (item := await transport.receive()) is not None:
            items.append(item)
    return items


async def failure(awaitable):
    with pytest.raises(SpectreError) as caught:
        await awaitable
    return caught.value


def whole(*response):
    return lambda request, reply: reply.whole(*response)


def mocked(handler, **options):
    client = httpx.AsyncClient(transport=httpx.MockTransport(handler), **options)
    return Dialect(Endpoint(name="p", base_url="http://mock.test/v1?a=1", http_client=client))


async def test_the_descriptor_is_posted_with_the_current_key_and_no_cookie(connect):
    keys = iter(["one", "two", None])
    async with serve(whole(200, "ok", {"set-cookie": "a=b"})) as server:
        adapter = connect(server.url, api_key=lambda: next(keys), headers={"User-Agent": "mine"})
        for _ in range(3):
            assert await read(adapter) == [b"ok"]
    sent = [request.headers.get("authorization") for request in server.requests]
    assert sent == ["Bearer one", "Bearer two", None]
    last = server.requests[-1]
    assert (last.method, last.json, server.connections) == ("POST", CALL.body, 1)
    assert last.headers["accept-encoding"] == "identity"
    assert last.headers["content-type"] == "application/json"
    assert last.headers["user-agent"] == "mine"
    assert "cookie" not in last.headers


@pytest.mark.parametrize(
    ("base", "path", "target"),
    [
        ("", "", "/"),
        ("/v1", "/chat", "/v1/chat"),
        ("/v1/?v=1", "/m:go?alt=sse", "/v1/m:go?v=1&alt=sse"),
        ("/a%2Fb", "/c%2Fd é", "/a%2Fb/c%2Fd%20%C3%A9"),
    ],
)
async def test_the_path_goes_under_the_base_and_both_queries_stay(connect, base, path, target):
    async with serve(whole(200)) as server:
        await read(connect(server.url + base), call=Descriptor(body={}, path=path))
    assert server.requests[0].path == target


@pytest.mark.parametrize("url", [None, "localhost:80", "ftp://a.test", "http://", "http://a:x"])
def test_an_unusable_base_url_is_refused_at_once(url):
    with pytest.raises(SpectreError, match="set base_url") as caught:
        Dialect(Endpoint(name="p", base_url=url))
    assert caught.value.code == "invalid_provider"


@pytest.mark.parametrize(
    ("headers", "call", "code"),
    [
        ({"x": "secret\r\ny: 1"}, CALL, "invalid_provider"),
        ({"x": "secret€"}, CALL, "invalid_provider"),
        ({}, Descriptor(body={"secret": "\ud800"}), "invalid_request"),
        ({}, Descriptor(body={"secret": object()}), "invalid_request"),
        ({}, Descriptor(body={}, path="/secret\r\n"), "invalid_request"),
        ({}, Descriptor(body={}, path="@secret"), "invalid_request"),
    ],
)
async def test_what_http_cannot_carry_is_not_sent_or_quoted(connect, headers, call, code):
    async with serve(whole(200)) as server:
        error = await failure(read(connect(server.url, headers=headers), call=call))
    assert (error.code, error.dispatch, server.requests) == (code, "not_sent", [])
    assert "secret" not in error.message


def deflate(data, window):
    packer = zlib.compressobj(wbits=window)
    return packer.compress(data) + packer.flush()


TEXT = b"".join(b"line %d\n" % n for n in range(40)) + bytes(500)


@pytest.mark.parametrize(
    ("encoding", "wire"),
    [
        ("identity", TEXT),
        ("none", TEXT),
        ("gzip, identity", gzip.compress(TEXT)),
        ("gzip", gzip.compress(TEXT)),
        ("GZIP", gzip.compress(TEXT[:100]) + gzip.compress(TEXT[100:])),
        ("deflate", deflate(TEXT, 15)),
        ("deflate", deflate(TEXT, -15)),
    ],
    ids=["plain", "none", "listed", "gzip", "members", "zlib", "bare"],
)
@pytest.mark.parametrize("step", [1, 1_000])
async def test_items_are_inflated_bounded_and_never_empty(encoding, wire, step):
    async def chunks():
        for at in range(0, len(wire), step):
            yield wire[at : at + step]
            yield b""

    headers = {"content-encoding": encoding}
    adapter = mocked(lambda request: httpx.Response(200, headers=headers, content=chunks()))
    items = await read(adapter, max_transport_chunk_bytes=7)
    assert b"".join(items) == TEXT
    assert all(type(item) is bytes and 0 < len(item) <= 7 for item in items)


async def test_a_bomb_is_inflated_one_item_at_a_time(connect):
    bomb = gzip.compress(bytes(20_000_000))
    async with serve(whole(200, bomb, {"content-encoding": "gzip"})) as server:
        transport = await connect(server.url).open(CALL, Bounds())
        tracemalloc.start()
        total = 0
        while item := await transport.receive():
            total += len(item)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        await transport.aclose()
    assert total == 20_000_000
    assert peak < 2_000_000


@pytest.mark.parametrize(
    ("encoding", "wire", "code"),
    [
        ("gzip", gzip.compress(TEXT, mtime=0)[:-20], "provider_truncated"),
        ("gzip", b"not gzip", "provider_protocol_error"),
        ("br", b"anything", "provider_protocol_error"),
    ],
    ids=["short", "corrupt", "unknown"],
)
async def test_a_body_that_cannot_be_inflated_fails(connect, encoding, wire, code):
    async with serve(whole(200, wire, {"content-encoding": encoding})) as server:
        assert (await failure(read(connect(server.url)))).code == code


@pytest.mark.parametrize("ending", ["cut", "reset"])
@pytest.mark.parametrize(
    ("sent", "code"), [([], "provider_disconnected"), ([b"half"], "provider_truncated")]
)
async def test_a_lost_connection_may_have_run_the_request(connect, ending, sent, code):
    async def handler(request, reply):
        for item in sent:
            await reply.send(item)
        await getattr(reply, ending)()

    items = []
    async with serve(handler) as server:
        error = await failure(read(connect(server.url), items))
    assert (error.code, error.dispatch, error.retryable) == (code, "unknown", True)
    assert (items, len(server.requests)) == (sent, 1)


async def test_an_error_status_is_raised_and_the_connection_is_kept(connect):
    async with serve(whole(429, {"error": "slow"}, {"retry-after": "3"})) as server:
        adapter = connect(server.url)
        await failure(read(adapter))
        error = await failure(read(adapter))
    assert (error.status, error.retry_after, error.dispatch) == (429, 3, "refused")
    assert error.message.endswith("slow")
    assert server.connections == 1


@pytest.mark.parametrize("then", ["flood", "stall", "cut"])
async def test_the_status_stands_whatever_becomes_of_its_body(connect, mock_clock, then):
    async def handler(request, reply):
        await reply.start(503)
        await reply.send("busy ")
        while then == "flood":
            await reply.send("x" * 10_000)
        mock_clock.autojump_threshold = 0.02
        await (reply.hung_up() if then == "stall" else reply.cut())

    async with serve(handler) as server:
        error = await failure(read(connect(server.url)))
        await server.all_closed()
    assert (error.status, "busy" in error.message) == (503, True)


async def test_a_redirect_is_named_and_not_followed(connect):
    async with serve(whole(307, "", {"location": "/new?key=secret"})) as server:
        error = await failure(read(connect(server.url)))
    assert (error.status, error.dispatch, len(server.requests)) == (307, "refused", 1)
    assert "redirect" in error.message
    assert error.message.endswith(f"{server.url}/new")


async def test_draining_keeps_the_connection(connect):
    async def handler(request, reply):
        await reply.send("done")
        await seen.wait()
        await reply.send("trailing")

    async with serve(handler) as server:
        adapter = connect(server.url)
        for _ in range(2):
            seen = trio.Event()
            async with aclosing(await adapter.open(CALL, Bounds())) as transport:
                assert await transport.receive() == b"done"
                seen.set()
                await transport.drain()
    assert server.connections == 1


@pytest.mark.parametrize("reads", [0, 1, 1_000], ids=["unread", "between-reads", "in-a-read"])
async def test_closing_hangs_up_even_when_cancelled(connect, mock_clock, reads, recwarn):
    async def handler(request, reply):
        await reply.start()
        await reply.raw(b"1\r\nx\r\n" * 100)
        mock_clock.autojump_threshold = 0.02
        await reply.hung_up()

    async with serve(handler) as server:
        transport = await connect(server.url).open(CALL, Bounds())
        with trio.move_on_after(3_600) as scope:
            async with aclosing(transport):
                for _ in range(reads):
                    await transport.receive()
                scope.cancel()
        await server.all_closed()
    del transport
    gc.collect(1)
    assert [str(warning.message) for warning in recwarn] == []


async def test_a_cancelled_upload_leaves_nothing_behind(connect, mock_clock, recwarn):
    mock_clock.autojump_threshold = 0.02
    call = Descriptor(body={"say": "x" * 8_000_000})
    with socket.create_server(("127.0.0.1", 0)) as deaf, trio.move_on_after(3_600) as scope:
        await connect(f"http://127.0.0.1:{deaf.getsockname()[1]}").open(call, Bounds())
    gc.collect(1)
    assert scope.cancelled_caught
    assert [str(warning.message) for warning in recwarn] == []


async def test_fetch_returns_json(connect):
    async with serve(whole(200, {"n": 3})) as server:
        assert await connect(server.url).fetch("GET", "/r", None, Bounds()) == {"n": 3}
    [request] = server.requests
    assert (request.method, request.body) == ("GET", b"")


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"<html>", "provider_protocol_error"),
        (b'"\xff"', "provider_protocol_error"),
        (b"1" * 101, "provider_stream_overflow"),
        (None, "provider_stall_timeout"),
    ],
)
async def test_fetch_is_bounded_and_wants_json(connect, mock_clock, body, code):
    async def handler(request, reply):
        mock_clock.autojump_threshold = 0.02
        await (reply.whole(200, body) if body else reply.hung_up())

    async with serve(handler) as server:
        call = connect(server.url).fetch("POST", "/n", {}, Bounds(max_parser_residual_bytes=100))
        assert (await failure(call)).code == code


async def test_a_users_client_adds_its_settings_and_may_answer_with_a_read_response():
    def handler(request):
        said = f"{request.url} {request.headers['x-team']} {request.headers['accept-encoding']}"
        return httpx.Response(
            200, content=gzip.compress(said.encode()), headers={"content-encoding": "gzip"}
        )

    adapter = mocked(handler, headers={"X-Team": "red"}, params={"b": "2"})
    items = await read(adapter, max_transport_chunk_bytes=5)
    assert b"".join(items) == b"http://mock.test/v1/chat?a=1&b=2 red identity"


async def test_a_hook_that_raises_for_status_still_gives_the_status():
    async def hook(response):
        response.raise_for_status()

    adapter = mocked(lambda request: httpx.Response(429), event_hooks={"response": [hook]})
    assert (await failure(read(adapter))).code == "provider_rate_limited"


async def test_a_closed_client_is_named():
    adapter = mocked(lambda request: httpx.Response(200))
    await adapter.endpoint.http_client.aclose()
    error = await failure(read(adapter))
    assert (error.code, error.dispatch) == ("invalid_provider", "not_sent")
