"""Pruning a SQLite store that has no room to grow."""

import os
import resource

from tests.support.fake import DONE, open_lab, raised


async def test_a_store_whose_file_cannot_grow_is_pruned_and_then_takes_calls(tmp_path):
    async with open_lab(["a", DONE], store=tmp_path / "runs.db") as lab:
        for _ in range(4):
            await lab.generate(os.urandom(100_000).hex())
        await lab.engine.store.read(lambda tx: tx.all("PRAGMA max_page_count = 1"))
        prompt = os.urandom(100_000).hex()
        assert "prune" in (await lab.failure(prompt)).message
        assert await lab.user.prune() == 4
        assert (await lab.generate(prompt)).text == "a"


async def test_a_prune_with_no_room_for_its_journal_says_what_to_do(tmp_path):
    async with open_lab(["a", DONE], store=tmp_path / "runs.db") as lab:
        await lab.generate(run_id="r")
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        full = (tmp_path / "runs.db-wal").stat().st_size
        resource.setrlimit(resource.RLIMIT_FSIZE, (full, usual[1]))
        try:
            error = await raised(lab.user.prune())
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        assert error.code == "store_unavailable"
        assert "free some space outside the store" in error.message
        assert (await lab.user.run("r").result()).text == "a"
        assert await lab.user.prune() == 1
