"""One Run's trouble is no other's. Bugs are planted in the plan, which every move goes through."""

import gc

import pytest
import trio

import spectre
from spectre._run import news, plan
from tests.support.cluster import open_cluster
from tests.support.fake import (
    DONE,
    HANG,
    RESUMABLE,
    STARTED,
    Fake,
    open_lab,
    raised,
    settle,
    usage,
)

pytestmark = pytest.mark.mock_clock

PRICED = [spectre.Model("m", prices=spectre.Prices(input=1000, output=1000))]
ANSWER = ["a", usage(3, 1), DONE]


def plant(monkeypatch, when):
    """Make the plan raise, once."""
    sound = plan.plan

    def buggy(run, last):
        if isinstance(last, when):
            monkeypatch.setattr(plan, "plan", sound)
            raise ZeroDivisionError
        return sound(run, last)

    monkeypatch.setattr(plan, "plan", buggy)


async def stuck(result):
    await trio.sleep_forever()


@pytest.mark.parametrize(
    ("when", "tokens", "held"),
    [(news.Reserved, 0, False), (news.Replied, 4, False), (news.Accepted, 4, False)],
)
async def test_a_bug_in_the_core_ends_one_run_and_the_keys_others_go_on(
    when, tokens, held, monkeypatch
):
    guards = {"any": lambda result: True}  # With a guard, the answer has a review of its own.
    async with open_lab([5, "fine", DONE], ANSWER, models=PRICED, guards=guards) as lab:
        bystander = await lab.start()
        await settle()
        plant(monkeypatch, when)
        last = (await lab.events(run_id="r", guard="any"))[-1]
        assert lab.slots == 1
        assert (await bystander.result()).text == "fine"
        assert (await lab.user.run("r").status()).state == last.kind == "failed"
    [attempt] = last.error.attempts
    assert (last.error.code, attempt.usage.total_tokens, attempt.held) == (
        "internal_error",
        tokens,
        held,
    )


@pytest.mark.parametrize("damage", ["spec", "progress", "plan"])
async def test_a_recovery_that_raises_ends_its_run(damage, monkeypatch):
    async with open_cluster(Fake([STARTED, "Half", HANG], capabilities=RESUMABLE)) as cluster:
        owner = await cluster.worker()
        await owner.start(run_id="r")
        await trio.sleep(1)
        await owner.crash()
        if damage == "spec":
            cluster.tamper("UPDATE pieces SET data = ?", b"0 {}\n")
        elif damage == "progress":
            cluster.tamper("UPDATE attempts SET mark = ?", b"{}")
        else:
            plant(monkeypatch, news.Adopted)
        adopter = await cluster.worker()
        error = await raised(adopter.user.run("r").result(timeout=60))
        assert (adopter.slots, cluster.query("SELECT owner FROM runs")) == (0, [(None,)])
    assert (error.code, error.partial_text, error.attempts[0].held) == (
        "internal_error",
        "Half",
        True,
    )


@pytest.mark.parametrize(("leave", "state"), [("crash", "failed"), ("close", "completed")])
async def test_a_run_that_outlasts_three_adopters_fails_unless_they_left_in_good_order(
    leave, state
):
    async with open_cluster(Fake(ANSWER), guards={"g": stuck}) as cluster:
        await (worker := await cluster.worker()).start(run_id="r", guard="g")
        for _ in range(4):
            await trio.sleep(15)
            assert worker.slots == 1
            await getattr(worker, leave)()
            worker = await cluster.worker(**{"guards": {"g": lambda r: None}} if _ == 3 else {})
        await trio.sleep(15)
        status = await worker.user.run("r").status()
    assert (status.state, status.usage.total_tokens, status.attempts[0].held) == (state, 4, False)
    assert state == "completed" or status.error.code == "too_many_adoptions"


@pytest.mark.parametrize(("pause", "state"), [(3, "completed"), (HANG, "failed")])
async def test_only_new_output_counts_as_progress_for_a_resumed_call(pause, state):
    script = [STARTED, "a", *[pause, "b"] * 30, DONE]
    async with open_cluster(fake := Fake(script, capabilities=RESUMABLE)) as cluster:
        await (worker := await cluster.worker()).start(run_id="r")
        for _ in range(5):
            await trio.sleep(16)
            await worker.crash()
            worker = await cluster.worker()
        await trio.sleep(100)
        assert (await worker.user.run("r").status()).state == state
    assert len(fake.calls) == 1


async def test_an_operator_can_end_an_orphan_whose_answer_is_stored():
    async with open_cluster(Fake(ANSWER, models=PRICED), guards={"g": stuck}) as cluster:
        await (owner := await cluster.worker()).start(run_id="r", guard="g")
        await trio.sleep(1)
        await owner.crash()
        operator = (await cluster.worker(providers=[])).user
        assert (await raised(operator.run("r").resolve())).code == "run_active"
        await trio.sleep(11)
        await operator.run("r").resolve(billed=False)
        status, spending = await operator.run("r").status(), await operator.spending()
    assert (status.state, status.error.partial_text) == ("interrupted", "a")
    assert (spending.spent.total_tokens, spending.held.total_tokens) == (4, 0)


async def first_read_cancelled(stream):
    with trio.move_on_after(0):
        async for _ in stream.text():
            pass


async def iterator_never_started(stream):
    stream.text()


async def result_cancelled_at_once(stream):
    with trio.move_on_after(0):
        await stream.result()


@pytest.mark.parametrize(
    "leave", [first_read_cancelled, iterator_never_started, result_cancelled_at_once]
)
async def test_a_reader_that_goes_before_its_first_event_frees_its_slot_at_once(leave):
    async with open_lab(ANSWER) as lab:
        await leave(await lab.stream(run_id="r"))
        gc.collect()
        await settle()
        assert (lab.slots, lab.fake.calls, trio.current_time()) == (0, [], 0)
        assert (await lab.user.run("r").status()).state == "cancelled"


async def test_an_unused_iterator_does_not_cancel_a_stream_that_is_still_held():
    async with open_lab([1, *ANSWER]) as lab:
        stream = await lab.stream()
        await iterator_never_started(stream)
        await settle()
        reader = aiter(stream)
        await anext(reader)
        await first_read_cancelled(stream)
        assert (await stream.result()).text == "a"
