"""Real processes on one store, some of them killed."""

import contextlib
import json
import signal
import sys
import time
from collections import Counter
from decimal import Decimal
from pathlib import Path
from subprocess import PIPE

import pytest
import trio

import spectre
from tests.support.chat import END, frame
from tests.support.server import serve

WORKERS, JOBS = 8, 200
# Each job is billed exactly what it reserves, so the allowance is for 170 of them.
PRICE, ALLOWANCE = Decimal("0.1"), Decimal(17)
KILLS = {20: "before the answer", 60: "in the answer", 100: "after the answer"}


@contextlib.asynccontextmanager
async def racer(*arguments):
    command = [sys.executable, Path(__file__).with_name("racer.py"), *map(str, arguments)]
    process = await trio.lowlevel.open_process(command, stdin=PIPE, stdout=PIPE)
    async with process.stdin, process.stdout:
        try:
            yield process
        finally:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()


@pytest.fixture(autouse=True)
def compile_once_for_all_workers(monkeypatch, tmp_path):
    if sys.dont_write_bytecode:
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path / "bytecode"))


async def test_racing_and_dying_workers_pay_once_and_stay_within_the_allowance(store_url):
    sent, workers, dead, printed = Counter(), [], set(), {}
    day = time.gmtime().tm_yday

    async def provider(request, reply):
        question, name = request.json["messages"][-1]["content"], int(request.headers["x-worker"])
        sent[question] += 1
        moment = None
        if name not in dead and sent.total() >= min(list(KILLS)[len(dead) :], default=JOBS * 9):
            moment = list(KILLS.values())[len(dead)]
            dead.add(name)
        if moment != "before the answer":
            await reply.send(frame(f"answer {question}"))
        if moment in (None, "after the answer"):
            await reply.send(frame(finish="stop", usage=(20, 8)) + END)
        if moment:
            workers[name].kill()
            await reply.hung_up()

    async def collect(name):
        printed[name] = b"".join([data async for data in workers[name].stdout])
        await workers[name].wait()

    async with (
        spectre.open_runtime(store=store_url) as runtime,
        serve(provider) as server,
        contextlib.AsyncExitStack() as stack,
    ):
        await runtime.set_allowance(spectre.Allowance(cost=ALLOWANCE, per="day"))
        for name in range(WORKERS):
            workers.append(
                await stack.enter_async_context(racer(store_url, server.url, name, JOBS))
            )
            assert (await workers[-1].stdout.receive_some()).startswith(b"ready")
        async with trio.open_nursery() as nursery:
            for name, worker in enumerate(workers):
                await worker.stdin.send_all(b"go\n")
                nursery.start_soon(collect, name)
        spending = await runtime.spending("day")

    assert Counter(worker.returncode for worker in workers) == {0: 5, -signal.SIGKILL: 3}
    assert set(sent.values()) == {1}
    if time.gmtime().tm_yday != day:
        pytest.skip("a new day brought a new allowance")
    assert spending.spent.cost + spending.held.cost <= ALLOWANCE
    assert ALLOWANCE / 2 < sent.total() * PRICE <= ALLOWANCE
    for name in printed.keys() - dead:
        outcomes = dict(map(json.loads, printed[name].strip().splitlines()))
        assert len(outcomes) == JOBS
        answered = {n for n, text in outcomes.items() if text == f"answer {n}"}
        assert {str(n) for n in answered} <= sent.keys()
        others = {outcomes[n] for n in outcomes.keys() - answered}
        assert others == {"budget_exhausted", "job_in_flight"}
