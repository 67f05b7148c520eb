"""What the runtime relies on when a sink acknowledges."""

import attrs
import trio

from spectre import SpectreError
from spectre.receipts import Privacy, Receipt, Sink
from spectre_conformance._check import Breach, Skip, check, noting, show
from spectre_conformance._sink_bench import SinkBench, digest, new_payload, new_receipt

_PAYLOAD_METHODS = ("put_payload", "get_payload")
_RIVALS = 4


@check(
    "lookup() gives a receipt as it was appended, and None for an unknown id.",
    "Store receipt.to_json() under receipt.id before returning, and read with Receipt.from_json.",
)
async def lookup(bench: SinkBench) -> None:
    bare = attrs.evolve(
        new_receipt(), attempt=None, causation_id=None, payload=None, privacy=Privacy.CONFIDENTIAL
    )
    receipts = new_receipt(), bare
    async with bench.open() as sink:
        for receipt in receipts:
            if (found := await sink.lookup(receipt.id)) is not None:
                raise Breach(f"{show(found)} for an id that was never appended")
            answer: object = await sink.append(receipt)  # type: ignore[func-returns-value]
            if answer is False:
                raise Breach("False from append(), which the runtime takes for a refusal")
        for receipt in receipts:
            await _expect_kept(sink, receipt)


@check(
    "Appending a receipt again, later or at the same time, is no error.",
    "When the id is taken, compare the content, and return if it is equal.",
)
async def idempotent_append(bench: SinkBench) -> None:
    receipt, raced = new_receipt(), new_receipt()
    async with bench.open() as sink:
        await sink.append(receipt)
        with noting("on a repeat"):
            await sink.append(Receipt.from_json(receipt.to_json()))
            await _expect_kept(sink, receipt)
        if not all(await _race(sink, [raced] * _RIVALS)):
            raise Breach("receipt_conflict among equal receipts that were appended at once")
        await _expect_kept(sink, raced)


@check(
    "Other content under a taken id raises receipt_conflict, and the first receipt stays.",
    'Insert if absent in one step, compare, and raise SpectreError("receipt_conflict", ...).',
)
async def conflict(bench: SinkBench) -> None:
    receipt, raced = new_receipt(), new_receipt()
    others = {
        "epoch": attrs.evolve(receipt, epoch=9),
        "payload": attrs.evolve(receipt, payload={"model": "other"}),
    }
    async with bench.open() as sink:
        await sink.append(receipt)
        for field, other in others.items():
            if await _accepts(sink, other):
                raise Breach(f"no error for a receipt with the same id and another {field}")
            with noting("after a conflict"):
                await _expect_kept(sink, receipt)
        rivals = [attrs.evolve(raced, epoch=n + 1) for n in range(_RIVALS)]
        accepted = await _race(sink, rivals)
        if sum(accepted) != 1:
            raise Breach(f"{sum(accepted)} of {_RIVALS} rivals for one id acknowledged at once")
        await _expect_kept(sink, rivals[accepted.index(True)])


@check(
    "get_payload() gives the bytes that were put, once or twice. An unknown digest gives None.",
    "Store the bytes as they are under their digest, and ignore a repeat.",
)
async def payloads(bench: SinkBench) -> None:
    stored = new_payload(), new_payload().ljust(300_000)
    async with bench.open() as sink:
        if not _has_payloads(sink):
            raise Skip("the sink keeps no payloads, so it serves only observational receipts")
        for payload in stored:
            if (found := await sink.get_payload(digest(payload))) is not None:
                raise Breach(f"{show(found)} for a digest that was never put")
            await sink.put_payload(digest(payload), payload)
            await _expect_payload(sink, payload)
        for payload in stored:
            with noting("on a repeat"):
                await sink.put_payload(digest(payload), payload)
                await _expect_payload(sink, payload)


@check(
    "What a sink acknowledged is there for another sink on the same storage.",
    "Commit before returning. For a sink in memory, pass durable=False to the SinkSubject.",
)
async def durability(bench: SinkBench) -> None:
    if not bench.subject.durable:
        raise Skip("the SinkSubject is not durable")
    receipt, payload = new_receipt(), new_payload()
    async with bench.open() as first:
        await first.append(receipt)
        if _has_payloads(first):
            await first.put_payload(digest(payload), payload)
        # The first stays open, since a crash would give it no chance to flush.
        async with bench.open() as second:
            with noting("in a second sink"):
                await _expect_kept(second, receipt)
                if _has_payloads(second):
                    await _expect_payload(second, payload)


def _has_payloads(sink: Sink) -> bool:
    present = [name for name in _PAYLOAD_METHODS if callable(getattr(sink, name, None))]
    if len(present) == 1:
        raise Breach(f"{present[0]}() without its counterpart")
    return bool(present)


async def _accepts(sink: Sink, receipt: Receipt) -> bool:
    try:
        await sink.append(receipt)
    except SpectreError as error:
        if error.code != "receipt_conflict":
            raise
        return False
    return True


async def _race(sink: Sink, receipts: list[Receipt]) -> list[bool]:
    accepted = [False] * len(receipts)

    async def append(at: int) -> None:
        accepted[at] = await _accepts(sink, receipts[at])

    with noting(f"with {len(receipts)} appends at once"):
        async with trio.open_nursery() as nursery:
            for at in range(len(receipts)):
                nursery.start_soon(append, at)
    return accepted


async def _expect_kept(sink: Sink, receipt: Receipt) -> None:
    found = await sink.lookup(receipt.id)
    if not isinstance(found, Receipt):
        raise Breach(f"{show(found)} in place of the receipt that was acknowledged")
    for name in attrs.fields_dict(Receipt):
        if (value := getattr(found, name)) != (wanted := getattr(receipt, name)):
            raise Breach(f"the {name} {show(value)} in place of {show(wanted)}")


async def _expect_payload(sink: Sink, payload: bytes) -> None:
    if (found := await sink.get_payload(digest(payload))) != payload:
        raise Breach(f"{show(found)} in place of the payload of {len(payload):,} bytes")
