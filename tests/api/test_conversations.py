"""Stored conversations: their order, their history, and what ends them."""

import pytest
import trio

import spectre
from spectre import Budget, Limits, Message, Rate, Retry, Tool, ToolResult
from spectre._budget import estimate
from spectre._store import transcripts
from tests.support.cluster import open_cluster
from tests.support.fake import MODEL, asks, collect, kinds, open_lab, raised, reset, settle, text_of
from tests.support.talk import Chat, Talker, said, too_long

pytestmark = pytest.mark.mock_clock


@spectre.tool(approval=True)
async def pay() -> str:
    return "paid"


@spectre.tool
async def look() -> str:
    return "seen"


@pytest.fixture
def fake():
    return Talker()


async def test_each_turn_is_sent_those_before_it_and_stores_only_its_own_message(fake):
    async with open_lab(fake=fake) as lab:
        chat = Chat(lab)
        assert (await chat.turns(), await chat.messages()) == ([], [])
        await chat.generate("a")
        assert text_of(await collect(await chat.stream("b"))) == "re b"
        third = await chat.start("c")
        assert (await third.status()).state != "queued"
        await third.result()
        assert fake.prompts == [["a"], ["a", "re a", "b"], ["a", "re a", "b", "re b", "c"]]
        assert await chat.history() == ["a", "re a", "b", "re b", "c", "re c"]
        assert said((await third.details()).prompt) == ["c"]
        assert (await third.status()).conversation == "trip"
        assert [call.request.cache_history for call in fake.calls] == [False, True, True]
        await chat.generate("d", cache_prefix=False)
        assert not fake.calls[-1].request.cache_history


async def test_messages_from_several_workers_go_one_at_a_time_in_order(fake):
    async with open_cluster(fake) as cluster:
        chats = [Chat(await cluster.worker()) for _ in range(3)]
        runs = [await chats[n % 3].start(f"m{n}") for n in range(6)]
        status = await runs[1].status()
        assert (status.state, status.waits_for, status.attempts) == ("queued", "conversation", ())
        events = await collect(runs[5].follow())
        assert kinds(events)[0] == "queued"
        history = [text for n in range(6) for text in (f"m{n}", f"re m{n}")]
        assert fake.prompts == [history[: 2 * n + 1] for n in range(6)]
        assert await chats[1].history() == history


async def test_keys_and_names_keep_conversations_apart(fake):
    async with open_lab(fake=fake) as lab:
        await Chat(lab).generate("a")
        await Chat(lab, key="other").generate("a")
        await Chat(lab, "other").generate("b")
        assert fake.prompts == [["a"], ["a"], ["b"]]
        assert (await raised(Chat(lab, "other").start("a"))).code == "run_exists"
        assert (await raised(lab.start("a", run_id="a"))).code == "run_exists"
        assert (await raised(Chat(lab, "other").start("c", replacing="a"))).code == "run_not_found"


async def test_a_repeated_message_joins_before_anything_is_refused_or_replaced(fake):
    async with open_lab(fake=fake) as lab:
        chat = Chat(lab)
        await chat.generate("a")
        await chat.generate("b", replacing="a")
        live = await chat.start("hang")
        for again in ({"replacing": "a"}, {"if_busy": "reject"}, {"if_busy": "cancel"}):
            assert (await chat.generate("b", **again)).text == "re b"
        assert (await live.status()).state == "running"
        assert (await raised(chat.start("other", run_id="b"))).code == "run_exists"
        assert len(fake.calls) == 3


async def test_a_busy_conversation_can_refuse_a_message(fake):
    async with open_lab(fake=fake) as lab:
        chat = Chat(lab)
        first = await chat.start("a")
        error = await raised(chat.start("b", if_busy="reject"))
        assert (error.code, error.retryable) == ("conversation_busy", True)
        await first.result()
        await chat.generate("b", if_busy="reject")
        assert (await raised(chat.start("c", if_busy="wait"))).code == "invalid_request"
        assert list(await chat.states()) == ["a", "b"]


async def test_a_message_can_cancel_the_live_turn_and_only_that(fake):
    async with open_cluster(fake) as cluster:
        here, there = Chat(await cluster.worker()), Chat(await cluster.worker())
        await here.start("hang")
        await here.start("b")
        await trio.sleep(1)
        await there.generate("c", if_busy="cancel")
        assert await here.states() == {"hang": "cancelled", "b": "completed", "c": "completed"}
        assert fake.prompts[-1] == ["hang", "So far", "b", "re b", "c"]


async def test_quick_messages_that_cancel_each_other_are_all_kept(fake):
    async with open_lab(fake=fake) as lab:
        chat = Chat(lab)
        for text in ("mute", "mute 2", "mute 3"):
            await chat.start(text, if_busy="cancel")
        await chat.generate("d", if_busy="cancel")
        assert fake.prompts[-1] == ["mute", "mute 2", "mute 3", "d"]


async def test_a_cancel_withdraws_a_queued_message_and_leaves_those_behind_it(fake):
    async with open_lab(fake=fake) as lab:
        chat = Chat(lab)
        _, second, third = [await chat.start(text) for text in "abc"]
        await second.cancel()
        await third.result()
        assert fake.prompts == [["a"], ["a", "re a", "c"]]
        assert [turn.in_history for turn in await chat.turns()] == [True, False, True]


async def test_a_refused_message_is_listed_and_not_sent_again(fake):
    async with open_lab(fake=fake) as lab:
        chat = Chat(lab)
        await chat.start("bad")
        await chat.generate("b")
        refused = (await chat.turns())[0]
        assert (refused.state, said(refused.messages)) == ("failed", ["bad"])
        assert fake.prompts[-1] == ["b"]


@pytest.mark.parametrize(("guard", "kept"), [(None, ["Half"]), ("any", [])])
async def test_a_turn_that_was_cut_keeps_its_text_unless_it_has_guards(fake, guard, kept):
    async with open_lab(fake=fake, guards={"any": lambda result: True}) as lab:
        chat = Chat(lab)
        await raised(chat.generate("cut", guard=guard))
        await chat.generate("b")
        assert fake.prompts[-1] == ["cut", *kept, "b"]


async def test_what_a_guard_rejected_is_in_no_history(fake):
    async with open_lab(fake=fake, guards={"none": lambda result: False}) as lab:
        chat = Chat(lab)
        await raised(chat.generate("a", guard="none", repairs=1))
        await chat.generate("b")
        assert fake.prompts[-1] == ["a", "b"]


async def test_text_that_a_steer_cut_off_is_kept_only_without_guards(fake):
    async with open_lab(fake=fake, guards={"any": lambda result: True}) as lab:
        run = await Chat(lab).start("hang", guard="any")
        await trio.sleep(1)
        await run.steer("b")
        await run.result()
        assert fake.prompts[-1] == ["hang", "So far", "b"]
        assert await Chat(lab).history() == ["hang", "b", "re b"]


async def test_a_message_that_was_never_sent_is_withdrawn_with_its_caller():
    fake = Talker(rate=Rate(requests=1, per=100))
    async with open_cluster(fake) as cluster:
        doomed, heir = await cluster.worker(), await cluster.worker()
        await Chat(doomed).generate("a")
        await (await Chat(doomed).start("b")).cancel()
        unsent = await Chat(doomed).stream("c")
        await doomed.close()
        await Chat(heir).generate("d")
        assert (fake.prompts[-1], unsent.run_id) == (["a", "re a", "d"], "c")


async def test_a_refusal_says_how_to_take_an_earlier_turn_out(fake):
    async with open_lab(fake=fake) as lab:
        assert "replacing=" not in (await raised(Chat(lab).generate("bad"))).message
        await Chat(lab).generate("b")
        assert "replacing=" in (await raised(Chat(lab).generate("bad again"))).message


async def test_an_edit_makes_a_conversation_that_was_too_large_usable_again(fake):
    async with open_lab(fake=fake, limits=Limits(max_request_bytes=5000)) as lab:
        for n in range(2):
            await Chat(lab).generate("x" * 1500, run_id=f"m{n}")
        await raised(Chat(lab).generate("b"))
        await Chat(lab).generate("b", replacing="m1")
        assert len(fake.prompts[-1]) == 3


async def test_a_tool_can_delete_its_own_conversation(fake):
    @spectre.tool
    async def erase() -> str:
        return str(await Chat(lab).delete())

    async with open_lab(fake=fake, tools=[erase]) as lab:
        await Chat(lab).start("call erase", tools=[erase])
        await trio.sleep(5)
        assert await lab.user.runs() == []


async def test_an_edit_takes_later_turns_out_and_their_bills_stay(fake):
    async with open_cluster(fake) as cluster:
        one, other = await cluster.worker(), await cluster.worker()
        here, there = Chat(one), Chat(other)
        for text in "ab":
            await here.generate(text)
        unfinished = [await here.start(text) for text in ("hang", "d")]
        await trio.sleep(1)
        await there.generate("B", replacing="b")
        assert [(await run.status()).state for run in unfinished] == ["cancelled"] * 2
        await here.generate("e")
        assert fake.prompts[-2:] == [["a", "re a", "B"], ["a", "re a", "B", "re B", "e"]]
        assert list(await here.states()) == ["a", "B", "e"]
        assert (await one.user.run("b").status()).usage.output_tokens == 2
        assert (await raised(here.start("x", replacing="b"))).code == "turn_replaced"
        await here.generate("A", replacing="a")
        assert fake.prompts[-1] == ["A"]
        assert [one.title for one in await one.user.conversations()] == ["A"]


async def test_an_edit_that_is_refused_in_the_queue_or_by_the_provider_takes_nothing_away():
    async with open_cluster(fake := Talker(rate=Rate(requests=3, per=100))) as cluster:
        here, there = Chat(await cluster.worker()), Chat(await cluster.worker())
        for text in "abc":
            await here.generate(text)
        whole = await here.history()
        late = await there.start("late", replacing="b", budget=Budget(duration=5))
        assert await here.history() == ["a", "re a"]
        assert (await raised(late.result())).code == "deadline_exceeded"
        assert await here.history() == whole
        await raised(there.generate("bad", replacing="b"))
        assert list(await here.states()) == ["a", "late", "bad", "b", "c"]
        for chat, text in ((here, "d"), (there, "e")):
            await chat.generate(text)
        assert fake.prompts[-2:] == [[*whole, "d"], [*whole, "d", "re d", "e"]]


@pytest.mark.parametrize("replacing", ["bad", "b"])
async def test_an_edit_that_was_undone_is_tried_again_by_either_name(fake, replacing):
    async with open_lab(fake=fake) as lab:
        chat = Chat(lab)
        for text in "abc":
            await chat.generate(text)
        await raised(chat.generate("bad", replacing="b"))
        await chat.generate("B", replacing=replacing)
        assert await chat.history() == ["a", "re a", "B", "re B"]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("second", [{}, {"replacing": "x"}], ids=["message", "edit"])
async def test_turns_come_back_once_all_that_came_after_the_edit_is_withdrawn(second, order):
    async with open_lab(fake=Talker(rate=Rate(requests=2, per=100))) as lab:
        chat = Chat(lab)
        for text in "ab":
            await chat.generate(text)
        runs = [await chat.start("x", replacing="b"), await chat.start("y", **second)]
        for run in runs[::order]:
            await run.cancel()
        await trio.sleep(1)
        assert await chat.history() == ["a", "re a", "b", "re b"]


async def test_nothing_comes_back_until_an_edit_that_was_replaced_has_ended():
    async with open_cluster(Talker(rate=Rate(requests=2, per=1000))) as cluster:
        one, other = await cluster.worker(), await cluster.worker()
        for text in "ab":
            await Chat(one).generate(text)
        await Chat(one).start("x", replacing="b")
        await one.crash()
        await (await Chat(other).start("y", replacing="a")).cancel()
        await trio.sleep(100)
        assert await Chat(other).history() == ["a", "re a", "b", "re b"]


async def test_a_failed_edit_gives_back_the_title_and_the_messages_that_it_cancelled(fake):
    async with open_lab(fake=fake) as lab:
        chat = Chat(lab)
        await chat.generate("a")
        for text in ("hang", "c"):
            await chat.start(text)
        await trio.sleep(1)
        await raised(chat.generate("bad", replacing="a"))
        states = [("bad", "failed"), ("a", "completed"), ("hang", "cancelled"), ("c", "cancelled")]
        assert list((await chat.states()).items()) == states
        assert [one.title for one in await lab.user.conversations()] == ["a"]
        await chat.generate("A", replacing="a")
        assert [one.title for one in await lab.user.conversations()] == ["A"]


@pytest.mark.parametrize(("edit", "after"), [("B", []), ("bad", [*"bcde"])])
async def test_an_edit_between_two_pages_of_a_listing_leaves_no_stale_turn_in_it(
    fake, monkeypatch, edit, after
):
    async with open_lab(fake=fake) as lab:
        chat, read, edits = Chat(lab), lab.engine.store.read, [edit]
        for text in "abcde":
            await chat.generate(text)

        async def editing_after_a_page(operation, *arguments):
            found = await read(operation, *arguments)
            if operation is transcripts.page and edits:
                await chat.start(edits.pop(), replacing="b")
                await trio.sleep(2)
            return found

        monkeypatch.setattr(transcripts, "PAGE", 3)
        monkeypatch.setattr(lab.engine.store, "read", editing_after_a_page)
        assert [turn.run_id for turn in await chat.turns()] == ["a", edit, *after]


async def test_an_edit_stands_if_the_conversation_has_gone_on_from_it(fake):
    async with open_lab(fake=fake) as lab:
        chat = Chat(lab)
        await chat.start("a")
        await chat.start("b")
        edit, after = await chat.start("x", replacing="b"), await chat.start("c")
        await edit.cancel()
        await after.result()
        await raised(chat.generate("bad"))
        assert await chat.history() == ["a", "re a", "c", "re c"]


async def test_a_new_message_cancels_a_turn_that_waits_for_a_person(fake):
    async with open_lab(fake=fake, tools=[pay]) as lab:
        chat = Chat(lab, tools=[pay])
        waiting = await chat.start("call pay")
        await trio.sleep(1)
        assert (await waiting.status()).state == "waiting"
        await (await chat.start("b")).result()
        assert (await waiting.status()).state == "cancelled"
        *_, results, _ = fake.calls[-1].request.messages
        assert "was not run" in results.content[0].content[0].text


async def test_a_message_that_came_before_the_question_waits_past_every_timeout(fake):
    async with open_lab(fake=fake, tools=[pay], limits=Limits(queue_timeout=5)) as lab:
        chat = Chat(lab, tools=[pay])
        await chat.start("a")
        waiting, behind = await chat.start("call pay"), await chat.start("c")
        timed = await chat.start("d", budget=Budget(duration=60))
        await trio.sleep(lab.engine.requests.limits.max_duration + 60)
        assert (await raised(timed.result())).code == "deadline_exceeded"
        await waiting.approve("c1")
        assert (await behind.result()).text == "re c"


async def test_a_wait_for_a_rate_is_timed_without_the_wait_for_earlier_turns():
    fake = Talker(rate=Rate(requests=1, per=100))
    async with open_lab(fake=fake, limits=Limits(queue_timeout=150)) as lab:
        runs = [await Chat(lab).start(text) for text in "abcd"]
        assert (await runs[-1].result()).text == "re d"


async def test_a_turn_reserves_for_its_history_when_it_begins(fake):
    async with open_lab(fake=fake) as lab:
        chat = Chat(lab)
        await chat.start("x" * 2000, run_id="long")
        second = await chat.start("b", budget=Budget(input_tokens=100))
        assert (await raised(second.result())).code == "budget_exhausted"
        assert (await raised(chat.start("c", budget=Budget(input_tokens=100)))).code == (
            "budget_exhausted"
        )
        assert len(fake.calls) == 1


async def test_an_estimate_that_is_kept_up_over_turns_and_steps_is_that_of_the_whole(fake):
    async with open_lab(fake=fake, tools=[look]) as lab:
        chat = Chat(lab, tools=[look], system="Be brief.")
        await chat.generate("call look")
        scripts = iter([[asks("look")], [asks("look")], ["Half", reset()]])
        fake.script_for = lambda request: next(scripts)
        last = (await raised(chat.generate("b"))).attempts[-1]
        assert last.usage.input_tokens == estimate.input_tokens(fake.calls[-1].request)


async def test_a_steer_of_a_queued_turn_does_not_let_it_jump_the_queue(fake):
    async with open_lab(fake=fake) as lab:
        chat = Chat(lab)
        await chat.start("a")
        second = await chat.start("b")
        await second.steer("or c")
        assert (await second.status()).waits_for == "conversation"
        await second.result()
        assert fake.prompts == [["a"], ["a", "re a", "b", "or c"]]
        assert await chat.history() == ["a", "re a", "b", "or c", "re or c"]


async def test_a_stream_that_nobody_reads_does_not_hold_its_conversation_up(fake):
    async with open_lab(fake=fake, limits=Limits(attach_timeout=5)) as lab:
        chat = Chat(lab)
        await chat.start("a")
        unread = await chat.stream("b")
        with trio.fail_after(10):
            await chat.generate("c")
        assert (await raised(unread.result())).code == "consumer_never_attached"


async def test_calls_of_different_turns_get_different_ids(fake):
    async with open_lab(fake=fake, tools=[look]) as lab:
        chat = Chat(lab, tools=[look])
        for text in ("call look", "call look again"):
            await chat.generate(text)
        parts = [part for message in await chat.messages() for part in message.content]
        assert len({part.id for part in parts if isinstance(part, spectre.ToolCall)}) == 2


async def test_the_next_message_can_give_the_results_of_the_callers_own_calls(fake):
    async with open_lab(fake=fake) as lab:
        chat = Chat(lab, tools=[Tool("mine")])
        (call,) = (await chat.generate("call mine")).tool_calls
        await chat.generate([Message("tool", ToolResult(call.id, "7"))], run_id="result")
        assert [one.role for one in fake.calls[-1].request.messages] == [
            "user",
            "assistant",
            "tool",
        ]


@pytest.mark.parametrize("way", ["generate", "result", "follow"])
async def test_a_tool_that_awaits_its_own_conversation_is_told_so(fake, way):
    codes = []

    @spectre.tool
    async def again() -> str:
        chat = Chat(lab)
        if way == "generate":
            error = await raised(chat.generate("inner"))
        else:
            run = await chat.start("inner")
            error = await raised(run.result() if way == "result" else collect(run.follow()))
        codes.append(error.code)
        return (await Chat(lab, "aside").generate("aside")).text

    async with open_lab(fake=fake, tools=[again]) as lab:
        with trio.fail_after(10):
            await Chat(lab).generate("call again", tools=[again])
        assert codes == ["conversation_busy"]


async def test_queued_turns_outlive_their_worker_and_its_live_turn(fake):
    async with open_cluster(fake) as cluster:
        doomed, heir = await cluster.worker(), await cluster.worker()
        await Chat(doomed).generate("a")
        for text in ("hang", "c"):
            await Chat(doomed).start(text)
        await trio.sleep(2)
        await doomed.crash()
        await Chat(heir).generate("d")
        assert fake.prompts[-1] == ["a", "re a", "hang", "So far", "c", "re c", "d"]


async def test_an_adopted_turn_goes_on_with_its_history(fake):
    async with open_cluster(fake, tools=[pay]) as cluster:
        first = await cluster.worker()
        await Chat(first).generate("a")
        await Chat(first).start("call pay", tools=[pay])
        await trio.sleep(1)
        await first.close()
        run = (await cluster.worker()).user.run("call pay")
        await run.approve("c1")
        await run.result()
        assert fake.prompts[-1][:3] == ["a", "re a", "call pay"]


async def test_a_prompt_that_is_too_long_names_the_window(fake):
    async with open_lab(fake=fake, retry=Retry(max_attempts=1)) as lab:
        chat = Chat(lab, limits=Limits(max_request_bytes=5000))
        await chat.generate("x" * 1500, run_id="m")
        error = await raised(chat.generate("y" * 2500, run_id="b"))
        assert (error.code, "window=" in error.message) == ("request_too_large", True)
        await chat.generate("y" * 2500, run_id="b", window=spectre.Window(2000))
        assert len(fake.prompts[-1]) == 1
        fake.script_for = lambda request: too_long()
        assert "window=" in (await raised(Chat(lab).generate("c"))).message


async def test_turns_and_conversations_are_read_by_pages(fake):
    async with open_lab(fake=fake) as lab:
        for n in range(70):
            await Chat(lab).generate(f"m{n}")
        for name in ("b", "c"):
            await Chat(lab, name).generate(f"  In\n{name} ")
        await Chat(lab, "b").generate("more")
        assert list(await Chat(lab).states()) == [f"m{n}" for n in range(70)]
        page = await Chat(lab).turns(limit=2, before="m40")
        assert [turn.run_id for turn in page] == ["m38", "m39"]
        assert await Chat(lab).turns(limit=0) == []
        first = await lab.user.conversations(limit=2)
        rest = await lab.user.conversations(before=first[-1].position)
        assert [(one.id, one.title) for one in (*first, *rest)] == [
            *(("b", "In b"), ("c", "In c"), ("trip", "m0"))
        ]
        assert await lab.runtime.instance("other").conversations() == []


async def test_deleting_cancels_its_turns_and_leaves_only_the_ledger(fake):
    async with open_cluster(fake) as cluster:
        one, other = await cluster.worker(), await cluster.worker()
        await Chat(one).generate("a")
        await Chat(one).generate("b", replacing="a")
        assert (await raised(one.user.run("b").delete())).code == "run_in_conversation"
        for text in ("hang", "d"):
            await Chat(one).start(text)
        for _ in range(2):
            await Chat(other).delete()
        for table in ("conversations", "turns", "runs", "pieces", "epochs"):
            assert cluster.query(f"SELECT COUNT(*) FROM {table}") == [(0,)]
        assert (await one.user.spending()).spent.total_tokens >= 24
        await Chat(one).generate("b")
        assert fake.prompts[-1] == ["b"]


async def test_a_deletion_that_was_cut_off_frees_the_name_and_can_be_finished(fake):
    async with open_cluster(fake) as cluster:
        one, other = await cluster.worker(), await cluster.worker()
        await Chat(one).generate("a")
        one.link.after_write = lambda: setattr(one.link, "down", True)
        await raised(Chat(one).delete())
        await Chat(other).generate("a")
        assert fake.prompts == [["a"], ["a"]]
        await other.runtime.prune(older_than=1000)
        assert cluster.query("SELECT COUNT(*) FROM runs") == [(1,)]


async def test_a_prune_takes_a_conversation_whole_or_not_at_all(fake):
    async with open_cluster(fake, tools=[pay]) as cluster:
        lab = await cluster.worker()
        for name in ("old", "used", "waits"):
            await Chat(lab, name).generate(name)
        await Chat(lab, "waits").start("call pay", tools=[pay])
        await trio.sleep(100)
        await Chat(lab, "used").generate("new")
        assert await lab.runtime.prune(older_than=50) == 1
        assert [one.id for one in await lab.user.conversations()] == ["used", "waits"]
        assert len(await lab.user.runs()) == 4
        await lab.user.forget()
        assert cluster.query("SELECT COUNT(*) FROM conversations") == [(0,)]


async def test_the_memory_store_keeps_a_conversation_until_it_is_deleted(fake):
    async with open_lab(fake=fake, limits=Limits(retention=1)) as lab:
        await lab.user.conversation("trip").generate("a", model=MODEL)
        await trio.sleep(3600)
        await Chat(lab).generate("b")
        assert fake.prompts[-1] == ["a", "re a", "b"]


async def test_a_caller_that_is_cancelled_cancels_only_its_own_turn(fake):
    async with open_lab(fake=fake) as lab:
        chat = Chat(lab)
        first = await chat.start("a")
        with trio.move_on_after(0.5):
            await chat.generate("b")
        await first.result()
        await settle()
        assert await chat.states() == {"a": "completed", "b": "cancelled"}
