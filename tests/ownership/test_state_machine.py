"""Two Runtimes on one store, under every interleaving that Hypothesis can think of."""

import concurrent.futures
import contextlib
import functools
import math
import threading

import pytest
import trio
import trio.testing
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import spectre
from spectre._budget.pricing import to_nano
from spectre.adapter import ProviderFailed
from tests.support.cluster import open_cluster
from tests.support.fake import (
    DONE,
    HANG,
    PULL,
    RESUMABLE,
    STARTED,
    Fake,
    refusal,
    reset,
    settle,
    usage,
)

WHOLE = "one two three"
ANSWER = [STARTED, 1, "one [THI", 1, "NK]x[/THINK]two", 1, " three", usage(5, 6), DONE]
SCRIPTS = {
    "whole": ANSWER,
    "dropped": [*ANSWER[:3], reset(), *ANSWER[3:]],
    "cut": ANSWER[:5],
    "failing": [*ANSWER[:3], ProviderFailed(refusal(500, dispatch=None))],
    "stalled": [*ANSWER[:3], HANG],
    "silent": [HANG],
    "busy": refusal(retry_after=1),
}
LIMITS = spectre.Limits(
    lease=3, commit_timeout=5, open_timeout=8, stall_timeout=8, attach_timeout=4, max_streams=4
)
ALLOWANCE = spectre.Allowance(total_tokens=400)
PRICES = spectre.Prices(input=1, output=2)
WORKER = st.integers(0, 1)
PICK = st.integers(0, 99)


class Provider(Fake):
    """The prompt names its Run and its script."""

    def script_for(self, request):
        return SCRIPTS[request.messages[-1].text.split()[-1]]


def in_trio(step):
    @functools.wraps(step)
    def call(self, **arguments):
        async def run():
            await step(self, **arguments)
            await settle()

        trio.from_thread.run(run, trio_token=self.token)

    return call


class Machine(RuleBasedStateMachine):
    capabilities, allowance, tools = PULL, ALLOWANCE, ()

    def __init__(self):
        super().__init__()
        self.streams, self.readings, self.outcomes, self.made = [], [], {}, 0
        self.clock = trio.testing.MockClock()
        ready = threading.Event()
        self.thread = concurrent.futures.ThreadPoolExecutor(1)
        self.main = self.thread.submit(trio.run, self.serve, ready, clock=self.clock)
        assert ready.wait(30)

    def provider(self):
        return Provider(capabilities=self.capabilities, models=[spectre.Model("m", prices=PRICES)])

    async def serve(self, ready):
        self.fake = self.provider()
        async with open_cluster(self.fake, limits=LIMITS, tools=self.tools) as self.cluster:
            self.workers = [await self.cluster.worker(), await self.cluster.worker()]
            self.onlooker = await self.cluster.worker(providers=[])
            await self.onlooker.user.set_allowance(self.allowance)
            self.token, self.done = trio.lowlevel.current_trio_token(), trio.Event()
            async with trio.open_nursery() as self.nursery:
                ready.set()
                await self.done.wait()
                self.clock.autojump_threshold = 0
                for worker in self.workers:
                    worker.link.down, worker.link.lose_replies = False, 0
                await self.wind_down()
                await self.check_the_end()

    async def wind_down(self):
        await trio.sleep(60)

    def teardown(self):
        with contextlib.suppress(trio.RunFinishedError):
            self.token.run_sync_soon(self.done.set)
        self.thread.shutdown()
        self.main.result()

    def meanwhile(self, action):
        async def run():
            try:
                await action()
            except spectre.SpectreError as error:
                assert error.code != "internal_error"  # noqa: PT017

        self.nursery.start_soon(run)

    async def pass_time(self, wait, *arguments):
        self.clock.autojump_threshold = 0
        await wait(*arguments)
        self.clock.autojump_threshold = math.inf

    def run(self, worker, pick):
        return self.workers[worker].user.run(f"r{pick % self.made}")

    async def record(self, events):
        self.readings.append(seen := [])
        async for event in events:
            seen.append(event)

    @rule(
        worker=WORKER,
        script=st.sampled_from(list(SCRIPTS)),
        how=st.sampled_from(["start", "stream", "generate"]),
    )
    @in_trio
    async def call(self, worker, script, how):
        run_id, self.made = f"r{self.made}", self.made + 1

        async def make():
            call = getattr(self.workers[worker], how)
            handle = await call(f"{run_id} {script}", run_id=run_id, max_output_tokens=30)
            if how == "stream":
                self.streams.append(handle)

        self.meanwhile(make)

    @precondition(lambda self: self.streams)
    @rule(pick=PICK, action=st.sampled_from(["read", "read", "cancel", "steer", "close"]))
    @in_trio
    async def use_stream(self, pick, action):
        stream = self.streams[pick % len(self.streams)]

        async def steer():
            self.streams.append(await stream.steer("whole"))

        read = functools.partial(self.record, stream)
        self.meanwhile(
            {"read": read, "cancel": stream.cancel, "steer": steer, "close": stream.aclose}[action]
        )

    @precondition(lambda self: self.made)
    @rule(
        worker=WORKER,
        pick=PICK,
        action=st.sampled_from(["follow", "cancel", "whole", "cut", "resolve"]),
    )
    @in_trio
    async def use_run(self, worker, pick, action):
        run = self.run(worker, pick)
        actions = {
            "follow": lambda: self.record(run.follow()),
            "cancel": run.cancel,
            "resolve": run.resolve,
        }
        self.meanwhile(actions.get(action, lambda: run.steer(action)))

    @rule(seconds=st.sampled_from([0.3, 0.7, 1.1, 4.5]))
    @in_trio
    async def wait(self, seconds):
        await self.pass_time(trio.sleep, seconds)

    @rule(worker=WORKER, seconds=st.sampled_from([0.5, 4.5, 7]))
    @in_trio
    async def lose_store(self, worker, seconds):
        link = self.workers[worker].link
        link.down = True
        await self.pass_time(trio.sleep, seconds)
        link.down = False

    @rule(worker=WORKER, replies=st.integers(1, 3))
    @in_trio
    async def lose_replies(self, worker, replies):
        self.workers[worker].link.lose_replies = replies

    @rule(worker=WORKER, how=st.sampled_from(["close", "crash"]))
    @in_trio
    async def restart(self, worker, how):
        await self.pass_time(getattr(self.workers[worker], how))
        self.workers[worker] = await self.cluster.worker()

    @invariant()
    @in_trio
    async def the_store_is_truthful(self):
        await self.check_the_store()

    async def check_the_store(self):
        runs = await self.onlooker.user.runs(limit=1000)
        for run in runs:
            if run.id in self.outcomes or run.state not in ("pending", "running", "waiting"):
                assert self.outcomes.setdefault(run.id, run.state) == run.state
            assert run.error is None or run.error.code != "internal_error"
            calls = [c for c in self.fake.calls if c.request.messages[0].text.split()[0] == run.id]
            assert len(calls) <= sum(attempt.dispatch != "not_sent" for attempt in run.attempts)
            self.check_run(run, calls)

        query = self.cluster.query
        sums = """SELECT COALESCE(SUM(cost), 0), COALESCE(SUM(input_tokens + output_tokens), 0)
            FROM attempts WHERE standing"""
        for spending in (
            await self.onlooker.user.spending(),
            await self.onlooker.runtime.spending("day"),
        ):
            for amount, test in ((spending.spent, "="), (spending.held, "<>")):
                assert query(f"{sums} {test} 'settled'") == [
                    (to_nano(amount.cost), amount.total_tokens)
                ]
            used = spending.spent.total_tokens + spending.held.total_tokens
            assert used <= self.allowance.total_tokens
        return runs, spending

    def check_run(self, run, calls):
        assert run.result is None or run.result.text == WHOLE

    async def check_the_end(self):
        runs, spending = await self.check_the_store()
        assert [run.id for run in runs if run.error is None and run.result is None] == []
        assert [worker.slots for worker in self.cluster.workers] == [0] * len(self.cluster.workers)
        assert self.cluster.query("SELECT * FROM attempts WHERE standing = 'reserved'") == []
        settled = [attempt.usage for run in runs for attempt in run.attempts if not attempt.held]
        assert spending.spent.cost == sum(usage.cost for usage in settled)
        for events in self.readings:
            self.check_reading(events)

    def check_reading(self, events):
        assert [event.sequence for event in events] == list(range(1, len(events) + 1))
        texts = {}
        for event in events:
            text = texts.get(event.epoch, "")
            if event.kind == "delta":
                texts[event.epoch] = text + event.text
                assert WHOLE.startswith(texts[event.epoch])
            elif event.kind == "result":
                assert (text, self.outcomes[event.run_id]) == (WHOLE, "completed")
            elif event.kind in ("failed", "cancelled", "ambiguous"):
                assert self.outcomes[event.run_id] == event.kind


class ResumableMachine(Machine):
    capabilities = RESUMABLE


@pytest.mark.parametrize("machine", [Machine, ResumableMachine])
def test_no_interleaving_breaks_a_promise(machine, every_store, store_kind):
    examples = settings().max_examples // (4 if store_kind == "sqlite" else 12)
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=30)
    )
