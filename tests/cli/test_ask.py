"""`spectre ask` as a subprocess, against servers on loopback."""

import contextlib
import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys

import attrs
import pytest
import trio

import spectre
from tests.support.server import serve
from tests.support.tiny_model import write_tiny_model

CLOSING = re.compile(r"[\d,]+ tokens in, [\d,]+ out( \(estimated\))?(, \$[\d.]+)?, \d+\.\d s")
USAGE = {"prompt_tokens": 7, "completion_tokens": 2}


@pytest.fixture(autouse=True)
def no_ambient_settings(monkeypatch, tmp_path):
    monkeypatch.delenv("SPECTRE_MODEL", raising=False)
    monkeypatch.setenv("SPECTRE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PYTHONUTF8", "1")


@attrs.frozen
class Ended:
    code: int
    out: str
    err: list[str]


def command(arguments, prelude):
    return [sys.executable, "-c", f"{prelude}\nfrom spectre._cli import main; main()", *arguments]


async def ask(*arguments, stdin=b"", prelude="", stdout=subprocess.PIPE):
    done = await trio.run_process(
        command(["ask", *arguments], prelude),
        stdin=stdin,
        capture_stderr=True,
        check=False,
        **({"capture_stdout": True} if stdout == subprocess.PIPE else {"stdout": stdout}),
    )
    return Ended(done.returncode, (done.stdout or b"").decode(), done.stderr.decode().splitlines())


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


async def test_options_and_piped_input_reach_the_server_and_stdout_is_the_answer(monkeypatch):
    monkeypatch.setenv("MINE", "secret-key")
    async with serve(says("Hé", "llo")) as server:
        monkeypatch.setenv("SPECTRE_MODEL", "mine/org/m")
        ended = await ask(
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


@pytest.mark.parametrize(("finish", "word"), [("length", "length"), ("content_filter", "filter")])
async def test_a_cut_answer_is_said_to_be_cut(finish, word):
    async with serve(says("Half", finish=finish)) as server:
        ended = await ask(*at(server), "Hi")
    assert (ended.code, ended.out) == (0, "Half\n")
    assert word in ended.err[0]
    assert CLOSING.fullmatch(ended.err[1])


async def test_a_terminal_gets_no_control_character_from_a_model():
    screen, terminal = pty.openpty()
    try:
        async with serve(says("a\x1b", "]0;title\x07b\x9b2J\r\x08\x7f\tc")) as server:
            ended = await ask(*at(server), "Hi", stdout=terminal)
        shown = b""
        while not shown.endswith(b"\n"):
            shown += os.read(screen, 1000)
    finally:
        os.close(screen)
        os.close(terminal)
    assert ended.code == 0
    assert shown.decode() == "a␛]0;title␇b�2J␈␡\tc\r\n"


async def test_json_holds_the_exact_text():
    text = "é\x1b[2J\x9b\x7f\r\n."
    async with serve(says(text)) as server:
        ended = await ask(*at(server), "--json", "Hi")
    document = json.loads(ended.out)
    assert ended.out.isascii()
    assert (document["text"], document["finish"], document["error"]) == (text, "stop", None)
    assert (document["model"], document["usage"]["input_tokens"]) == ("openai/m", 7)


@pytest.mark.parametrize(("status", "code"), [(401, 3), (400, 5)])
async def test_a_providers_refusal_is_one_harmless_line(status, code):
    async def refuse(request, reply):
        await reply.whole(status, {"error": {"message": "no\x1b[2J\x9b\nway"}})

    async with serve(refuse) as server:
        ended = await ask(*at(server), "Hi")
    assert (ended.code, ended.out) == (code, "")
    error, closing = ended.err
    assert "way" in error
    assert error.isprintable()
    assert CLOSING.fullmatch(closing)


async def test_a_cut_connection_fails_with_its_partial_text_and_an_estimate():
    async def cut(request, reply):
        await reply.send(chunk("Half."))
        await reply.cut()

    async with serve(cut) as server:
        ended = await ask(*at(server), "--json", "Hi")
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


async def test_a_refused_connection_is_one_sentence():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        ended = await ask("--model", "openai/m", "--base-url", url, "Hi")
    error, closing = ended.err
    assert (ended.code, ended.out) == (4, "")
    assert "127.0.0.1" in error
    assert CLOSING.fullmatch(closing)


# Ends the process before any name is looked up or any address dialled.
NO_NETWORK = """
import os, sys
DIALS = ("socket.connect", "socket.getaddrinfo")
sys.addaudithook(lambda event, _: event in DIALS and os._exit(99))
"""
NO_EXTRA = "sys.modules['ctranslate2'] = None"


@pytest.mark.parametrize(
    ("arguments", "code", "cure"),
    [
        (["-m", "openai/m", "Hi"], 3, "set OPENAI_API_KEY or pass --api-key-env"),
        (["-m", "opnai/m", "Hi"], 2, "give its --base-url"),
        (["Hi"], 3, "install the local extra"),
    ],
)
async def test_a_mistake_gets_one_sentence_and_dials_nothing(arguments, code, cure):
    ended = await ask(*arguments, prelude=NO_NETWORK + NO_EXTRA)
    [sentence] = ended.err
    assert (ended.code, ended.out) == (code, "")
    assert cure in sentence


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
