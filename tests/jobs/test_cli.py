"""`spectre job`, against a server on loopback."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys
import threading
from collections import Counter

import pytest
import trio

import spectre
from tests.cli.conftest import cli, no_ambient_settings  # noqa: F401
from tests.cli.test_ask import command, serving
from tests.support.chat import END, frame

# ruff: noqa: F811 - the imported fixture is an argument

DEPLOYMENT = """
limits.lease = 1
retry.max_attempts = 1
[providers.lab]
api = "openai-chat"
endpoint.base_url = "{url}"
models.m.prices = {{ input = 1000, output = 10000 }}
"""


def job(input, **more):
    return {"task": "t", "model": "lab/m", "input": input, "max_output_tokens": 10} | more


class Lab:
    """The question chooses the answer. Each costs $0.03."""

    def __init__(self, folder, store_url):
        self.folder, self.store = folder, store_url
        self.sent, self.at_once, self.most_at_once = Counter(), 0, 0
        self.hanging, self.released = threading.Semaphore(0), False

    async def answer(self, request, reply):
        question = request.json["messages"][-1]["content"]
        self.sent[question] += 1
        self.at_once += 1
        self.most_at_once = max(self.most_at_once, self.at_once)
        if question.startswith("hang"):
            self.hanging.release()
            while not self.released:  # noqa: ASYNC110 - set by another thread
                await trio.sleep(0.01)
        await trio.sleep(0.02)
        self.at_once -= 1
        if question == "busy":
            return await reply.whole(429, {"error": {"message": "slow down"}})
        await reply.send(frame(f"re {question}"))
        if question == "cut":
            return await reply.cut()
        finish = "length" if question == "long" else "stop"
        return await reply.send(frame(finish=finish, usage=(10, 2)) + END)

    def file(self, name, *jobs):
        lines = [one if isinstance(one, str) else json.dumps(one) for one in jobs]
        (self.folder / name).write_text("\n".join(lines))
        return self.folder / name

    def arguments(self, verb, path, *more):
        return ["job", verb, str(path), "--store", self.store, *more]

    @contextlib.contextmanager
    def process(self, path, *more, stderr=subprocess.PIPE):
        arguments = command(self.arguments("run", path, *more), "")
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=stderr, text=True) as child:
            try:
                yield child
            finally:
                child.kill()


@pytest.fixture
def lab(tmp_path, store_url, monkeypatch):
    lab = Lab(tmp_path, store_url)
    with serving(lab.answer) as server:
        config = lab.file("spectre.toml", DEPLOYMENT.format(url=server.url))
        monkeypatch.setenv("SPECTRE_CONFIG", str(config))
        yield lab


def statuses(out):
    results = sorted(map(json.loads, out.splitlines()), key=lambda result: result["line"])
    return [result["status"] for result in results]


def test_a_plan_needs_no_provider_and_shows_no_escape_sequence(cli, tmp_path):
    path = tmp_path / "job.toml"
    path.write_text(
        'task = "t"\nmodel = "openai/m"\ninput = "hi\\u001b[2J"\nmax_context_bytes = 8\n'
        'context = [{id = "a", text = "A", stable = true}, {id = "b", text = "B"}]'
    )
    plan = json.loads(cli("job", "plan", path, "--json").out)
    assert (plan["prefix"], plan["selected"], plan["omitted"]) == ("[a]\nA", ["a"], ["b"])
    shown = cli("job", "plan", path).out
    assert ("7 of 14 bytes" in shown, shown.endswith("hi␛[2J\n")) == (True, True)


def test_one_job_is_paid_for_then_reused(cli, lab):
    path = lab.file("job.json", job("hi\x1b", reuse_for=60))
    first, again = (cli(*lab.arguments("run", path)) for _ in range(2))
    assert (first.code, first.out, again.out) == (0, "re hi␛\n", first.out)
    assert first.err == ["1 job: 1 paid; spent $0.03, avoided $0"]
    assert again.err == ["1 job: 1 reused; spent $0, avoided $0.03"]
    assert ["status", "reusable"] in cli(*lab.arguments("show", path)).rows


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (job("b", max_output_token=1), 'did you mean "max_output_tokens"?'),
        ({"task": "t", "model": "lab/m"}, '"input" is missing'),
        (job("b", model="lab/other"), "other"),
        (job("b", model="m"), "provider/name"),
        (job("b", task="\ud800"), "surrogate"),
        (job("\ud800"), "surrogate"),
        (job("b", context=[{"id": "a", "text": "A", "required": True}], max_context_bytes=1), "7"),
        ('{"task": "t", "task": "u"}', "given twice"),
        ('{"task": ', "column 10"),
        ("[]", "a job is an object"),
        ("[" * 100_000, "too deeply"),
    ],
    ids=range(11),
)
def test_a_bad_line_is_named_before_anything_is_spent(cli, lab, line, words):
    ended = cli(*lab.arguments("run", lab.file("b.jsonl", job("a"), "", line)))
    [message] = ended.err
    assert (ended.code, ended.out, lab.sent) == (2, "", {})
    assert words in message.partition("b.jsonl, line 3: ")[2]


def test_a_batch_needs_a_store(cli, lab):
    ended = cli("job", "run", lab.file("b.jsonl", job("a")))
    assert (ended.code, "--store" in ended.err[0], lab.sent) == (2, True, {})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_blank_lines_a_bom_and_crlf_are_fine(cli, tmp_path, encoding):
    line = json.dumps(job("é\u2028", profile=None), ensure_ascii=False)
    (path := tmp_path / "b.jsonl").write_bytes(f"{line}\r\n \r\n{line}\r\n\r\n".encode(encoding))
    plans = map(json.loads, cli("job", "plan", path, "--json").out.splitlines())
    assert [(plan["line"], plan["input"]) for plan in plans] == [(1, "é\u2028"), (3, "é\u2028")]


def test_a_batch_goes_on_past_trouble_and_a_second_run_pays_for_nothing(cli, lab):
    twin = job("twin", reuse_for=0)
    path = lab.file("b.jsonl", *map(job, ["a", "cut", "long", "busy", "a"]))
    first = cli(*lab.arguments("run", path, "--concurrency", "2"))
    assert statuses(first.out) == ["paid", "in_doubt", "incomplete", "failed", "reused"]
    assert (first.code, lab.most_at_once) == (1, 2)
    again = cli(*lab.arguments("run", path))
    assert again.err[-1] == (
        "5 jobs: 2 reused, 1 incomplete, 1 in doubt, 1 failed; spent $0, avoided $0.09"
    )
    assert statuses(cli(*lab.arguments("run", lab.file("c.jsonl", twin, twin))).out)[1] == "reused"
    assert lab.sent == {"a": 1, "cut": 1, "long": 1, "busy": 2, "twin": 1}

    shown = cli(*lab.arguments("show", path))
    assert [row[2] for row in shown.rows][:4] == ["reusable", "in_doubt", "incomplete", "free"]
    [cure] = re.findall(r"line 2: .*`spectre (.*)`", shown.err[0])
    assert cli(*cure.split(), "--store", lab.store).code == 0
    assert statuses(cli(*lab.arguments("show", path, "--json")).out)[1] == "free"


def test_jobs_that_fit_an_allowance_only_one_at_a_time_all_run(cli, lab):
    async def allow():
        async with spectre.open_runtime(store=lab.store) as runtime:
            await runtime.set_allowance(spectre.Allowance(cost="0.2", per="day"))

    trio.run(allow)
    ended = cli(*lab.arguments("run", lab.file("b.jsonl", *map(job, "abcdef"))))
    assert ended.code == 5
    assert ended.err[-1] == "6 jobs: 4 paid, 2 failed; spent $0.12, avoided $0"


def test_a_killed_batch_pays_again_only_for_what_was_not_sent(cli, lab):
    path = lab.file("b.jsonl", *map(job, ["a", "b", "hang 1", "hang 2", "c", "d"]))
    with lab.process(path, "--concurrency", "2") as child:
        assert all(lab.hanging.acquire(timeout=60) for _ in range(2))
        child.kill()
    ended = cli(*lab.arguments("run", path))
    assert statuses(ended.out) == ["reused"] * 2 + ["in_doubt"] * 2 + ["paid"] * 2
    assert ended.err[-1] == "6 jobs: 2 paid, 2 reused, 2 in doubt; spent $0.06, avoided $0.06"
    assert (ended.code, list(lab.sent.values())) == (7, [1] * 6)


def test_ctrl_c_finishes_what_is_under_way_and_starts_no_more(lab):
    with lab.process(lab.file("b.jsonl", job("hang"), job("a")), "--concurrency", "1") as child:
        assert lab.hanging.acquire(timeout=60)
        child.send_signal(signal.SIGINT)
        assert "finishing" in child.stderr.readline()
        lab.released = True
        out, err = child.communicate()
    assert (child.returncode, statuses(out), lab.sent) == (130, ["paid"], {"hang": 1})
    assert err == "2 jobs: 1 paid, 1 left; spent $0.03, avoided $0\n"


@pytest.mark.parametrize("signals", [1, 2])
def test_ctrl_c_cancels_the_queued_jobs(cli, lab, signals):
    with open(lab.folder / "spectre.toml", "a") as config:
        config.write('rate = { requests = 1, per = "1h" }')
    with lab.process(lab.file("b.jsonl", *map(job, "abcde"))) as child:
        assert statuses(child.stdout.readline()) == ["paid"]
        assert "queued until" in child.stderr.readline()
        child.send_signal(signal.SIGINT)
        assert "finishing" in child.stderr.readline()
        if signals == 2:
            child.send_signal(signal.SIGINT)
        out, err = child.communicate(timeout=60)
    assert (out, err) == ("", "5 jobs: 1 paid, 4 left; spent $0.03, avoided $0\n")
    states = Counter(row[2] for row in cli("runs", "list", "--store", lab.store).rows)
    assert (states.keys(), lab.sent.total()) == ({"completed", "cancelled"}, 1)


def test_a_batch_is_in_the_background_and_a_single_job_is_not(cli, lab):
    for name, *more in (["a.json"], ["b.jsonl"], ["c.jsonl", "--priority", "normal"]):
        cli(*lab.arguments("run", lab.file(name, job(name)), "--label", f"file={name}", *more))
    listed = json.loads(cli("runs", "list", "--store", lab.store, "--json").out)
    assert {run["labels"]["file"]: run["priority"] for run in listed} == {
        "a.json": "normal",
        "b.jsonl": "background",
        "c.jsonl": "normal",
    }


def test_a_second_signal_stops_at_once(lab):
    with lab.process(lab.file("b.jsonl", job("hang"))) as child:
        assert lab.hanging.acquire(timeout=60)
        child.terminate()
        child.stderr.readline()
        child.terminate()
        assert child.communicate() == ("", "1 job: 1 left; spent $0, avoided $0\n")
    assert child.returncode == 143


def test_a_closed_pipe_starts_no_more_jobs(cli, lab):
    reader, writer = os.pipe()
    os.close(reader)
    path = lab.file("b.jsonl", job("a"), job("b"))
    with open(writer, "w") as stdout:
        ended = cli(*lab.arguments("run", path, "--concurrency", "1"), stdout=stdout)
    assert (ended.code, lab.sent) == (141, {"a": 1})


def test_a_terminal_gets_a_progress_bar(cli, lab, monkeypatch):
    screen, terminal = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with open(screen, "rb"), open(terminal, "w") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        ended = cli(*lab.arguments("run", lab.file("b.jsonl", job("a"), job("b"))))
        shown = b""
        while b"avoided" not in shown:
            shown += os.read(screen, 4096)
    assert (b"2/2" in shown, statuses(ended.out)) == (True, ["paid", "paid"])


def test_whole_numbers_may_be_written_as_pandas_does(cli, lab):
    chunk = {"id": "a", "text": "A", "priority": 1}
    plain = lab.file("a.jsonl", job("hi", context=[chunk]))
    floats = job("hi", max_output_tokens=10.0, context=[chunk | {"priority": 1.0}])
    assert statuses(cli(*lab.arguments("run", plain)).out) == ["paid"]
    assert statuses(cli(*lab.arguments("run", lab.file("b.jsonl", floats))).out) == ["reused"]
    assert cli("job", "plan", lab.file("c.jsonl", job("hi", max_output_tokens=10.5))).code == 2


def test_an_outage_stops_a_batch_and_its_doubts_are_retried_at_the_users_word(
    cli, lab, monkeypatch
):
    monkeypatch.setattr("spectre._jobs.pace._PAUSES", (0.01,))
    path = lab.file("jobs.jsonl", *(job("cut", task=str(number)) for number in range(20)))
    ended = cli(*lab.arguments("run", path))
    assert (ended.code, statuses(ended.out)) == (4, ["in_doubt"] * 5)
    assert "run the batch again when it is back" in ended.err[-3]
    assert ("--retry-in-doubt" in ended.err[-2], "15 left" in ended.err[-1]) == (True, True)
    assert json.loads(ended.out.splitlines()[0])["measurement"]["called"]

    path = lab.file("one.jsonl", job("cut", task="0"))
    for more, sent in ((), 5), (["--retry-in-doubt"], 6):
        cli(*lab.arguments("run", path, *more))
        assert lab.sent["cut"] == sent


def test_an_allowance_caps_a_whole_batch(cli, lab):
    cli("allowance", "--store", lab.store, "--cost", "0.2")
    ended = cli(*lab.arguments("run", lab.file("jobs.jsonl", *(job(str(n)) for n in range(9)))))
    assert Counter(statuses(ended.out)) == {"paid": 4, "failed": 5}
