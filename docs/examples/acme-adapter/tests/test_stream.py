"""The installed adapter, found by its entry point, between a real Runtime and a real socket."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trio
from test_conformance import encode

import spectre
from spectre_conformance import Script


class Acme(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append((self.path, self.headers["x-acme-key"], body))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.writelines(encode(Script(deltas=("Hello,", " world"))))


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Acme) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


async def ask(server, prompt):
    url = f"http://127.0.0.1:{server.server_port}"
    acme = spectre.Provider("acme", api="acme", base_url=url, api_key="test-key")
    async with spectre.open_runtime(providers=[acme]) as runtime:
        stream = await runtime.instance().stream(prompt, model="acme/m", max_output_tokens=50)
        async with stream:
            return [event async for event in stream]


def test_a_reply_streams_and_is_committed(server):
    events = trio.run(ask, server, "Hi")
    result = events[-1].result
    assert "".join(e.text for e in events if e.kind == "delta") == result.text == "Hello, world"
    assert (result.usage.input_tokens, result.usage.output_tokens) == (11, 23)
    turns = [{"role": "user", "text": "Hi"}]
    body = {"model": "m", "instructions": None, "turns": turns, "limit": 50}
    assert server.seen == [("/chat", "test-key", body)]


def test_an_image_is_refused_before_anything_is_sent(server):
    image = spectre.Image(url=f"http://127.0.0.1:{server.server_port}/cat.png")
    with pytest.raises(spectre.SpectreError, match="text only"):
        trio.run(ask, server, [spectre.Message("user", [image])])
    assert server.seen == []
