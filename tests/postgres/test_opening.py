import logging
import subprocess
import traceback
from urllib.parse import quote

import pytest
import trio

import spectre
from tests.support.fake import DONE, MODEL, open_lab
from tests.support.postgres import query

pytestmark = pytest.mark.postgres

TABLES = "SELECT schemaname, tablename FROM pg_tables WHERE schemaname IN ('public', 'spectre')"


async def filled(url):
    async with open_lab(["kept", DONE], store=url) as lab:
        assert (await lab.generate(run_id="r")).text == "kept"


async def refusal_to_open(url):
    with pytest.raises(spectre.SpectreError) as caught:
        async with spectre.open_runtime(store=url):
            pass
    return caught.value


@pytest.fixture
def as_role(postgres_server, postgres_url):
    """The same database, for a role that has been granted nothing."""
    query(postgres_url, f"CREATE ROLE humble LOGIN PASSWORD '{postgres_server.password}'")
    yield postgres_url.replace("tester", "humble")
    query(postgres_url, "DROP OWNED BY humble CASCADE; DROP ROLE humble")


async def test_runtimes_that_start_together_share_one_new_schema(postgres_url):
    async with trio.open_nursery() as nursery:
        for _ in range(8):
            nursery.start_soon(filled, postgres_url)
    assert query(postgres_url, "SELECT count(*) FROM spectre.attempts") == [(1,)]
    assert query(postgres_url, "SELECT count(*) FROM spectre.spectre_schema") == [(1,)]


async def test_the_hosts_own_tables_are_left_alone(postgres_server):
    url = postgres_server.url(postgres_server.new_database())
    query(url, "CREATE TABLE runs (miles int); INSERT INTO runs VALUES (26)")
    await filled(url)
    assert [table for table in query(url, TABLES) if table[0] == "public"] == [("public", "runs")]
    assert query(url, "SELECT * FROM runs") == [(26,)]


async def test_a_newer_schema_is_refused_untouched(postgres_url):
    await filled(postgres_url)
    versions = query(postgres_url, "UPDATE spectre.spectre_schema SET version = 99 RETURNING *")
    assert (await refusal_to_open(postgres_url)).code == "store_too_new"
    assert query(postgres_url, "SELECT * FROM spectre.spectre_schema") == versions


async def test_another_programs_schema_of_that_name_is_refused_untouched(postgres_url):
    query(postgres_url, "CREATE SCHEMA spectre CREATE TABLE ghosts (name text)")
    assert (await refusal_to_open(postgres_url)).code == "store_invalid"
    assert query(postgres_url, TABLES) == [("spectre", "ghosts")]


def encoded(server, encoding):
    name = f"in_{encoding.lower()}"
    query(server.url(), f"CREATE DATABASE {name} TEMPLATE template0 ENCODING '{encoding}'")
    return server.url(name)


async def test_a_database_that_cannot_hold_every_character_is_refused_untouched(postgres_server):
    error = await refusal_to_open(url := encoded(postgres_server, "LATIN1"))
    assert (error.code, "LATIN1" in error.message) == ("store_invalid", True)
    assert query(url, TABLES) == []


async def test_a_database_with_no_encoding_holds_every_character(postgres_server):
    async with open_lab(["🙂", DONE], store=encoded(postgres_server, "SQL_ASCII")) as lab:
        user = lab.runtime.instance("zoë🙂")
        await user.generate("🙂", model=MODEL, run_id="é🙂")
        assert [status.id for status in await user.runs()] == ["é🙂"]
        assert (await user.run("é🙂").result()).text == "🙂"


async def test_a_role_needs_only_to_own_the_schema(postgres_url, as_role):
    assert 'own a schema named "spectre"' in (await refusal_to_open(as_role)).message
    query(postgres_url, "CREATE SCHEMA spectre AUTHORIZATION humble")
    await filled(as_role)


async def test_a_role_that_may_not_use_the_store_is_told_the_cure(postgres_url, as_role):
    await filled(postgres_url)
    assert 'own a schema named "spectre"' in (await refusal_to_open(as_role)).message


async def test_a_dump_of_the_schema_is_a_whole_backup(postgres_server, postgres_url):
    def run(program, *arguments, **options):
        command = [postgres_server.programs / program, *arguments]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout

    await filled(postgres_url)
    dump = run("pg_dump", "--schema=spectre", "--format=custom", postgres_url)
    with postgres_server.empty() as url:
        run("pg_restore", "--single-transaction", f"--dbname={url}", input=dump)
        async with open_lab(["new", DONE], store=url) as lab:
            assert [(await lab.generate(run_id=name)).text for name in "rs"] == ["kept", "new"]


def all_that_shows(error):
    """Error trackers follow `__context__` even where a traceback would not."""
    assert (error.__cause__, error.__context__) == (None, None)
    return repr(error) + "".join(traceback.format_exception(error))


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://tester:hunter2@{at}/postgres",
        "postgres://tester:hunter2@{at}/hunter",
        "postgresql://tester@{at}/postgres?password=hunter2",
        "postgresql://tester:hunter2@{at}/postgres?sslmode=sometimes",
        "postgresql://tester:hunter2@{at}/postgres?connect_timeout=soon",
        "postgresql://tester:hunter2@{at}/postgres?colour=red",
        "postgresql://tester:hunter2@{at}/postgres?sslmode",
        "postgresql://tester:hunter2%@{at}/postgres",
        "postgresql://tester:hunter2%ff@{at}/postgres",
        "postgresql://tester:hunter2%00@{at}/postgres",
        "postgresql://tester:hunter2\udcff@{at}/postgres",
        "postgresql://tester:hunter2 x@{at}/postgres",
        "postgresql://tester:x#hunter2?@{at}/postgres",
        "postgresql://tester:x@hunter2@{at}/postgres",
        "postgresql://127.0.0.1:hunter2/x@{at}/postgres",
        "postgresql://127.0.0.1:hunter2\0@{at}/postgres",
        "postgresql://127.0.0.1:hunter2/postgres",
        "postgresql://tester:hunter2@[::1/postgres",
        "postgresql://tester:hunter2@a..b/postgres",
        "postgresql://tester@{at}/postgres&password=hunter2",
        "postgresql://tester@{at}/postgres?application_name=a;password=hunter2",
        "postgresql+psycopg://tester:hunter2@{at}/postgres",
    ],
    ids=ascii,
)
async def test_a_refused_url_never_shows_its_password(url, postgres_server, caplog):
    caplog.set_level(logging.DEBUG)
    error = await refusal_to_open(url.format(at=f"127.0.0.1:{postgres_server.port}"))
    assert error.code in ("store_unavailable", "invalid_request")
    assert "hunter2" not in all_that_shows(error) + caplog.text


async def test_any_password_works_and_is_not_shown_when_the_store_goes(
    postgres_url, postgres_server, as_role, caplog
):
    caplog.set_level(logging.DEBUG)
    password = "hunter2 @/:?#%é"
    query(postgres_url, f"ALTER ROLE humble PASSWORD '{password}'")
    query(postgres_url, "CREATE SCHEMA spectre AUTHORIZATION humble")
    url = as_role.replace(postgres_server.password, quote(password, safe=""))
    async with open_lab(["a", DONE], store=url) as lab:
        run = await lab.start()
        await run.result()
        query(postgres_url, "ALTER ROLE humble NOLOGIN")
        end = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'humble'"
        query(postgres_url, end)
        error = await lab.failure()
        shown = repr([lab.runtime, lab.user, run, lab.engine.store])
    assert error.code == "store_unavailable"
    assert "hunter2" not in shown + all_that_shows(error) + caplog.text


async def test_a_database_that_publishes_all_its_tables_takes_a_store(postgres_server):
    url = postgres_server.url(postgres_server.new_database())
    query(url, "CREATE PUBLICATION everything FOR ALL TABLES")
    async with open_lab(["kept", DONE], store=url) as lab:
        assert (await lab.generate()).text == "kept"
        assert await lab.user.prune() == 1
    keyless = """SELECT relname FROM pg_class WHERE relnamespace = 'spectre'::regnamespace
        AND relkind = 'r' AND relreplident <> 'f'
        AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = pg_class.oid AND indisprimary)"""
    assert query(url, keyless) == []
