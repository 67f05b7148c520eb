from decimal import Decimal

import attrs
import pytest
import trio

import spectre
from spectre import Budget, Model, Prices
from spectre.adapter import ProviderCompleted
from tests.support.cluster import open_cluster
from tests.support.fake import DONE, Fake, asks, collect, kinds, open_lab, raised, text_of, usage

pytestmark = pytest.mark.mock_clock

PRICED = [Model("m", prices=Prices(input=1000, output=10_000))]
BILL = Decimal("0.03")


@attrs.frozen
class Order:
    number: int


def answer(text):
    return [text, usage(10, 2), DONE]


WRONG, RIGHT = answer('{"number": "seven"}'), answer('{"number": 7}')
TERMS = {"output_schema": Order, "max_output_tokens": 10}


def turns(call):
    return [(message.role, message.text) for message in call.request.messages]


async def slowly(result):
    await trio.sleep(5)
    return result.text != "bad" or "Be nicer."


async def test_a_reply_that_breaks_the_schema_goes_back_with_the_reason():
    async with open_lab(WRONG, answer("No."), RIGHT, models=PRICED) as lab:
        result = await lab.generate(**TERMS, repairs=2)
        assert (await lab.user.spending()).spent.cost == 3 * BILL
    assert (result.parse(Order), result.usage.cost) == (Order(7), 3 * BILL)
    assert [(one.epoch, one.step, one.error, one.cause) for one in result.attempts] == [
        (1, 1, "invalid_output", None),
        (2, 1, "invalid_output", "repair"),
        (3, 1, None, "repair"),
    ]
    _, first, why, second, why_again = turns(lab.fake.calls[2])
    assert (first, second) == (("assistant", '{"number": "seven"}'), ("assistant", "No."))
    assert "At $.number: 'seven' is not of type 'integer'" in why[1]
    assert "not valid JSON" in why_again[1]
    assert [message.role for message in result.messages] == ["assistant", "user"] * 2 + [
        "assistant"
    ]


@pytest.mark.parametrize("repairs", [0, 2])
async def test_when_repairs_run_out_the_error_has_the_last_text_and_the_whole_cost(repairs):
    scripts = [answer(f'{{"number": "try {n}"}}') for n in range(4)]
    async with open_lab(*scripts, models=PRICED) as lab:
        error = await lab.failure(**TERMS, repairs=repairs)
    assert (error.code, error.partial_text) == ("invalid_output", scripts[repairs][0])
    assert (error.usage.cost, len(lab.fake.calls)) == (BILL * (repairs + 1), repairs + 1)
    assert (type(error), "try" in error.message) == (spectre.SpectreError, False)


async def test_a_repair_that_the_budget_has_no_room_for_is_not_sent():
    async with open_lab(WRONG, RIGHT, models=PRICED) as lab:
        error = await lab.failure(**TERMS, repairs=2, budget=Budget(attempts=1))
    assert (error.code, error.reason) == ("invalid_output", "budget_exhausted")
    assert (error.partial_text, error.usage.cost, len(lab.fake.calls)) == (WRONG[0], BILL, 1)


async def test_a_reply_that_was_cut_at_its_length_is_asked_to_be_shorter():
    async with open_lab(['{"num', ProviderCompleted(spectre.Finish.LENGTH)], RIGHT) as lab:
        await lab.generate(**TERMS, repairs=1)
    assert "shorter" in turns(lab.fake.calls[1])[-1][1]


@pytest.mark.parametrize(
    ("guard", "told"),
    [
        (lambda result: result.text != "[]" or "Say more.", "Say more."),
        (lambda result: result.text != "[]", "It did not pass a check."),
        (lambda result: bool(result.parse(Order)), "Expected `object`, got `array`"),
    ],
    ids=["with a reason", "with none", "by parsing"],
)
async def test_a_guards_rejection_goes_back_too(guard, told):
    async with open_lab(answer("[]"), RIGHT, guards={"gate": guard}) as lab:
        assert (await lab.generate(guard="gate", repairs=1)).text == RIGHT[0]
    assert told in turns(lab.fake.calls[1])[-1][1]


async def test_a_guard_that_crashes_is_no_reason_to_pay_again():
    async with open_lab(RIGHT, guards={"gate": lambda result: 1 / 0}) as lab:
        assert (await lab.failure(guard="gate", repairs=2)).code == "guard_failed"
    assert len(lab.fake.calls) == 1


@pytest.mark.parametrize("repairs", [1, 2])
@pytest.mark.parametrize("where", ["beside its owner", "elsewhere"])
async def test_a_follower_takes_the_text_back_and_hears_of_one_answer(where, repairs):
    fake = Fake([1, *answer("bad")], answer("good"))
    async with open_cluster(fake, guards={"slowly": slowly}) as cluster:
        owner, other = await cluster.worker(), await cluster.worker()
        await owner.start(run_id="r", guard="slowly", repairs=repairs)
        events = await collect((other if where == "elsewhere" else owner).user.run("r").follow())
    assert kinds(events) == ["delta", "superseded", "delta", "inference_completed", "result"]
    assert (events[1].partial_text, events[1].error.reason) == ("", "repair")


async def test_a_stream_ends_superseded_and_its_repair_is_sent_when_it_is_read():
    async with open_lab(WRONG, RIGHT) as lab:
        first = await lab.stream(**TERMS, repairs=2)
        assert "inference_completed" not in kinds(events := await collect(first))
        await trio.sleep(5)
        assert (events[-1].kind, len(lab.fake.calls)) == ("superseded", 1)
        events = await collect(await lab.user.resume(first))
    assert (text_of(events), kinds(events)[-2:]) == (RIGHT[0], ["inference_completed", "result"])


@pytest.mark.parametrize("text", ["bad", "good"])
async def test_a_cancel_during_the_review_stands_and_nothing_more_is_paid(text):
    async with open_lab(answer(text), guards={"slowly": slowly}, models=PRICED) as lab:
        run = await lab.start(guard="slowly", repairs=2)
        await trio.sleep(4.5)
        assert (await raised(run.steer("More"))).code == "run_finished"
        await run.cancel()
        error = await raised(run.result())
    assert (error.code, error.usage.cost, len(lab.fake.calls)) == ("cancelled", BILL, 1)


@pytest.mark.parametrize("how", ["crash", "close"])
@pytest.mark.parametrize("when", [1, 4.5, 6, 11])
async def test_another_owner_goes_on_with_the_repairs_that_are_left(how, when):
    async with open_cluster(
        Fake(answer("bad"), models=PRICED), guards={"slowly": slowly}
    ) as cluster:
        owner = await cluster.worker()
        await owner.start(run_id="r", guard="slowly", repairs=2)
        await trio.sleep(when)
        await getattr(owner, how)()
        error = await raised((await cluster.worker()).user.run("r").result())
    assert (error.code, error.usage.cost, error.partial_text) == ("guard_rejected", 3 * BILL, "")
    assert [len(call.request.messages) for call in cluster.fake.calls] == [1, 3, 5]


async def test_a_run_that_nobody_can_ask_for_is_not_repaired_by_another_owner():
    async with open_cluster(Fake(answer("bad")), guards={"slowly": slowly}) as cluster:
        owner = await cluster.worker()
        stream = await owner.stream(guard="slowly", repairs=2)
        await raised(stream.result(timeout=1))
        await owner.crash()
        error = await raised((await cluster.worker()).user.run(stream.run_id).result())
    assert (error.code, len(cluster.fake.calls)) == ("guard_rejected", 1)


@pytest.mark.parametrize("write", range(2, 8))
async def test_a_lost_reply_repairs_nothing_twice(write):
    async with open_cluster(Fake(WRONG, RIGHT)) as cluster:
        worker, writes = await cluster.worker(), []

        def count():
            writes.append(1)
            worker.link.lose_replies = len(writes) == write

        worker.link.after_write = count
        result = await worker.generate(**TERMS, repairs=2)
    assert (len(result.attempts), len(result.messages), len(writes) > write) == (2, 3, True)


async def test_a_turn_is_repaired_without_running_its_tools_again():
    looked = []

    def look() -> int:
        looked.append(1)
        return 7

    async with open_lab([asks("look")], WRONG, RIGHT, tools=[look]) as lab:
        result = await lab.generate(**TERMS, tools=[look], repairs=1, max_steps=2)
    assert (result.parse(Order), looked) == (Order(7), [1])
    assert [role for role, _ in turns(lab.fake.calls[2])] == [
        *("user", "assistant", "tool", "assistant", "user")
    ]


@pytest.mark.parametrize("repairs", [-1, 1.5, True, "2"])
async def test_repairs_is_a_whole_number(repairs):
    async with open_lab(RIGHT) as lab:
        error = await lab.failure(**TERMS, repairs=repairs)
    assert (error.code, "repairs" in error.message) == ("invalid_request", True)
