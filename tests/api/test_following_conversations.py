"""Reading all the turns of a conversation by one cursor."""

import gc

import pytest
import trio

from spectre import Limits
from tests.support.cluster import open_cluster
from tests.support.fake import collect, kinds, open_lab, raised, settle
from tests.support.talk import Chat, Talker, said

pytestmark = pytest.mark.mock_clock


async def read_until(follower, run_id, kind="result"):
    events = []
    with trio.fail_after(60):
        async with follower:
            async for event in follower:
                events.append(event)
                if (event.run_id, event.kind) == (run_id, kind):
                    return events
    raise AssertionError("it ended early")


def outline(events):
    shown = ("turn_added", "delta", "result", "cancelled")
    return [(event.run_id, event.kind) for event in events if event.kind in shown]


def whole(*run_ids):
    return [(run_id, kind) for run_id in run_ids for kind in ("turn_added", "delta", "result")]


async def test_every_cursor_goes_on_with_exactly_the_rest():
    async with open_lab(fake=Talker()) as lab:
        chat = Chat(lab)
        for text in "abc":
            await chat.generate(text)
        events = await read_until(chat.follow(), "c")
        assert outline(events) == whole(*"abc")
        assert [event.sequence for event in events] == list(range(1, len(events) + 1))
        assert said(events[0].prompt) == ["a"]
        for place, event in enumerate(events[:-1], 1):
            rest = await read_until(chat.follow(event.cursor), "c")
            assert [one.cursor for one in rest] == [one.cursor for one in events[place:]]
        rest = await read_until(chat.follow((await chat.turns())[0].cursor), "c")
        assert outline(rest) == whole(*"bc")


async def test_more_turns_than_a_page_are_all_read():
    async with open_lab(fake=Talker()) as lab:
        names = [f"m{n}" for n in range(70)]
        for name in names:
            await Chat(lab).start(name)
        follower, events = Chat(lab).follow(), []
        async for event in follower:
            events += [event] if event.kind in ("turn_added", "result") else []
            if len(events) == 140:
                await follower.aclose()
        for kind in ("turn_added", "result"):
            assert [event.run_id for event in events if event.kind == kind] == names


@pytest.mark.parametrize("is_elsewhere", [False, True])
async def test_a_second_tab_hears_of_queued_messages_and_of_edits_at_once(is_elsewhere):
    async with open_cluster(Talker()) as cluster, trio.open_nursery() as nursery:
        chat = tab = Chat(await cluster.worker())
        if is_elsewhere:
            tab = Chat(await cluster.worker())
        events = []

        async def follow():
            async for event in tab.follow():
                events.append(event)

        nursery.start_soon(follow)
        for text in ("hang", "b"):
            await chat.start(text)
            await trio.sleep(2)
        assert outline(events) == [("hang", "turn_added"), ("hang", "delta"), ("b", "turn_added")]
        await chat.generate("c", replacing="hang")
        await trio.sleep(2)
        assert sorted(outline(events)[3:]) == sorted([("hang", "cancelled"), *whole("c")])
        added = [event for event in events if event.kind == "turn_added"]
        assert [event.replaces for event in added] == [(), (), ("hang", "b")]
        await chat.delete()  # This ends the follower, and so the nursery.


async def test_every_cursor_leads_to_the_turns_that_a_failed_edit_gave_back():
    async with open_lab(fake=Talker()) as lab:
        chat = Chat(lab)
        for text in "ab":
            await chat.generate(text)
        before = await read_until(chat.follow(), "b")
        await raised(chat.generate("bad", replacing="a"))
        await chat.generate("c")
        for event in before:
            rest = await read_until(chat.follow(event.cursor), "c")
            added = [(one.run_id, one.replaces) for one in rest if one.kind == "turn_added"]
            assert added == [("bad", ()), ("a", ("a",)), ("b", ("b",)), ("c", ())]
            assert outline(rest)[-10:] == [("bad", "turn_added"), *whole(*"abc")]
            if event.kind == "delta":  # The turn that it was reading is read to its end first.
                assert outline(rest)[:-10] == [(event.run_id, "result")]


async def test_a_reader_that_was_away_hears_of_every_turn_that_was_replaced():
    async with open_lab(fake=Talker()) as lab:
        chat = Chat(lab)
        await chat.generate("a")
        cursor = (await chat.turns())[-1].cursor
        await chat.generate("b", replacing="a")
        await chat.generate("c", replacing="b")
        events = await read_until(chat.follow(cursor), "c")
        assert (outline(events), events[0].replaces) == (whole("c"), ("a", "b"))


async def test_a_steer_is_told_once_between_its_epochs_and_in_a_replay():
    async with open_lab(fake=Talker()) as lab:
        run = await Chat(lab).start("hang")
        before = await read_until(Chat(lab).follow(), "hang", "delta")
        await run.steer("In French")
        after = await read_until(Chat(lab).follow(before[-1].cursor), "hang")
        assert kinds(after)[:3] == ["superseded", "steered", "delta"]
        assert "steered" not in kinds(await read_until(Chat(lab).follow(after[1].cursor), "hang"))
        replay = await read_until(Chat(lab).follow(), "hang")
        assert (replay[1].kind, replay[1].text) == ("steered", "In French")
        assert "steered" not in kinds(await collect(run.follow()))


async def test_a_cursor_from_elsewhere_is_refused():
    async with open_lab(fake=Talker()) as lab:
        await Chat(lab).generate("a")
        await Chat(lab, key="other").generate("a")
        (turn,) = await Chat(lab).turns()
        of_run = (await collect(lab.user.run("a").follow()))[0].cursor
        for chat, cursor in (
            (Chat(lab, key="other"), turn.cursor),
            (Chat(lab, "none"), turn.cursor),
            (Chat(lab), of_run),
            (Chat(lab), turn.cursor + "9"),
            (Chat(lab), turn.cursor + ".x"),
            (Chat(lab), 7),
        ):
            assert (await raised(anext(chat.follow(cursor)))).code == "invalid_cursor"


async def test_followers_are_bounded_and_a_dropped_one_frees_its_place():
    async with open_lab(fake=Talker(), limits=Limits(max_waiters=1)) as lab:
        chat = Chat(lab)
        await chat.start("hang")
        follower = chat.follow()
        for _ in range(2):
            await anext(follower)
        assert (await raised(anext(chat.follow()))).code == "too_many_waiters"
        del follower
        gc.collect()
        await settle()
        await read_until(chat.follow(), "hang", "delta")
