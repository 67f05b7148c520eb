"""Checks that a call works on a real connection, and that it streams."""

import copy
import gzip

import trio

from spectre.adapter import Bounds, Capability
from spectre_conformance._bench import SCRIPT, Bench
from spectre_conformance._check import Breach, Skip, check, noting, show
from spectre_conformance._reading import Decoded
from spectre_conformance._sent import changed
from spectre_conformance._server import ServerPlan, type_of
from spectre_conformance._timer import timing_steps

_LONGEST_STEP = 0.1
_TRIES = 5


@check(
    "A call gives the provider's reply, on Trio and without blocking it.",
    "Return each piece from receive() once, and None at the end. If the adapter needs a form of "
    "key, a content type or a token, give the Subject keys, content_type or intercept.",
    needs="capabilities numbering chunking",
)
async def round_trip(bench: Bench) -> None:
    with timing_steps() as steps:
        try:
            reading, _ = await bench.call()
        except Exception as error:
            # A blocking client keeps the suite's server from answering, until it gives up.
            steps.after_task_step(None)
            if steps.longest > 1:
                error.add_note(f"after blocking the event loop for {steps.longest:.0f} s")
            raise
    reading.expect_one_start()
    reading.expect_one_ending()
    reading.expect_numbering()


@check(
    "A call leaves its descriptor as it was, since a retry sends it again and users are shown it.",
    "Copy the body in open() before changing it.",
    needs="round-trip",
)
async def descriptor_reuse(bench: Bench) -> None:
    before = copy.deepcopy(bench.descriptor.body)
    await bench.call()
    if altered := sorted(changed(before, bench.descriptor.body)):
        raise Breach(f"a change to {show(altered)} in the descriptor's body")


@check(
    "An adapter accepts gzip only if it can read a reply in it.",
    "Undo the content encoding, or send accept-encoding: identity.",
    needs="round-trip",
)
async def compression(bench: Bench) -> None:
    server = bench.need_server()
    await bench.call()
    if "gzip" not in server.requests[0].headers.get("accept-encoding", ""):
        return
    body = b"".join(bench.wire())
    accepted = server.requests[0].headers.get("accept", "")
    kind = bench.subject.content_type or type_of(body, accepted)
    plan = ServerPlan(
        [gzip.compress(body)], headers={"content-encoding": "gzip", "content-type": kind}
    )
    (await bench.attempt(plan)).expect(SCRIPT.text)


@check(
    "A pull transport gives items of at most max_transport_chunk_bytes.",
    "Cut what was read to the limit, and keep the rest for the next receive().",
    needs="round-trip item-at-limit",
)
async def item_size(bench: Bench) -> None:
    bench.need(Capability.PULL_TRANSPORT)
    bench.need_server()
    if not bench.is_byte_stream:
        raise Skip("the items are messages, which are never cut or joined")
    with noting("with a limit of 16"):
        _, items = await bench.call(Bounds(max_transport_chunk_bytes=16))
        if len(largest := max(items, key=len)) > 16:
            raise Breach(f"the item {show(largest)}")


@check(
    "Text is delivered while the provider is still answering.",
    "Return from open() at the response's head, and pass on each piece as it comes.",
    needs="round-trip",
)
async def streaming(bench: Bench) -> None:
    bench.need_server()
    plan, reading, decoder = ServerPlan(bench.head(), then="hold"), Decoded(), bench.decoder()
    # The last delta may be held back, by a decoder that looks for a tag for example.
    wanted = "".join(SCRIPT.deltas[:2]).rstrip().encode()
    with trio.move_on_after(bench.patience):
        async with bench.open(plan=plan) as transport:
            await reading.read_text(decoder, transport, len(wanted))
        return
    raise Breach(f"text held back, though {plan.sent} bytes with three deltas had been sent")


@check(
    "No step of a call keeps the event loop from other calls.",
    "Await all I/O and sleeps, and move slow work to trio.to_thread.run_sync().",
    needs="round-trip",
)
async def non_blocking(bench: Bench) -> None:
    longest = []
    # A busy machine can delay any one call, so the check fails only if every try is slow.
    for _ in range(_TRIES):
        with timing_steps() as steps:
            await bench.call()
        if steps.longest < _LONGEST_STEP:
            return
        longest.append(steps.longest)
        bench.timer.renew()
    raise Breach(f"a step of {min(longest):.2f} s or more in each of {_TRIES} calls")
