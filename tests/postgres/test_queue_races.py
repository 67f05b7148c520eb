"""The races of rates, labels and the queue. Each is forced both ways."""

import psycopg
import pytest
import trio

import spectre
from spectre._store import statements as sql
from tests.crash.scene import until
from tests.postgres.arena import OK, WAITS, Contender, streaming
from tests.support.fake import DONE, HANG, MODEL, raised, usage
from tests.support.postgres import query

pytestmark = [pytest.mark.postgres, pytest.mark.thorough]

# Each has room for one call with a cap of 100, and no test lasts as long as its span.
RATES = {
    "requests": spectre.Rate(requests=1, per=3_600),
    "tokens": spectre.Rate(tokens=150, per=3_600),
    "concurrent": spectre.Rate(concurrent=1),
}
ROOM_FOR_ONE = spectre.Allowance(total_tokens=150)
TENANT, BOTH = {"tenant": "acme"}, {"feature": "chat", "tenant": "acme"}


def starting(lab, key, **options):
    """Each has a key of its own, since a key's lock would put the two in order by itself."""

    async def start():
        user = lab.runtime.instance(key)
        run = await user.start("hi", model=MODEL, max_output_tokens=100, **options)
        return (await run.status()).waits_for

    return Contender(lab, sql.INSERT_RUN, start)


def backwards(labels):
    return dict(reversed(labels.items()))


async def allow(labels, allowance, setter, other):
    """The other reads it too, or it would lose its first write to a guard, and retry unheld."""
    for name, value in labels.items():
        await setter.runtime.labelled(**{name: value}).set_allowance(allowance)
        await other.runtime.labelled(**{name: value}).spending()


@pytest.mark.parametrize("limit", RATES)
async def test_two_workers_at_the_last_of_a_rate(arena, order, limit):
    async with arena([HANG], rate=RATES[limit]) as (arena, a, b):
        outcomes = await arena.race(starting(a, "one"), starting(b, "two"), order)
        winner, loser = ["one", "two"][::order]
        assert outcomes[::order] == (None, "rate")
        assert arena.query("SELECT instance FROM queue") == [(loser,)]
        assert arena.query("SELECT instance FROM attempts WHERE input_tokens > 0") == [(winner,)]
        counted = "SELECT requests FROM rate_counts UNION ALL SELECT 1 FROM rate_calls"
        assert sum(count for (count,) in arena.query(counted)) == 1


@pytest.mark.parametrize("labels", [TENANT, BOTH], ids=["one label", "two labels"])
async def test_two_workers_at_the_last_of_a_labels_allowance(arena, order, labels):
    async with arena([HANG]) as (arena, a, b):
        await allow(labels, ROOM_FOR_ONE, a, b)
        outcomes = await arena.race(
            starting(a, "one", labels=labels), starting(b, "two", labels=backwards(labels)), order
        )
        assert outcomes[::order] == (None, "allowance")
        for name, value in labels.items():
            held = (await a.runtime.labelled(**{name: value}).spending()).held
            assert 100 < held.total_tokens < 150


async def test_labels_are_locked_in_the_order_of_their_names(arena, order):
    """A writer that waits for the first has not taken the second, so no two can deadlock."""
    lock = "SELECT FROM spectre.balances WHERE scope = %s FOR UPDATE NOWAIT"
    async with arena(OK, runtimes="a") as (arena, a):
        await allow(BOTH, ROOM_FOR_ONE, a, a)
        await a.generate(labels=BOTH, max_output_tokens=100)
        labels = dict([*BOTH.items()][::order])

        async def blocked():
            return query(arena.url, WAITS, "a")

        async with trio.open_nursery() as nursery:
            with psycopg.connect(arena.url) as other:
                assert other.execute(lock, ["label:feature=chat"]).rowcount
                nursery.start_soon(lambda: a.generate(labels=labels, max_output_tokens=100))
                await until(blocked)
                assert other.execute(lock, ["label:tenant=acme"]).rowcount


@pytest.mark.parametrize("limit", ["tokens", "concurrent", "allowance"])
async def test_a_settlement_against_a_run_that_is_about_to_queue(arena, order, limit):
    """The newcomer has read that there is no room, and no later settlement comes to wake it."""
    script = ["a", gate := trio.Event(), usage(10, 2), DONE]
    options = {"max_output_tokens": 100, "labels": TENANT}
    async with arena(script, OK, rate=RATES.get(limit)) as (arena, a, b):
        if limit == "allowance":
            await allow(TENANT, ROOM_FOR_ONE, a, b)
        run = await streaming(arena, a, **options)

        async def settle():
            gate.set()
            return await run.result()

        def ask():
            return b.runtime.instance("other").generate("hi", model=MODEL, **options)

        results = await arena.race(
            Contender(a, sql.END_EPOCH, settle), Contender(b, sql.JOIN_LINE, ask), order
        )
    assert [result.text for result in results] == ["a", "ok"]
    assert arena.query("SELECT uid FROM queue UNION SELECT uid FROM rate_calls") == []


async def test_a_cancel_against_a_queued_runs_turn(arena, order):
    script = ["a", gate := trio.Event(), DONE]
    async with arena(script, [HANG], runtimes="abc", rate=RATES["concurrent"]) as (arena, a, b, c):
        ahead = await streaming(arena, c)
        queued = await a.start(run_id="queued")
        assert (await queued.status()).state == "queued"

        async def make_room():
            gate.set()
            await ahead.result()

        await arena.race(
            Contender(a, sql.DELETE_QUEUED_ATTEMPT, make_room),
            Contender(b, sql.INSERT_COMMAND, b.user.run("queued").cancel),
            order,
        )
        assert (await raised(queued.result())).code == "cancelled"
    assert arena.query("SELECT uid FROM queue UNION SELECT uid FROM rate_calls") == []
    [(had_its_turn,)] = arena.query(
        "SELECT dispatch <> 'not_sent' FROM attempts WHERE run_id = 'queued'"
    )
    # After its turn, the cancel may still come in time to keep the request from leaving.
    assert len(arena.fake.calls) - 1 <= had_its_turn <= (order == 1)
    assert arena.query("SELECT 1 FROM attempts WHERE standing IN ('queued', 'reserved')") == []
