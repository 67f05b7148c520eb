"""The one place where a Runtime's parts are made, joined, started and stopped.

    open_runtime
    └── `_serve`, shielded from the caller's cancellation
        ├── one task for each periodic duty, and for each line in which a Run is queued
        ├── one task for each tool server
        └── the supervisor
            └── one task for each Run, and for each command

Each part is given the others that it uses, and none is given the Engine.
"""

import contextlib
import functools
import logging
import math
import sys
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

import trio

from spectre._admission.admission import Admission
from spectre._admission.requests import Requests
from spectre._api.calls import KeyCalls
from spectre._catalog.catalog import Catalog
from spectre._control.accounts import Accounts
from spectre._control.approvals import Approvals
from spectre._control.commands import Commands
from spectre._control.conversations import Conversations
from spectre._control.forgetting import Forgetting
from spectre._control.reading import Reading
from spectre._control.retention import Retention
from spectre._errors import checks
from spectre._errors.crashes import crash
from spectre._errors.error import SpectreError
from spectre._instance.instances import Instances
from spectre._jobs.runner import Jobs
from spectre._observing.observers import Observers
from spectre._observing.receipts import ReceiptDelivery
from spectre._ownership.adoption import Adoption
from spectre._ownership.checkpoints import Checkpoints
from spectre._ownership.lease import LeaseKeeper, new_lease
from spectre._ownership.lifecycle import Lifecycle
from spectre._request.options import Options, checked
from spectre._request.toolbox import Toolbox
from spectre._run.capacity import Capacity
from spectre._run.histories import Histories
from spectre._run.lines import Lines
from spectre._run.live import Services
from spectre._run.review import Guard, Registry
from spectre._run.snapshot import Snapshot
from spectre._run.spans import Spans
from spectre._run.task import RunTask
from spectre._sanitize import Extension
from spectre._session.pipe import Pipe
from spectre._store import balances
from spectre._store.commands import FOR_OWNER
from spectre._store.database import StoreError
from spectre._store.opening import store_at
from spectre._store.records import ReceiptPolicy, RunSummary
from spectre._store.schema import May
from spectre._store.store import Store
from spectre._store.waiting import FOR_ANYONE
from spectre._store.watches import Watches
from spectre._values.events import EventKind
from spectre._values.labels import Labels
from spectre._values.limits import DEFAULT_LIMITS, Limits, Retry, overlay
from spectre._values.money import Allowance
from spectre._values.observation import ObservationKind
from spectre._values.provider import Provider
from spectre._values.receipts import ReceiptMode, Receipts
from spectre._values.result import Result
from spectre._values.route import Route

if TYPE_CHECKING:
    import httpx
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

_P = TypeVar("_P", bound=Pipe)

_AFTER_FAILURE = 1.0
# Seconds before a failed renewal is retried. It is short, because a Runtime that opens just after
# an outage does not know of it, and would adopt our Runs at once.
_RENEW_AGAIN = 0.25

_log = logging.getLogger("spectre")


class Engine:
    """Owns a Runtime's parts and their tasks. It takes `open_runtime`'s options.

    `allowances` are a deployment file's, by scope. They are stored before any Run begins.
    """

    def __init__(
        self,
        *,
        providers: Iterable[Provider] = (),
        routes: Iterable[Route] = (),
        store: object = None,
        limits: Limits | None = None,
        retry: Retry | None = None,
        extensions: Mapping[str, Extension] | None = None,
        guards: Mapping[str, Guard] | None = None,
        tools: object = None,
        receipts: Receipts | None = None,
        http_client: "httpx.AsyncClient | None" = None,
        tracer_provider: "TracerProvider | None" = None,
        meter_provider: "MeterProvider | None" = None,
        prices: object = None,
        allowances: Mapping[str, Sequence[Allowance]] | None = None,
        adopts: bool = True,
        may: May = May.MIGRATE,
    ) -> None:
        for name, value, kind, expected in (
            ("limits", limits, Limits, "a spectre.Limits"),
            ("retry", retry, Retry, "a spectre.Retry"),
            ("extensions", extensions, Mapping, "a dict from names"),
            ("guards", guards, Mapping, "a dict from names"),
            ("receipts", receipts, Receipts, "a spectre.receipts.Receipts"),
        ):
            if not (value is None or isinstance(value, kind)):
                raise checks.invalid(name, expected, value)
        self._limits = limits = overlay(DEFAULT_LIMITS, limits or Limits())
        self._allowances = allowances or {}
        self._in_a_hurry = False  # The block was cancelled, or left by Ctrl-C.
        self.catalog = catalog = Catalog(providers, routes, http_client, prices)
        self.store = store = store_at(store, limits, may)
        required = receipts is not None and receipts.mode is ReceiptMode.REQUIRED
        if required and not store.durable:
            problem = "required receipts need a durable store: pass store="
            raise SpectreError("invalid_request", problem)
        policy = ReceiptPolicy(required, receipts.include_text) if receipts else None
        self.tools = known = Toolbox(() if tools is None else tools)
        registry = Registry(dict(extensions or {}), dict(guards or {}), known, receipts is not None)
        self._spans = spans = _spans(tracer_provider, meter_provider, catalog, store)
        lease = new_lease(limits.lease)

        self.lifecycle = lifecycle = Lifecycle()
        self.capacity = capacity = Capacity(limits)
        self.observers = Observers()
        self._pipes = weakref.WeakSet[Pipe]()
        self._watches = watches = Watches()
        store.on_line_moved = watches.wake
        self._retention = Retention(store)
        self._histories = histories = Histories(store)
        self._lines = lines = Lines(store, watches, lease.owner)
        self.instances = instances = Instances(
            store,
            functools.partial(
                RunTask,
                services=Services(
                    store,
                    watches,
                    lines,
                    histories,
                    registry,
                    spans,
                    self._report,
                    self._end_children,
                    self._generate,
                ),
            ),
            self._report,
            lambda: keeper.request_audit(),
            lifecycle.abort,
        )
        keeper: LeaseKeeper = LeaseKeeper(lease, store, capacity, instances)
        self.keeper = keeper
        self.adoption = adoption = Adoption(
            adopts,
            store,
            catalog,
            known.names,
            limits.missing_tool_timeout,
            lifecycle,
            capacity,
            keeper,
            instances,
            watches,
            histories,
        )
        self.requests = Requests(limits, retry or Retry(), catalog, registry, lifecycle)
        self.admission = Admission(
            store, lease, policy, lifecycle, capacity, instances, spans, histories
        )
        self.reading = Reading(
            limits, lifecycle, store, watches, instances, adoption, self._retention
        )
        self.commands = Commands(
            store, lease, lifecycle, instances, self.reading, adoption, self._report
        )
        self.approvals = Approvals(
            store, lifecycle, watches, adoption, self.reading, known, self._report
        )
        self.conversations = Conversations(store, lifecycle, instances, self.commands, histories)
        self.accounts = Accounts(store, lifecycle, self.conversations)
        self.forgetting = Forgetting(
            store, lifecycle, watches, self.commands, self.accounts, capacity
        )
        self.jobs = Jobs(store, self.requests, self.admission, self.reading, self.observers)
        self._checkpoints = Checkpoints(store, instances, capacity, keeper)
        self._delivery = (
            ReceiptDelivery(receipts.sink, store, lease, limits, watches) if receipts else None
        )

    def _report(self, run: RunSummary, kind: ObservationKind | None = None) -> None:
        """Pass a commit on to the parts that it concerns. With no `kind`, an epoch has ended."""
        self.observers.report(run, kind)
        self._watches.wake(run.uid)
        if kind is ObservationKind.WAITING_COMMITTED:
            self.approvals.note_waiting()
            self.adoption.keep_context(run.uid)
        elif run.ending is not None and run.ending.kind is not EventKind.SUPERSEDED:
            limits = run.spec.limits if isinstance(run, Snapshot) else self._limits
            self._retention.keep(run, limits.retention)
            self.adoption.forget_context(run.uid)
            if kind is None:  # Otherwise the Run was only handed over.
                self._spans.ended(run.ending)

    def _end_children(self, uid: str) -> Awaitable[None]:
        return self.commands.end_children(uid)

    def own(self, pipe: _P) -> _P:
        """When the Runtime closes, whoever waits to feed or to gather the pipe is told so."""
        pipe._check_runtime = self.lifecycle.check_open
        self._pipes.add(pipe)
        return pipe

    def calls_of(self, key: str, labels: Labels = ()) -> KeyCalls:
        parts = (self.admission, self.reading, self.commands, self.approvals, self.accounts)
        return KeyCalls(key, labels, *parts)

    async def _generate(self, key: str, prompt: str, options: Mapping[str, Any]) -> Result:
        request = await self.requests.check(prompt, checked(options, Options))
        return await self.calls_of(key).result(request, None)

    def _hear(self, notices: list[str]) -> None:
        self._watches.note_notices()
        for notice in notices:
            if notice.endswith(FOR_ANYONE):
                self.adoption.sweep_soon()
            elif (uid := notice.removesuffix(FOR_OWNER)) not in self.instances.live:
                self._watches.wake(uid)
            elif uid != notice:
                self.commands.notice()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Self]:
        """An exception from the block comes out as the very same object."""
        await self.store.open(self._hear)
        try:
            for scope, allowances in self._allowances.items():
                await self.store.write(balances.declare_allowances, scope, allowances)
        except BaseException:
            await self.store.aclose()
            raise
        failure: BaseException | None = None
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._serve, serving := trio.Event())
                try:
                    with self.lifecycle.block:
                        await serving.wait()
                        yield self
                except BaseException as error:  # noqa: BLE001 - raised below, outside the group
                    failure = error
                    self._in_a_hurry = not isinstance(error, Exception | SystemExit)
                finally:
                    self._close()
        except BaseExceptionGroup as group:
            # Only a Ctrl-C or a cancellation that came while closing.
            if failure is None or isinstance(failure, trio.Cancelled):
                failure = group.exceptions[0]
        except trio.Cancelled as cancelled:
            failure = failure or cancelled
        if (failure := self.lifecycle.order_to_exit or failure) is not None:
            try:
                raise failure
            finally:
                del failure

    @trio.lowlevel.enable_ki_protection
    def _close(self) -> None:
        self.lifecycle.close()
        self.instances.close()
        self._watches.wake_all()

    @trio.lowlevel.enable_ki_protection
    async def _serve(self, serving: trio.Event) -> None:
        """Run until closed. The store and the pools close last, since Runs need them to end."""
        limits = self._limits
        with trio.CancelScope(shield=True):
            try:
                async with trio.open_nursery() as services:  # Runs use these until they end.
                    self._lines.serve_in(services)
                    for link in self.tools.links.values():
                        services.start_soon(_repeat, link.serve)
                    await self._supervise(serving)
                    services.cancel_scope.cancel()
                self.observers.close()
                for pipe in list(self._pipes):
                    pipe.interrupt()
                if self._delivery is not None:
                    await self._delivery.finish(in_a_hurry=self._in_a_hurry)
                await self.keeper.resign()
                for source in self.catalog.sources.values():
                    try:
                        with trio.move_on_after(limits.commit_timeout):
                            await source.aclose()
                    except Exception as error:  # noqa: BLE001 - an adapter's code
                        crash(error)
            finally:
                await self.store.aclose()

    async def _supervise(self, serving: trio.Event) -> None:
        """Returns once the Runtime is closed, and every Run is ended or handed over."""
        async with trio.open_nursery() as nursery:
            await nursery.start(self.instances.serve)
            async with trio.open_nursery() as duties:
                self._start_duties(duties)
                serving.set()
                await self.instances.closing.wait()
                duties.cancel_scope.cancel()

    def _start_duties(self, duties: trio.Nursery) -> None:
        limits = self._limits
        self.adoption.wait_in(duties)
        duties.start_soon(_repeat, self._spans.serve_gauges)
        duties.start_soon(_repeat, self._audit)
        duties.start_soon(_repeat, self._histories.expire_when_due)
        duties.start_soon(_repeat, self._report_progress)
        duties.start_soon(_repeat, self.adoption.sweep_when_due)
        duties.start_soon(_repeat, self.approvals.time_out_when_due)
        if self._delivery is not None:
            duties.start_soon(_repeat, self._delivery.deliver_when_due)
        if self.store.durable:
            # A jump of less than this cannot lapse a lease that is renewed on time.
            self.store.watch_clock(limits.lease * 0.6, self.keeper.renew_soon)
            duties.start_soon(_repeat, self._checkpoints.save_all, limits.checkpoint_interval)
            duties.start_soon(_repeat, self.commands.fetch_when_due)
            duties.start_soon(_repeat, self.keeper.renew_when_due, 0, _RENEW_AGAIN)
        else:
            duties.start_soon(_repeat, self._retention.expire_when_due)

    async def _audit(self) -> None:
        if await self.keeper.audit_when_due():
            self.adoption.sweep_soon()

    async def _report_progress(self) -> None:
        """Checkpoint the live Runs for observers. The memory store takes no other checkpoints."""
        await self.observers.wait_for_any()
        await trio.sleep(self._limits.progress_interval)
        await self._checkpoints.save_all()
        self.observers.progress(self.instances.live.values())


@trio.lowlevel.enable_ki_protection
async def _repeat(
    duty: Callable[[], Awaitable[None]], interval: float = 0, again: float = math.inf
) -> None:
    failing = False
    while True:
        due = trio.current_time() + interval
        try:
            await duty()
            failing = False
        except Exception as error:  # noqa: BLE001 - a duty is tried again
            if not failing:
                cause = error if isinstance(error, StoreError) else crash(error)
                _log.warning("%s failed: %s", duty.__qualname__, cause)
            failing = True
            due = trio.current_time() + min(interval or _AFTER_FAILURE, again)
        await trio.sleep_until(due)


def _spans(
    tracers: "TracerProvider | None", meters: "MeterProvider | None", catalog: Catalog, store: Store
) -> Spans:
    # A program that has not imported OpenTelemetry has nowhere to send spans.
    if "opentelemetry.trace" not in sys.modules and meters is None:
        return Spans()
    from spectre._observing.telemetry import Telemetry

    return Telemetry(tracers, meters, catalog, store)
