"""What a check works on: a fresh adapter, its wire and its provider."""

import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import Any

import attrs
import trio

from spectre import Message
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
from spectre_conformance._check import Breach, Skip, show
from spectre_conformance._reading import Reading
from spectre_conformance._server import Plan, Server
from spectre_conformance._subject import Script, Subject

SCRIPT = Script()
BOUNDS = Bounds()
KEY = "conformance-key-0451"
HEADER = "conformance-header-0451"

_CLOSE_SECONDS = 2.0


class Bench:
    def __init__(self, subject: Subject, adapter: Adapter, server: Server | None) -> None:
        self.subject = subject
        self.adapter = adapter
        self.capabilities = adapter.capabilities(subject.model)
        self.request = Request(model=subject.model, messages=(Message("user", "Say something."),))
        self.descriptor: Descriptor = adapter.compile(self.request)
        self.server = server

    def need(self, capability: Capability) -> None:
        if capability not in self.capabilities:
            raise Skip(f"the adapter does not declare {capability}")

    def wire(self, script: Script = SCRIPT) -> list[Any]:
        encoded = self.subject.encode(script)
        items = [] if isinstance(encoded, str | bytes) else list(encoded)
        served = self.subject.provider == "http"
        if not items or (served and not all(isinstance(item, bytes) for item in items)):
            wanted = "bytes for each wire event" if served else "an item for each wire event"
            raise Breach(f"the Subject's encode must give {wanted}, not {show(items or encoded)}")
        return items

    def carries(self, **change: Any) -> bool:
        """Whether the wire differs when the script does."""
        return self.wire(attrs.evolve(SCRIPT, **change)) != self.wire()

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

    def decode(self, items: Iterable[Any], bounds: Bounds = BOUNDS) -> Reading:
        """Read a body of these items, with no transport."""
        reading = Reading()
        reading.feed(self.decoder(bounds), [*items, None])
        return reading

    def need_server(self) -> Server:
        if self.server is None:
            raise Skip("the adapter does not call the suite's HTTP server")
        return self.server

    def need_provider(self, *, follow_up: bool = False) -> None:
        if self.subject.provider == "none":
            raise Skip("the Subject has no provider to open")
        if follow_up and self.server and self.subject.follow_up is None:
            raise Skip("the Subject has no follow_up to answer the request")

    @contextlib.asynccontextmanager
    async def open(
        self, bounds: Bounds = BOUNDS, plan: Plan | None = None
    ) -> AsyncIterator[Transport]:
        """Make a call. The suite's server answers by `plan`, or else with the whole script."""
        self.need_provider()
        if self.server:
            self.server.expect(plan or Plan(self.wire()))
        async with closing(await self.adapter.open(self.descriptor, bounds)) as transport:
            yield transport

    async def call(self, bounds: Bounds = BOUNDS) -> tuple[Reading, list[Any]]:
        """A call that completes: its reading and its items."""
        reading = Reading()
        async with self.open(bounds) as transport:
            items = await reading.read(self.decoder(bounds), transport)
        reading.expect(SCRIPT.text if self.server else None)
        return reading, items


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
async def open_bench(subject: Subject) -> AsyncIterator[Bench]:
    async with trio.open_nursery() as nursery:
        server, url = None, subject.base_url
        # An HTTP adapter cannot be made without an address, even if nothing is to be opened.
        if subject.provider != "own" and url is None:
            (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
            server = Server(subject, listener)
            await nursery.start(trio.serve_listeners, server.serve, [listener])
            url = server.url
        endpoint = Endpoint(
            name="conformance",
            base_url=url,
            api_key=lambda: next(iter(subject.keys), None),
            headers={"x-conformance-token": HEADER} if server else {},
            wire=subject.wire,
            background=subject.background,
        )
        async with closing(subject.adapter(endpoint)) as adapter:
            yield Bench(subject, adapter, server if subject.provider == "http" else None)
        nursery.cancel_scope.cancel()
