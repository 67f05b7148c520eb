"""Checks that a call is made with the endpoint's key, address, headers and client."""

import contextlib

import httpx

from spectre.adapter import Capability
from spectre_conformance._bench import HEADER, HEADER_NAME, Bench
from spectre_conformance._check import Breach, Skip, check, not_checked, show
from spectre_conformance._sent import Sender, Values, changed, legible, values_of
from spectre_conformance._subject import KEYS


@check(
    "The key reaches the provider, with the call or in an exchange for a token.",
    "Send endpoint.api_key(). If the provider takes no key, give the Subject keys=().",
    needs="round-trip",
)
async def key(bench: Bench) -> None:
    shown, first = await _call_with(bench, 0)
    token = bench.keys.api_key()
    if token and bench.keys.sent != bench.keys.given and token not in legible(first.values()):
        raise Breach("a request without the key that resolve_credential() gave")
    if not shown:
        async with bench.new_adapter():
            await _expect_other_signature(bench, first, "a request with no sign of the key")


@check(
    "Each call uses the key that the endpoint gives at that time.",
    "Call endpoint.api_key() for each request, and keep a fetched token only for its own key.",
    needs="key",
)
async def key_rotation(bench: Bench) -> None:
    shown, first = await _call_with(bench, 0)
    stale = "a request with no sign of the new key"
    if not shown:
        await _expect_other_signature(bench, first, stale)
    elif not (await _call_with(bench, 1))[0]:
        raise Breach(stale)


async def _call_with(bench: Bench, which: int) -> tuple[bool, Values]:
    """Whether any request of a call showed this key, and the call's own request."""
    server, keys = bench.need_server(), bench.keys
    if not bench.subject.keys:
        raise Skip("the Subject says that the provider takes no key")
    keys.use(which)
    values = await Sender(bench).transmit(bench.descriptor)
    every = [values, *map(values_of, server.intercepted)]
    text = legible(value for request in every for value in request.values())
    return any(mark in text for mark in keys.marks()), values


async def _expect_other_signature(bench: Bench, first: Values, otherwise: str) -> None:
    """A key that only signs a request never appears in it, so check that another key changes it."""
    _, second = await _call_with(bench, 1)
    unsteady = await Sender(bench).unsteady()
    if changed(first, second) - unsteady:
        return
    if bench.adapter.endpoint.api_key != bench.endpoint.api_key:
        raise not_checked("give the Subject keys, and leave the endpoint's api_key as it is")
    if unsteady and bench.subject.keys != KEYS:
        raise not_checked("no request shows the key: verify its signature in an intercept")
    if Capability.SELF_HOSTED in bench.capabilities:
        raise Skip("the adapter is self_hosted and sends no key")
    raise Breach(otherwise)


@check(
    "A request goes to a path under base_url, which may have a path of its own.",
    "Append the request's path to base_url. Joining them as a browser does drops the first.",
    needs="round-trip",
)
async def base_url(bench: Bench) -> None:
    server = bench.need_server()
    async with bench.new_adapter(base_url=f"{server.url}/gateway"):
        # The Subject's intercept may not know its requests by these paths.
        with contextlib.suppress(Exception):
            await bench.call()
    paths = [request.url.path for request in (*server.requests, *server.intercepted)]
    if not any(path.startswith("/gateway") for path in paths):
        raise Breach(f"requests to {show(paths)}, with a base_url that ends in /gateway")


@check(
    "The endpoint's own headers are sent with a call.",
    "Add endpoint.headers to each request.",
    needs="round-trip",
)
async def headers(bench: Bench) -> None:
    bench.need_server()
    if (await Sender(bench).transmit(bench.descriptor)).get(f"headers.{HEADER_NAME}") != HEADER:
        raise Breach(f"a request without the header {HEADER_NAME}")


@check(
    "The user's own http_client is left open.",
    "Close only a client that the adapter made.",
    needs="round-trip",
)
async def http_client(bench: Bench) -> None:
    server = bench.need_server()
    # The suite's server has no TLS, so there is no need to load certificates.
    transport = httpx.AsyncHTTPTransport(verify=False)
    async with httpx.AsyncClient(transport=transport, headers={"x-client": "users"}) as client:
        async with bench.new_adapter(http_client=client):
            await bench.call()
        if client.is_closed:
            raise Breach("an aclose() that closed endpoint.http_client")
    if not any("x-client" in request.headers for request in server.requests):
        raise not_checked("have the adapter send through endpoint.http_client when it is given")
