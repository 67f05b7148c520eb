"""What a check works on: a fresh adapter, its wire and its provider."""

import contextlib
import functools
from collections.abc import AsyncIterator, Iterable
from collections.abc import Set as AbstractSet
from typing import Any

import attrs
import trio

from spectre import Message, SpectreError
from spectre.adapter import (
    Adapter,
    Bounds,
    Capability,
    Decoder,
    Descriptor,
    Endpoint,
    Request,
    Transport,
)
from spectre_conformance._check import Breach, Skip, SubjectFault, calling, not_checked, show
from spectre_conformance._keys import Keys
from spectre_conformance._reading import Decoded
from spectre_conformance._server import FakeProvider, ServerPlan
from spectre_conformance._subject import Script, Subject
from spectre_conformance._timer import TimeLimit

SCRIPT = Script()
BOUNDS = Bounds()
HEADER_NAME, HEADER = "x-conformance-token", "conformance-header-5318"

_OUTPUT_CAP = 256
_CLOSE_SECONDS = 2.0


class Bench:
    """Owns the adapter under test, and all that stands in for its provider and the runtime."""

    def __init__(self, subject: Subject, timer: TimeLimit, server: FakeProvider | None) -> None:
        self.subject = subject
        self.timer = timer
        self.server = server if subject.provider == "http" else None
        self.keys = Keys(subject)
        self.endpoint = Endpoint(
            name="conformance",
            base_url=server.url if server else subject.base_url,
            api_key=self.keys.api_key,
            credential=self.keys.credential,
            headers={HEADER_NAME: HEADER} if server else {},
            wire=subject.wire,
            background=subject.background,
        )
        self.adapter: Adapter
        self._wires: dict[Script, list[Any]] = {}

    @contextlib.asynccontextmanager
    async def new_adapter(self, **settings: Any) -> AsyncIterator[None]:
        """Within the block, `adapter` is a new one whose endpoint has these settings. It is closed
        when the block ends.
        """
        async with closing(self.subject.adapter(attrs.evolve(self.endpoint, **settings))) as made:
            self.adapter = made
            yield

    @functools.cached_property
    def capabilities(self) -> AbstractSet[Capability]:
        return self.adapter.capabilities(self.subject.model)

    @functools.cached_property
    def request(self) -> Request:
        """A plain request. It has an output cap if the adapter takes one, as some providers need
        it.
        """
        return Request(
            model=self.subject.model,
            messages=(Message("user", "Say something."),),
            max_output_tokens=_OUTPUT_CAP if "max_output_tokens" in self.adapter.fields else None,
        )

    @functools.cached_property
    def descriptor(self) -> Descriptor:
        return self.adapter.compile(self.request)

    @property
    def patience(self) -> float:
        """How long to wait for something that should happen at once. It is a fraction of the
        check's timeout, which leaves time to report what did not happen.
        """
        return self.subject.timeout / 4

    def need(self, capability: Capability) -> None:
        if capability not in self.capabilities:
            raise Skip(f"the adapter does not declare {capability}")

    def wire(self, script: Script = SCRIPT) -> list[Any]:
        if script not in self._wires:
            self._wires[script] = self.encode(script)
        return self._wires[script]

    def encode(self, script: Script) -> list[Any]:
        with calling("encode"):
            encoded = self.subject.encode(script)
            items = [] if isinstance(encoded, str | bytes) else list(encoded)
        served = self.subject.provider == "http"
        if not items or (served and not all(isinstance(item, bytes) for item in items)):
            wanted = "bytes for each wire event" if served else "an item for each wire event"
            raise SubjectFault(
                f"the Subject's encode must give {wanted}, not {show(items or encoded)}"
            )
        return items

    def carries(self, script: Script = SCRIPT, **change: Any) -> bool:
        """Whether the wire differs when the script does."""
        return self.wire(attrs.evolve(script, **change)) != self.wire(script)

    def need_carried(self, **change: Any) -> None:
        if not self.carries(**change):
            raise not_checked(f"have encode send script.{next(iter(change))}, if the provider can")

    def until_change(self, script: Script, **change: Any) -> list[Any]:
        """The script's wire items, up to and including the first that the change would alter."""
        wire, other = self.wire(script), self.wire(attrs.evolve(script, **change))
        for at, (item, other_item) in enumerate(zip(wire, other, strict=False)):
            if item != other_item:
                return wire[: at + 1]
        raise SubjectFault(f"the Subject's encode leaves out some of script.{next(iter(change))}")

    def head(self, deltas: int = 3) -> list[Any]:
        """The script's wire items, up to and including the one that has the last of
        these deltas.
        """
        changed = [*SCRIPT.deltas]
        changed[deltas - 1] = "?"
        return self.until_change(SCRIPT, deltas=tuple(changed))

    @property
    def is_byte_stream(self) -> bool:
        return not self.subject.framed and all(isinstance(item, bytes) for item in self.wire())

    def joined(self, items: list[Any]) -> Any | None:
        """The items as one, or `None` if they are messages, which always come singly."""
        if self.is_byte_stream:
            return b"".join(items)
        if all(isinstance(item, list) for item in items):
            return [value for item in items for value in item]
        return None

    def decoder(self, bounds: Bounds = BOUNDS, cursor: str | None = None) -> Decoder:
        return self.adapter.decoder(self.descriptor, bounds, cursor)

    def decode(self, items: Iterable[Any], bounds: Bounds = BOUNDS) -> Decoded:
        """Read a body of these items, with no transport."""
        reading = Decoded()
        reading.feed(self.decoder(bounds), [*items, None])
        self.timer.renew()
        return reading

    def need_server(self) -> FakeProvider:
        if self.server is None:
            raise Skip("the adapter does not call the suite's HTTP server")
        return self.server

    def need_provider(self, *, follow_up: bool = False) -> None:
        if self.subject.provider == "none":
            raise Skip("the Subject has no provider to open")
        if follow_up and self.server and self.subject.follow_up is None:
            raise not_checked("give the Subject a follow_up to answer the request")

    @contextlib.asynccontextmanager
    async def open(
        self,
        bounds: Bounds = BOUNDS,
        plan: ServerPlan | None = None,
        descriptor: Descriptor | None = None,
    ) -> AsyncIterator[Transport]:
        """Make a call. The suite's server answers by `plan`, or else with the whole script."""
        self.need_provider()
        if self.server:
            self.server.expect(plan or ServerPlan(self.wire()))
        await self.keys.resolve(self.adapter)
        opened = await self.adapter.open(descriptor or self.descriptor, bounds)
        async with closing(opened) as transport:
            yield transport

    async def call(self, bounds: Bounds = BOUNDS) -> tuple[Decoded, list[Any]]:
        """A call that completes: its reading and its items."""
        reading = Decoded()
        async with self.open(bounds) as transport:
            items = await reading.read(self.decoder(bounds), transport)
        reading.expect(SCRIPT.text if self.server else None)
        return reading, items

    async def attempt(self, plan: ServerPlan, descriptor: Descriptor | None = None) -> Decoded:
        """A call to the suite's server, which may fail."""
        self.need_server()
        reading = Decoded()
        try:
            async with self.open(plan=plan, descriptor=descriptor) as transport:
                await reading.read(self.decoder(), transport)
        except SpectreError as error:
            reading.ending = reading.ending or error
        self.timer.renew()
        return reading


@contextlib.asynccontextmanager
async def closing(resource: Any) -> AsyncIterator[Any]:
    try:
        yield resource
    finally:
        with trio.move_on_after(_CLOSE_SECONDS, shield=True) as scope:
            await resource.aclose()
    if scope.cancelled_caught:
        raise Breach(f"{type(resource).__name__}.aclose still running after {_CLOSE_SECONDS:g} s")


@contextlib.asynccontextmanager
async def open_bench(subject: Subject, timer: TimeLimit) -> AsyncIterator[Bench]:
    async with trio.open_nursery() as nursery:
        server = None
        # An HTTP adapter cannot be made without an address, even if nothing is to be opened.
        if subject.provider != "own" and subject.base_url is None:
            (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
            server = FakeProvider(subject, listener)
            nursery.start_soon(server.run, nursery)
        bench = Bench(subject, timer, server)
        async with bench.new_adapter():
            yield bench
        nursery.cancel_scope.cancel()
