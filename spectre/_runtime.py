"""The Runtime, and opening and closing one."""

import contextlib
import os
import sys
from collections.abc import AsyncIterator, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import trio

from spectre._catalog.catalog import Binding, Catalog
from spectre._instance import accounts, courier, prepared, upkeep, waiting
from spectre._instance.instance import Instance
from spectre._instance.node import Node
from spectre._instance.observers import Observer
from spectre._instance.prepared import Prepared
from spectre._jobs import runner
from spectre._request.options import Options
from spectre._sanitize import Extension
from spectre._session.audio import AudioPipe
from spectre._session.endings import crash
from spectre._session.review import Guard, Registry
from spectre._session.tenure import Services
from spectre._store import balances, leases
from spectre._store.database import StoreError
from spectre._store.sqlite import SQLite
from spectre._store.store import Store
from spectre._values import checks
from spectre._values.chat import Prompt
from spectre._values.errors import SpectreError
from spectre._values.job import Job, JobResult
from spectre._values.limits import Limits, Retry
from spectre._values.model import Model
from spectre._values.money import Allowance, Period, Spending
from spectre._values.provider import Provider
from spectre._values.receipts import ReceiptMode, Receipts
from spectre._values.report import Explanation
from spectre._values.route import Route
from spectre._values.states import RunState
from spectre._values.status import RunStatus

if TYPE_CHECKING:
    import httpx
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider


class Runtime:
    """Providers, a store and capacity, shared by a process. Get one from `open_runtime`."""

    __slots__ = ("_node",)

    def __init__(self, node: Node) -> None:
        self._node = node

    def instance(self, key: str = "default") -> Instance:
        """The handle on a key. It is cheap, and does no I/O."""
        self._node.check_open()
        return Instance(self._node, key)

    def models(self) -> dict[str, Model]:
        """The declared models, by `provider/name`. Needs no key, and does no I/O."""
        return {
            f"{source.name}/{name}": model
            for source in self._node.catalog.sources.values()
            for name, model in source.models.items()
        }

    def bind(self, model: str, *, profile: str | None = None) -> Binding:
        """Fix a model and its key, to pass as `model=`. Binding again picks up a rotated key."""
        self._node.check_open()
        return self._node.catalog.bind(model, profile)

    def prepare(self, prompt: Prompt, **options: Unpack[Options]) -> Prepared:
        """Check and compile a request once, to pass in place of a prompt. Does no I/O."""
        return prepared.prepare(self._node, prompt, options)

    def explain(self, prompt: Prompt, **options: Unpack[Options]) -> Explanation:
        """What a call would send, and what it would drop or reject. Needs no key, does no I/O."""
        return prepared.explain(self._node, prompt, options)

    def audio_pipe(self, *, sample_rate: int = 24_000, max_bytes: int = 256_000) -> AudioPipe:
        """A pipe for `listen`, which holds up to `max_bytes` of 16-bit mono PCM."""
        self._node.check_open()
        return AudioPipe(sample_rate, max_bytes)

    async def run_job(
        self, job: Job, *, key: str = "default", wait: float | bool = False
    ) -> JobResult:
        """Reuse the job's answer, or pay for it once. Cancelling this leaves the job running.

        Raises `job_in_flight` if the job may have been billed and has no answer, or if another
        caller has it for longer than `wait`. `key` is whose Run and spending it is.
        """
        return await runner.run_job(self._node, key, job, wait)

    async def drain(self, timeout: float | None = None) -> bool:
        """Refuse new calls, and wait for those under way. Returns whether they all ended."""
        node, seconds = self._node, waiting.seconds(timeout)
        node.check_open()
        node.draining = True
        with trio.move_on_after(seconds):
            while node.slots:
                await node.vacated.park()
        return not node.slots

    def observe(self) -> Observer:
        """Watch every Run in this Runtime, without any text."""
        self._node.check_open()
        return Observer(self._node.lane, None)

    async def runs(
        self, *, state: RunState | str | None = None, limit: int = 50
    ) -> list[RunStatus]:
        """The newest Runs of every key."""
        return await accounts.runs(self._node, None, state, limit)

    async def prune(self, *, older_than: float) -> int:
        """Delete the Runs that ended `older_than` seconds ago or more, and return how many.

        Those with a held reservation stay, and so does the ledger.
        """
        if older_than is None:
            raise checks.invalid("older_than", "a number of seconds", older_than)
        return await accounts.prune(self._node, None, older_than)

    async def set_allowance(self, *allowances: Allowance | None) -> None:
        """Store the allowances that all keys share, one per period, in place of any before."""
        await accounts.set_allowances(self._node, balances.WHOLE_STORE, allowances)

    async def set_default_allowance(self, *allowances: Allowance | None) -> None:
        """Store the allowances that each key has until it is given its own."""
        await accounts.set_allowances(self._node, balances.EVERY_KEY, allowances)

    async def spending(self, per: Period | str | None = None) -> Spending:
        """The whole store's. By default, for the shortest period that has an allowance."""
        return await accounts.spending(self._node, balances.WHOLE_STORE, per)


@contextlib.asynccontextmanager
async def open_runtime(
    config: str | os.PathLike[str] | None = None,
    *,
    providers: Iterable[Provider] = (),
    routes: Iterable[Route] = (),
    store: str | os.PathLike[str] | None = None,
    limits: Limits | None = None,
    retry: Retry | None = None,
    extensions: Mapping[str, Extension] | None = None,
    guards: Mapping[str, Guard] | None = None,
    receipts: Receipts | None = None,
    http_client: "httpx.AsyncClient | None" = None,
    tracer_provider: "TracerProvider | None" = None,
    meter_provider: "MeterProvider | None" = None,
) -> AsyncIterator[Runtime]:
    """Run a Runtime for the length of the block.

    `config` is a TOML file, to which `providers` and `routes` are added and over which `store`,
    `limits` and `retry` prevail. `store` is a SQLite path or a `postgresql://` URL; without one,
    state is in memory.

    Leaving the block interrupts live Streams, hands resumable Runs over and ends the rest, even if
    the block was cancelled. An exception from the block comes out as the very same object.
    """
    if not trio.lowlevel.in_trio_task():
        raise SpectreError(
            "invalid_request",
            "spectre.open_runtime needs Trio: under asyncio use spectre.aio.open_runtime, and in "
            "blocking code spectre.sync.open_runtime",
        )
    if config is not None:
        from spectre._config import load

        declared = load(config, beside=(providers := tuple(providers)))
        providers, routes = (*declared.providers, *providers), (*declared.routes, *routes)
        store = declared.store if store is None else store
        limits, retry = limits or declared.limits, retry or declared.retry
    limits, retry = Limits() if limits is None else limits, Retry() if retry is None else retry
    for name, value, kind in (("limits", limits, Limits), ("retry", retry, Retry)):
        if not isinstance(value, kind):
            raise checks.invalid(name, f"a spectre.{kind.__name__}", value)
    for name, named in (("extensions", extensions), ("guards", guards)):
        if not isinstance(named, Mapping | None):
            raise checks.invalid(name, "a dict from names", named)
    if not isinstance(receipts, Receipts | None):
        raise checks.invalid("receipts", "a spectre.receipts.Receipts", receipts)
    catalog = Catalog(providers, routes, http_client)
    services = Services(
        _store(store, limits), Registry(dict(extensions or {}), dict(guards or {})), receipts
    )
    node = Node(services, catalog, limits, retry)
    if receipts and receipts.mode is ReceiptMode.REQUIRED and not node.store.durable:
        raise SpectreError("invalid_request", "required receipts need a durable store: pass store=")
    # A program that has not imported OpenTelemetry has nowhere to send spans.
    if "opentelemetry.trace" in sys.modules or meter_provider is not None:
        from spectre._instance.telemetry import Telemetry

        node.span = Telemetry(tracer_provider, meter_provider).span
    await services.store.open(node.hear)

    failure: BaseException | None = None
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_serve, node)
            try:
                with services.block:
                    await node.serving.wait()
                    yield Runtime(node)
            except BaseException as error:  # noqa: BLE001 - raised below, outside the group
                failure = error
            finally:
                node.close()
    except BaseExceptionGroup as group:
        # Only a Ctrl-C or a cancellation that came while closing.
        failure = failure or group.exceptions[0]
    except trio.Cancelled as cancelled:
        failure = failure or cancelled
    if (failure := services.order_to_exit or failure) is not None:
        try:
            raise failure
        finally:
            del failure


def _store(store: object, limits: Limits) -> Store:
    if isinstance(store, Store):
        return store
    if store is None or store == ":memory:":
        return Store(SQLite(None), timeout=limits.commit_timeout)
    if isinstance(store, str) and store.strip().startswith(("postgresql://", "postgres://")):
        try:
            from spectre._store.postgres import PostgreSQL
        except ImportError:
            raise SpectreError(
                "missing_extra",
                'a PostgreSQL store needs: pip install ".[postgres]" in a clone of Spectre',
            ) from None
        return Store(PostgreSQL(store.strip()), timeout=limits.commit_timeout)
    if not isinstance(store, str | os.PathLike) or not str(store) or "://" in str(store):
        # Not shown, since a URL may hold a password.
        raise SpectreError(
            "invalid_request", "store must be the path of a SQLite file, or a postgresql:// URL"
        )
    return Store(SQLite(Path(os.path.expanduser(store))), timeout=limits.commit_timeout)


@trio.lowlevel.enable_ki_protection
async def _serve(node: Node) -> None:
    """Shielded, and closed from the inside out: sessions need the store and pools to the last."""
    with trio.CancelScope(shield=True):
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(node.serve)
                async with trio.open_nursery() as duties:
                    upkeep.start(node, duties)
                    await node.close_requested.wait()
                    duties.cancel_scope.cancel()
            node.lane.close()
            if node.services.receipts is not None:
                with (
                    trio.move_on_after(node.limits.shutdown_grace),
                    contextlib.suppress(StoreError),
                ):
                    await courier.deliver(node)
            if node.has_owned and node.store.durable:
                with contextlib.suppress(StoreError):
                    await node.store.write(leases.resign, node.lease.owner)
            for source in node.catalog.sources.values():
                try:
                    with trio.move_on_after(node.limits.commit_timeout):
                        await source.aclose()
                except Exception as error:  # noqa: BLE001 - an adapter's code
                    crash(error)
        finally:
            await node.store.aclose()
