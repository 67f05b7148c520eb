import contextlib
import sqlite3
import stat
from pathlib import Path

import pytest
import trio

import spectre
from spectre._store import sqlite
from spectre.receipts import SQLiteSink
from tests.support.chat import answer, frame, open_chat
from tests.support.fake import DONE, Fake, collect, open_lab, raised


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


def query(path, sql):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(sql).fetchall()


async def filled(path):
    async with open_lab(["kept", DONE], store=path) as lab:
        await lab.generate(run_id="r")


async def refusal_to_open(path):
    with pytest.raises(spectre.SpectreError) as caught:
        async with spectre.open_runtime(store=path):
            pass
    return caught.value


async def test_the_intent_is_durable_before_the_request_and_the_outcome_before_its_event(path):
    phases = []

    async def handler(request, reply):
        phases.extend(query(path, "SELECT phase FROM runs"))
        await answer("a")(request, reply)

    async def guard(result):
        phases.extend(query(path, "SELECT phase FROM runs"))

    async with open_chat(handler, store=path, guards={"g": guard}) as (lab, _):
        stream = await lab.stream(guard="g")
        phases.extend(query(path, "SELECT phase FROM runs"))
        await collect(stream)
        phases.extend(query(path, "SELECT phase FROM runs"))
    assert phases == [("pending",), ("dispatched",), ("answered",), ("completed",)]


async def test_any_text_comes_back_from_another_runtime_as_it_was(path):
    text, name = "a\0'); DROP TABLE runs; --\u2028🐢", "'; -- %s ?"
    async with open_lab([text, DONE], store=path) as lab:
        result = await lab.runtime.instance(name).generate(text, model="lab/m", run_id=name)
    async with spectre.open_runtime(store=path) as runtime:
        assert await runtime.instance(name).run(name).result() == result
    assert result.text == text


async def test_a_new_store_is_private_and_holds_no_key_or_token(path):
    async with open_lab(fake=Fake([DONE], api_key="sk-very-secret"), store=path) as lab:
        stream = await lab.stream()
        await stream.result()
        files = list(path.parent.iterdir())
        assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
        stored = b"".join(file.read_bytes() for file in files)
    assert b"sk-very-secret" not in stored
    assert stream._ticket.token.encode() not in stored


async def make_foreign(path):
    query(path, "CREATE TABLE recipes (name TEXT)")


async def make_text(path):
    path.write_text("shopping list\n" * 100)


async def make_newer(path):
    await filled(path)
    query(path, "UPDATE spectre_schema SET version = version + 1")


async def make_corrupt(path):
    await filled(path)
    data = path.read_bytes()
    path.write_bytes(data[:20_000] + b"\xff" * 30_000 + data[50_000:])


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (make_foreign, "store_invalid"),
        (make_text, "store_invalid"),
        (make_newer, "store_too_new"),
        (make_corrupt, "store_corrupt"),
    ],
)
async def test_a_file_that_cannot_be_used_is_refused_untouched(path, make, code):
    await make(path)
    before = path.read_bytes()
    error = await refusal_to_open(path)
    assert error.code == code
    assert str(path) in error.message
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("name", ["missing/runs.db", "."])
async def test_a_path_that_cannot_be_a_file_is_explained(tmp_path, name):
    assert "check that its folder exists" in (await refusal_to_open(tmp_path / name)).message


async def test_a_locked_store_refuses_a_call_and_sends_nothing(path, monkeypatch):
    monkeypatch.setattr(sqlite, "_BUSY_SECONDS", 0.05)
    async with open_lab(["a", DONE], store=path) as lab:
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            error = await lab.failure()
        assert (error.code, error.kind) == ("store_unavailable", None)
        assert "locked" in error.message
        assert (lab.fake.calls, await lab.user.runs()) == ([], [])
        assert (await lab.generate()).text == "a"


async def test_a_full_disk_refuses_a_call_and_keeps_what_was_stored(path):
    await filled(path)
    async with open_lab(["a", DONE], store=path) as lab:
        # SQLite reports this limit exactly as it does a full disk.
        await lab.engine.store.read(lambda tx: tx.all("PRAGMA max_page_count = 1"))
        error = await lab.failure("long " * 50_000)
        assert error.code == "store_unavailable"
        assert "disk is full" in error.message
        assert [(run.id, run.result.text) for run in await lab.user.runs()] == [("r", "kept")]
        assert lab.fake.calls == []


async def test_a_short_outage_does_not_lose_a_paid_answer(path, monkeypatch):
    monkeypatch.setattr(sqlite, "_BUSY_SECONDS", 0.02)
    other = None

    async def handler(request, reply):
        nonlocal other
        other = sqlite3.connect(path, isolation_level=None)
        other.execute("BEGIN IMMEDIATE")
        await reply.send(frame("paid", finish="stop"))

    async with open_chat(handler, store=path) as (lab, _):
        stream = await lab.stream()
        await anext(reader := aiter(stream))
        assert (await raised(stream.result(timeout=0.2))).code == "wait_timeout"
        other.close()
        assert (await collect(reader))[-1].result.text == "paid"


async def test_runtimes_that_start_together_share_one_new_store(path):
    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(filled, path)
    assert query(path, "SELECT COUNT(*) FROM attempts") == [(1,)]


@pytest.mark.parametrize(
    "place",
    [
        "host=db dbname=app password=hunter2",
        " dbname = app password=hunter2",
        "Server=db;Database=app;Pwd=hunter2",
        "postgresql+psycopg://app:hunter2@db/app",
        "jdbc:postgresql:app?password=hunter2",
        "app:hunter2@db/app",
        "${env:DATABASE_URL}",
        Path("postgresql://app:hunter2@db/app"),
    ],
    ids=str,
)
async def test_a_connection_string_never_becomes_a_file(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(spectre.SpectreError, match="must be the path") as refusal:
        async with spectre.open_runtime(store=place):
            pass
    with pytest.raises(spectre.SpectreError, match="must be the path"):
        SQLiteSink(place)
    assert ("hunter2" in str(refusal.value), list(tmp_path.iterdir())) == (False, [])
