"""What a failed call says about itself. The runtime's retries and refunds follow from it."""

import contextlib
import itertools
from collections.abc import AsyncIterator, Iterator

import attrs

from spectre import Dispatch, Message, SpectreError
from spectre_conformance._bench import HEADER, Bench
from spectre_conformance._check import Breach, check, noting, show
from spectre_conformance._reading import Decoded
from spectre_conformance._sent import legible
from spectre_conformance._server import FLOOD_BYTES, ServerPlan, refusal

# Each status, with its dispatch and whether it is retryable. docs/streams.md has the rule.
_STATUSES = {
    **dict.fromkeys((400, 401, 403, 404, 413, 422), (Dispatch.REFUSED, False)),
    **dict.fromkeys((408, 429, 500, 503), (Dispatch.REFUSED, True)),
    **dict.fromkeys((502, 504), (Dispatch.UNKNOWN, True)),
}
# Not every provider has these, so it is enough that they never bring a second call by default.
_MAY_HAVE_RUN = (520, 522, 524, 527)


@check(
    "A request is sent once, whatever comes of it.",
    "Turn off the client's retries. Only the runtime may try again.",
    needs="round-trip",
)
async def one_request(bench: Bench) -> None:
    bench.need_server()
    for plan in *map(refusal, (503, 429, 401)), *_breaks(bench):
        # The server counts the requests. How the call fails is for the next checks to judge.
        with contextlib.suppress(Exception):
            await bench.attempt(plan)


@check(
    "An error status raises SpectreError with that status, its dispatch and whether it may pass.",
    "Follow the table under Retries in docs/streams.md.",
    needs="one-request",
)
async def statuses(bench: Bench) -> None:
    for status, (dispatch, retryable) in _STATUSES.items():
        async with _failing(bench, refusal(status)) as (reading, error):
            _expect(reading, retryable, dispatch)
            if error.status != status:
                raise Breach(f"the status {error.status} on {show(error)}")
    for status in _MAY_HAVE_RUN:
        async with _failing(bench, refusal(status)) as (reading, error):
            if error.retryable:
                reading.expect_billable()


@check(
    "An error status stands, whatever its body is.",
    "Expect a gateway's page, an empty body and a cut one, as well as the provider's JSON.",
    needs="statuses",
)
async def error_body(bench: Bench) -> None:
    page = {"content-type": "text/html"}
    for plan in (
        ServerPlan([b"<html>\xff Busy</html>"], 503, page, failure="answers 503 with a page"),
        ServerPlan([], 503, page, failure="answers 503 with no body"),
        attrs.evolve(refusal(503), body=[b'["busy"]'], failure="answers 503 with other JSON"),
    ):
        async with _failing(bench, plan) as (reading, _):
            _expect(reading, True, Dispatch.REFUSED)
    cut = attrs.evolve(refusal(503), body=[b'{"err'], then="close", failure="breaks off a 503")
    async with _failing(bench, cut) as (reading, _):
        _expect(reading, True, Dispatch.REFUSED, Dispatch.UNKNOWN)


@check(
    "Only so much of an error's body is read.",
    "Read the start of it, and close the response.",
    needs="error-body streaming",
)
async def error_bound(bench: Bench) -> None:
    flood = itertools.repeat(b"Busy. " * 10_000, FLOOD_BYTES // 60_000 + 1)
    plan = ServerPlan(
        flood, 503, {"content-type": "text/plain"}, failure="explains a 503 at length"
    )
    async with _failing(bench, plan):
        if plan.sent >= FLOOD_BYTES:
            raise Breach(f"{plan.sent:,} bytes taken from the server")


@check(
    "The wait that a provider asks for is the error's retry_after.",
    "Read the header Retry-After, which is either seconds or a date.",
    needs="statuses",
)
async def retry_after(bench: Bench) -> None:
    for value in "7", "Wed, 21 Oct 2015 07:28:00 GMT":
        plan = refusal(429, {"retry-after": value})
        with noting(f"with Retry-After: {value}"):
            async with _failing(bench, plan) as (reading, error):
                _expect(reading, True, Dispatch.REFUSED)
                if value == "7" and error.retry_after != 7:
                    raise Breach(f"a retry_after of {error.retry_after!r}")


@check(
    "A redirect is a failure. It would send the request, and its key, somewhere else.",
    "Turn off the client's redirects, and raise SpectreError for any status but 2xx.",
    needs="statuses",
)
async def redirect(bench: Bench) -> None:
    for status in 302, 307:
        plan = refusal(status, {"location": f"{bench.need_server().url}/elsewhere"})
        async with _failing(bench, plan) as (reading, _):
            _expect(reading, False, Dispatch.REFUSED)


@check(
    "A call that fails before it has a connection is not_sent.",
    "Wrap a connect error as not_sent and retryable, and let an error of api_key() pass.",
    needs="one-request",
)
async def not_sent(bench: Bench) -> None:
    server = bench.need_server()
    bench.keys.refusal = SpectreError("missing_api_key", "no key", dispatch=Dispatch.NOT_SENT)
    with noting("when endpoint.api_key() raises"):
        # It may complete, if the adapter has no use for a key.
        if (reading := await bench.attempt(ServerPlan(bench.wire()))).finish is None:
            _expect(reading, False, Dispatch.NOT_SENT)
    bench.keys.refusal = None
    await server.stop()
    async with _failing(bench, ServerPlan(failure="refuses the connection")) as (reading, _):
        _expect(reading, True, Dispatch.NOT_SENT)


@check(
    "A connection that breaks once sending has begun is a retryable SpectreError, and unknown.",
    "Wrap every error of the client, in open() and in receive(). The call may have run.",
    needs="one-request truncation",
)
async def broken_connection(bench: Bench) -> None:
    bench.need_server()
    for plan in _breaks(bench):
        with noting(f"when the server {plan.failure}"):
            reading = await bench.attempt(plan)
            # If the body just stops with no terminal event, the runtime itself fails the call.
            if reading.ending is not None:
                _expect(reading, True, Dispatch.UNKNOWN, Dispatch.ANSWERED)
    long = attrs.evolve(bench.request, messages=(Message("user", "word " * 100_000),))
    plan = ServerPlan(status=None, then="reset", cut_at=50_000, failure="resets during the request")
    with noting(f"when the server {plan.failure}"):
        reading = await bench.attempt(plan, bench.adapter.compile(long))
        # A client that saw its own write fail may know that the request was never whole.
        if reading.ending is not None:
            _expect(reading, True, Dispatch.UNKNOWN, Dispatch.NOT_SENT)


@check(
    "An error holds no key, token or header of the request, in any form.",
    "Leave the URL and the headers out of messages. Errors are stored and shown.",
    needs="redirect not-sent broken-connection",
)
async def error_secrets(bench: Bench) -> None:
    server, secrets = bench.need_server(), {HEADER}
    moved = refusal(307, {"location": "/elsewhere"})
    closed = ServerPlan(failure="refuses the connection")
    for plan in *map(refusal, (400, 401, 500)), moved, *_breaks(bench), closed:
        if plan is closed:
            await server.stop()
        error = (await bench.attempt(plan)).error
        secrets |= bench.keys.secrets()
        for request in server.requests:
            secrets.update(request.headers.get("authorization", "").split()[1:][-1:])
        said = legible(vars(error).values()) if error else ""
        if any(len(secret) > 5 and secret in said for secret in secrets):
            raise Breach(f"a secret in {show(error)}, when the server {plan.failure}")


def _breaks(bench: Bench) -> Iterator[ServerPlan]:
    """Connections that break after the whole request has come."""
    first, head = bench.wire()[0], bench.head()
    yield ServerPlan(status=None, then="close", failure="hangs up on the request")
    yield ServerPlan(status=None, then="reset", failure="resets the connection after the request")
    yield ServerPlan(
        [b"HTTP/1.1 200 OK\r\ncont"], None, then="close", failure="hangs up in its head"
    )
    yield ServerPlan([first[:1]], then="close", failure="hangs up before any output")
    yield ServerPlan(head, then="close", failure="hangs up in its answer")
    yield ServerPlan(head, then="reset", failure="resets the connection in its answer")


@contextlib.asynccontextmanager
async def _failing(bench: Bench, plan: ServerPlan) -> AsyncIterator[tuple[Decoded, SpectreError]]:
    with noting(f"when the server {plan.failure}"):
        reading = await bench.attempt(plan)
        if reading.error is None:
            raise Breach(f"no error, but {reading.story}")
        yield reading, reading.error


def _expect(reading: Decoded, retryable: bool, *dispatches: Dispatch) -> None:
    if (error := reading.error) is None:
        raise Breach(f"no error, but {reading.story}")
    if reading.dispatch not in dispatches:
        raise Breach(
            f"the dispatch {reading.dispatch} in place of {dispatches[0]} on {show(error)}"
        )
    if error.retryable != retryable:
        raise Breach(f"retryable={error.retryable} on {show(error)}")
