"""`ask` and `chat`, when an answer is cut off and asked for again."""

import json
import signal

import pytest
import trio

from tests.cli.test_ask import asking, at, begins_and_waits, chunk, read, says, serving
from tests.support.server import serve

FLAG = "--finish-interrupted"
LINE = "\n\n[spectre: the text above was cut off, and the text below replaces it]\n\n"
QUICK = "retry = { initial_delay = 0.001 }"


def cut(text):
    async def handler(request, reply):
        await reply.send(chunk(text))

    return handler


def in_turn(*handlers):
    left = iter(handlers)
    return lambda request, reply: next(left)(request, reply)


@pytest.fixture
def deployed(tmp_path):
    def write(server, *, top=QUICK, route="", model=""):
        (file := tmp_path / "spectre.toml").write_text(
            f"""{top}
            [providers.a]
            api = "openai-chat"
            endpoint.base_url = "{server.url}/v1"
            models.m = {{ {model} }}
            [routes.chat]
            tiers = [{{ name = "only", targets = ["a/m"] }}]
            {route}"""
        )
        return "--config", file, "--route", "chat"

    return write


@pytest.mark.parametrize(
    ("cuts", "last", "printed"),
    [
        (["One tw"], ["Un", "o"], f"One tw{LINE}Uno"),
        (["One tw"], ["One ", "three"], f"One tw{LINE}One three"),
        (["One tw"], ["One"], f"One tw{LINE}One"),
        (["One tw"], ["One ", "two three"], "One two three"),
        (["One tw", "On"], ["One two"], "One two"),
        (["One", "Two"], ["Three"], f"One{LINE}Two{LINE}Three"),
    ],
)
def test_two_texts_never_run_together(cuts, last, printed, cli, deployed):
    with serving(in_turn(*map(cut, cuts), says(*last))) as server:
        ended = cli("ask", *deployed(server), FLAG, "Hi")
    assert (ended.code, ended.out) == (0, printed + "\n")
    assert "cut off and asked for again" in ended.err[0]


def test_a_terminal_is_told_too(on_terminal):
    with serving(in_turn(cut("One"), says("Two"))) as server:
        assert on_terminal("ask", *at(server, "a/m"), FLAG, "Hi").out == f"One{LINE}Two\n"


def test_json_has_the_last_text_alone_and_the_bill_of_both(cli, deployed):
    with serving(in_turn(cut("One"), says("Two"))) as server:
        shown = json.loads(cli("ask", *deployed(server), FLAG, "--json", "Hi").out)
    assert (shown["text"], shown["error"]) == ("Two", None)
    assert shown["usage"]["output_tokens"] == 1 + 2


def test_a_chat_remembers_only_the_text_that_stands(cli, deployed):
    with serving(in_turn(cut("One"), says("Two"), says("Three"))) as server:
        ended = cli("chat", *deployed(server), FLAG, stdin=b"a\nb\n")
    assert (ended.code, ended.out) == (0, f"One{LINE}Two\nThree\n")
    assert [one["content"] for one in server.requests[2].json["messages"]] == ["a", "Two", "b"]


@pytest.mark.parametrize(
    ("settings", "flags", "calls"),
    [
        ({}, [], 1),
        ({}, [FLAG], 3),
        ({"top": "retry = { initial_delay = 0.001, interrupted = true }"}, [], 3),
        ({"route": "retry = { initial_delay = 0.001, interrupted = true }"}, [], 3),
        ({"top": "retry = { initial_delay = 0.001, max_attempts = 4 }"}, [FLAG], 4),
        ({"route": "retry = { initial_delay = 0.001, max_attempts = 2 }"}, [FLAG], 2),
    ],
)
def test_the_flag_or_the_file_turns_it_on_and_the_files_counts_hold(
    settings, flags, calls, cli, deployed
):
    with serving(cut("One")) as server:
        ended = cli("ask", *deployed(server, **settings), *flags, "Hi")
    assert (ended.code, ended.out, len(server.requests)) == (1, "One\n", calls)


def test_a_model_declared_with_prefill_goes_on_where_it_stopped(cli, deployed):
    with serving(in_turn(cut("One two thr"), says(" three."))) as server:
        ended = cli("ask", *deployed(server, model="prefill = true"), FLAG, "Hi")
    assert (ended.code, ended.out) == (0, "One two three.\n")
    assert server.requests[1].json["messages"][-1]["content"] == "One two"


async def test_ctrl_c_stops_the_second_try():
    async with (
        serve(in_turn(cut("First"), begins_and_waits)) as server,
        asking(*at(server, "a/m"), FLAG, "Hi") as process,
    ):
        shown = b""
        with trio.fail_after(60):
            while b"upon" not in shown:
                shown += await process.stdout.receive_some()
            process.send_signal(signal.SIGINT)
            assert await process.wait() == 130
        assert "stopped" in await read(process.stderr)
