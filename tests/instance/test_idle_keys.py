import pytest
import trio

import spectre
from tests.support.fake import DONE, MODEL, open_lab, raised, reset, usage


@pytest.mark.mock_clock
async def test_the_memory_store_forgets_only_idle_keys_that_nothing_binds(monkeypatch):
    monkeypatch.setattr("spectre._control.retention._IDLE_KEYS_KEPT", 1)
    async with open_lab([reset()], ["a", usage(1, 1), DONE]) as lab:
        held, *others = users = [
            lab.runtime.instance(key) for key in ("held", "bound", "old", "new")
        ]
        await others[0].set_allowance(spectre.Allowance(total_tokens=9000))
        await raised(held.generate("hi", model=MODEL))
        for user in others:
            await trio.sleep(1)
            await user.generate("hi", model=MODEL)
        await trio.sleep(100)
        spendings = [await one.spending() for one in (*users, lab.runtime)]
    assert [one.spent.total_tokens + one.held.total_tokens for one in spendings] == [5, 2, 0, 2, 11]
