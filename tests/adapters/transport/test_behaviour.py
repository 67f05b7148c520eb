"""What our transport and httpx's stock one must both do."""

import contextlib
import socket
import ssl

import httpx
import pytest
import trio
import trio.testing
import trustme

from spectre_adapters._transport import DirectTransport, RequestBody
from tests.support.server import serve

CA = trustme.CA()
TRUSTING = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
CA.configure_trust(TRUSTING)
OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"transfer-encoding: chunked\r\n\r\n"


def certified(authority, name):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(context)
    return context


SERVING = certified(CA, "127.0.0.1")


@pytest.fixture(params=[DirectTransport, httpx.AsyncHTTPTransport], ids=["ours", "stock"])
async def client(request):
    async with httpx.AsyncClient(transport=request.param(verify=TRUSTING)) as client:
        yield client


@pytest.fixture(params=[None, SERVING], ids=["tcp", "tls"])
def tls(request):
    return request.param


async def echo(request, reply):
    await reply.whole(200, request.body)


def saying(data):
    async def handler(request, reply):
        await reply.raw(data)
        await reply.cut()

    return handler


async def upload(client, url, size):
    request = client.build_request("POST", url, content=bytes(size))
    request.stream = RequestBody(request.content)
    return await client.send(request)


async def collect(response, into):
    async for item in response.aiter_raw():
        into += item


async def test_a_request_arrives_as_given(client, tls):
    body = bytes(range(256)) * 8_000
    async with serve(echo, tls) as server:
        response = await client.post(f"{server.url}/a?b=c", content=body, headers={"X-A": "1"})
    [request] = server.requests
    assert (request.method, request.path, request.headers["x-a"]) == ("POST", "/a?b=c", "1")
    assert request.headers["host"] == f"127.0.0.1:{server.port}"
    assert response.content == body


@pytest.mark.parametrize(
    "wire",
    [
        OK + b"content-length: 5\r\n\r\nhello",
        CHUNKED + b"2\r\nhe\r\n3;x=y\r\nllo\r\n0\r\nx-late: 1\r\n\r\n",
        OK + b"\r\nhello",
        b"HTTP/1.0 200 OK\r\n\r\nhello",
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nx-late: 1\r\n\r\n" + OK + b"\r\nhello",
        OK + b"x: one\r\n\t x-late: 1\r\ncontent-length: 5\r\n\r\nhello",
        OK + b"Content-Length: 5\r\nx: y\r\ncontent-length: 5, 5\r\n\r\nhello",
        CHUNKED + b"5 \r\nhello\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\ncontent-length: 5\n\nhello",
    ],
    ids=[
        *("length", "chunked", "until-close", "http-1.0", "informational"),
        *("folded", "length-again", "padded-size", "bare-line-feeds"),
    ],
)
@pytest.mark.parametrize("step", [1, 1_000])
async def test_each_framing_gives_the_body_however_it_is_cut(client, tls, wire, step):
    async def handler(request, reply):
        for at in range(0, len(wire), step):
            await reply.raw(wire[at : at + step])
        await reply.cut()

    async with serve(handler, tls) as server:
        response = await client.get(server.url)
    assert (response.status_code, response.content) == (200, b"hello")
    assert "x-late" not in response.headers


@pytest.mark.parametrize(
    ("method", "wire"),
    [("HEAD", OK + b"content-length: 9\r\n\r\n"), ("GET", b"HTTP/1.1 204 No Content\r\n\r\n")],
)
async def test_a_response_with_no_body_is_not_waited_for(client, method, wire):
    async with serve(lambda request, reply: reply.raw(wire)) as server:
        for _ in range(2):
            assert (await client.request(method, server.url)).content == b""


@pytest.mark.parametrize(
    "wire",
    [
        OK + b"content-length: 9\r\n\r\nhello",
        CHUNKED + b"5\r\nhello\r\n",
        CHUNKED + b"9\r\nhello",
        CHUNKED + b"5\r\nhello\r\nnot a size\r\n",
        CHUNKED + b"5\r\nhello\r\n0\r\nx: " + b"y" * 300_000 + b"\r\n\r\n",
    ],
    ids=["short", "no-last-chunk", "mid-chunk", "bad-chunk", "huge-trailer"],
)
async def test_a_broken_body_fails_after_the_bytes_before_the_break(client, tls, wire):
    body = bytearray()
    async with serve(saying(wire), tls) as server, client.stream("GET", server.url) as response:
        with pytest.raises(httpx.RemoteProtocolError):
            await collect(response, body)
    assert body == b"hello"


async def test_a_reset_is_not_the_end_of_a_body_that_runs_until_close(client):
    async def handler(request, reply):
        await reply.raw(OK + b"\r\nhello")
        await reply.reset()

    async with serve(handler) as server:
        with pytest.raises(httpx.ReadError):
            await client.get(server.url)


@pytest.mark.parametrize(
    "wire",
    [
        b"",
        b"SSH-2.0-OpenSSH\r\n\r\n",
        OK + b"content-le",
        OK + b"x: " + b"y" * 300_000 + b"\r\n\r\n",
        OK + b"x: y\r\n" * 50_000 + b"\r\n",
        OK + b"content-length: 1\r\ncontent-length: 2\r\n\r\nab",
        OK + b"transfer-encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        b"HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: x\r\n\r\n",
    ],
    ids=["none", "other", "half", "long", "many", "two-lengths", "coding", "upgrade"],
)
async def test_a_bad_head_fails_and_is_not_sent_again(client, wire):
    async with serve(saying(wire)) as server:
        with pytest.raises(httpx.RemoteProtocolError):
            await client.post(server.url)
    assert len(server.requests) == 1


@pytest.mark.parametrize("headers", [{"x": "a\r\nevil: 1"}, {"x": "a\0"}, {"x\r\nevil": "1"}])
async def test_a_header_cannot_add_a_line(client, headers):
    async with serve(echo) as server:
        with pytest.raises(httpx.LocalProtocolError):
            await client.get(server.url, headers=headers)
    assert server.requests == []


async def test_a_connection_is_reused(client, tls):
    async with serve(echo, tls) as server:
        for word in b"a", b"b", b"c":
            assert (await client.post(server.url, content=word)).content == word
    assert server.connections == 1


async def test_connection_close_is_honoured(client):
    async def handler(request, reply):
        await reply.raw(OK + b"connection: close\r\ncontent-length: 0\r\n\r\n")

    async with serve(handler) as server:
        await client.get(server.url)
        await client.get(server.url)
    assert server.connections == 2


@pytest.mark.parametrize("ending", ["cut", "reset"])
async def test_a_connection_closed_while_idle_is_replaced(client, tls, ending):
    idle = trio.Event()

    async def handler(request, reply):
        await reply.whole(200, "ok")
        await idle.wait()
        if len(server.requests) == 1:
            await getattr(reply, ending)()

    async with serve(handler, tls) as server:
        await client.post(server.url)
        idle.set()
        await server.all_closed()
        assert (await client.post(server.url)).text == "ok"
    assert (server.connections, len(server.requests)) == (2, 2)


async def test_a_request_lost_on_a_reused_connection_is_not_sent_again(client):
    async def handler(request, reply):
        await (reply.whole(200) if len(server.requests) == 1 else reply.cut())

    async with serve(handler) as server:
        await client.post(server.url)
        with pytest.raises(httpx.RemoteProtocolError):
            await client.post(server.url)
    assert (server.connections, len(server.requests)) == (1, 2)


async def test_a_refusal_sent_before_the_request_is_whole_is_returned(client, nursery):
    async def refuse(stream):
        await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 413 Large\r\ncontent-length: 3\r\n\r\nbig")

    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, refuse, [listener])
    url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
    response = await upload(client, url, 8_000_000)
    assert (response.status_code, response.text) == (413, "big")


async def test_an_unread_body_stops_the_server_and_closing_hangs_up(client, tls):
    replies = []

    async def flood(request, reply):
        replies.append(reply)
        for _ in range(1_000):
            await reply.send(bytes(65_536))

    async with serve(flood, tls) as server:
        async with client.stream("GET", server.url):
            await trio.testing.wait_all_tasks_blocked(0.01)
            assert 0 < replies[0].sent < 20_000_000
        await server.all_closed()


async def test_cancelling_the_wait_for_a_head_hangs_up(client, tls):
    async def handler(request, reply):
        scope.cancel()
        await reply.hung_up()

    async with serve(handler, tls) as server:
        with trio.CancelScope() as scope:
            await client.get(server.url)
        await server.all_closed()
    assert scope.cancelled_caught


@pytest.mark.parametrize(
    ("scheme", "size", "expected"),
    [
        ("https", 0, httpx.ConnectTimeout),
        ("http", 8_000_000, httpx.WriteTimeout),
        ("http", 0, httpx.ReadTimeout),
    ],
)
async def test_silence_times_out_in_each_phase(client, mock_clock, scheme, size, expected):
    mock_clock.autojump_threshold = 0.02
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(expected):
        await upload(client, f"{scheme}://127.0.0.1:{silent.getsockname()[1]}", size)
    assert trio.current_time() == 5


async def test_a_refused_connection_is_a_connect_error(client):
    with contextlib.closing(socket.socket()) as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        with pytest.raises(httpx.ConnectError):
            await client.get(f"http://127.0.0.1:{unlistening.getsockname()[1]}")


@pytest.mark.parametrize(("authority", "name"), [(trustme.CA(), "127.0.0.1"), (CA, "other.test")])
async def test_nothing_is_sent_to_a_server_that_fails_verification(client, authority, name):
    async with serve(echo, certified(authority, name)) as server:
        with pytest.raises(httpx.ConnectError):
            await client.get(server.url)
        await server.all_closed()
    assert server.requests == []


async def test_closing_the_client_closes_idle_and_active_connections(client):
    async def handler(request, reply):
        await reply.start()
        if request.path == "/active":
            await reply.hung_up()

    async with serve(handler) as server, client.stream("GET", f"{server.url}/active") as active:
        await client.get(server.url)
        await client.aclose()
        await server.all_closed()
        with pytest.raises(httpx.ReadError):
            await active.aread()
