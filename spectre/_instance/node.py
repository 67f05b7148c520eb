"""The state of one Runtime: its supervisors, the Runs that it owns, and its capacity."""

import contextlib
import heapq
import logging
import math
import secrets
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from typing import TypeVar

import trio

from spectre._catalog.catalog import Catalog
from spectre._instance.observers import ObserverLane
from spectre._instance.supervisor import Caller, Job, Supervisor
from spectre._session import audio
from spectre._session.endings import crash, supervise
from spectre._session.mailbox import InterruptHalt
from spectre._session.session import Session
from spectre._session.tenure import Services, Tenure
from spectre._store.commands import FOR_OWNER
from spectre._store.database import StoreError
from spectre._store.records import Lease
from spectre._values.errors import Dispatch, SpectreError
from spectre._values.limits import Limits, Retry

_T = TypeVar("_T")
_log = logging.getLogger("spectre")


def runtime_closed() -> SpectreError:
    return SpectreError(
        "runtime_closed",
        "the Runtime is closed: use its handles inside the `open_runtime` block, in the process "
        "that opened it",
    )


def _no_span(_first: Session) -> AbstractContextManager[None]:
    return contextlib.nullcontext()


class Node:
    def __init__(self, services: Services, catalog: Catalog, limits: Limits, retry: Retry) -> None:
        self.services = services
        self.store = services.store
        self.watches = services.watches
        self.catalog = catalog
        self.limits = limits
        self.retry = retry
        self.lease = Lease(secrets.token_hex(12), limits.lease)
        self.token = trio.lowlevel.current_trio_token()
        self.tenures: dict[str, Tenure] = {}
        self.slots: set[str] = set()
        """The Runs that hold a slot: every tenure, and those being admitted or adopted."""
        self.expiring: list[tuple[float, str, str]] = []
        """For the memory store: when each ended Run is dropped, its uid and its key."""
        self.idle_keys: OrderedDict[str, None] = OrderedDict()
        self.expires_sooner = trio.lowlevel.ParkingLot()
        self.lane = ObserverLane()
        self.span: Callable[[Session], AbstractContextManager[None]] = _no_span
        self.has_owned = False
        self.draining = False
        self.adopts = True
        """A command that is about to exit would send another's Run, only to cut it."""
        self.doubt = trio.Event()
        """Set when the store may say that we own a Run that we do not tend, or the reverse."""
        self.commanded = trio.Event()
        self.heard_at = -math.inf
        """When the store last carried an announcement here. SQLite and poolers never do."""
        self.vacated = trio.lowlevel.ParkingLot()
        self.serving = trio.Event()
        self._supervisors: dict[str, Supervisor] = {}
        self._nursery: trio.Nursery | None = None
        self.close_requested = trio.Event()

    def check_open(self) -> None:
        if self.services.closing:
            raise runtime_closed()

    @property
    def may_adopt(self) -> bool:
        return self.adopts and not (self.draining or self.services.closing)

    def hear(self, uids: list[str]) -> None:
        self.heard_at = trio.current_time()
        for word in uids:
            if (uid := word.removesuffix(FOR_OWNER)) not in self.tenures:
                self.watches.announce(uid)
            elif uid != word:
                self.commanded.set()

    @trio.lowlevel.enable_ki_protection
    async def serve(self) -> None:
        """Hold the supervisors. Returns after `close`, once every Run is ended or handed over."""
        async with trio.open_nursery() as self._nursery:
            self.serving.set()
            await self.close_requested.wait()

    @trio.lowlevel.enable_ki_protection
    def close(self) -> None:
        self.services.closing = True
        for tenure in self.tenures.values():
            tenure.mailbox.stop(InterruptHalt())
        self.watches.announce_all()
        self.close_requested.set()

    @trio.lowlevel.enable_ki_protection
    def post(self, key: str, job: Job) -> None:
        self.check_open()
        assert self._nursery is not None
        if (supervisor := self._supervisors.get(key)) is None:
            supervisor = self._supervisors[key] = Supervisor(key)
            self._nursery.start_soon(self._supervise, supervisor)
        supervisor.post(job)

    @trio.lowlevel.enable_ki_protection
    async def _supervise(self, supervisor: Supervisor) -> None:
        try:
            await supervisor.serve(lambda: self.doubt.set())
        finally:
            del self._supervisors[supervisor.key]

    @trio.lowlevel.enable_ki_protection
    async def ask(self, key: str, work: Callable[[Supervisor, Caller[_T]], Awaitable[None]]) -> _T:
        """Have the key's supervisor do something that must not be left half done."""
        await trio.lowlevel.checkpoint_if_cancelled()
        caller: Caller[_T] = Caller()

        async def job(supervisor: Supervisor) -> None:
            try:
                await work(supervisor, caller)
            except SpectreError as error:
                if isinstance(error, StoreError):
                    self.doubt.set()
                caller.refuse(error)
            except Exception as error:  # noqa: BLE001 - the caller must not wait for ever
                self.doubt.set()
                caller.refuse(crash(error))
            except SystemExit as order:  # from an api_key function, which the caller supplied
                caller.refuse(order)

        self.post(key, job)
        return await caller.wait()

    def no_room(self, supervisor: Supervisor) -> SpectreError | None:
        limits = self.limits
        if self.draining:
            code, problem = "runtime_closed", "the Runtime is draining: send new calls elsewhere"
        elif len(self.slots) >= limits.max_streams:
            code = "stream_capacity_exhausted"
            problem = f"{limits.max_streams} streams are open: wait, or raise max_streams"
        elif supervisor.slots >= limits.max_streams_per_instance:
            code = "stream_capacity_exhausted"
            problem = (
                f"this key has {supervisor.slots} streams open: wait, or raise "
                "max_streams_per_instance"
            )
        else:
            return None
        return SpectreError(code, problem, dispatch=Dispatch.NOT_SENT, retryable=True)

    @contextlib.contextmanager
    def slot(self, supervisor: Supervisor, uid: str) -> Iterator[None]:
        self.slots.add(uid)
        self.has_owned = True
        supervisor.slots += 1
        try:
            yield
        finally:
            supervisor.slots -= 1
            self.slots.remove(uid)
            self.vacated.unpark_all()

    async def own(self, supervisor: Supervisor, first: Session) -> None:
        """Drive a Run's epochs.

        Nothing is awaited once the last has published its ending, so whoever sees that ending
        finds the slot free.
        """
        tenure, uid = first.tenure, first.tenure.claim.uid
        self.tenures[uid] = tenure
        supervisor.tenures.add(tenure)
        if self.services.closing or supervisor.crashed:
            tenure.mailbox.stop(InterruptHalt())
        session: Session | None = first
        tenure.session = first
        try:
            with self.span(first):
                while session is not None:
                    tenure.session = session
                    session = await supervise(session)
                    self.lane.ending(tenure.session)
        finally:
            del self.tenures[uid]
            supervisor.tenures.remove(tenure)
            last = tenure.session
            del tenure.session
            if tenure.audio is not None:
                audio.release(tenure.audio)
        if (ending := last.transcript.ending) is None:
            self.doubt.set()
            return
        _log.info("run %s: %s", uid, ending.error.code if ending.error else "completed")
        if not self.store.durable:
            due = trio.current_time() + last.spec.limits.retention
            heapq.heappush(self.expiring, (due, uid, tenure.key))
            if self.expiring[0][1] == uid:
                self.expires_sooner.unpark_all()
