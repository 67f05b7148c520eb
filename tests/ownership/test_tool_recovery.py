"""A turn with tools, through a crash, a deploy or a store that loses its replies."""

import json

import pytest
import trio

import spectre
from spectre.receipts import Receipts
from tests.store.kept.provider import Sink
from tests.support.cluster import open_cluster
from tests.support.fake import DONE, Fake, asks, collect, kinds, raised, text_of, usage

pytestmark = pytest.mark.mock_clock

STEPS = ["Paying.", usage(10, 2), asks("quick", "pay")], ["Paid.", usage(20, 3), DONE]


def toolbox(seconds=5, **terms):
    runs = []

    async def quick() -> str:
        runs.append("quick")
        return "ok"

    async def pay(context: spectre.ToolContext) -> str:
        runs.append(context.idempotency_key)
        await trio.sleep(seconds)
        return "paid"

    return [quick, spectre.tool(pay, **terms)], runs


@pytest.mark.parametrize("leave", ["crash", "close"])
@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_call_that_lost_its_owner_runs_again_only_if_it_is_idempotent(idempotent, leave):
    tools, runs = toolbox(idempotent=idempotent)
    async with open_cluster(fake := Fake(*STEPS), tools=tools) as cluster:
        await (owner := await cluster.worker()).start(tools=tools, run_id="r")
        await trio.sleep(1)
        await getattr(owner, leave)()
        run = (await cluster.worker()).user.run("r")
        events, status = await collect(run.follow()), await run.status()
    keys = [run for run in runs if run != "quick"]
    assert (len(runs) - len(keys), len(keys), len(set(keys))) == (1, 1 + idempotent, 1)
    assert len(fake.calls) == 1 + idempotent
    if idempotent:
        assert (text_of(events), status.usage.total_tokens) == ("Paying.Paid.", 35)
    else:
        assert (status.state, status.error.code) == ("ambiguous", "tool_in_doubt")
        assert [call.name for call in status.calls_in_doubt] == ["pay"]


@pytest.mark.parametrize("how", ["start", "stream"])
async def test_a_closing_runtime_hands_over_between_steps_at_no_loss(how):
    tools, runs = toolbox(seconds=1.5)
    async with open_cluster(fake := Fake(*STEPS), tools=tools) as cluster:
        handle = await getattr(owner := await cluster.worker(), how)(tools=tools, run_id="r")
        if how == "stream":
            await anext(reader := aiter(handle))
        await trio.sleep(1)
        await owner.close()
        user = (await cluster.worker()).user
        if how == "stream":
            assert (await collect(reader))[-1].kind == "interrupted"
            assert text_of(await collect(await user.resume(handle))) == "Paid."
        result = await user.run("r").result()
        assert trio.current_time() < 3
    assert (result.usage.total_tokens, len(runs), len(fake.calls)) == (35, 2, 2)


async def test_a_turn_that_nobody_can_ask_for_again_stops_with_its_reader():
    tools, _ = toolbox(seconds=1.5)
    async with open_cluster(fake := Fake(*STEPS), tools=tools) as cluster:
        await anext(reader := aiter(await (owner := await cluster.worker()).stream(tools=tools)))
        await trio.sleep(1)
        await owner.close()
        error = (await collect(reader))[-1].error
        [status] = await (await cluster.worker()).user.runs()
    assert (status.state, len(error.messages), len(fake.calls)) == ("interrupted", 2, 1)


async def test_only_a_runtime_with_its_tools_adopts_a_run_and_an_operator_sees_the_doubt():
    tools, _ = toolbox()
    async with open_cluster(Fake(*STEPS)) as cluster:
        await (owner := await cluster.worker(tools=tools)).start(tools=tools, run_id="r")
        await trio.sleep(1)
        await owner.crash()
        user = (await cluster.worker(tools=tools[:1])).user
        assert (await raised(user.run("r").result(timeout=30))).code == "wait_timeout"
        assert [call.name for call in (await user.run("r").status()).calls_in_doubt] == ["pay"]
        await user.run("r").resolve()
        assert (await user.run("r").status()).error.code == "tool_in_doubt"


async def test_an_approval_outlives_every_process_and_can_come_from_any():
    tools, runs = toolbox(approval=True)
    async with open_cluster(Fake(*STEPS)) as cluster:
        owner = await cluster.worker(tools=tools)
        await owner.start(tools=tools, run_id="r", budget=spectre.Budget(duration=20))
        await trio.sleep(1)
        await owner.crash()
        operator = (await cluster.worker(providers=[])).user.run("r")
        await trio.sleep(30)
        assert ((await operator.status()).state, runs) == ("waiting", ["quick"])
        await operator.approve("c2")
        await trio.sleep(100)  # Its deadline stands still until a worker is there.
        await cluster.worker(tools=tools)
        events = await collect(operator.follow())
    assert (kinds(events).count("tool_returned"), events[-1].result.text) == (2, "Paid.")


@pytest.mark.parametrize("lost", range(12))
async def test_a_write_whose_reply_is_lost_repeats_no_tool_and_no_step(lost):
    tools, runs = toolbox(seconds=0.01)
    async with open_cluster(fake := Fake(*STEPS), tools=tools) as cluster:
        owner = await cluster.worker()
        run = await owner.start(tools=tools)
        for _ in range(lost):
            with trio.move_on_after(0.1):
                await owner.engine.store.next_write().wait()
        owner.link.lose_replies = 1
        events = await collect(run.follow())
        owner.link.lose_replies = 0
    assert (len(runs), len(fake.calls), events[-1].result.usage.total_tokens) == (2, 2, 35)
    assert kinds(events).count("tool_returned") == 2


async def test_receipts_say_which_step_each_attempt_was_for():
    tools, _ = toolbox()
    receipts = Receipts(sink := Sink(), mode="required", include_text=True)
    async with open_cluster(Fake(*STEPS), tools=tools, receipts=receipts) as cluster:
        await (await cluster.worker()).generate(tools=tools)
    payloads = [json.loads(payload) for payload in sink.payloads.values()]
    assert [(one["step"], one.get("text")) for one in payloads] == (
        [(1, None), (1, "Paying."), (2, None), (2, "Paid.")]
    )
    assert len(payloads[2]["request"]["messages"]) == 3
