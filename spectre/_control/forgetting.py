"""Erasing all that is stored under one key."""

import attrs
import trio

from spectre._control.accounts import Accounts
from spectre._control.commands import Commands
from spectre._ownership.lifecycle import Lifecycle
from spectre._run.capacity import Capacity
from spectre._store import balances, forgetting
from spectre._store.records import Cancel
from spectre._store.store import Store
from spectre._store.watches import Watches

_PAGE = 64
_SECONDS_FOR_RECEIPTS = 5.0


@attrs.frozen
class Forgetting:
    """Each step can be repeated, so a second call finishes one that was cut off."""

    _store: Store
    _lifecycle: Lifecycle
    _watches: Watches
    _commands: Commands
    _accounts: Accounts
    _capacity: Capacity

    async def forget(self, key: str) -> None:
        store, is_gone = self._store, False
        while not is_gone:  # Another `forget` may end first, and so let new Runs in.
            self._lifecycle.check_open()
            await store.write(balances.refuse_new_runs, key)
            self._capacity.stop_gatherers(key)
            await self._end_runs(key)
            await self._await_receipts(key)
            await self._accounts.prune(key, None)
            await self._unname_ledger(key)
            is_gone = await store.write(forgetting.erase_key, key)
        await store.scrub()

    async def _end_runs(self, key: str) -> None:
        """All are cancelled before any is waited for, so that no more is spent meanwhile."""
        live: list[str] = []
        while page := await self._store.read(
            forgetting.live_runs, key, live[-1] if live else "", _PAGE
        ):
            await self._commands.cancel_each(page, Cancel("its key is being forgotten"))
            live += page
        await self._commands.await_endings(
            live, "its key is not forgotten yet, and its new Runs are refused: call `forget` again"
        )

    async def _await_receipts(self, key: str) -> None:
        """The sink gets a moment to take the last ones. Those that it does not take are deleted."""
        with self._watches.add("") as watch, trio.move_on_after(_SECONDS_FOR_RECEIPTS):
            await watch.until(
                lambda: self._store.read(forgetting.has_no_receipts, key), _SECONDS_FOR_RECEIPTS
            )

    async def _unname_ledger(self, key: str) -> None:
        await self._accounts.resolve_held(key, billed=True)
        uids: list[str] = []
        query = forgetting.in_ledger(key)
        await self._store.scan(query, lambda found: uids.extend(uid for (uid,) in found))
        for start in range(0, len(uids), _PAGE):
            self._lifecycle.check_open()
            await self._store.write(forgetting.unname_attempts, key, uids[start : start + _PAGE])
