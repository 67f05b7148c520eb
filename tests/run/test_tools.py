"""A turn with tools, in one process."""

import gc
import json

import pytest
import trio

import spectre
from spectre.adapter import ProviderCompleted, ProviderReasoning
from tests.support.fake import (
    DONE,
    HANG,
    asks,
    collect,
    kinds,
    open_lab,
    raised,
    refusal,
    settle,
    text_of,
    usage,
)

pytestmark = pytest.mark.mock_clock

LOOKUP = ["Looking.", usage(10, 2), asks(("lookup", {"order": 7}))]
ANSWER = ["Shipped.", usage(20, 3), DONE]


async def lookup(order: int) -> dict:
    """Look an order up."""
    await trio.sleep(order)
    return {"order": order}


def results_in(message):
    return [(one.call_id, one.content[0].text, one.is_error) for one in message.content]


def last_results(lab):
    return results_in(lab.fake.calls[-1].request.messages[-1])


async def test_a_turn_is_one_run_with_one_outcome_and_one_bill():
    async with open_lab(LOOKUP, ANSWER, tools=[lookup]) as lab:
        events = [e for e in await lab.events(tools=[lookup]) if e.kind != "usage"]
    assert [(event.kind, event.step) for event in events] == [
        ("delta", 1),
        ("tool_called", 1),
        ("tool_returned", 1),
        ("delta", 2),
        ("inference_completed", 2),
        ("result", 2),
    ]
    result = events[-1].result
    assert (result.text, result.tool_calls, result.usage.total_tokens) == ("Shipped.", (), 35)
    assert [(one.step, one.epoch) for one in result.attempts] == [(1, 1), (2, 1)]
    assert [turn.role for turn in result.messages] == ["assistant", "tool", "assistant"]
    assert lab.fake.calls[1].request.messages[1:] == result.messages[:2]
    assert last_results(lab) == [("c1", '{"order":7}', False)]


async def test_calls_run_together_within_their_bound_and_keep_their_order():
    calls = asks(*[("lookup", {"order": seconds}) for seconds in (4, 1, 2)])
    async with open_lab([calls], ANSWER, tools=[lookup]) as lab:
        await lab.generate(tools=["lookup"], limits=spectre.Limits(max_parallel_tools=2))
        assert trio.current_time() == 4
    assert [json.loads(text)["order"] for _, text, _ in last_results(lab)] == [4, 1, 2]


async def test_call_ids_are_unique_whatever_the_provider_reuses():
    async with open_lab(LOOKUP, LOOKUP, LOOKUP, ANSWER, tools=[lookup]) as lab:
        turns = (await lab.generate(tools=[lookup])).messages
    ids = [turn.content[-1].id for turn in turns[:-1:2]]
    assert [turn.content[0].call_id for turn in turns[1::2]] == ids
    assert len(set(ids)) == 3


async def test_mistakes_go_back_to_the_model_and_secrets_do_not(caplog):
    secret = "hunter2"

    def fails(how: str) -> str:
        raise spectre.ToolError("No such order.") if how == "politely" else OSError(secret)

    def odd() -> object:
        return object()

    tools = [lookup, fails, odd]
    calls = [("lookup", {"order": "x"}), "nope", ("fails", {"how": "politely"})]
    calls += [("fails", {"how": "badly"}), ("lookup", {"order": 1, "extra": 2}), "odd"]
    async with open_lab([asks(*calls)], ANSWER, tools=tools) as lab:
        assert (await lab.generate(tools=tools)).text == "Shipped."
    told = last_results(lab)
    assert all(is_error for _, _, is_error in told)
    words = ["$.order", "lookup, fails, odd", "No such order.", "internal error", "extra", "ran"]
    assert [word in text for word, (_, text, _) in zip(words, told, strict=True)] == [True] * 6
    assert secret not in repr(told) + caplog.text


async def test_a_result_is_bounded_and_is_always_valid_text():
    def big() -> str:
        return "\ud800" + "é" * 1000

    async with open_lab([asks("big")], ANSWER, tools=[big]) as lab:
        await lab.generate(tools=[big], limits=spectre.Limits(max_tool_result_bytes=8))
    assert last_results(lab)[0][1].startswith("\ufffdéé\n[The rest")


async def test_a_callers_tool_ends_the_run_after_the_registered_calls():
    theirs = spectre.Tool("paint")
    async with open_lab([asks("paint", ("lookup", {"order": 1}))], tools=[lookup]) as lab:
        run = await lab.start(tools=[lookup, theirs], max_steps=1)
        result = await run.result()
        assert (await run.status()).result == result
    assert (result.finish, [call.name for call in result.tool_calls]) == ("tool_calls", ["paint"])
    assert [part.name for part in result.message.content] == ["paint", "lookup"]
    assert [id for id, _, _ in results_in(result.messages[1])] == ["c2"]


async def test_past_max_steps_the_run_fails_with_a_history_that_can_be_sent():
    async with open_lab(LOOKUP, tools=[lookup]) as lab:
        error = await lab.failure(tools=[lookup], max_steps=2, tool_choice="required")
    assert (error.code, error.usage.total_tokens, len(error.messages)) == ("too_many_steps", 24, 4)
    assert "was not run" in results_in(error.messages[-1])[0][1]
    assert [call.request.tool_choice for call in lab.fake.calls] == ["required", "auto"]


async def test_a_tool_does_not_start_unless_the_budget_has_room_for_another_step():
    async with open_lab(LOOKUP, ANSWER, tools=[lookup]) as lab:
        error = await lab.failure(tools=[lookup], budget=spectre.Budget(attempts=1))
        assert (error.code, trio.current_time()) == ("budget_exhausted", 0)


async def test_retries_count_within_a_step():
    busy = refusal(503)
    async with open_lab(busy, busy, LOOKUP, busy, busy, ANSWER, tools=[lookup]) as lab:
        result = await lab.generate(tools=[lookup])
    assert [one.step for one in result.attempts] == [1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize("idempotent", [False, True])
async def test_only_an_idempotent_tools_timeout_reaches_the_model(idempotent):
    slow = spectre.tool(lookup, name="slow", timeout=2, idempotent=idempotent)
    calls = asks(("slow", {"order": 9}), ("lookup", {"order": 5}))
    async with open_lab([calls], ANSWER, tools=[slow, lookup]) as lab:
        run = await lab.start(tools=[slow, lookup])
        last = (await collect(run.follow()))[-1]
        in_doubt = (await run.status()).calls_in_doubt
    if idempotent:
        assert (last.kind, in_doubt) == ("result", ())
        assert [is_error for _, _, is_error in last_results(lab)] == [True, False]
    else:
        assert (last.kind, last.error.code) == ("ambiguous", "tool_in_doubt")
        assert [(call.name, call.arguments) for call in in_doubt] == [("slow", {"order": 9})]
        assert [is_error for _, _, is_error in results_in(last.error.messages[1])] == [True, False]


async def test_cancel_reaches_a_running_tool_and_nothing_later_begins():
    contexts = []

    async def hangs(context: spectre.ToolContext) -> None:
        contexts.append(context)
        await trio.sleep_forever()

    async with open_lab([asks("hangs", "hangs")], ANSWER, tools=[hangs]) as lab:
        run = await lab.start(
            tools=[hangs], run_id="r", limits=spectre.Limits(max_parallel_tools=1)
        )
        await settle()
        assert (await run.status()).calls_in_doubt == ()
        assert not await lab.runtime.drain(1)
        await run.cancel()
        status = await run.status()
    [context] = contexts
    assert (context.key, context.run_id, context.cancelled) == ("user", "r", True)
    assert (status.state, [call.id for call in status.calls_in_doubt]) == ("cancelled", ["c1"])
    cut, unstarted = results_in(status.error.messages[1])
    assert ("cut off" in cut[1], "not run" in unstarted[1], len(lab.fake.calls)) == (True, True, 1)


async def test_a_steer_during_a_tool_is_taken_at_once_and_applies_to_the_next_step():
    async with open_lab(LOOKUP, ANSWER, tools=[lookup]) as lab:
        old = await lab.stream(tools=[lookup])
        await anext(reader := aiter(old))
        await trio.sleep(1)
        new = await old.steer("In French")
        assert trio.current_time() == 1
        last, rest = (await collect(reader))[-1], await collect(new)
    assert (last.kind, last.step, last.partial_text) == ("superseded", 2, "")
    assert (rest[0].kind, rest[0].epoch, rest[0].step) == ("tool_returned", 2, 1)
    roles = [turn.role for turn in rest[-1].result.messages]
    assert roles == ["assistant", "tool", "user", "assistant"]
    assert lab.fake.calls[1].request.messages[-1].text == "In French"


async def test_a_steer_in_a_later_step_replaces_only_that_step():
    async with open_lab(LOOKUP, ["Ship", HANG], LOOKUP, ANSWER, tools=[lookup]) as lab:
        run = await lab.start(tools=[lookup])
        await trio.sleep(8)
        await run.steer("Check again")
        result, events = await run.result(), await collect(run.follow())
    assert [turn.text for turn in result.messages] == (
        ["Looking.", "", "Ship", "Check again", "Looking.", "", "Shipped."]
    )
    assert lab.fake.calls[-1].request.messages[1:] == result.messages[:-1]
    assert text_of(events) == "Looking.Looking.Shipped."


async def test_a_follower_goes_on_from_any_cursor_with_no_gap_or_repeat():
    def thinking(word):
        return [ProviderReasoning(f"{word} é"), 1, ProviderReasoning("!"), 1, "é ", 1]

    def plain(events):
        said = {}
        for event in events:
            what = getattr(event, "text", None) or "·"
            said[event.step, event.kind] = said.get((event.step, event.kind), "") + what
        return said

    scripts = [*thinking("a"), *LOOKUP], [*thinking("b"), *LOOKUP], [*thinking("c"), *ANSWER]
    async with open_lab(*scripts, tools=[lookup]) as lab:
        run = await lab.start(tools=[lookup])
        live = await collect(run.follow(reasoning=True))
        assert plain(live)[2, "reasoning"] == "b é!"
        for seen, event in enumerate(live, 1):
            rest = await collect(run.follow(event.cursor, reasoning=True))
            assert plain([*live[:seen], *rest]) == plain(live)
        assert "reasoning" not in kinds(await collect(run.follow()))


async def test_a_history_can_be_saved_as_json_and_sent_again_whole():
    def picture() -> list:
        return ["Here", spectre.Image(data=b"\x89PNG\xff", media_type="image/png")]

    signed = (spectre.Reasoning(text="Hm", signature="s"),)
    async with open_lab([asks("picture", traces=signed)], ANSWER, tools=[picture]) as lab:
        history = [spectre.Message("user", ["Draw", spectre.Data({"kind": "text"})], name="ada")]
        history += (await lab.generate(history, tools=[picture])).messages
        assert lab.fake.calls[1].request.messages[1].content[0].signature == "s"
        saved = json.loads(json.dumps([message.to_dict() for message in history]))
        first = await lab.generate(history, run_id="r")
        assert await lab.generate(saved, run_id="r") == first


async def test_a_tool_that_is_not_registered_is_refused_before_anything_is_sent():
    async with open_lab(ANSWER, tools=[lookup]) as lab:
        for tool in ("nope", lambda: None, spectre.tool(lookup, approval=True)):
            assert (await lab.failure(tools=[tool])).code == "unknown_tool"
        assert (await lab.failure(tools=[lookup], max_steps=0)).code == "invalid_request"
    assert lab.fake.calls == []


async def test_a_guard_sees_the_whole_turn_once():
    seen = []
    async with open_lab(LOOKUP, ANSWER, tools=[lookup], guards={"g": seen.append}) as lab:
        await lab.generate(tools=[lookup], guard="g")
    assert [len(result.messages) for result in seen] == [3]


async def test_observers_see_each_step():
    async with open_lab(LOOKUP, ANSWER, tools=[lookup]) as lab, lab.user.observe() as observer:
        await lab.generate(tools=[lookup])
        seen = [await anext(observer), await anext(observer)]
    assert [(one.kind, one.step, one.usage.total_tokens) for one in seen] == [
        ("step_committed", 1, 12),
        ("terminal_committed", 2, 35),
    ]


REFUND = [usage(10, 2), asks(("refund", {"order": 1}), ("refund", {"order": 2}))]


@pytest.fixture
def refund():
    @spectre.tool(approval=True)
    def refund(order: int) -> str:
        refund.paid.append(order)
        return "Refunded."

    refund.paid = []
    return refund


async def test_waiting_is_free_and_its_deadline_stands_still(refund):
    async with open_lab(REFUND, ANSWER, tools=[refund]) as lab:
        assert "use start" in (await lab.failure(tools=[refund])).message
        run = await lab.start(tools=[refund], budget=spectre.Budget(duration=10))
        await trio.sleep(86_400)
        status, spending = await run.status(), await lab.user.spending()
        assert (status.state, lab.slots, spending.held.total_tokens) == ("waiting", 0, 0)
        assert [call.id for call in status.calls_to_approve] == ["c1", "c2"]
        assert (await lab.user.prune(), len(await lab.user.runs(state="waiting"))) == (0, 1)
        assert (await raised(run.approve("c3"))).code == "unknown_call"
        await run.approve("c1")
        assert (await raised(run.deny("c1"))).code == "already_decided"
        await trio.sleep(5)
        assert refund.paid == []
        await run.deny("c2", "Too late")
        await run.deny("c2", "Far too late")
        assert (await raised(run.approve("c2"))).reason == "denied"
        await trio.sleep(1)
        assert (await run.status()).state == "completed"
        await run.approve("c1")
        events = await collect(run.follow())
    assert refund.paid == [1]
    assert [("Too late" in text, error) for _, text, error in last_results(lab)] == [
        (False, False),
        (True, True),
    ]
    assert (
        kinds(events)[:6] == ["tool_called"] * 2 + ["approval_needed"] * 2 + ["tool_returned"] * 2
    )


async def test_a_call_that_is_approved_while_another_runs_needs_no_wait(refund):
    calls = asks(("lookup", {"order": 5}), ("refund", {"order": 1}))
    async with open_lab([calls], ANSWER, tools=[lookup, refund]) as lab:
        run = await lab.start(tools=[lookup, refund])
        async for event in run.follow():
            if event.kind == "approval_needed":
                assert trio.current_time() == 0
                await run.approve(event.call.id)
    assert (event.kind, refund.paid, trio.current_time()) == ("result", [1], 5)


@pytest.mark.parametrize("how", ["timeout", "cancel"])
async def test_a_waiting_run_ends_with_no_owner(how, refund):
    async with open_lab(REFUND, tools=[refund]) as lab, lab.user.observe() as observer:
        run = await lab.start(tools=[refund])
        await trio.sleep(7 * 86_400 - 1)
        if how == "cancel":
            await run.cancel()
        await trio.sleep(2)
        error = await raised(run.result(timeout=0))
        assert (await raised(run.approve("c1"))).code == "run_finished"
        assert [(await anext(observer)).state for _ in range(3)][1:] == ["waiting", error.kind]
        code, usage, messages = error.code, error.usage, error.messages
        del run, error  # Its traceback refers to the handle.
        gc.collect()
        await trio.sleep(61)
        assert await lab.user.runs() == []
    assert code == {"timeout": "approval_timeout", "cancel": "cancelled"}[how]
    assert (usage.total_tokens, len(messages[1].content), refund.paid) == (12, 2, [])


async def test_a_steer_denies_what_still_waits(refund):
    async with open_lab(REFUND, ANSWER, tools=[refund]) as lab:
        run = await lab.start(tools=[refund])
        await trio.sleep(1)
        await run.approve("c1")
        assert await run.steer("Only the first") == 2
        turns = (await run.result()).messages
    assert (refund.paid, turns[2].text) == ([1], "Only the first")
    assert [is_error for _, _, is_error in results_in(turns[1])] == [False, True]


async def test_waiting_for_a_result_that_waits_for_approval_needs_no_polling(refund):
    async with open_lab(REFUND, tools=[refund]) as lab:
        error = await raised((await lab.start(tools=[refund])).result())
    assert (error.code, round(trio.current_time())) == ("approval_timeout", 7 * 86_400)


async def test_a_tool_that_exits_fails_its_call_and_not_the_program():
    def plain() -> None:
        raise SystemExit(2)

    async def awaited() -> None:
        raise SystemExit(2)

    async with open_lab([asks("plain", "awaited")], ANSWER, tools=[plain, awaited]) as lab:
        assert (await lab.generate(tools=[plain, awaited])).text == "Shipped."
    assert [is_error for _, _, is_error in last_results(lab)] == [True, True]


@pytest.mark.parametrize(("finish", "turns"), [("stop", 3), ("length", 1)])
async def test_a_registered_call_is_never_left_to_the_caller(finish, turns):
    ending = ProviderCompleted(spectre.Finish(finish), LOOKUP[-1].tool_calls)
    async with open_lab(["Looking.", ending], ANSWER, tools=[lookup]) as lab:
        result = await lab.generate(tools=[lookup], max_output_tokens=100)
    assert (result.tool_calls, len(result.messages), len(result.message.content)) == ((), turns, 1)


async def test_the_room_for_another_step_counts_what_this_step_has_said():
    async with open_lab(["word " * 800, usage(10, 2), LOOKUP[-1]], tools=[lookup]) as lab:
        error = await lab.failure(tools=[lookup], budget=spectre.Budget(input_tokens=600))
        assert (error.code, trio.current_time()) == ("budget_exhausted", 0)


async def test_a_steered_stream_that_is_read_late_misses_no_result():
    async with open_lab(LOOKUP, ANSWER, tools=[lookup]) as lab:
        await anext(reader := aiter(old := await lab.stream(tools=[lookup])))
        await trio.sleep(1)
        new = await old.steer("In French")
        await trio.sleep(10)
        assert kinds([*await collect(reader), *await collect(new)]).count("tool_returned") == 1
