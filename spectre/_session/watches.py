"""Wakes those in this process who wait on a Run, and bounds their number."""

import math

import trio

from spectre._values.errors import SpectreError


class Watch:
    """Remembers a change until it is waited for, so none is lost between a look and a wait."""

    def __init__(self, watches: "Watches", uid: str, *, text: bool, seated: bool) -> None:
        self.uid = uid
        self.text = text
        self.seated = seated
        self.closed = False
        self._watches = watches
        self._changed = trio.Event()

    def wake(self) -> None:
        self._changed.set()

    async def wait(self, at_most: float = math.inf) -> None:
        with trio.move_on_after(at_most):
            await self._changed.wait()
        self._changed = trio.Event()

    def close(self) -> None:
        self.closed = True
        self._watches.remove(self)

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()


class Watches:
    def __init__(self) -> None:
        self._by_run: dict[str, list[Watch]] = {}

    def add(self, uid: str, *, seats: int | None, text: bool = False) -> Watch:
        """Result waiters and followers share `seats`. A command that awaits its effect has none."""
        watches = self._by_run.get(uid, [])
        if seats is not None and sum(watch.seated for watch in watches) >= seats:
            raise SpectreError(
                "too_many_waiters",
                f"this Run already has {seats} waiters and followers here: share one among your "
                "readers, or raise max_waiters",
            )
        watch = Watch(self, uid, text=text, seated=seats is not None)
        self._by_run[uid] = [*watches, watch]
        return watch

    def remove(self, watch: Watch) -> None:
        if others := [other for other in self._by_run.pop(watch.uid, ()) if other is not watch]:
            self._by_run[watch.uid] = others

    def announce(self, uid: str, *, only_text: bool = False) -> None:
        for watch in self._by_run.get(uid, ()):
            if watch.text or not only_text:
                watch.wake()

    def announce_all(self) -> None:
        for uid in self._by_run:
            self.announce(uid)
