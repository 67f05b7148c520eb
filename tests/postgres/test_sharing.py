import contextlib
import errno
import math
import re

import psycopg
import pytest
import trio
import trio.testing

import spectre
from spectre._store.postgres import PostgreSQL
from tests.crash.scene import until
from tests.support.fake import DONE, HANG, collect, open_lab, raised, text_of
from tests.support.postgres import Pooler, query

pytestmark = pytest.mark.postgres

LIMITS = spectre.Limits(checkpoint_interval=0.02)
OURS = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'spectre'"


@contextlib.contextmanager
def writing(url):
    with contextlib.closing(PostgreSQL(url)) as database, database.transaction(writing=True) as tx:
        yield tx


async def listening(url, runtimes):
    async def all_are():
        sql = f"SELECT count(*) {OURS} AND starts_with(query, 'LISTEN') AND state = 'idle'"
        return query(url, sql) == [(runtimes,)]

    await until(all_are)


@pytest.fixture
def no_polling(monkeypatch):
    for name in ("_store.watches._POLL", "_store.watches._SLOW_POLL", "_node.commands._POLL"):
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
                assert (await anext(events)).text == "secret"
                gate.set()
                assert (await anext(events)).text == " answer"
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


async def test_both_connections_come_back_unasked(postgres_url, no_polling, monkeypatch):
    monkeypatch.setattr("spectre._store.postgres._RECONNECT_PAUSE", 0.01)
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
        (SELECT count(*) FROM pg_settings WHERE source = 'session'
            AND name NOT IN ('application_name', 'client_encoding'))"""
    with psycopg.connect(url) as one, psycopg.connect(url) as two:
        assert [c.execute(state).fetchone() for c in (one, two)] == [(0, 0, 0)] * 2


async def test_a_runtime_has_two_connections_however_many_streams(postgres_url):
    gate, texts = trio.Event(), []

    async def follow(run):
        texts.append(text_of(await collect(run.follow())))

    async with open_lab(["a", gate, DONE], store=postgres_url) as lab:
        await listening(postgres_url, 1)
        before = set(query(postgres_url, f"SELECT pid {OURS}"))
        async with trio.open_nursery() as nursery:
            for _ in range(60):
                nursery.start_soon(follow, await lab.start())
            during = set(query(postgres_url, f"SELECT pid {OURS}"))
            gate.set()
    assert (len(before), during, texts) == (2, before, ["a"] * 60)

    async def none_is_left():
        return query(postgres_url, f"SELECT pid {OURS}") == []

    await until(none_is_left)


async def test_a_frozen_writer_is_put_out_and_its_write_undone(postgres_url):
    async with open_lab(["a", DONE], store=postgres_url) as lab:
        with pytest.raises(psycopg.OperationalError), writing(postgres_url) as tx:  # noqa: PT012
            tx.all("INSERT INTO owners VALUES ('frozen', 0, 0)")
            result = await lab.generate()
    assert result.text == "a"
    assert query(postgres_url, "SELECT * FROM spectre.owners WHERE id = 'frozen'") == []


@pytest.mark.parametrize("bad", ["a\0b", "\udcff", bytearray(b"a"), "good-0"], ids=ascii)
async def test_a_value_that_cannot_be_kept_fails_only_its_own_write(postgres_url, bad):
    failed = []

    def insert(tx, name):
        tx.run("INSERT INTO owners VALUES (?, 0, 0)", name)

    async def write(name):
        try:
            await store.write(insert, name)
        except (spectre.SpectreError, UnicodeError, TypeError) as error:
            assert not getattr(error, "retryable", False)  # noqa: PT017
            failed.append(name)

    async with spectre.open_runtime(store=postgres_url) as runtime:
        store = runtime._engine.store
        await write("good-0")
        async with trio.open_nursery() as nursery:
            # They queue behind the lock, and so share a transaction.
            with writing(postgres_url):
                for name in ["good-1", "good-2", bad, "good-3", "good-4"]:
                    nursery.start_soon(write, name)
                    await trio.testing.wait_all_tasks_blocked()
        await write("good-5")
    assert failed == [bad]
    assert query(postgres_url, "SELECT count(*) FROM spectre.owners") == [(6,)]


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
def test_a_commit_always_waits_for_the_disk(postgres_url, default, used):
    url = f"{postgres_url}?options=-csynchronous_commit%3D{default}"
    with writing(url) as tx:
        assert tx.one("SHOW synchronous_commit") == (used,)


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
