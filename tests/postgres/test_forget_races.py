"""The races of `forget`. Each is forced both ways."""

import pytest
import trio

from spectre._store import statements as sql
from tests.postgres.arena import OK, Contender
from tests.support.fake import HANG, MODEL

pytestmark = [pytest.mark.postgres, pytest.mark.thorough]

KEY = "ada-lovelace"


def tables_with(arena, text):
    names = arena.query("SELECT tablename FROM pg_tables WHERE schemaname = 'spectre'")
    return [name for (name,) in names if text in repr(arena.query(f"SELECT * FROM {name}"))]


def asking(lab, verb):
    return getattr(lab.runtime.instance(KEY), verb)(
        "her secret", model=MODEL, labels={"tenant": "acme"}
    )


async def test_forget_against_a_new_run(arena, order):
    async with arena(OK, [HANG]) as (arena, a, b):
        await asking(b, "generate")
        scan, decided = a.engine.store.scan, trio.Event()

        async def scan_later(*arguments):
            """Otherwise `forget` might be over by the new Run's second try."""
            await decided.wait()
            await scan(*arguments)

        async def start():
            try:
                await asking(b, "start")
            finally:
                decided.set()

        a.engine.store.scan = scan_later
        outcomes = await arena.race(
            Contender(a, sql.SET_LIMIT, a.runtime.instance(KEY).forget),
            Contender(b, sql.INSERT_RUN, start),
            order,
        )
        assert outcomes == (None, "key_forgotten" if order == 1 else None)
        assert tables_with(arena, KEY) == tables_with(arena, "her secret") == []
        assert (await a.runtime.spending()).held.total_tokens == 0
    assert order == -1 or len(arena.fake.calls) == 1


async def test_the_end_of_forget_against_a_new_run(arena, order):
    """A Run that gets in is whole, though it shares its prompt with one that was erased."""
    async with arena(OK) as (arena, a, b):
        await asking(b, "generate")
        _, result = await arena.race(
            Contender(a, sql.DELETE_LIMITS, a.runtime.instance(KEY).forget),
            Contender(b, sql.INSERT_RUN, lambda: asking(b, "generate")),
            order,
        )
        user = a.runtime.instance(KEY)
        if result == "key_forgotten":
            assert (order, tables_with(arena, KEY)) == (-1, [])
        else:
            assert (await user.run(result.run_id).details()).prompt[0].text == "her secret"
            assert [run.id for run in await user.runs()] == [result.run_id]
            assert (await user.spending()).spent.total_tokens == 12


@pytest.mark.parametrize(
    "statement",
    [sql.SET_LIMIT, sql.DELETE_RUN, sql.FORGET_ATTEMPTS[0], sql.DELETE_LIMITS],
    ids=["refusing", "deleting", "summing", "erasing"],
)
async def test_two_forgets_count_the_spending_once(arena, order, statement):
    async with arena(OK) as (arena, a, b):
        await asking(a, "generate")
        before = await a.runtime.spend_report(by=["tenant"])
        outcomes = await arena.race(
            *(Contender(lab, statement, lab.runtime.instance(KEY).forget) for lab in (a, b)), order
        )
        assert outcomes == (None, None)
        assert tables_with(arena, KEY) == tables_with(arena, "her secret") == []
        assert await a.runtime.spend_report(by=["tenant"]) == before != []
        assert (await asking(b, "generate")).text == "ok"
