"""What an adapter put on the wire for a request.

The suite does not know the provider's format, so it learns that something was sent by sending
two requests that differ in that alone. If the wire is the same for both, it was lost.
"""

import base64
import contextlib
import copy
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

import attrs
import httpx

from spectre import Decision, Disposition, SpectreError
from spectre.adapter import Descriptor, Request
from spectre_conformance._bench import Bench
from spectre_conformance._check import Breach, not_checked, show
from spectre_conformance._server import ServerPlan

Values = dict[str, Any]
"""Each value in a request, by a path such as `body.messages.0.role` or `headers.accept`."""


@attrs.frozen
class Sent:
    """`values` is empty for a request that the adapter refused."""

    values: Values
    decisions: tuple[Decision, ...] = ()

    def reports(self, place: str) -> bool:
        """Whether the caller would be told that what is at this place was not sent."""
        return not self.values or any(
            decision.disposition is Disposition.DROPPED
            and (decision.field.startswith(place) or place.startswith(decision.field))
            for decision in self.decisions
        )


class Sender:
    """Sends variants of the bench's request. With no server, a descriptor stands for the wire."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._sent: list[tuple[Request, Sent]] = []
        self._unsteady: set[str] | None = None

    async def unsteady(self) -> set[str]:
        """The paths that differ between equal requests, such as a nonce's."""
        if self._unsteady is None:
            descriptor = self._bench.descriptor
            first, second = await self.transmit(descriptor), await self.transmit(descriptor)
            self._unsteady = changed(first, second)
        return self._unsteady

    async def transmit(self, descriptor: Descriptor) -> Values:
        if (server := self._bench.server) is None:
            return {"url": descriptor.path, **dict(_leaves("body", descriptor.body))}
        plan = ServerPlan([b"".join(self._bench.wire())])
        async with self._bench.open(plan=plan, descriptor=descriptor) as transport:
            if not server.requests:
                await transport.receive()
        self._bench.timer.renew()
        if not server.requests:
            raise Breach("a call that sent no request")
        return values_of(server.requests[0])

    async def send(self, **fields: Any) -> Sent:
        request = attrs.evolve(self._bench.request, **fields)
        if known := [sent for earlier, sent in self._sent if earlier == request]:
            return known[0]
        if "body" in (unsteady := await self.unsteady()):
            raise not_checked("the body is not JSON and differs between equal requests")
        sent = Sent({})
        if descriptor := self._compile(request):
            values = await self.transmit(descriptor)
            steady = {path: value for path, value in values.items() if path not in unsteady}
            sent = Sent(steady, tuple(descriptor.decisions))
        self._sent.append((request, sent))
        return sent

    def _compile(self, request: Request) -> Descriptor | None:
        try:
            descriptor = self._bench.adapter.compile(given := copy.deepcopy(request))
        except SpectreError:
            return None
        if given != request:
            raise Breach("a compile() that changed the request, which belongs to its caller")
        if is_rejected(descriptor):
            return None
        expect_plain(descriptor)
        return descriptor

    async def expect_difference(
        self, what: str, place: str, one: dict[str, Any], other: dict[str, Any]
    ) -> None:
        """Requests with these fields differ on the wire, unless `place` is reported as unsent."""
        first, second = await self.send(**one), await self.send(**other)
        if first.values == second.values and not (first.reports(place) or second.reports(place)):
            raise Breach(f"no change on the wire with {what}, and no Decision about {place}")


def is_rejected(descriptor: Descriptor) -> bool:
    return any(decision.disposition is Disposition.REJECTED for decision in descriptor.decisions)


def expect_plain(descriptor: Descriptor) -> None:
    try:
        json.dumps(descriptor.body, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise Breach(f"the body {show(descriptor.body)}: {error}") from None


def changed(one: Values, other: Values) -> set[str]:
    return {path for path in one | other if one.get(path, ...) != other.get(path, ...)}


def values_of(request: httpx.Request) -> Values:
    encoding = {"content-encoding": request.headers.get("content-encoding", "identity")}
    content = httpx.Response(200, headers=encoding, content=request.content).content
    try:
        body = json.loads(content)
    except ValueError:
        body = content.decode("latin-1")
    return {
        "url": request.url.path,
        **dict(_leaves("query", dict(request.url.params))),
        **dict(_leaves("headers", dict(request.headers))),
        **dict(_leaves("body", body)),
    }


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple) and value:
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{path}.{name}", inner)
    else:
        yield path, value


def legible(values: Iterable[Any]) -> str:
    """The values as text, along with whatever percent signs or Base64 hide in them."""
    text = unquote("\n".join(map(str, values)))
    decoded = []
    for run in re.findall(r"[A-Za-z0-9+/_-]{12,}", text):
        with contextlib.suppress(ValueError):
            # Either alphabet may come, and Python 3.15's URL-safe decoder warns of the other.
            standard = run.replace("-", "+").replace("_", "/")
            decoded.append(base64.b64decode(standard + "==").decode("latin-1"))
    return "\n".join([text, *decoded])
