"""An answer is a success only if it is whole, or ends at a cap that the caller asked for."""

import pytest
import trio

import spectre
from spectre import Allowance, Budget, Finish
from spectre.adapter import ProviderCompleted
from tests.support.cluster import open_cluster
from tests.support.fake import DONE, Fake, collect, kinds, open_lab, raised, text_of, usage

pytestmark = pytest.mark.mock_clock

PAUSE = ProviderCompleted(Finish.PAUSE)


def cut(finish, text="The safe dose is"):
    return [text, usage(10, 4), ProviderCompleted(finish)]


@pytest.mark.parametrize(
    ("finish", "options", "field"),
    [
        (Finish.LENGTH, {}, None),
        (Finish.LENGTH, {"budget": Budget(total_tokens=500)}, "max_output_tokens"),
        (Finish.LENGTH, {"budget": Budget(output_tokens=100_000)}, "max_output_tokens"),
        (Finish.LENGTH, {"repairs": 2, "output_schema": {"type": "object"}}, None),
        (Finish.CONTENT_FILTER, {}, None),
        (Finish.CONTENT_FILTER, {"max_output_tokens": 4}, None),
        (Finish.CONTENT_FILTER, {"retry": spectre.Retry(interrupted=True, unknown=True)}, None),
    ],
)
async def test_a_cut_that_nobody_asked_for_fails_with_its_text_and_bill(finish, options, field):
    async with open_lab(cut(finish)) as lab:
        error = await lab.failure(run_id="r", **options)
        stored = (await lab.user.run("r").status()).error
        assert (await lab.user.spending()).spent.total_tokens == 14
    assert len(lab.fake.calls) == 1
    for one in (error, stored):
        assert (one.code, one.reason, one.field) == ("incomplete_output", finish, field)
        assert (one.partial_text, one.usage.total_tokens) == ("The safe dose is", 14)
        assert [(turn.role, turn.text) for turn in one.messages] == [
            ("assistant", "The safe dose is")
        ]


@pytest.mark.parametrize("options", [{"max_output_tokens": 4}, {"budget": Budget(output_tokens=4)}])
async def test_a_cut_at_the_callers_own_cap_is_a_success(options):
    async with open_lab(cut(Finish.LENGTH)) as lab:
        await lab.user.set_allowance(Allowance(total_tokens=1000))
        result = await lab.generate(**options)
    assert (result.finish, result.text) == ("length", "The safe dose is")


async def test_a_cut_answer_is_sanitized_and_guarded_first():
    guards = {"no_doses": lambda result: "dose" not in result.text}
    scripts = cut(Finish.LENGTH, "<think>hm</think>Take"), cut(Finish.LENGTH)
    async with open_lab(*scripts, guards=guards) as lab:
        passed, rejected = [await lab.failure(guard="no_doses") for _ in scripts]
        unjudged = await lab.failure(guard="no_doses", output_schema={"type": "object"})
    assert (passed.code, passed.partial_text) == ("incomplete_output", "Take")
    assert (rejected.code, rejected.partial_text, rejected.messages) == ("guard_rejected", "", ())
    assert (unjudged.code, unjudged.partial_text) == ("incomplete_output", "")


async def test_a_paused_answer_is_carried_on_and_comes_out_whole():
    scripts = ['{"dose": ', usage(10, 4), PAUSE], ["2", PAUSE], ["}", usage(15, 1), DONE]
    async with open_lab(*scripts) as lab:
        run = await lab.start(output_schema={"type": "object"})
        result = await run.result()
    assert (result.text, result.finish) == ('{"dose": 2}', "stop")
    assert [attempt.step for attempt in result.attempts] == [1, 2, 3]
    assert [turn.text for turn in result.messages] == ['{"dose":', "2", "}"]
    assert [(turn.role, turn.text) for turn in lab.fake.calls[1].request.messages] == [
        ("user", "hi"),
        ("assistant", '{"dose":'),
    ]


async def test_readers_see_no_break_at_a_pause():
    async with open_lab(*[['["The safe', PAUSE], [' dose"]', DONE]] * 2) as lab:
        assert "".join(await collect((await lab.stream()).text())) == '["The safe dose"]'
        assert await collect((await lab.stream()).partials()) == [["The safe"], ["The safe dose"]]


async def test_pauses_count_as_steps():
    async with open_lab(["More", PAUSE]) as lab:
        error = await lab.failure(max_steps=3)
    assert (error.code, len(lab.fake.calls), len(error.messages)) == ("too_many_steps", 3, 3)


async def test_another_owner_carries_a_paused_answer_on():
    busy = spectre.SpectreError("provider_error", "busy", retryable=True)
    busy.dispatch, busy.retry_after = spectre.Dispatch.REFUSED, 5
    async with open_cluster(Fake(["One", PAUSE], busy, [" two", DONE])) as cluster:
        owner = await cluster.worker()
        await owner.start(run_id="r")
        await trio.sleep(1)
        await owner.crash()
        assert (await (await cluster.worker()).user.run("r").result()).text == "One two"


def no_codes(result):
    return "4417" not in result.text


async def slowly(result):
    await trio.sleep(5)
    return no_codes(result)


def broken(result):
    raise ConnectionError


@pytest.mark.parametrize("guard", [no_codes, broken])
@pytest.mark.parametrize(
    "scripts",
    [[["The code is 4417.", DONE]], [["The code is 44", PAUSE], ["17.", DONE]]],
    ids=["one step", "paused"],
)
async def test_what_a_guard_did_not_pass_is_stored_nowhere(guard, scripts):
    async with open_cluster(Fake(*scripts), guards={"guard": guard}) as cluster:
        owner, other = await cluster.worker(), await cluster.worker()
        error = await owner.failure(run_id="r", guard="guard")
        for worker in (owner, other):
            events = await collect(worker.user.run("r").follow(reasoning=True))
            assert (text_of(events), events[-1].partial_text) == ("", "")
            assert events[-1].error.messages == ()
        stored = [
            cluster.query(f"SELECT * FROM {name}") for name in ("epochs", "entries", "chunks")
        ]
    assert (error.partial_text, error.messages) == ("", ())
    assert "code is" not in repr(stored)


@pytest.mark.parametrize("repairs", [0, 1])
async def test_a_cursor_inside_rejected_text_goes_on_at_the_ending(repairs):
    fake = Fake(["Thé code", 1, " is 4417.", DONE], ["No.", DONE])
    async with open_cluster(fake, guards={"guard": slowly}) as cluster:
        owner, other = await cluster.worker(), await cluster.worker()
        run = await owner.start(run_id="r", guard="guard", repairs=repairs)
        async with run.follow() as follower:
            cursor = (await anext(follower)).cursor
        await trio.sleep(20)
        events = await collect(other.user.run("r").follow(cursor))
    assert text_of(events) == "No." * repairs
    assert kinds(events)[-1] == ("result" if repairs else "failed")


@pytest.mark.parametrize("crashes", [False, True])
async def test_only_the_repairs_request_has_the_rejected_text(crashes):
    fake = Fake(["The code is 44", PAUSE], ["17.", DONE], ["No.", DONE])
    async with open_cluster(fake, guards={"guard": slowly}) as cluster:
        worker = await cluster.worker()
        await worker.start(run_id="r", guard="guard", repairs=1)
        if crashes:
            await trio.sleep(7)
            await worker.crash()
            worker = await cluster.worker()
        result = await worker.user.run("r").result()
        assert text_of(await collect(worker.user.run("r").follow())) == "No."
    assert (result.text, [turn.text for turn in result.messages]) == ("No.", ["No."])
    _, rejected, feedback = fake.calls[-1].request.messages
    assert (rejected.text, feedback.role) == ("The code is 4417.", "user")


async def test_a_handle_keeps_its_result_in_the_memory_store():
    async with open_lab(["Quick.", DONE]) as lab:
        run, stream = await lab.start(), await lab.stream()
        await stream.result()
        await trio.sleep(1000)
        assert [(await one.result()).text for one in (run, stream)] == ["Quick."] * 2
        del run
        await trio.sleep(20)
        assert await lab.user.runs() == []


async def test_a_restored_backup_repeats_nothing():
    effects = []

    @spectre.tool(approval=True)
    async def refund() -> str:
        effects.append("paid")
        return "Paid."

    call = spectre.ToolCall("c1", "refund", {})
    busy = spectre.SpectreError("provider_error", "busy", retryable=True, retry_after=100)
    busy.dispatch = spectre.Dispatch.REFUSED
    scripts = [DONE], [ProviderCompleted(Finish.TOOL_CALLS, (call,))], busy, ["Half", 500]
    async with open_cluster(Fake(*scripts), tools=[refund]) as cluster:
        owner = await cluster.worker()
        for run_id in ("done", "waiting", "pending", "running"):
            await owner.start(run_id=run_id, tools=[refund], max_output_tokens=10)
            await trio.sleep(1)
        operator = await cluster.worker(providers=[])
        assert (await raised(operator.engine.accounts.end_restored())).code == "run_active"
        await owner.crash()
        assert await operator.engine.accounts.end_restored() == 3
        assert await operator.engine.accounts.end_restored() == 0
        heir = await cluster.worker()
        assert (await raised(heir.user.run("waiting").approve("c1"))).code == "run_finished"
        await trio.sleep(1000)
        runs = {run.id: run for run in await heir.user.runs()}
        assert {run.id for run in await heir.user.runs(held=True)} == {"pending", "running"}
    assert runs.pop("done").state == "completed"
    assert {(run.state, run.error.reason) for run in runs.values()} == {
        ("ambiguous", "store_restored")
    }
    assert (runs["waiting"].calls_in_doubt, effects, len(cluster.fake.calls)) == ((call,), [], 4)
