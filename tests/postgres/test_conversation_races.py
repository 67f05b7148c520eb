"""The races of a conversation. Each is forced both ways.

A message is its own `run_id`. Where a turn has to be live, its answer waits for a `gate`.
"""

import functools

import pytest
import trio

from spectre._store import statements as sql
from tests.crash.scene import until
from tests.postgres.arena import OK, Contender
from tests.support.fake import HANG, raised, refusal
from tests.support.talk import Chat, said

pytestmark = [pytest.mark.postgres, pytest.mark.thorough]


def sending(lab, text, **options):
    """Its outcome is `None` if the message was accepted."""

    async def send():
        await Chat(lab).start(text, **options)

    return Contender(lab, sql.INSERT_TURN, send)


def ending(lab, gate):
    async def end():
        gate.set()
        return (await lab.user.run("live").result()).text

    return Contender(lab, sql.END_TURN, end)


async def sent(arena, count):
    async def has_them():
        return len(arena.fake.calls) >= count

    with trio.fail_after(30):
        await until(has_them)


async def prompts(arena):
    """All that the provider was sent, once every turn has ended."""

    async def is_idle():
        return not arena.query("SELECT 1 FROM runs WHERE owner IS NOT NULL")

    with trio.fail_after(30):
        await until(is_idle)
    assert arena.query("SELECT 1 FROM turns WHERE standing = 'unfinished'") == []
    return [said(call.request.messages) for call in arena.fake.calls]


def stored(arena):
    """Each turn's number, its id, and the edit that replaced it. Nothing may be left over."""
    counts = "SELECT (SELECT count(*) FROM runs), COALESCE(sum(turns), 0) FROM conversations"
    turns = arena.query(
        "SELECT number, run_id, replaced_by FROM turns LEFT JOIN runs USING (uid) ORDER BY number"
    )
    [(runs, count)] = arena.query(counts)
    assert runs == len(turns) <= count
    assert turns or not count
    return turns


@pytest.mark.parametrize("if_busy", ["queue", "reject", "cancel"])
@pytest.mark.parametrize("past", [[], ["old", "ok"]], ids=["new", "idle"])
async def test_two_messages(arena, order, past, if_busy):
    gate, (winner, loser) = trio.Event(), ["x", "y"][::order]
    async with arena(*[OK] * bool(past), [gate, *OK]) as (arena, a, b):
        if past:
            await Chat(a).generate("old")
        outcomes = await arena.race(
            sending(a, "x", if_busy=if_busy), sending(b, "y", if_busy=if_busy), order
        )
        assert outcomes[::order] == (None, "conversation_busy" if if_busy == "reject" else None)
        if if_busy == "queue":
            await sent(arena, bool(past) + 1)
            status = await a.user.run(loser).status()
            assert (status.waits_for, status.attempts) == ("conversation", ())
        elif if_busy == "cancel":
            assert (await raised(a.user.run(winner).result())).code == "cancelled"
        gate.set()
        asked = (await prompts(arena))[bool(past) :]
        states = list((await Chat(b).states()).items())[bool(past) :]
        if if_busy == "queue":
            assert asked == [[*past, winner], [*past, winner, "ok", loser]]
            assert states == [(winner, "completed"), (loser, "completed")]
        elif if_busy == "reject":
            assert asked == [[*past, winner]]
            assert states == [(winner, "completed")]
        else:
            assert asked[-1] == [*past, winner, loser]
            assert states == [(winner, "cancelled"), (loser, "completed")]
        assert len(stored(arena)) == bool(past) + len(states)


@pytest.mark.parametrize("past", [[], ["old", "ok"]], ids=["new", "idle"])
async def test_one_message_sent_to_two_workers_is_one_turn(arena, order, past):
    async with arena(OK) as (arena, a, b):
        if past:
            await Chat(a).generate("old")
        twins = [sending(lab, "x", if_busy="reject") for lab in (a, b)]
        assert await arena.race(*twins, order) == (None, None)
        assert (await prompts(arena))[bool(past) :] == [[*past, "x"]]
        assert len(stored(arena)) == bool(past) + 1


async def test_an_ending_against_the_next_message(arena, order):
    """The message has seen a live turn, so it is queued even if the ending's notice came first."""
    gate = trio.Event()
    async with arena([gate, *OK], OK) as (arena, a, b):
        await Chat(a).start("live")
        assert await arena.race(ending(a, gate), sending(b, "next"), order) == ("ok", None)
        assert await prompts(arena) == [["live"], ["live", "ok", "next"]]


async def test_an_ending_against_a_message_that_cancels_it(arena, order):
    gate = trio.Event()
    async with arena([gate, *OK], OK) as (arena, a, b):
        await Chat(a).start("live")
        outcomes = await arena.race(ending(a, gate), sending(b, "next", if_busy="cancel"), order)
        assert outcomes == ("ok" if order == 1 else "cancelled", None)
        assert await prompts(arena) == [["live"], ["live", "ok", "next"]]
        assert (await Chat(b).states())["next"] == "completed"


async def test_an_ending_against_the_withdrawal_of_the_next_turn(arena, order):
    """The third turn has to hear of both, whichever comes last."""
    gate = trio.Event()
    async with arena([gate, *OK], OK, runtimes="abc") as (arena, a, b, c):
        await Chat(a).start("live")
        second = await Chat(b).start("second")
        await Chat(c).start("third")
        outcomes = await arena.race(
            ending(a, gate), Contender(b, sql.END_TURN, second.cancel), order
        )
        assert outcomes == ("ok", None)
        assert await prompts(arena) == [["live"], ["live", "ok", "third"]]


@pytest.mark.parametrize("replacing", ["old", "live"])
async def test_an_ending_against_an_edit(arena, order, replacing):
    gate, past = trio.Event(), ["old", "ok"] * (replacing == "live")
    async with arena(OK, [gate, *OK], OK) as (arena, a, b):
        await Chat(a).generate("old")
        await Chat(a).start("live")
        outcomes = await arena.race(ending(a, gate), sending(b, "edit", replacing=replacing), order)
        assert outcomes == ("ok" if order == 1 else "cancelled", None)
        await Chat(a).generate("more")  # Its worker has the history from before the edit.
        assert (await prompts(arena))[2:] == [[*past, "edit"], [*past, "edit", "ok", "more"]]
        assert [edit for *_, edit in stored(arena)] == [None if past else 3, 3, None, None]


async def test_the_start_of_a_queued_turn_against_its_edit(arena, order):
    gate = trio.Event()
    async with arena([gate, *OK], [HANG], runtimes="abc") as (arena, a, b, c):
        await Chat(a).start("live")
        queued = await Chat(b).start("queued")

        async def begin():
            gate.set()
            await queued.result()

        outcomes = await arena.race(
            Contender(b, sql.UPDATE_RUN, begin), sending(c, "edit", replacing="queued"), order
        )
        assert outcomes == ("cancelled", None)

        async def edit_was_sent():
            return said(arena.fake.calls[-1].request.messages)[-1] == "edit"

        with trio.fail_after(30):
            await until(edit_was_sent)
        await c.user.run("edit").cancel()
        _, *between, last = await prompts(arena)
        assert last == ["live", "ok", "edit"]
        assert between in ([], [["live", "ok", "queued"]] * (order == 1))


async def test_two_edits_of_one_turn(arena, order):
    winner = ["x", "y"][::order][0]
    async with arena(OK) as (arena, a, b):
        for text in ("old", "wrong"):
            await Chat(a).generate(text)
        edits = sending(a, "x", replacing="wrong"), sending(b, "y", replacing="wrong")
        assert (await arena.race(*edits, order))[::order] == (None, "turn_replaced")
        assert (await prompts(arena))[2:] == [["old", "ok", winner]]
        assert stored(arena) == [(1, "old", None), (2, "wrong", 3), (3, winner, None)]


async def test_an_edit_against_a_message(arena, order):
    """The message was built on the turn that the edit takes out."""
    async with arena(OK) as (arena, a, b):
        await Chat(a).generate("wrong")
        outcomes = await arena.race(sending(a, "edit", replacing="wrong"), sending(b, "x"), order)
        assert outcomes == (None, None)
        if order == 1:
            assert (await prompts(arena))[1:] == [["edit"], ["edit", "ok", "x"]]
            assert stored(arena) == [(1, "wrong", 2), (2, "edit", None), (3, "x", None)]
        else:
            assert (await prompts(arena))[-1] == ["edit"]
            assert stored(arena) == [(1, "wrong", 3), (2, "x", 3), (3, "edit", None)]


async def test_the_undoing_of_an_edit_against_a_message(arena, order):
    gate = trio.Event()
    async with arena(OK, [gate, refusal(400, retryable=False)], OK) as (arena, a, b):
        await Chat(a).generate("old")
        edit = await Chat(a).start("edit", replacing="old")
        await sent(arena, 2)

        async def fail():
            gate.set()
            await raised(edit.result())

        await arena.race(Contender(a, sql.RESTORE_TURN, fail), sending(b, "x"), order)
        assert (await prompts(arena))[2:] == [["old", "ok"] * (order == 1) + ["x"]]


async def test_a_deletion_against_a_message(arena, order):
    """The message begins a new conversation, or goes with the old one."""
    async with arena(OK) as (arena, a, b):
        await Chat(b).generate("old")
        deleting = Contender(a, sql.UPDATE_CONVERSATION, Chat(a).delete)
        assert await arena.race(deleting, sending(b, "x"), order) == (None, None)
        if order == 1:
            assert await prompts(arena) == [["old"], ["x"]]
        assert stored(arena) == [(1, "x", None)] * (order == 1)


async def test_a_deletion_against_an_edit(arena, order):
    async with arena(OK) as (arena, a, b):
        await Chat(b).generate("old")
        deleting = Contender(a, sql.UPDATE_CONVERSATION, Chat(a).delete)
        outcomes = await arena.race(deleting, sending(b, "x", replacing="old"), order)
        assert outcomes == (None, "run_not_found" if order == 1 else None)
        assert stored(arena) == []


@pytest.mark.parametrize(
    "statement", [sql.DELETE_TURN, sql.DELETE_CONVERSATION], ids=["its turn", "its row"]
)
async def test_the_end_of_a_deletion_against_the_same_message_again(arena, order, statement):
    """The new Run takes the id of one that is being erased, and shares its stored prompt."""
    async with arena(OK) as (arena, a, b):
        await Chat(b).generate("x")
        outcomes = await arena.race(Contender(a, statement, Chat(a).delete), sending(b, "x"), order)
        assert outcomes == (None, None)
        assert await prompts(arena) == [["x"], ["x"]]
        assert stored(arena) == [(1, "x", None)]
        assert await Chat(a).history() == ["x", "ok"]


async def test_a_prune_against_a_message(arena, order):
    """A conversation that has had a message since the prune looked is kept whole."""
    async with arena(OK, [gate := trio.Event(), *OK]) as (arena, a, b):
        await Chat(b).generate("old")
        prune = functools.partial(a.runtime.prune, older_than=0)
        pruned, accepted = await arena.race(
            Contender(a, sql.UPDATE_CONVERSATION, prune), sending(b, "x"), order
        )
        gate.set()
        past = ["old", "ok"] * (order == -1)
        assert (pruned, accepted) == (0 if past else 1, None)
        assert await prompts(arena) == [["old"], [*past, "x"]]
        assert await Chat(a).history() == [*past, "x", "ok"]
        assert len(stored(arena)) == 1 + bool(past)


@pytest.mark.parametrize("past", [False, True], ids=["new", "idle"])
async def test_forget_against_a_message(arena, order, past):
    async with arena(OK, [HANG]) as (arena, a, b):
        await Chat(b, "trip" if past else "other").generate("old")
        scan, decided = a.engine.store.scan, trio.Event()

        async def scan_later(*arguments):
            """Otherwise `forget` might be over by the message's second try."""
            await decided.wait()
            await scan(*arguments)

        async def send():
            try:
                await Chat(b).start("x")
            finally:
                decided.set()

        a.engine.store.scan = scan_later
        outcomes = await arena.race(
            Contender(a, sql.SET_LIMIT, a.user.forget), Contender(b, sql.INSERT_TURN, send), order
        )
        assert outcomes == (None, "key_forgotten" if order == 1 else None)
        assert stored(arena) == arena.query("SELECT 1 FROM pieces") == []


async def test_the_end_of_forget_against_a_message(arena, order):
    """A message that gets in is sent nothing of what its worker remembers."""
    async with arena(OK) as (arena, a, b):
        for text in ("old", "secret"):
            await Chat(b).generate(text)
        _, refusal = await arena.race(
            Contender(a, sql.DELETE_LIMITS, a.user.forget), sending(b, "x"), order
        )
        assert refusal is None or (order, refusal) == (-1, "key_forgotten")
        assert (await prompts(arena))[2:] == [["x"]] * (refusal is None)
        assert stored(arena) == [(1, "x", None)] * (refusal is None)
