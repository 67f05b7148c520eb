"""How an adapter treats its connections: it paces them, keeps them apart and closes them."""

import contextlib
import itertools

import attrs
import trio
import trio.testing

from spectre import RemoteStatus, SpectreError
from spectre.adapter import Bounds, Capability
from spectre_conformance._bench import BOUNDS, SCRIPT, Bench
from spectre_conformance._check import Breach, check, noting, show
from spectre_conformance._reading import Decoded
from spectre_conformance._server import FLOOD_BYTES, ServerPlan, refusal

_QUIET_SECONDS = 0.1
_SILENCE = 25.0


@check(
    "A pull transport reads only when receive() is called, so a slow reader slows the provider.",
    "Read from the socket inside receive(), with no task or thread that reads ahead.",
    needs="streaming",
)
async def flow_control(bench: Bench) -> None:
    bench.need(Capability.PULL_TRANSPORT)
    bench.need_server()
    *head, delta = bench.head(1)
    block = delta * (65_536 // len(delta) + 1)
    flood = itertools.repeat(block, FLOOD_BYTES // len(block) + 1)
    plan = ServerPlan(itertools.chain(head, flood), then="hold")
    with trio.move_on_after(bench.subject.timeout / 2) as scope:
        async with bench.open(plan=plan) as transport:
            await transport.receive()
            stalled = -1
            while stalled < plan.sent < FLOOD_BYTES:
                stalled = plan.sent
                await trio.sleep(_QUIET_SECONDS)
            if plan.sent >= FLOOD_BYTES:
                raise Breach(f"{plan.sent:,} bytes taken from the server for one receive()")
            while plan.sent == stalled:
                if await transport.receive() is None:
                    raise Breach("the end of the body after a pause, with the server still sending")
    if scope.cancelled_caught:
        raise Breach(f"a transport that never both paused and went on, in {plan.sent:,} bytes")


@check(
    "A push transport that is not read fails with provider_stream_overflow, and does not grow.",
    "Feed a PushTransport, give each value's size, and stop the source when push() is False.",
    needs="round-trip",
)
async def push_bound(bench: Bench) -> None:
    bench.need(Capability.PUSH_TRANSPORT)
    began = trio.current_time()
    reading, _ = await bench.call()
    size = len(reading.text.encode())
    bounds = Bounds(max_events_per_item=2, max_transport_chunk_bytes=max(size // 2, 1))
    # The source may just be slow, so a failure is believed only after the longer wait.
    for pause in _QUIET_SECONDS, trio.current_time() - began + bench.patience:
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
    "Let Cancelled pass. Close the connection if open() is cancelled, and in aclose() under a "
    "shielded scope.",
    needs="streaming",
)
async def hang_up(bench: Bench) -> None:
    server = bench.need_server()
    async with bench.open(plan=(plan := ServerPlan(bench.head(), then="hold"))) as transport:
        await transport.receive()
    await _expect_hang_up(bench, plan, "aclose() was called in the middle of the answer")

    plan = server.expect(ServerPlan(bench.head(), then="hold"))
    transport = await bench.adapter.open(bench.descriptor, BOUNDS)
    with trio.move_on_after(_QUIET_SECONDS / 4):
        try:
            while await transport.receive() is not None:
                await trio.lowlevel.checkpoint()
        finally:
            await transport.aclose()
    await _expect_hang_up(bench, plan, "receive() was cancelled and aclose() called in its scope")

    async def wait_for_head() -> None:
        async with bench.open(plan=plan) as transport:
            await transport.receive()

    plan = ServerPlan(status=None, then="hold")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(wait_for_head)
        await plan.asked.wait()
        nursery.cancel_scope.cancel()
    await _expect_hang_up(bench, plan, "open() was cancelled")


@check(
    "A silent provider is waited for. Only the runtime knows the call's timeouts.",
    "Turn off the client's read timeout, as with httpx.Timeout(None, connect=10).",
    needs="one-request hang-up",
)
async def patience(bench: Bench) -> None:
    async def call(plan: ServerPlan) -> None:
        reading = await bench.attempt(plan)
        raise Breach(f"{show(reading.ending)} within {_SILENCE:g} s")

    bench.need_server()
    for plan in (
        ServerPlan(status=None, then="hold", failure="is slow to answer"),
        ServerPlan(bench.head(), then="hold", failure="pauses in its answer"),
    ):
        with noting(f"when the server {plan.failure}"):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(call, plan)
                await plan.asked.wait()
                await trio.testing.wait_all_tasks_blocked(0.005)
                bench.timer.clock.jump(_SILENCE)
                await trio.testing.wait_all_tasks_blocked(0.005)
                nursery.cancel_scope.cancel()


@check(
    "No connection outlives its use: not that of a refusal, and not one kept for later calls.",
    "Close a response before raising for its status, and the client in Adapter.aclose().",
    needs="hang-up statuses",
)
async def sockets(bench: Bench) -> None:
    await bench.attempt(plan := refusal(429))
    await _expect_hang_up(bench, plan, "an error status")
    await bench.attempt(plan := ServerPlan(bench.wire()))
    await _expect_hang_up(bench, plan, "a whole reply, which did not ask to keep it")
    plan = ServerPlan(bench.wire(), keep_alive=True)
    async with bench.new_adapter(), bench.open(plan=plan) as transport:
        while await transport.receive() is not None:
            await trio.lowlevel.checkpoint()
        await transport.drain()
    await _expect_hang_up(bench, plan, "the adapter was closed")


@check(
    "Calls that share an adapter do not touch each other.",
    "Keep a call's state in its own decoder and transport, not on the adapter or in a class.",
    needs="streaming",
)
async def concurrent(bench: Bench) -> None:
    bench.need_server()
    other = attrs.evolve(SCRIPT, deltas=("Another ", "reply."), request_id="call_8")
    wire, at, go_on = bench.wire(), len(bench.head()), trio.Event()
    before, after = wire[:at], wire[at:]
    if bench.is_byte_stream:
        # The first call's decoder is left with half an event.
        body, cut = b"".join(wire), sum(map(len, before)) + len(after[0]) // 2
        before, after = [body[:cut]], [body[cut:]]
    plan = ServerPlan([*before, go_on, *after])
    first, decoder = Decoded(), bench.decoder()
    with noting("when one call was made in the middle of another"):
        async with bench.open(plan=plan) as transport:
            await first.read_text(decoder, transport)
            (await bench.attempt(ServerPlan(bench.wire(other)))).expect(other.text)
            go_on.set()
            await first.read(decoder, transport)
        first.expect(SCRIPT.text)


@check(
    "cancel() returns a RemoteStatus that claims no more than is known.",
    "Return closed for a hang-up, confirmed on the provider's word, and else ambiguous.",
    needs="streaming",
)
async def cancel(bench: Bench) -> None:
    outlives = bool({Capability.RESUME, Capability.RECONCILE} & set(bench.capabilities))
    bench.need_provider(follow_up=outlives)
    reading = Decoded()
    async with bench.open(plan=ServerPlan(bench.head(), then="hold")) as transport:
        await reading.read_text(bench.decoder(), transport)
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
        bench.server.expect(ServerPlan(status=503))
        # The runtime takes an error for `ambiguous`.
        with contextlib.suppress(SpectreError):
            status = await bench.adapter.cancel(bench.descriptor, reading.request_id)
            if bench.server.requests and status != RemoteStatus.AMBIGUOUS:
                raise Breach(f"{status}, though the provider answered the cancel with 503")


async def _expect_hang_up(bench: Bench, plan: ServerPlan, after: str) -> None:
    with trio.move_on_after(bench.patience):
        return await plan.hung_up.wait()
    raise Breach(f"a connection still open after {after}")
