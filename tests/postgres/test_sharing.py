import contextlib
import errno
import math
import re

import psycopg
import pytest
import trio
import trio.testing

import spectre
from spectre._store import leases, statements
from spectre._store.database import Change
from spectre._store.postgres import PostgreSQL
from spectre._store.records import Lease
from tests.crash.scene import until
from tests.support.fake import DONE, HANG, Fake, collect, open_lab, raised, text_of
from tests.support.postgres import Pooler, query
from tests.support.relay import Relay

pytestmark = pytest.mark.postgres

LIMITS = spectre.Limits(checkpoint_interval=0.02)
OURS = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'spectre'"


async def listening(url, runtimes):
    async def all_are():
        sql = f"SELECT count(*) {OURS} AND starts_with(query, 'LISTEN') AND state = 'idle'"
        return query(url, sql) == [(runtimes,)]

    await until(all_are)


@pytest.fixture
def no_polling(monkeypatch):
    for name in ("_store.watches._POLL", "_store.watches._SLOW_POLL", "_control.commands._POLL"):
        monkeypatch.setattr(f"spectre.{name}", math.inf)


@contextlib.asynccontextmanager
async def owner_and_other(url):
    """The second can adopt nothing. Its `converse` needs news to travel both ways."""
    gate = trio.Event()
    scripts = ["secret ", gate, "answer", HANG], ["second", HANG]
    async with (
        open_lab(*scripts, store=url, limits=LIMITS) as lab,
        spectre.open_runtime(store=url) as other,
    ):

        async def converse():
            await lab.start("secret question", run_id="secret id")
            run = other.instance("user").run("secret id")
            async with run.follow() as events:
                assert (await anext(events)).text == "secret "
                gate.set()
                assert (await anext(events)).text == "answer"
                assert await run.steer("secret steer") == 2
                assert (await anext(events)).kind == "superseded"
                assert (await anext(events)).text == "second"
                await run.cancel("secret reason")
                assert (await anext(events)).kind == "cancelled"

        yield converse


async def test_notices_alone_wake_owners_and_followers_and_carry_no_text(postgres_url, no_polling):
    with psycopg.connect(postgres_url, autocommit=True) as listener:
        listener.execute("LISTEN spectre")
        async with owner_and_other(postgres_url) as converse:
            await listening(postgres_url, 2)
            await converse()
        payloads = {notice.payload for notice in listener.notifies(timeout=0.05)}
    [(uid,)] = query(postgres_url, "SELECT uid FROM spectre.runs")
    assert re.fullmatch("[0-9a-f]+", uid)
    assert payloads == {uid, f"{uid}!"}


async def test_connections_come_back_unasked(postgres_url, no_polling, monkeypatch):
    monkeypatch.setattr("spectre._store.notices._RECONNECT_PAUSE", 0.01)
    async with owner_and_other(postgres_url) as converse:
        await listening(postgres_url, 2)
        query(postgres_url, f"SELECT pg_terminate_backend(pid, 30000) {OURS}")
        await listening(postgres_url, 2)
        await converse()


@pytest.fixture
def pooler(postgres_server, postgres_url, installed):
    with installed(Pooler, postgres_server) as pooler:
        yield pooler


async def test_a_transaction_pooler_works_and_is_left_no_state(postgres_url, pooler):
    url = pooler.url(postgres_url.rpartition("/")[2])
    # Both of the pool's connections are opened, so that transactions alternate between them.
    with psycopg.connect(url) as one, psycopg.connect(url) as two:
        assert len({c.execute("SELECT pg_backend_pid()").fetchone() for c in (one, two)}) == 2
    async with owner_and_other(url) as converse:
        await converse()
    state = """SELECT (SELECT count(*) FROM pg_prepared_statements),
        (SELECT count(*) FROM pg_listening_channels()),
        (SELECT array_agg(name) FROM pg_settings WHERE source = 'session' AND setting <> reset_val
            AND name NOT IN ('application_name', 'client_encoding'))"""
    with psycopg.connect(url) as one, psycopg.connect(url) as two:
        assert [c.execute(state).fetchone() for c in (one, two)] == [(0, 0, None)] * 2


@pytest.mark.parametrize("most", [1, 4])
async def test_a_runtime_keeps_to_its_connections_however_many_streams(postgres_url, most):
    gate, texts, seen = trio.Event(), [], set()

    async def follow():
        run = await lab.start()
        seen.update(query(postgres_url, f"SELECT pid {OURS}"))
        texts.append(text_of(await collect(run.follow())))

    limits = spectre.Limits(max_store_connections=most)
    async with open_lab(["a", gate, DONE], store=postgres_url, limits=limits) as lab:
        await listening(postgres_url, 1)
        async with trio.open_nursery() as nursery:
            for _ in range(40):
                nursery.start_soon(follow)
            gate.set()
    assert (len(seen) <= most + 1, texts) == (True, ["a"] * 40)  # One more listens.

    async def none_is_left():
        return query(postgres_url, f"SELECT pid {OURS}") == []

    await until(none_is_left)


async def test_no_transaction_is_ever_left_waiting_for_a_runtime(postgres_server, postgres_url):
    """So a Runtime that freezes at any moment holds no lock."""
    waiting = f"SELECT query {OURS} AND xact_start IS NOT NULL AND state <> 'active'"
    with Relay(postgres_server.port, round_trip=0.04) as relay:
        url = postgres_url.replace(str(postgres_server.port), str(relay.port))
        async with open_lab(["a", 0.1, DONE], store=url, limits=LIMITS) as lab:
            await lab.runtime.set_allowance(spectre.Allowance(total_tokens=10**6))

            async def use():
                await lab.generate(run_id="r")
                assert [await lab.user.prune() for _ in await lab.user.runs()] == [1]
                nursery.cancel_scope.cancel()

            with psycopg.connect(postgres_url, autocommit=True) as onlooker:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(use)
                    while True:
                        assert onlooker.execute(waiting).fetchall() == []
                        await trio.sleep(0.005)


@pytest.mark.parametrize(
    ("rate", "labels"),
    [
        (None, {}),
        (spectre.Rate(requests=10, tokens=10_000, concurrent=2), {}),
        (None, {"tenant": "acme"}),
    ],
    ids=["plain", "under a rate that has room", "labelled"],
)
async def test_a_lone_run_makes_one_read_and_two_writes(postgres_url, monkeypatch, rate, labels):
    async with open_lab(fake=Fake(["a", DONE], rate=rate), store=postgres_url) as lab:
        batches, calls = lab.engine.store._batches, []
        submit = batches._submit

        async def count(lane, order):
            if "_repeat" not in trio.lowlevel.current_task().name:
                calls.append("read" if lane is batches._reads else "write")
            return await submit(lane, order)

        monkeypatch.setattr(batches, "_submit", count)
        await lab.generate(run_id="r", labels=labels)
    assert calls == ["read", "write", "write", "write"]  # The last gives up the lease.


async def test_a_row_that_another_program_has_locked_holds_a_batch_up_only_once(postgres_url):
    async with open_lab(["a", DONE], store=postgres_url) as lab:
        for run_id in "abcdef":
            await lab.generate(run_id=run_id)
        uids = [uid for (uid,) in query(postgres_url, "SELECT uid FROM spectre.runs")]
    changes = [Change() for _ in uids]
    for change, uid in zip(changes, uids, strict=True):
        change.add(statements.RELEASE_RUNS, uid, owner=uid)
    query(postgres_url, "UPDATE spectre.runs SET owner = uid RETURNING 1")
    with (
        psycopg.connect(postgres_url) as other,
        contextlib.closing(PostgreSQL(postgres_url, 1)) as db,
    ):
        db.open()
        other.execute("SELECT 1 FROM spectre.runs WHERE uid <> %s FOR UPDATE", [uids[0]])
        # Waiting two seconds for each of the five rows would pass this.
        with trio.fail_after(9):
            assert await trio.to_thread.run_sync(db.write, changes) == {1, 2, 3, 4, 5}
            await trio.lowlevel.checkpoint()


async def test_a_server_that_goes_silent_is_hung_up_on(postgres_server, postgres_url):
    with Relay(postgres_server.port) as relay:
        url = postgres_url.replace(str(postgres_server.port), str(relay.port))
        limits = spectre.Limits(commit_timeout=1, max_store_connections=1)
        async with open_lab(["a", DONE], store=url, limits=limits) as lab:
            relay.round_trip = 3600
            assert (await raised(lab.user.runs())).code == "store_unavailable"
            relay.round_trip = 0

            async def works():
                with contextlib.suppress(spectre.SpectreError):
                    return await lab.generate()

            with trio.fail_after(30):
                await until(works)


@pytest.mark.parametrize("bad", ["a\0b", "\udcff", object()], ids=["NUL", "surrogate", "object"])
async def test_a_value_that_cannot_be_kept_fails_only_its_own_write(postgres_url, bad):
    failed = []

    async def write(name):
        try:
            await runtime._engine.store.write(leases.extend, Lease(name, 1))
        except (spectre.SpectreError, UnicodeError, TypeError) as error:
            assert not getattr(error, "retryable", False)  # noqa: PT017
            failed.append(name)

    async with spectre.open_runtime(store=postgres_url) as runtime, trio.open_nursery() as nursery:
        for name in ["good-1", "good-2", bad, "good-3", "good-4"]:
            nursery.start_soon(write, name)
    assert failed == [bad]
    assert query(postgres_url, "SELECT count(*) FROM spectre.leases") == [(4,)]


async def test_any_text_comes_back_from_another_runtime_as_it_was(postgres_url):
    text, name = "a\0'); DROP TABLE runs; --\u2028🐢", "'; -- %s ? $1 🐢"
    async with open_lab([text, DONE], store=postgres_url) as lab:
        result = await lab.runtime.instance(name).generate(text, model="lab/m", run_id=name)
    async with spectre.open_runtime(store=postgres_url) as runtime:
        assert await runtime.instance(name).run(name).result() == result
    assert result.text == text


async def test_a_key_and_an_id_too_long_to_index_are_refused_with_the_cure(postgres_url):
    name = "".join(chr(0x20000 + n * 7919 % 40_000) for n in range(512))
    async with open_lab(["a", DONE], store=postgres_url) as lab:
        user = lab.runtime.instance(name)
        error = await raised(user.generate("hi", model="lab/m", run_id=name[::-1]))
        assert ("shorten the key" in error.message, error.retryable) == (True, False)
        assert lab.fake.calls == []
        assert (await user.generate("hi", model="lab/m", run_id=name[::-1][:150])).text == "a"


async def test_a_server_that_only_reads_is_left_for_one_that_writes(postgres_server):
    url = postgres_server.url(name := postgres_server.new_database())
    async with spectre.open_runtime(store=url):
        pass
    alter = f"ALTER DATABASE {name} SET default_transaction_read_only ="
    query(postgres_server.url(), f"{alter} on")
    async with open_lab(["a", DONE], store=url) as lab:
        assert "read-only" in (await raised(lab.generate())).message
        assert lab.fake.calls == []
        query(postgres_server.url(), f"{alter} off")
        try:
            result = await lab.generate()
        except spectre.SpectreError:  # Upkeep had connected again before the change.
            result = await lab.generate()
    assert result.text == "a"


@pytest.mark.parametrize(("default", "used"), [("off", "on"), ("remote_apply", "remote_apply")])
async def test_a_commit_always_waits_for_the_disk(postgres_url, default, used):
    url = f"{postgres_url}?options=-csynchronous_commit%3D{default}"
    async with spectre.open_runtime(store=url) as runtime:
        setting = "text DEFAULT current_setting('synchronous_commit')"
        query(url, f"ALTER TABLE spectre.spending_limits ADD COLUMN setting {setting}")
        await runtime.set_allowance(None)
    assert query(url, "SELECT DISTINCT setting FROM spectre.spending_limits") == [(used,)]


async def test_the_store_outlives_a_reconnect_with_no_file_descriptor_left(
    postgres_url, monkeypatch
):
    def connect(**_options):
        """Older versions of psycopg wait with epoll, and let its error through."""
        raise OSError(errno.EMFILE, "Too many open files")

    limits = spectre.Limits(commit_timeout=3)
    async with open_lab(["a", DONE], store=postgres_url, limits=limits) as lab:
        with monkeypatch.context() as patch:
            patch.setattr(psycopg, "connect", connect)
            with psycopg.Connection.connect(postgres_url) as connection:
                connection.execute(f"SELECT pg_terminate_backend(pid, 1000) {OURS}")
            assert "Too many open files" in (await raised(lab.generate())).message
        assert (await lab.generate()).text == "a"
