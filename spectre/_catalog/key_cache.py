"""Keeping credentials until they near their expiry, with one refresh for all who need each.

A key function may choose its key by the caller's context variables. So a credential serves only
the call that fetched it, unless it has an expiry. Then it serves that call's owner, which is an
Instance key, or everyone if it says that it is shared.

The first call that finds nothing fresh does the refresh in its own task, and the others wait for
it. If that call is cancelled, one of them takes over.
"""

import copy
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from enum import Enum, auto

import attrs
import trio

from spectre._errors.error import SpectreError
from spectre._values.credential import Credential

# A credential is refreshed this many seconds before it expires. Cloud SDKs renew a token a few
# minutes before its expiry, so by then they return a new one.
_MARGIN = 60.0
_MOST_OWNERS = 10_000

Fetch = Callable[[], Awaitable[Credential | None]]


class Serves(Enum):
    UNKNOWN = auto()
    ONE_CALL = auto()
    ONE_OWNER = auto()
    EVERYONE = auto()


@attrs.frozen
class _Kept:
    credential: Credential
    expires_at: float
    refresh_at: float


@attrs.define
class _Refresh:
    done: trio.Event = attrs.Factory(trio.Event)
    failure: SpectreError | None = None


@attrs.define
class KeyCache:
    """Cached credentials, by owner.

    `_serves` records how widely the last credential could be shared. It decides which callers wait
    for one refresh together, and which fetch their own.
    """

    _serves: Serves = Serves.UNKNOWN
    _kept: OrderedDict[Hashable, _Kept] = attrs.Factory(OrderedDict)
    _refreshes: dict[Hashable, _Refresh] = attrs.Factory(dict)

    def _valid(self, owner: Hashable) -> _Kept | None:
        """The owner's credential or the shared one, if it has not expired. It may be due for a
        refresh.
        """
        found = (self._kept.get(owner), self._kept.get(Serves.EVERYONE))
        return next((kept for kept in found if kept and time.time() < kept.expires_at), None)

    def keep(self, owner: Hashable, credential: Credential | None) -> None:
        self._kept.pop(owner, None)
        self._kept.pop(Serves.EVERYONE, None)
        if credential is None or (expires_at := credential.expires_at) is None:
            self._serves = Serves.ONE_CALL
            return
        self._serves = Serves.EVERYONE if credential.shared else Serves.ONE_OWNER
        refresh_at = expires_at - min(_MARGIN, (expires_at - time.time()) / 2)
        kept = _Kept(credential, expires_at, refresh_at)
        self._kept[Serves.EVERYONE if credential.shared else owner] = kept
        if len(self._kept) > _MOST_OWNERS:
            self._kept.popitem(last=False)

    def drop(self, owner: Hashable, refused: Credential | None) -> None:
        """Forget a credential that the provider refused, unless it has already been replaced.

        So when many calls are refused together, only the first causes a refresh.
        """
        for whose in (owner, Serves.EVERYONE):
            if (kept := self._kept.get(whose)) and kept.credential is refused:
                del self._kept[whose]

    async def get(
        self, owner: Hashable, fetch: Fetch, deadline: float, too_slow: SpectreError
    ) -> Credential | None:
        """The owner's credential, refreshed if that is due.

        If the refresh fails with a retryable error, the old credential is used until it expires.
        """
        error = too_slow
        with trio.move_on_at(deadline):
            try:
                return await self._get(owner, fetch)
            except SpectreError as failure:
                error = failure
        if error.retryable and (kept := self._valid(owner)):
            return kept.credential
        raise error

    async def _get(self, owner: Hashable, fetch: Fetch) -> Credential | None:
        while True:
            group = owner if self._serves is Serves.ONE_OWNER else Serves.EVERYONE
            refresh = self._refreshes.get(group)
            if (kept := self._valid(owner)) and (refresh or time.time() < kept.refresh_at):
                return kept.credential
            if self._serves is Serves.ONE_CALL:
                self.keep(owner, credential := await fetch())
                return credential
            if refresh is None:
                return await self._refresh(group, owner, fetch)
            await refresh.done.wait()
            if refresh.failure is not None:
                raise copy.copy(refresh.failure)

    async def _refresh(self, group: Hashable, owner: Hashable, fetch: Fetch) -> Credential | None:
        refresh = self._refreshes[group] = _Refresh()
        try:
            self.keep(owner, credential := await fetch())
            return credential
        except SpectreError as error:
            # Until one fetch has succeeded, it is unknown whether callers share a credential. A
            # permanent failure may then concern this caller alone, so the others try for
            # themselves.
            if error.retryable or self._serves is not Serves.UNKNOWN:
                refresh.failure = error
            raise
        finally:
            del self._refreshes[group]
            refresh.done.set()
