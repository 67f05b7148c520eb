"""The Runtime, and opening and closing one."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from datetime import date
from typing import TYPE_CHECKING, Any, Literal, Unpack

import trio

from spectre._admission.requests import Prepared
from spectre._api.engine import Engine
from spectre._api.instance import Instance
from spectre._api.labelled import Labelled
from spectre._catalog.catalog import Binding
from spectre._control import waiting
from spectre._errors import checks
from spectre._errors.error import SpectreError
from spectre._observing.observers import Observer
from spectre._request.chat import Prompt
from spectre._request.options import Options
from spectre._request.toolbox import ToolServer
from spectre._run.review import Guard
from spectre._sanitize import Extension
from spectre._session.audio import SAMPLE_RATE, AudioPipe
from spectre._session.pipe import Pipe
from spectre._store import balances
from spectre._store.statements import WHOLE_STORE
from spectre._values.job import Job, JobResult
from spectre._values.labels import Whose, checked_labels
from spectre._values.limits import Limits, Retry
from spectre._values.model import Model
from spectre._values.money import Allowance, Period, Spending, SpendRow
from spectre._values.provider import Provider
from spectre._values.rate import Priority
from spectre._values.receipts import Receipts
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

    __slots__ = ("_engine",)

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def instance(
        self, key: str = "default", *, labels: Mapping[str, str] | None = None
    ) -> Instance:
        """The handle on a key, whose calls all get these `labels`. It is cheap, and does no I/O."""
        engine, key = self._engine, checks.name("an instance key", key)
        engine.lifecycle.check_open()
        calls = engine.calls_of(key, checked_labels(labels))
        parts = (engine.requests, engine.reading, engine.accounts, engine.forgetting)
        return Instance(calls, *parts, engine.conversations, engine.observers)

    def labelled(self, /, **label: str) -> Labelled:
        """The handle on one label, as in `labelled(tenant="acme")`. It does no I/O."""
        if len(label) != 1:
            problem = 'labelled takes exactly one label, as in labelled(tenant="acme")'
            raise SpectreError("invalid_request", problem, field="labels")
        self._engine.lifecycle.check_open()
        return Labelled(checked_labels(label)[0], self._engine.accounts)

    def models(self) -> dict[str, Model]:
        """The declared models, by `provider/name`. Needs no key, and does no I/O."""
        return {
            f"{source.name}/{name}": model
            for source in self._engine.catalog.sources.values()
            for name, model in source.models.items()
        }

    def bind(self, model: str, *, profile: str | None = None) -> Binding:
        """Fix a model and its key, to pass as `model=`. Binding again picks up a rotated key."""
        self._engine.lifecycle.check_open()
        with self._engine.keeper.renewing_from_a_thread():
            return self._engine.catalog.bind(model, profile)

    def prepare(self, prompt: Prompt, **options: Unpack[Options]) -> Prepared:
        """Check and compile a request once, to pass in place of a prompt. Does no I/O."""
        with self._engine.keeper.renewing_from_a_thread():
            return self._engine.requests.prepare(prompt, options)

    def explain(self, prompt: Prompt, **options: Unpack[Options]) -> Explanation:
        """What a call would send, and what it would drop or reject. Needs no key, does no I/O."""
        with self._engine.keeper.renewing_from_a_thread():
            return self._engine.requests.explain(prompt, options)

    def pipe(self, *, max_bytes: int = 256_000) -> Pipe:
        """A pipe of message parts, which holds up to `max_bytes` that its call has not yet read."""
        self._engine.lifecycle.check_open()
        return self._engine.own(Pipe(max_bytes))

    def audio_pipe(self, *, sample_rate: int = SAMPLE_RATE, max_bytes: int = 256_000) -> AudioPipe:
        """A pipe for `listen`, which holds up to `max_bytes` of 16-bit mono PCM."""
        self._engine.lifecycle.check_open()
        return self._engine.own(AudioPipe(sample_rate, max_bytes))

    async def run_job(
        self,
        job: Job,
        *,
        key: str = "default",
        wait: float | bool = False,
        labels: Mapping[str, str] | None = None,
        priority: Priority | str | None = None,
    ) -> JobResult:
        """Reuse the job's answer, or pay for it once. Cancelling this leaves the job running.

        Raises `job_in_flight` if the job may have been billed and has no answer, or if another
        caller has it for longer than `wait`. `key` is whose Run and spending it is.
        """
        return await self._engine.jobs.run(key, job, wait, labels, priority)

    async def drain(self, timeout: float | None = None) -> bool:
        """Refuse new calls, and wait for those under way. Returns whether they all ended."""
        seconds, capacity = waiting.seconds(timeout), self._engine.capacity
        self._engine.lifecycle.drain()
        with trio.move_on_after(seconds):
            await capacity.wait_until_unused()
        return capacity.is_unused

    def observe(self) -> Observer:
        """Watch every Run in this Runtime, without any text."""
        self._engine.lifecycle.check_open()
        return Observer(self._engine.observers, None)

    async def runs(
        self,
        *,
        state: RunState | str | None = None,
        limit: int = 50,
        before: str | None = None,
        held: bool = False,
    ) -> list[RunStatus]:
        """The newest Runs of every key. `before` is the `position` of the last page's last Run.

        With `held`, only those whose bill is unknown are listed, even if they were deleted.
        """
        return await self._engine.accounts.runs(Whose(), state, limit, before, held)

    async def resolve_held(self, *, billed: bool) -> int:
        """Settle the held bills of every key, as `Instance.resolve_held` does for one."""
        return await self._engine.accounts.resolve_held(None, billed)

    async def spend_report(
        self,
        *,
        by: Iterable[str] = ("key", "model", "day"),
        since: date | str | None = None,
        until: date | str | None = None,
    ) -> list[SpendRow]:
        """What every key has spent, sorted as `by` is. It may name labels too.

        `since` and `until` are days in UTC, and both are counted.
        """
        return await self._engine.accounts.report(Whose(), by, since, until)

    async def prune(self, *, older_than: float) -> int:
        """Delete the Runs that ended `older_than` seconds ago or more, and return how many.

        Those with a held reservation stay, and so does the ledger. A conversation goes only if all
        its turns do.
        """
        if older_than is None:
            raise checks.invalid("older_than", "a number of seconds", older_than)
        return await self._engine.accounts.prune(None, older_than)

    async def set_allowance(self, *allowances: Allowance | None) -> None:
        """Store the allowances that all keys share, one per period, in place of any before."""
        await self._engine.accounts.set_allowances(WHOLE_STORE, allowances)

    async def set_default_allowance(self, *allowances: Allowance | None) -> None:
        """Store the allowances that each key has until it is given its own."""
        await self._engine.accounts.set_allowances(balances.EVERY_KEY, allowances)

    async def spending(self, per: Period | str | None = None) -> Spending:
        """What all keys have spent, hold and have left, as `Instance.spending` says of one."""
        return await self._engine.accounts.spending(WHOLE_STORE, per)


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
    tools: Sequence[Callable[..., Any] | ToolServer] | None = None,
    receipts: Receipts | None = None,
    http_client: "httpx.AsyncClient | None" = None,
    tracer_provider: "TracerProvider | None" = None,
    meter_provider: "MeterProvider | None" = None,
    prices: Literal["genai-prices"] | None = None,
) -> AsyncIterator[Runtime]:
    """Run a Runtime for the length of the block.

    `config` is a TOML file, to which `providers`, `routes` and `tools` are added and over which
    `store`, `limits` and `retry` prevail. `store` is a SQLite path or a `postgresql://` URL;
    without one, state is in memory. `tools` are the functions and MCP servers that this Runtime may
    use for its Runs. `prices` names a published price list, for the models that declare none.

    Leaving the block interrupts live Streams, hands resumable Runs over and ends the rest, even if
    the block was cancelled. An exception from the block comes out as the very same object.

    `guards` and `extensions` are registered by name, for calls to choose from. `receipts` turns on
    an audit trail. `http_client` is an `httpx.AsyncClient` of your own for the providers, which is
    left open. `tracer_provider` and `meter_provider` are OpenTelemetry's. After the block, the
    Runtime's handles raise `runtime_closed`.
    """
    if not trio.lowlevel.in_trio_task():
        raise SpectreError(
            "invalid_request",
            "spectre.open_runtime needs Trio: under asyncio use spectre.aio.open_runtime, and in "
            "blocking code spectre.sync.open_runtime",
        )
    allowances: Mapping[str, Sequence[Allowance]] = {}
    if config is not None:
        from spectre._config import load

        declared = load(config, beside=(providers := tuple(providers)))
        providers, routes = (*declared.providers, *providers), (*declared.routes, *routes)
        declared.check_store(store)
        store = declared.store if store is None else store
        limits, retry = limits or declared.limits, retry or declared.retry
        prices, allowances = prices or declared.prices, declared.allowances
        if tools is None or isinstance(tools, list | tuple):
            tools = [*declared.servers, *(tools or ())]
    engine = Engine(
        providers=providers,
        routes=routes,
        store=store,
        limits=limits,
        retry=retry,
        extensions=extensions,
        guards=guards,
        tools=tools,
        receipts=receipts,
        http_client=http_client,
        tracer_provider=tracer_provider,
        meter_provider=meter_provider,
        prices=prices,
        allowances=allowances,
    )
    async with engine.running():
        yield Runtime(engine)
