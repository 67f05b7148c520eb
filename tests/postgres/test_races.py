"""What a store-wide lock would rule out. Each race is forced both ways."""

import attrs
import psycopg
import pytest
import trio

import spectre
from spectre._store import statements as sql
from tests.crash.scene import until
from tests.postgres.arena import OK, WAITS, Contender, streaming
from tests.support.fake import DONE, HANG, MODEL, STARTED, asks, raised
from tests.support.postgres import query

pytestmark = [pytest.mark.postgres, pytest.mark.thorough]


def adopting(lab):
    async def adopt():
        lab.engine.adoption.enabled = True
        lab.engine.adoption.sweep_soon()
        await until(was_decided)
        lab.engine.adoption.enabled = False

    async def was_decided():
        return contender.written

    return (contender := Contender(lab, sql.TAKE_PROGRESS, adopt))


@pytest.mark.parametrize("guard", [None, "any"])
async def test_a_cancel_against_storing_the_answer(arena, order, guard):
    script, guards = ["a", gate := trio.Event(), DONE], {"any": lambda result: True}
    async with arena(script, guards=guards) as (arena, a, b):
        run = await streaming(arena, a, guard=guard)

        async def answer():
            gate.set()
            return (await run.result()).text

        outcomes = await arena.race(
            Contender(a, sql.STORE_ANSWER if guard else sql.END_EPOCH, answer),
            Contender(b, sql.INSERT_COMMAND, b.user.run("r").cancel),
            order,
        )
        state = (await run.status()).state
    assert (outcomes[0], state) == (("a", "completed") if order == 1 else ("cancelled",) * 2)


@pytest.mark.parametrize("other_prompt", ["hi", "another"])
async def test_joining_against_inserting_a_run_id(arena, order, other_prompt):
    async with arena(OK) as (arena, a, b):

        def asking(lab, prompt):
            async def ask():
                return (await lab.generate(prompt, run_id="r")).text

            return Contender(lab, sql.INSERT_RUN, ask)

        outcomes = await arena.race(asking(a, "hi"), asking(b, other_prompt), order)
    assert outcomes[::order] == ("ok", "ok" if other_prompt == "hi" else "run_exists")
    assert (len(arena.fake.calls), arena.query("SELECT count(*) FROM attempts")) == (1, [(1,)])


async def learn_of_allowances(lab, key):
    """A Runtime that knows of none would lose its first write to a guard, and retry unheld."""
    await lab.runtime.instance(key).spending()
    await lab.runtime.spending()


@pytest.mark.parametrize("isolation", ["read\\ committed", "serializable"])
@pytest.mark.parametrize("whose", ["the key's", "the store's"])
async def test_checking_an_allowance_against_adding_to_it(arena, order, whose, isolation):
    setting = f"-cdefault_transaction_isolation={isolation}".replace("=", "%3D").replace(" ", "%20")
    async with arena([HANG], options=f"&options={setting}") as (arena, a, b):
        keys = ("k", "k") if whose == "the key's" else ("k", "other")
        scope = a.runtime.instance("k") if whose == "the key's" else a.runtime
        await scope.set_allowance(spectre.Allowance(total_tokens=150))
        await learn_of_allowances(b, keys[1])

        def starting(lab, key):
            async def start():
                run = await lab.runtime.instance(key).start(
                    "hi", model=MODEL, max_output_tokens=100
                )
                return (await run.status()).waits_for

            return Contender(lab, sql.INSERT_RUN, start)

        outcomes = await arena.race(*map(starting, (a, b), keys), order)
        assert 100 < (await scope.spending()).held.total_tokens < 150
    assert outcomes[::order] == (None, "allowance")


async def test_calls_that_both_fit_an_allowance_do_not_try_again(arena, order):
    async with arena(OK) as (arena, a, b):
        await a.user.set_allowance(spectre.Allowance(total_tokens=1_000))
        await learn_of_allowances(b, b.user.key)
        reads = []

        def asking(lab):
            read = lab.engine.store._batches.read

            async def counted(queries):
                reads.extend(lab for one in queries if "spending_limits" in one.sql)
                return await read(queries)

            lab.engine.store._batches.read = counted
            return Contender(lab, sql.INSERT_RUN, lambda: lab.generate(max_output_tokens=100))

        outcomes = await arena.race(asking(a), asking(b), order)
    assert ([result.text for result in outcomes], len(reads)) == (["ok", "ok"], 2)


async def test_an_allowance_that_is_set_while_a_call_is_on_its_way_holds_for_it(arena):
    async with arena(OK) as (arena, a, b), trio.open_nursery() as nursery:
        nursery.start_soon((slow := Contender(a, sql.INSERT_RUN, a.generate)).run)
        await slow.held.wait()
        await b.user.set_allowance(spectre.Allowance(total_tokens=1))
        slow.go.set()
    assert slow.outcome == "budget_exhausted"


async def test_two_settings_of_allowances_are_not_mixed(arena, order):
    async with arena(OK) as (arena, a, b):

        def setting(lab, per):
            allowance = spectre.Allowance(total_tokens=9, per=per)
            return Contender(lab, sql.SET_LIMIT, lambda: lab.user.set_allowance(allowance))

        await arena.race(setting(a, "day"), setting(b, "month"), order)
    stands = arena.query("SELECT per FROM spending_limits WHERE tokens IS NOT NULL")
    assert stands == [("month" if order == 1 else "day",)]


async def test_two_adopters(arena, order):
    async with arena([STARTED, "a", HANG], runtimes="abc") as (arena, a, b, owner):
        await streaming(arena, owner)
        arena.lapse_leases()
        await arena.race(adopting(a), adopting(b), order)
        assert (await raised(a.user.run("r").result())).code == "interrupted"
        winner = [a, b][::order][0].engine.keeper.lease.owner
        assert arena.query("SELECT id FROM leases WHERE expires_at > 0") == [(winner,)]
    assert arena.query("SELECT fence FROM runs") == [(2,)]


async def test_a_renewal_against_an_adoption(arena, order):
    async with arena([STARTED, "a", HANG]) as (arena, a, b):
        await streaming(arena, a)
        arena.lapse_leases()

        async def renew():
            a.engine.keeper.renew_soon()

        await arena.race(Contender(a, sql.EXTEND_LEASE, renew), adopting(b), order)
        assert arena.query("SELECT fence FROM runs") == [(1 if order == 1 else 2,)]
        if order == -1:  # The renewal is how the old owner finds out.
            with trio.fail_after(30):
                await a.engine.capacity.wait_until_unused()


async def test_resolving_against_an_adoption(arena, order):
    async with arena([STARTED, "a", HANG], runtimes="abc") as (arena, a, b, owner):
        await streaming(arena, owner)
        arena.lapse_leases()
        resolving = Contender(a, sql.TAKE_PROGRESS, lambda: a.user.run("r").resolve(billed=False))
        resolved, _ = await arena.race(resolving, adopting(b), order)
        await raised(a.user.run("r").result())
        adopted = arena.query("SELECT 1 FROM leases WHERE expires_at > 0")
        spent = (await a.user.spending()).spent.total_tokens
    assert (bool(adopted), bool(spent)) == (order == -1,) * 2
    # If it comes second, the adopter may or may not have ended the Run by its next try.
    assert resolved in ((None,) if order == 1 else (None, "run_active"))
    assert arena.query("SELECT fence FROM runs") == [(2,)]


async def test_a_checkpoint_against_an_adoption(arena, order):
    script = [STARTED, "one ", gate := trio.Event(), "two ", HANG]
    async with arena(script) as (arena, a, b):
        await streaming(arena, a)
        arena.lapse_leases()

        async def stream_on():
            gate.set()

        async def adopt():
            b.engine.adoption.enabled = True
            return (await raised(b.user.run("r").result())).partial_text

        _, text = await arena.race(
            Contender(a, sql.SAVE_PROGRESS, stream_on),
            Contender(b, sql.TAKE_PROGRESS, adopt),
            order,
        )
    assert text == ("one two " if order == 1 else "one ")


async def test_approving_against_denying(arena, order):
    paid = []

    @spectre.tool(approval=True)
    def refund() -> None:
        paid.append(1)

    async with arena([asks("refund")], OK, tools=[refund]) as (arena, a, b):
        run = await a.start(run_id="r", tools=[refund])

        async def waits():
            return (await run.status()).state == "waiting"

        await until(waits)
        outcomes = await arena.race(
            Contender(a, sql.INSERT_ENTRY, lambda: run.approve("c1")),
            Contender(b, sql.INSERT_ENTRY, lambda: b.user.run("r").deny("c1")),
            order,
        )
        a.engine.adoption.enabled = True
        assert (await run.result()).text == "ok"
    assert outcomes[::order] == (None, "already_decided")
    assert paid == ([1] if order == 1 else [])


async def test_two_workers_setting_a_job_aside(arena, order):
    job = spectre.Job(task="t", model=MODEL, input="hi", max_output_tokens=10)
    async with arena(OK) as (arena, a, b):
        await a.runtime.run_job(job)
        job = attrs.evolve(job, reuse_for=600)

        def running(lab):
            return Contender(lab, sql.INSERT_RUN, lambda: lab.runtime.run_job(job, wait=True))

        outcomes = await arena.race(running(a), running(b), order)
    assert [done.reused for done in outcomes[::order]] == [False, True]
    assert (len(arena.fake.calls), arena.query("SELECT count(*) FROM runs")) == (2, [(2,)])


async def test_deleting_a_message_against_a_new_reference_to_it(arena, order):
    history = [{"role": "user", "content": "shared"}]
    async with arena(OK) as (arena, a, b):
        history += (await a.generate(history, run_id="old")).messages
        history.append({"role": "user", "content": "more"})
        await arena.race(
            Contender(a, sql.DELETE_RUN, a.user.run("old").delete),
            Contender(b, sql.INSERT_RUN, lambda: b.generate(history, run_id="new")),
            order,
        )
        whole = "SELECT count(*) FROM links JOIN pieces ON digest = piece"
        assert (arena.query(whole), arena.query("SELECT run_id FROM runs")) == ([(4,)], [("new",)])
        await b.user.run("new").delete()
    assert arena.query("SELECT id FROM links UNION SELECT digest FROM pieces") == []


async def test_deleting_the_last_two_runs_that_share_a_message(arena, order):
    async with arena(OK) as (arena, a, b):
        for number in (0, 1):
            await a.generate("shared", run_id=f"r{number}", temperature=number)
        await arena.race(
            Contender(a, sql.DELETE_RUN, a.user.run("r0").delete),
            Contender(b, sql.DELETE_RUN, b.user.run("r1").delete),
            order,
        )
    assert arena.query("SELECT id FROM links UNION SELECT digest FROM pieces") == []


async def test_two_operators_settle_a_deleted_runs_bill_once(arena, order):
    async with arena([STARTED, HANG], runtimes="abc") as (arena, a, b, owner):
        await owner.start(run_id="r", max_output_tokens=100)

        async def sent():
            return arena.fake.calls

        await until(sent)
        arena.lapse_leases()
        a.engine.adoption.enabled = True
        assert (await raised(a.user.run("r").result())).attempts[0].held
        await a.user.run("r").delete()

        def resolving(lab, billed):
            return Contender(
                lab, sql.UPDATE_ATTEMPT, lambda: lab.user.run("r").resolve(billed=billed)
            )

        outcomes = await arena.race(resolving(a, True), resolving(b, False), order)
        spending = await a.user.spending()
    assert outcomes[::order] == (None, "run_not_found")
    assert (spending.held.total_tokens, spending.spent.total_tokens > 100) == (0, order == 1)


async def test_a_deadlock_with_another_program_never_reaches_the_caller(arena, postgres_url):
    async with arena(["a", gate := trio.Event(), DONE], runtimes="a") as (arena, a):
        run = await streaming(arena, a)

        async def blocked():
            return query(postgres_url, WAITS, "a")

        with psycopg.connect(postgres_url) as other:
            # It takes the locks in the wrong order, and leaves finding the deadlock to Spectre.
            other.execute("SET deadlock_timeout = '1min'")
            other.execute("SELECT FROM spectre.balances FOR UPDATE")
            gate.set()
            await until(blocked)
            await trio.to_thread.run_sync(other.execute, "SELECT FROM spectre.runs FOR UPDATE")
        assert (await run.result()).text == "a"
