"""The I/O half, on a real connection."""

import contextlib
import itertools

import attrs
import trio

from spectre import Dispatch, RemoteStatus, SpectreError
from spectre.adapter import Bounds, Capability, Transport
from spectre_conformance._bench import BOUNDS, SCRIPT, Bench
from spectre_conformance._check import Breach, check, show
from spectre_conformance._reading import Reading, noting
from spectre_conformance._server import Plan

# Well past what the kernel's buffers hold for a connection that nobody reads.
_FLOOD_BYTES = 32_000_000
_QUIET_SECONDS = 0.1


@check(
    "A call gives the provider's reply, in items of at most max_transport_chunk_bytes.",
    "Return each piece from receive() once, cut to the limit, and None at the end.",
)
async def round_trip(bench: Bench) -> None:
    small = Capability.PULL_TRANSPORT in bench.capabilities and bench.server
    bounds = Bounds(max_transport_chunk_bytes=16) if small and bench.is_byte_stream else BOUNDS
    with noting(f"with a limit of {bounds.max_transport_chunk_bytes}"):
        reading, _ = await bench.call(bounds)
    reading.expect_one_start()
    reading.expect_one_ending()
    reading.expect_numbering()


@check(
    "Text is delivered while the provider is still answering.",
    "Return from open() at the response's head, and emit each delta as it comes.",
)
async def streaming(bench: Bench) -> None:
    plan = _unfinished(bench)
    with trio.move_on_after(_patience(bench)):
        async with bench.open(plan=plan) as transport:
            await _first_text(bench, transport)
        return
    raise Breach(f"no text, though {plan.sent} bytes with the first deltas had been sent")


@check(
    "A request is sent once, and one that fails raises SpectreError with a true dispatch.",
    "Turn off the client's retries, and wrap its errors. Only the runtime may try again.",
)
async def one_request(bench: Bench) -> None:
    server = bench.need_server()
    for how, status, untrue in (
        ("answers 503", 503, {Dispatch.NOT_SENT}),
        ("hangs up on the request", None, {Dispatch.NOT_SENT, Dispatch.REFUSED}),
    ):
        reading = Reading()
        with noting(f"when the server {how}"):
            try:
                async with bench.open(plan=Plan(status=status)) as transport:
                    await reading.read(bench.decoder(), transport)
            except SpectreError as error:
                reading.ending = error
            if len(server.requests) != 1:
                raise Breach(f"{len(server.requests)} requests")
            if not isinstance(reading.ending, SpectreError):
                raise Breach(f"the ending {show(reading.ending)}")
            if reading.ending.dispatch in untrue:
                raise Breach(f"the dispatch {reading.ending.dispatch} on {show(reading.ending)}")


@check(
    "A pull transport reads only when receive() is called, so a slow reader slows the provider.",
    "Read from the socket inside receive(), with no task or thread that reads ahead.",
)
async def flow_control(bench: Bench) -> None:
    bench.need(Capability.PULL_TRANSPORT)
    *head, delta = _unfinished(bench, 1).body
    block = delta * (65_536 // len(delta) + 1)
    flood = itertools.repeat(block, _FLOOD_BYTES // len(block) + 1)
    plan = Plan(itertools.chain(head, flood), hold=True)
    with trio.move_on_after(bench.subject.timeout / 2) as scope:
        async with bench.open(plan=plan) as transport:
            await transport.receive()
            stalled = -1
            while stalled < plan.sent < _FLOOD_BYTES:
                stalled = plan.sent
                await trio.sleep(_QUIET_SECONDS)
            if plan.sent >= _FLOOD_BYTES:
                raise Breach(f"{plan.sent:,} bytes taken from the server for one receive()")
            while plan.sent == stalled:
                if await transport.receive() is None:
                    raise Breach("the end of the body after a pause, with the server still sending")
    if scope.cancelled_caught:
        raise Breach(f"a transport that never both paused and went on, in {plan.sent:,} bytes")


@check(
    "A push transport that is not read fails with provider_stream_overflow, and does not grow.",
    "Feed a PushTransport, give each value's size, and stop the source when push() is False.",
)
async def push_bound(bench: Bench) -> None:
    bench.need(Capability.PUSH_TRANSPORT)
    began = trio.current_time()
    reading, _ = await bench.call()
    size = len(reading.text.encode())
    bounds = Bounds(max_events_per_item=2, max_transport_chunk_bytes=max(size // 2, 1))
    # The source may just be slow, so a failure is believed only after the longer wait.
    for pause in _QUIET_SECONDS, trio.current_time() - began + _patience(bench):
        try:
            async with bench.open(bounds) as transport:
                await trio.sleep(pause)
                while await transport.receive() is not None:
                    await trio.lowlevel.checkpoint()
        except SpectreError as error:
            if error.code == "provider_stream_overflow":
                return
            raise
    raise Breach(f"{size} bytes kept unread, with a limit of {bounds.max_transport_chunk_bytes}")


@check(
    "A cancelled call hangs up, whether it was opening or receiving.",
    "Close the connection if open() is cancelled, and in aclose() under a shielded scope.",
)
async def hang_up(bench: Bench) -> None:
    server = bench.need_server()

    async def expect_hang_up(plan: Plan, after: str) -> None:
        with trio.move_on_after(_patience(bench)):
            return await plan.hung_up.wait()
        raise Breach(f"a connection still open after {after}")

    plan = server.expect(_unfinished(bench))
    transport = await bench.adapter.open(bench.descriptor, BOUNDS)
    with trio.move_on_after(_QUIET_SECONDS / 4):
        try:
            while await transport.receive() is not None:
                await trio.lowlevel.checkpoint()
        finally:
            await transport.aclose()
    await expect_hang_up(plan, "receive() was cancelled and aclose() called in the same scope")

    async def wait_for_head() -> None:
        async with bench.open(plan=plan) as transport:
            await transport.receive()

    plan = Plan(status=None, hold=True)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(wait_for_head)
        await plan.asked.wait()
        nursery.cancel_scope.cancel()
    await expect_hang_up(plan, "open() was cancelled")


@check(
    "cancel() returns a RemoteStatus that claims no more than is known.",
    "Return closed for a hang-up, confirmed on the provider's word, and else ambiguous.",
)
async def cancel(bench: Bench) -> None:
    outlives = bool({Capability.RESUME, Capability.RECONCILE} & set(bench.capabilities))
    bench.need_provider(follow_up=outlives)
    async with bench.open(plan=_unfinished(bench) if bench.server else None) as transport:
        reading = await _first_text(bench, transport)
    status = await bench.adapter.cancel(bench.descriptor, reading.request_id)
    if status not in list(RemoteStatus):
        raise Breach(f"{show(status)} in place of a RemoteStatus")
    if status == RemoteStatus.NOT_STARTED:
        raise Breach(f"{status}, for a call that had given text")
    if bench.server and len(bench.server.requests) == 1:
        if status == RemoteStatus.CONFIRMED:
            raise Breach(f"{status}, though the provider was not asked")
        if status == RemoteStatus.CLOSED and outlives:
            raise Breach(f"{status}, for a call that goes on without its connection")
    elif bench.server:
        bench.server.expect(Plan(status=503))
        # The runtime takes an error for `ambiguous`.
        with contextlib.suppress(SpectreError):
            status = await bench.adapter.cancel(bench.descriptor, reading.request_id)
            if bench.server.requests and status != RemoteStatus.AMBIGUOUS:
                raise Breach(f"{status}, though the provider answered the cancel with 503")


def _patience(bench: Bench) -> float:
    """For what should come at once. It leaves time to say what did not."""
    return bench.subject.timeout / 4


def _unfinished(bench: Bench, deltas: int = 3) -> Plan:
    """The wire as far as some deltas, and then silence."""
    bench.need_server()
    changed = [*SCRIPT.deltas]
    changed[deltas - 1] = "?"
    wire, other = bench.wire(), bench.wire(attrs.evolve(SCRIPT, deltas=tuple(changed)))
    for at, (event, other_event) in enumerate(zip(wire, other, strict=False)):
        if event != other_event:
            return Plan(wire[: at + 1], hold=True)
    raise Breach("a Subject whose encode ignores the script's deltas")


async def _first_text(bench: Bench, transport: Transport) -> Reading:
    reading, decoder = Reading(), bench.decoder()
    while not reading.has_text:
        if reading.ending is not None or await reading.step(decoder, transport) is None:
            raise Breach(f"no text, but the ending {show(reading.ending)}")
    return reading
