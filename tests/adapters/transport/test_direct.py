"""What our transport promises beyond the stock one."""

import ssl
import sys
from contextvars import ContextVar

import httpx
import pytest
import trio
import trio.testing
import trustme

from spectre_adapters._transport import DirectTransport, pool, proxy_for, tls
from tests.support.server import serve


@pytest.fixture
async def client():
    async with httpx.AsyncClient(transport=DirectTransport(), timeout=None) as client:
        yield client


async def ok(request, reply):
    await reply.whole(200, "ok")


@pytest.mark.parametrize("secure", [False, True])
async def test_all_the_chunks_that_have_arrived_are_one_item(client, secure, monkeypatch, tmp_path):
    context = None
    if secure:
        authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    opened = trio.Event()

    async def handler(request, reply):
        await reply.start()
        await opened.wait()
        for _ in range(50):
            await reply.send("ab")

    async with serve(handler, context) as server, client.stream("GET", server.url) as response:
        opened.set()
        await trio.testing.wait_all_tasks_blocked(0.05)
        # After the lone record with the head, TLS takes a few singly before it looks for more.
        singly = [b"ab"] * 3 * secure
        items = [item async for item in response.aiter_raw()]
        assert items == [*singly, b"ab" * (50 - len(singly))]


async def test_the_tls_context_is_built_once():
    assert await tls.default_context() is await tls.default_context()


async def test_active_connections_are_not_capped_and_idle_ones_are(client, monkeypatch):
    monkeypatch.setattr(pool, "MAX_IDLE", 3)
    everyone = trio.Event()

    async def handler(request, reply):
        if len(server.requests) == 120:
            everyone.set()
        await everyone.wait()

    async with serve(handler) as server:
        async with trio.open_nursery() as nursery:
            for _ in range(120):
                nursery.start_soon(client.get, server.url)
        await trio.testing.wait_all_tasks_blocked(0.02)
        assert (server.connections, server.open_connections) == (120, 3)


async def test_an_idle_connection_expires(client, mock_clock):
    async with serve(ok) as server:
        for pause, connections in (0, 1), (pool.IDLE_SECONDS - 1, 1), (pool.IDLE_SECONDS, 2):
            mock_clock.jump(pause)
            await client.get(server.url)
            assert server.connections == connections


async def test_connections_are_kept_apart_by_origin(client):
    async with serve(ok) as first, serve(ok) as second:
        for server in first, second, first, second:
            await client.get(server.url)
    assert [(s.connections, len(s.requests)) for s in (first, second)] == [(1, 2), (1, 2)]


@pytest.mark.parametrize("together", [True, False])
async def test_an_unasked_response_is_never_taken_for_the_next(client, together):
    asked = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"
    unasked = b"HTTP/1.1 408 Timeout\r\ncontent-length: 2\r\n\r\nno"
    read = trio.Event()

    async def handler(request, reply):
        await reply.raw(asked + unasked if together else asked)
        if len(server.requests) == 1 and not together:
            await read.wait()
            await reply.raw(unasked)

    async with serve(handler) as server:
        assert (await client.get(server.url)).text == "ok"
        read.set()
        await trio.testing.wait_all_tasks_blocked(0.01)
        assert (await client.get(server.url)).text == "ok"
    assert server.connections == 2


async def test_a_refusal_stops_the_upload_to_a_server_that_has_stopped_reading(client, nursery):
    async def refuse(stream):
        await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 401 No\r\ncontent-length: 2\r\n\r\nno")
        await trio.sleep_forever()

    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, refuse, [listener])
    url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
    for _ in range(2):
        assert (await client.post(url, content=bytes(8_000_000))).status_code == 401


async def test_a_header_cannot_change_the_framing(client):
    async with serve(ok) as server:
        await client.post(server.url, content=b"hello", headers={"content-length": "1"})
    assert server.requests[0].body == b"hello"


@pytest.mark.parametrize(
    ("url", "exempt", "proxied"),
    [
        ("https://api.example.test", "", True),
        ("http://api.example.test", "", False),
        ("https://api.example.test", "a.test, *", False),
        ("https://api.example.test", "Example.test", False),
        ("https://api.example.test", ".example.test", False),
        ("https://api.example.test", "ample.test,", True),
        ("https://api.example.test", "example.test:443", False),
        ("https://api.example.test:8443", "example.test:443", True),
        ("https://192.0.2.7", "192.0.2.0/24", False),
        ("https://192.0.2.7", "192.0.2.8", True),
        ("https://[2001:db8::1]", "2001:db8::1", False),
        ("https://[2001:db8::1]:8443", "[2001:db8::1]:8443", False),
        ("https://[2001:db8::1]:8443", "[2001:db8::1]:443", True),
        ("https://[2001:db8::1]", "2001:db8::1:443", True),
        ("https://api.example.test.", "example.test", False),
        ("https://api.example.test", "example.test.", False),
        ("https://api.example.test", "a.test example.test", False),
        ("https://localhost:8080", "", False),
    ],
)
def test_the_environment_chooses_the_proxy(monkeypatch, url, exempt, proxied):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", exempt)
    proxy = proxy_for(httpx.URL(url))
    assert (proxy and proxy.url) == ("http://proxy.test:3128" if proxied else None)


def test_a_socks_proxy_with_no_version_is_socks5_and_never_serves_loopback(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks://127.0.0.1:1080/")
    assert proxy_for(httpx.URL("https://api.example.test")).url == "socks5://127.0.0.1:1080/"
    assert proxy_for(httpx.URL("http://127.0.0.1:11434")) is None


@pytest.mark.skipif(sys.platform != "linux", reason="needs epoll")
async def test_a_body_is_relayed_in_the_readers_context_until_the_transport_closes(client):
    whose, seen, taken = ContextVar("whose"), [], trio.Event()

    async def handler(request, reply):
        await reply.start()
        await trio.testing.wait_all_tasks_blocked(0.05)
        await reply.send("ab")
        await taken.wait()
        await client.aclose()

    def take(item):
        seen.append((item, whose.get(), trio.lowlevel.current_task() is reader))
        taken.set()
        return True

    async with serve(handler) as server:
        request = client.build_request("GET", server.url)
        body = (await client._transport.handle_async_request(request)).stream
        reader, _ = trio.lowlevel.current_task(), whose.set("ours")
        await body.relay_to(take, 100)
        with pytest.raises(httpx.ReadError):
            await anext(body)
    assert seen == [(b"ab", "ours", False)]
