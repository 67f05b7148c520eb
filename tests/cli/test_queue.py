"""Queued Runs, as a caller and an operator see them."""

import json
import signal
import subprocess

from tests.cli.test_ask import command
from tests.cli.test_labels import config  # noqa: F401

# ruff: noqa: F811 - the imported fixture is an argument

QUEUED = "The call is queued until the model's rate limit has room for it."


def declare(config, rate, limits=""):
    config.write_text(f"{limits}\n{config.read_text()}rate = {{ {rate} }}")


def test_a_chat_says_that_it_is_queued_and_then_answers(cli, config):
    declare(config, "requests = 1, per = 2")
    ended = cli("chat", stdin=b"One\nTwo\n")
    assert (ended.code, ended.out.split(), ended.err[1]) == (0, ["ok", "ok"], QUEUED)


def test_a_call_whose_turn_does_not_come_may_be_tried_later(cli, config):
    declare(config, 'requests = 1, per = "1h"', 'limits.queue_timeout = "100ms"')
    assert cli("ask", "Hi").code == 0
    ended = cli("ask", "Hi", "--json")
    assert (ended.code, json.loads(ended.out)["error"]["code"]) == (4, "queue_timeout")
    assert ended.err[0] == QUEUED
    assert ended.err[1].endswith("raise limits.queue_timeout in the deployment file")


def test_a_queued_call_is_listed_with_its_reason_and_ctrl_c_cancels_it(cli, config):
    declare(config, 'requests = 1, per = "1h"')
    cli("ask", "Hi")
    pipes = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command(["ask", "Again"], ""), **pipes) as child:
        try:
            assert child.stderr.readline().strip() == QUEUED
            [row] = cli("runs", "list", "--state", "queued").rows
            shown = cli("runs", "show", row[0]).rows
            child.send_signal(signal.SIGINT)
            assert child.wait(60) == 130
        finally:
            child.kill()
    assert row[2] == "queued (rate)"
    assert (["waits for", "rate"] in shown, shown[-1]) == (True, ["  Again"])
    assert cli("runs", "list").rows[0][2] == "cancelled"
