import threading

import pytest

import spectre
from spectre._store.store import Store
from tests.support.fake import HANG, MODEL, open_lab

pytestmark = pytest.mark.sqlite_only


@pytest.mark.parametrize("method", ["prepare", "explain"])
async def test_the_lease_is_renewed_while_a_request_is_compiled(method, tmp_path, monkeypatch):
    renewed, commit = threading.Event(), Store.commit_from_a_thread

    def noting(store, change):
        commit(store, change)
        renewed.set()

    def expiry():
        return lab.engine.store.read(lambda tx: tx.all("SELECT expires_at FROM leases"))

    monkeypatch.setattr(Store, "commit_from_a_thread", noting)
    limits = spectre.Limits(lease=1)
    async with open_lab(["a", HANG], store=tmp_path / "runs.db", limits=limits) as lab:
        stream = await lab.stream()
        await anext(reader := aiter(stream))
        adapter = lab.engine.catalog.sources["lab"].adapter
        compile_now, before = adapter.compile, await expiry()
        # Compiling holds the loop until a renewal has been committed.
        adapter.compile = lambda request: renewed.wait(60) and compile_now(request)
        getattr(lab.runtime, method)("hi", model=MODEL)
        assert renewed.is_set()
        assert await expiry() > before
        await reader.aclose()


async def test_the_lease_is_renewed_during_many_short_compilations(tmp_path, monkeypatch):
    renewed = threading.Event()
    monkeypatch.setattr(Store, "commit_from_a_thread", lambda *_: renewed.set())
    async with open_lab([HANG], store=tmp_path / "runs.db", limits=spectre.Limits(lease=3)) as lab:
        await lab.start()
        adapter = lab.engine.catalog.sources["lab"].adapter
        compile = adapter.compile
        monkeypatch.setattr(adapter, "compile", lambda one: (renewed.wait(0.05), compile(one))[1])
        for _ in range(100):
            lab.runtime.prepare("Hi", model=MODEL)
    assert renewed.is_set()
