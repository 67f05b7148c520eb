"""`spectre ask` against servers on loopback. It is a subprocess only where that is the point."""

import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import trio

import spectre
from tests.support.server import serve
from tests.support.tiny_model import write_tiny_model

CLOSING = re.compile(r"[\d,]+ tokens in, [\d,]+ out( \(estimated\))?(, \$[\d.]+)?, \d+\.\d s")
USAGE = {"prompt_tokens": 7, "completion_tokens": 2}


def command(arguments, prelude):
    return [sys.executable, "-c", f"{prelude}\nfrom spectre._cli import main; main()", *arguments]


@contextlib.contextmanager
def serving(handler):
    """A server in another thread, since the command needs the main one for its signals."""
    ready = Future()

    async def run():
        async with serve(handler) as server:
            with trio.CancelScope() as scope:
                ready.set_result((server, scope, trio.lowlevel.current_trio_token()))
                await trio.sleep_forever()

    with ThreadPoolExecutor(1) as thread:
        served = thread.submit(trio.run, run)
        server, scope, token = ready.result(10)
        try:
            yield server
        finally:
            with contextlib.suppress(trio.RunFinishedError):
                token.run_sync_soon(scope.cancel)
            served.result()


@contextlib.asynccontextmanager
async def asking(*arguments, prelude=""):
    process = await trio.lowlevel.open_process(
        command(["ask", *arguments], prelude),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    async with process.stdout, process.stderr:
        try:
            yield process
        finally:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()


async def read(pipe):
    return b"".join([data async for data in pipe]).decode()


def at(server, model="openai/m"):
    return "--model", model, "--base-url", f"{server.url}/v1"


def chunk(text="", finish=None, **more):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish}
    return f"data: {json.dumps({'choices': [choice], **more})}\n\n"


def says(*texts, finish="stop"):
    async def handler(request, reply):
        for text in texts:
            await reply.send(chunk(text))
        await reply.send(chunk(finish=finish, usage=USAGE) + "data: [DONE]\n\n")

    return handler


async def begins_and_waits(request, reply):
    await reply.send(chunk("Once upon a time "))
    await reply.hung_up()


async def stored(path):
    async with spectre.open_runtime(store=path) as runtime:
        [run] = await runtime.runs()
    return run


def test_options_and_piped_input_reach_the_server_and_stdout_is_the_answer(monkeypatch, cli):
    monkeypatch.setenv("MINE", "secret-key")
    with serving(says("Hé", "llo")) as server:
        monkeypatch.setenv("SPECTRE_MODEL", "mine/org/m")
        ended = cli(
            "ask",
            *("--base-url", f"{server.url}/v1", "--api-key-env", "MINE", "--system", "Be brief."),
            *("--max-output-tokens", "9", "--temperature", "0", "Sum", "up."),
            stdin=b"A text.\n",
        )
    assert (ended.code, ended.out) == (0, "Héllo\n")
    [closing] = ended.err
    assert closing.startswith("7 tokens in, 2 out, ")
    [request] = server.requests
    assert request.path == "/v1/chat/completions"
    assert request.headers["authorization"] == "Bearer secret-key"
    body = request.json
    assert (body["model"], body["max_tokens"], body["temperature"]) == ("org/m", 9, 0)
    assert [message["content"] for message in body["messages"]] == [
        "Be brief.",
        "A text.\n\nSum up.",
    ]


@pytest.mark.parametrize(
    ("finish", "cap", "code", "word"),
    [
        ("length", ["--max-output-tokens", "2"], 0, "length"),
        ("length", [], 1, "own limit"),
        ("content_filter", [], 1, "filter"),
    ],
)
def test_a_cut_answer_is_printed_and_fails_unless_it_was_asked_for(finish, cap, code, word, cli):
    with serving(says("Half <thi", finish=finish)) as server:
        ended = cli("ask", *at(server), *cap, "Hi")
        shown = json.loads(cli("ask", *at(server), *cap, "--json", "Hi").out)
    text = shown["error"]["partial_text"] if code else shown["text"]
    assert (ended.code, ended.out, text[:4]) == (code, f"{text}\n", "Half")
    assert (shown["error"]["reason"] if code else shown["finish"]) == finish
    assert word in ended.err[0]
    assert CLOSING.fullmatch(ended.err[1])


def test_a_terminal_gets_no_control_character_from_a_model(on_terminal):
    with serving(says("a\x1b", "]0;title\x07b\x9b2J\r\x08\x7f\tc")) as server:
        ended = on_terminal("ask", *at(server), "Hi")
    assert (ended.code, ended.out) == (0, "a␛]0;title␇b�2J␈␡\tc\n")


def test_json_holds_the_exact_text(cli):
    text = "é\x1b[2J\x9b\x7f\r\n."
    with serving(says(text)) as server:
        ended = cli("ask", *at(server), "--json", "Hi")
    document = json.loads(ended.out)
    assert ended.out.isascii()
    assert (document["text"], document["finish"], document["error"]) == (text, "stop", None)
    assert (document["model"], document["usage"]["input_tokens"]) == ("openai/m", 7)


@pytest.mark.parametrize(("status", "code"), [(401, 3), (400, 5)])
def test_a_providers_refusal_is_one_harmless_line(status, code, cli):
    async def refuse(request, reply):
        await reply.whole(status, {"error": {"message": "no\x1b[2J\x9b\nway"}})

    with serving(refuse) as server:
        ended = cli("ask", *at(server), "Hi")
    assert (ended.code, ended.out) == (code, "")
    error, closing = ended.err
    assert "way" in error
    assert error.isprintable()
    assert CLOSING.fullmatch(closing)


def test_a_cut_connection_fails_with_its_partial_text_and_an_estimate(cli):
    async def cut(request, reply):
        await reply.send(chunk("Half."))
        await reply.cut()

    with serving(cut) as server:
        ended = cli("ask", *at(server), "--json", "Hi")
    document = json.loads(ended.out)
    assert (ended.code, document["text"], document["error"]["partial_text"]) == (1, None, "Half.")
    assert "(estimated)" in ended.err[-1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_closes_the_socket_and_commits_the_cancel(number, tmp_path):
    store = tmp_path / "runs.db"
    async with (
        serve(begins_and_waits) as server,
        asking(*at(server), "--store", store, "Hi") as process,
    ):
        assert (await process.stdout.receive_some()).startswith(b"Once")
        process.send_signal(number)
        await server.all_closed()
        assert await process.wait() == 128 + number
        stopped, closing = (await read(process.stderr)).splitlines()
    assert stopped == "spectre: stopped"
    assert "(estimated)" in closing
    run = await stored(store)
    assert (run.state, run.remote_status) == ("cancelled", "closed")


async def test_a_closed_pipe_stops_the_call_quietly():
    closed = trio.Event()

    async def goes_on(request, reply):
        await reply.send(chunk("One."))
        await closed.wait()
        await begins_and_waits(request, reply)

    async with serve(goes_on) as server, asking(*at(server), "Hi") as process:
        await process.stdout.receive_some()
        await process.stdout.aclose()
        closed.set()
        assert await process.wait() == 141
        assert CLOSING.fullmatch((await read(process.stderr)).strip())


async def test_a_call_is_committed_while_nobody_reads_stdout(tmp_path):
    store, texts = tmp_path / "runs.db", ["x" * 999 + "\n"] * 1000
    async with (
        serve(says(*texts)) as server,
        asking(*at(server), "--store", store, "Hi") as process,
    ):
        first = await process.stdout.receive_some(1)
        await server.all_closed()
        assert (await stored(store)).result is not None
        assert first.decode() + await read(process.stdout) == "".join(texts)
        assert await process.wait() == 0


def test_a_refused_connection_is_one_sentence(cli, monkeypatch):
    monkeypatch.setattr("spectre._run.plan.pause", lambda *_: 0)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        ended = cli("ask", "--model", "openai/m", "--base-url", url, "Hi")
    error, closing = ended.err
    assert (ended.code, ended.out) == (4, "")
    assert "127.0.0.1" in error
    assert CLOSING.fullmatch(closing)


@pytest.mark.parametrize(
    ("model", "code", "cure"),
    [("openai/m", 3, "set OPENAI_API_KEY or pass --api-key-env"), ("opnai/m", 2, "its --base-url")],
)
def test_a_mistake_gets_one_sentence_and_dials_nothing(model, code, cure, cli, monkeypatch):
    dials = []

    def refuse(*address, **_):
        dials.append(address)
        raise OSError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    ended = cli("ask", "-m", model, "Hi")
    [sentence] = ended.err
    assert (ended.code, ended.out, dials) == (code, "", [])
    assert cure in sentence


# The hook ends the process before any name is looked up or any address dialled.
NO_EXTRA = """
import os, sys
DIALS = ("socket.connect", "socket.getaddrinfo")
sys.addaudithook(lambda event, _: event in DIALS and os._exit(99))
sys.modules["ctranslate2"] = None
"""


async def test_the_default_model_asks_for_its_extra_and_dials_nothing():
    async with asking("Hi", prelude=NO_EXTRA) as process:
        [sentence] = (await read(process.stderr)).splitlines()
        assert (await process.wait(), await read(process.stdout)) == (3, "")
    assert "install the local extra" in sentence


# Stands for a prompt that takes the engine longer to read than the test may run.
BUSY_ENGINE = """
import os, threading
from spectre_adapters.local._engine import Engine
Engine.generate = lambda *_: (os.write(1, b"reading"), threading.Event().wait())
"""


async def test_ctrl_c_does_not_wait_for_an_engine_that_cannot_be_stopped(tmp_path):
    store, model = tmp_path / "runs.db", write_tiny_model(tmp_path / "model")
    arguments = ("-m", f"local/{model}", "--store", store, "Hi")
    async with asking(*arguments, prelude=BUSY_ENGINE) as process:
        assert await process.stdout.receive_some() == b"reading"
        process.send_signal(signal.SIGINT)
        assert await process.wait() == 130
        *_, stopped, closing = (await read(process.stderr)).splitlines()
    assert stopped == "spectre: stopped"
    assert "tokens" in closing
    assert (await stored(store)).state == "cancelled"
