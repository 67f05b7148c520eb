"""Takes receipts from the outbox to the sink. Sessions never call a sink themselves."""

import itertools
import logging
import math

import trio

from spectre._instance.node import Node
from spectre._store import outbox
from spectre._store.records import Letter
from spectre._values.errors import SpectreError
from spectre._values.receipts import Sink

_BATCH = 64
_SINK_TIMEOUT = 10.0
_RETRY_PAUSE = 0.5

_log = logging.getLogger("spectre")


async def deliver_when_due(node: Node) -> None:
    await deliver(node)
    with trio.move_on_after(_RETRY_PAUSE if node.store.durable else math.inf):
        await node.services.mail.wait()


async def deliver(node: Node) -> None:
    receipts = node.services.receipts
    assert receipts is not None
    while True:
        node.services.mail = trio.Event()
        if not (letters := await node.store.read(outbox.due, node.lease.owner, _BATCH)):
            return
        done: list[Letter] = []
        failed: list[Letter] = []
        try:
            async with trio.open_nursery() as nursery:
                for _, of_one_run in itertools.groupby(letters, lambda letter: letter.uid):
                    nursery.start_soon(_in_order, receipts.sink, list(of_one_run), done, failed)
        finally:
            with trio.move_on_after(node.limits.shutdown_grace, shield=True):
                await node.store.write(outbox.settle, done, failed, _RETRY_PAUSE)
        for uid in {letter.uid for letter in done}:
            node.watches.announce(uid)


@trio.lowlevel.enable_ki_protection
async def _in_order(
    sink: Sink, letters: list[Letter], done: list[Letter], failed: list[Letter]
) -> None:
    for letter in letters:
        if (fault := await _offer(sink, letter)) is not None:
            _log.warning("the sink did not take receipt %s: %s", letter.receipt.id, fault)
            if letter.required:
                failed.append(letter)
                return
        done.append(letter)


async def _offer(sink: Sink, letter: Letter) -> str | None:
    with trio.move_on_after(_SINK_TIMEOUT):
        try:
            if letter.payload is not None:
                await sink.put_payload(letter.receipt.payload_digest, letter.payload)
            answer: object = await sink.append(letter.receipt)  # type: ignore[func-returns-value]
        except Exception as error:  # noqa: BLE001 - users' code
            return error.code if isinstance(error, SpectreError) else type(error).__name__
        return "it returned False" if answer is False else None
    return "it timed out"
