"""Receipts, committed together with the boundaries that they record.

A Run's receipts are a function of its attempts, and that list only ever grows. So `record` may be
called in any write, by any process, any number of times: it adds those not yet written.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import attrs
import msgspec

from spectre import _threads
from spectre._errors.error import Dispatch, SpectreError
from spectre._request.spec import Spec
from spectre._store import entries, format, prompts, statements
from spectre._store.database import Query
from spectre._store.records import OutboxEntry
from spectre._store.rows import CLOSED, BillState, StoredRun
from spectre._store.tx import Tx
from spectre._values.ending import Ending
from spectre._values.messages import Message
from spectre._values.receipts import Privacy, Receipt, ReceiptKind, digest
from spectre._values.turn import StepEnded, TurnState

_VERSION = 1
_MOST_PER_KEY = 4096  # a burst of `max_streams_per_instance` Runs fits several times over
_MOST_IN_ALL = 65_536
_ENDINGS = {
    "superseded": ReceiptKind.ATTEMPT_SUPERSEDED,
    "consumer_never_attached": ReceiptKind.CONSUMER_NEVER_ATTACHED,
}

_log = logging.getLogger("spectre")


@attrs.frozen
class _Boundary:
    kind: ReceiptKind
    epoch: int
    attempt: int | None
    facts: dict[str, Any]


def fullness(key: str) -> Query:
    return Query(
        """SELECT 1 WHERE EXISTS (SELECT 1 FROM outbox WHERE instance = ? LIMIT 1 OFFSET ?)
        OR EXISTS (SELECT 1 FROM outbox LIMIT 1 OFFSET ?)""",
        (key, _MOST_PER_KEY - 1, _MOST_IN_ALL - 1),
    )


async def _is_full(tx: Tx, run: StoredRun) -> bool:
    """Once a Run has found room it does not look again, so its later writes need no read."""
    run.outbox_has_room = run.outbox_has_room or not (await tx.read(fullness(run.instance)))[0]
    return not run.outbox_has_room


async def check_room(tx: Tx, run: StoredRun) -> None:
    """A full outbox refuses new work. Work under way may still record how it ends."""
    if run.receipts is not None and run.receipts.required and await _is_full(tx, run):
        raise SpectreError(
            "receipt_outbox_full",
            "too many required receipts are waiting for the sink: check the sink, then try again",
            dispatch=Dispatch.NOT_SENT,
            retryable=True,
        )


async def record(tx: Tx, run: StoredRun, owner: str, ending: Ending | None = None) -> None:
    """`ending` is that of an epoch which this write has ended."""
    if (policy := run.receipts) is None or not (
        new := [*_boundaries(run, ending)][run.receipt_count :]
    ):
        return
    keep = policy.required or not await _is_full(tx, run)
    if not keep:
        _log.warning("run %s: the outbox is full, so receipts were dropped", run.uid)
    for boundary in new:
        text = await _text(tx, run, boundary, ending) if policy.include_text else {}
        receipt, payload = await _threads.by_size(text, _seal, tx.now, run, boundary, text)
        if keep:
            tx.add_to(
                run,
                statements.INSERT_RECEIPT,
                position=run.receipt_count,
                instance=run.instance,
                owner=owner,
                required=int(policy.required),
                receipt=format.encode(receipt),
                payload=payload if text else None,
            )
        run.receipt_count, run.receipt_id = run.receipt_count + 1, receipt.id
    tx.save(run)


def _boundaries(run: StoredRun, ending: Ending | None) -> Iterator[_Boundary]:
    yield _Boundary(ReceiptKind.INPUT_ADMITTED, 1, None, {"request_digest": run.digest})
    for row in run.attempts:
        if row.standing is BillState.QUEUED:  # It is the last, and may yet go to another model.
            return
        facts: dict[str, Any] = {"model": row.model}
        if run.tools is not None:
            facts["step"] = row.step
        yield _Boundary(ReceiptKind.MODEL_SELECTED, row.epoch, row.number, facts)
        if row.started:
            yield _Boundary(ReceiptKind.ATTEMPT_STARTED, row.epoch, row.number, facts)
        if row.standing in CLOSED:
            bill = {"dispatch": row.dispatch, "error": row.error, "usage": json.loads(row.usage)}
            if ending is not None and row.error == "cancelled":
                bill["remote_status"] = ending.remote_status
            kind = _ENDINGS.get(row.error or "", ReceiptKind.ATTEMPT_TERMINAL)
            yield _Boundary(kind, row.epoch, row.number, facts | bill)


async def _text(
    tx: Tx, run: StoredRun, boundary: _Boundary, ending: Ending | None
) -> dict[str, Any]:
    if boundary.kind is ReceiptKind.ATTEMPT_STARTED:
        if (spec := await prompts.read(tx, run)) is None:
            return {}
        turns = TurnState(await entries.since(tx, run, 0)).to_send()
        return {"request": await _threads.by_size((spec, turns), _request, spec, turns)}
    if boundary.facts.get("dispatch") != Dispatch.ANSWERED:
        return {}
    for logged in run.new_entries:
        if isinstance(step := logged.item, StepEnded):
            return {"text": step.message.text, "message": step.message.to_dict()}
    if ending is None:
        return {"text": ""}
    return {"text": ending.result.text if ending.result else ending.partial_text}


def _request(spec: bytes, turns: Sequence[Message]) -> Any:
    if turns:
        spec = format.encode(format.decode(Spec, spec).after(turns))
    return json.loads(spec)["request"]


def _seal(
    now: float, run: StoredRun, boundary: _Boundary, text: dict[str, Any]
) -> tuple[Receipt, bytes]:
    payload = msgspec.json.encode({**boundary.facts, **text}, order="deterministic")
    receipt = Receipt(
        version=_VERSION,
        id="",
        kind=boundary.kind,
        key=run.instance,
        run_id=run.run_id,
        epoch=boundary.epoch,
        attempt=boundary.attempt,
        causation_id=run.receipt_id,
        payload=None if text else json.loads(payload),
        payload_digest=digest(payload),
        privacy=Privacy.CONFIDENTIAL if text else Privacy.INTERNAL,
        time=datetime.fromtimestamp(now, UTC),
    )
    return attrs.evolve(receipt, id=digest(receipt.to_json())), payload


async def due(tx: Tx, me: str, most: int) -> list[OutboxEntry]:
    """The next receipts to deliver, in each Run's order: ours, and those of dead owners."""
    found = await tx.all(
        """SELECT uid, position, required, receipt, payload FROM outbox
        WHERE (owner = ? OR owner NOT IN (SELECT id FROM leases WHERE expires_at >= ?))
        AND uid NOT IN (SELECT uid FROM outbox WHERE retry_at > ?)
        ORDER BY uid, position LIMIT ?""",
        *(me, tx.now, tx.now, most),
    )
    return [
        OutboxEntry(uid, position, bool(required), format.decode(Receipt, receipt), payload)
        for uid, position, required, receipt, payload in found
    ]


async def settle(
    tx: Tx, done: Sequence[OutboxEntry], failed: Sequence[OutboxEntry], pause: float
) -> None:
    for statement, batch in (
        (statements.DELETE_RECEIPT, done),
        (statements.PUT_OFF_RECEIPT, failed),
    ):
        for one in batch:
            tx.change.add(statement, one.uid, uid=one.uid, position=one.position, seconds=pause)


async def is_delivered(tx: Tx, uid: str) -> bool | None:
    """`None` while any receipt of the Run still waits."""
    return None if await tx.all("SELECT 1 FROM outbox WHERE uid = ? LIMIT 1", uid) else True
