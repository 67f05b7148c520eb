"""What an operator can see of a Run."""

import pytest
import trio

import spectre
from tests.support.cluster import open_cluster
from tests.support.fake import DONE, HANG, Fake, asks, open_lab, raised, usage

pytestmark = pytest.mark.mock_clock

OK = ["Done.", usage(10, 2), DONE]


async def look(order: int) -> str:
    return f"order {order} is late"


@spectre.tool(approval=True)
async def refund(order: int) -> str:
    return "paid"


def outline(details):
    return [
        (
            step.text,
            len(step.attempts),
            [(one.call.arguments, one.result and one.result.content[0].text) for one in step.calls],
        )
        for step in details.steps
    ]


async def test_any_worker_sees_the_prompt_the_steps_the_calls_and_the_wait():
    order = {"order": 7}
    fake = Fake(["Looking.", asks(("look", order))], [asks(("refund", order))], OK)
    async with open_cluster(fake, tools=[look, refund]) as cluster:
        owner, operator = await cluster.worker(), await cluster.worker(providers=[])
        await owner.start("Where is it?", system="Be kind.", run_id="r", tools=[look, refund])
        await trio.sleep(1)
        run = operator.user.run("r")
        waiting = await run.details()
        await run.approve(waiting.status.calls_to_approve[0].id)
        await run.result()
        ended = await run.details()
    assert (waiting.status.waits_for, ended.status.waits_for) == ("approval", None)
    assert (ended.system, [turn.text for turn in ended.prompt]) == ("Be kind.", ["Where is it?"])
    first = ("Looking.", 1, [(order, "order 7 is late")])
    assert outline(waiting) == [first, ("", 1, [(order, None)])]
    assert outline(ended) == [first, ("", 1, [(order, "paid")]), ("Done.", 1, [])]


async def test_a_live_run_shows_its_text_so_far_and_its_steers():
    async with open_lab(["One", HANG], ["Two", HANG]) as lab:
        run = await lab.start()
        await trio.sleep(1)
        await run.steer("Again.")
        await trio.sleep(1)
        details = await run.details()
    [step] = details.steps
    assert ([turn.text for turn in details.prompt], step.text) == (["hi"], "Two")
    assert [turn.text for turn in step.said] == ["One", "Again."]


async def test_text_that_a_guard_rejected_is_not_shown():
    def refuse(result, **_):
        raise spectre.SpectreError("guard_rejected", "no")

    async with open_lab(["a secret", DONE], guards={"refuse": refuse}) as lab:
        await raised(lab.generate(run_id="r", guard="refuse", repairs=1))
        [step] = (await lab.user.run("r").details()).steps
    assert (step.text, step.said) == ("", ())


async def test_without_a_store_an_unnamed_call_keeps_no_prompt():
    async with open_lab(OK) as lab:
        unnamed, named = await lab.generate(), await lab.generate(run_id="r")
        found = [await lab.user.run(result.run_id).details() for result in (unnamed, named)]
    assert [details.prompt and details.prompt[0].text for details in found] == [None, "hi"]
