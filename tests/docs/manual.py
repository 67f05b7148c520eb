"""The manual's examples, and a world for them in which every provider is one loopback server."""

import json
import socket
from pathlib import Path

import attrs
import httpx
import psycopg
import pytest
from markdown_it import MarkdownIt

from spectre._catalog.presets import PRESETS
from spectre_adapters._transport import DirectTransport
from tests.support.chat import END, answer, frame

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ANSWER = "It is so."
# A port from here up was picked by the system for a test. A lower one is written in an example.
_EPHEMERAL = 32_768


@attrs.frozen
class Example:
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


EXAMPLES = [
    Example(page, token.map[0] + 1, token.info, token.content)
    for page in PAGES
    for token in MarkdownIt().parse(page.read_text(encoding="utf-8"))
    if token.type in ("fence", "code_block")
]


def written_in(*languages):
    return [example for example in EXAMPLES if example.language in languages]


async def any_provider(request, reply):
    if request.path.endswith("/audio/transcriptions"):
        segment = {"start": 0, "end": 1, "text": ANSWER}
        return await reply.whole(200, {"text": ANSWER, "segments": [segment]})
    body = request.json
    if request.path.endswith("/embeddings"):
        vector = [0.5] * body.get("dimensions", 2)
        data = [{"index": index, "embedding": vector} for index in range(len(body["input"]))]
        return await reply.whole(200, {"data": data, "usage": {"prompt_tokens": 5}})
    if request.path in ("/api/chat", "/chat"):  # Ollama's, and that of the adapter in the manual
        text = {"message": {"content": ANSWER}, "text": ANSWER, "done": True}
        if request.path == "/chat":
            return await reply.send(f"data: {json.dumps(text)}\n\n")
        await reply.start(headers={"content-type": "application/x-ndjson"})
        return await reply.send(json.dumps(text | {"done_reason": "stop"}) + "\n")
    assert request.path.endswith("/chat/completions")
    if not body.get("stream"):
        choice = {"message": {"role": "assistant", "content": ANSWER}}
        return await reply.whole(200, {"choices": [choice], "usage": {"total_tokens": 7}})
    if body.get("tools") and body["messages"][-1]["role"] != "tool":
        return await reply.send(_calls(body["tools"][0]["function"]))
    if "response_format" in body:
        return await answer('{"customer": "Ada", "total": 12.5}')(request, reply)
    return await answer(ANSWER)(request, reply)


def _calls(tool):
    """A sound call, then one with an argument that the tool does not have."""
    sound = dict.fromkeys(tool["parameters"].get("required", ()), "Oslo")
    calls = [
        {"index": n, "id": f"c{n}", "function": {"name": tool["name"], "arguments": json.dumps(a)}}
        for n, a in enumerate([sound, {"wrong": 1}])
    ]
    chunk = {"id": "chat-1", "choices": [{"index": 0, "delta": {"tool_calls": calls}}]}
    return f"data: {json.dumps(chunk)}\n\n".encode() + frame(finish="tool_calls") + END


def enclose(monkeypatch, server):
    """Send every provider's requests to `server`, and fail whatever would dial anything else."""
    send, connect, look_up = (
        DirectTransport.handle_async_request,
        socket.socket.connect,
        socket.getaddrinfo,
    )

    def is_ours(host, port):
        return host in ("127.0.0.1", b"127.0.0.1") and (port == 0 or (port or 1) >= _EPHEMERAL)

    async def redirected(self, request):
        if not is_ours(request.url.host, request.url.port):
            request.url = httpx.URL(server.url).copy_with(raw_path=request.url.raw_path)
        return await send(self, request)

    def refuse(*address, **_):
        pytest.fail(f"an example would dial {address}")

    def guarded_connect(self, address):
        return connect(self, address) if is_ours(*address[:2]) else refuse(address)

    def guarded_look_up(host, port, *more, **options):
        return (look_up if is_ours(host, port) else refuse)(host, port, *more, **options)

    monkeypatch.setattr(DirectTransport, "handle_async_request", redirected)
    monkeypatch.setattr(socket.socket, "connect", guarded_connect)
    monkeypatch.setattr(socket, "getaddrinfo", guarded_look_up)
    monkeypatch.setattr(psycopg, "connect", refuse)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    for variable in ("A_KEY", "LAB_KEY", *(preset.key_variable for preset in PRESETS.values())):
        if variable:
            monkeypatch.setenv(variable, "example-key")
