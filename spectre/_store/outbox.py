"""Receipts, committed together with the boundaries that they record.

A Run's receipts are a function of its attempts, and that list only ever grows. So `record` may be
called after any write, by any process, any number of times: it adds those not yet written.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import attrs
import msgspec

from spectre._request.spec import Spec
from spectre._store import entries, format
from spectre._store.database import Tx
from spectre._store.records import OutboxEntry, ReceiptPolicy
from spectre._store.rows import RunRow
from spectre._values.errors import Dispatch, SpectreError
from spectre._values.receipts import Privacy, Receipt, ReceiptKind, digest
from spectre._values.states import Phase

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


def _is_full(tx: Tx, key: str) -> bool:
    return bool(
        tx.one("SELECT 1 FROM outbox WHERE instance = ? LIMIT 1 OFFSET ?", key, _MOST_PER_KEY - 1)
        or tx.one("SELECT 1 FROM outbox LIMIT 1 OFFSET ?", _MOST_IN_ALL - 1)
    )


def check_room(tx: Tx, key: str, policy: ReceiptPolicy | None) -> None:
    """A full outbox refuses new work. Work under way may still record how it ends."""
    if policy is not None and policy.required and _is_full(tx, key):
        raise SpectreError(
            "receipt_outbox_full",
            "too many required receipts are waiting for the sink: check the sink, then try again",
            dispatch=Dispatch.NOT_SENT,
            retryable=True,
        )


def record(tx: Tx, run: RunRow, owner: str) -> None:
    if (policy := run.receipts) is None:
        return
    ((written, previous),) = tx.all(
        "SELECT receipt_count, receipt_id FROM runs WHERE uid = ?", run.uid
    )
    boundaries = list(_boundaries(tx, run))
    keep = policy.required or not _is_full(tx, run.key)
    if not keep and len(boundaries) > written:
        _log.warning("run %s: the outbox is full, so receipts were dropped", run.uid)
    for position, boundary in enumerate(boundaries[written:], written):
        text = _text(tx, run, boundary) if policy.include_text else {}
        payload = msgspec.json.encode({**boundary.facts, **text}, order="deterministic")
        receipt = _seal(tx, run, boundary, payload, previous, confidential=bool(text))
        previous = receipt.id
        if keep:
            tx.run(
                "INSERT INTO outbox VALUES (?, ?, ?, ?, ?, 0, ?, ?)",
                *(run.uid, position, run.key, owner),
                *(int(policy.required), format.encode(receipt), payload if text else None),
            )
    tx.run(
        "UPDATE runs SET receipt_count = ?, receipt_id = ? WHERE uid = ?",
        *(len(boundaries), previous, run.uid),
    )


def _boundaries(tx: Tx, run: RunRow) -> Iterator[_Boundary]:
    yield _Boundary(ReceiptKind.INPUT_ADMITTED, 1, None, {"request_digest": run.digest})
    for number, epoch, model, step, started, standing, dispatch, error, usage in tx.all(
        """SELECT number, epoch, model, step, started, standing, dispatch, error, usage
        FROM attempts WHERE uid = ? ORDER BY number""",
        run.uid,
    ):
        facts = {"model": model} if run.tools is None else {"model": model, "step": step}
        yield _Boundary(ReceiptKind.MODEL_SELECTED, epoch, number, facts)
        if started:
            yield _Boundary(ReceiptKind.ATTEMPT_STARTED, epoch, number, facts)
        if standing != "reserved":
            facts = {**facts, "dispatch": dispatch, "error": error, "usage": json.loads(usage)}
            yield _Boundary(_ENDINGS.get(error, ReceiptKind.ATTEMPT_TERMINAL), epoch, number, facts)


def _text(tx: Tx, run: RunRow, boundary: _Boundary) -> dict[str, Any]:
    if boundary.kind is ReceiptKind.ATTEMPT_STARTED:
        ((spec,),) = tx.all(
            "SELECT spec FROM epochs WHERE uid = ? AND epoch = ?", run.uid, boundary.epoch
        )
        if turns := entries.turn_of(tx, run).messages():
            spec = format.encode(format.decode(Spec, spec).after(turns))
        return {"request": json.loads(spec)["request"]}
    if boundary.facts.get("dispatch") != Dispatch.ANSWERED:
        return {}
    if run.phase is Phase.TOOLS:
        answer = entries.turn_of(tx, run).messages()[-2]
        return {"text": answer.text, "message": answer.to_dict()}
    # Recovery may have carried the attempt into later epochs; the last to end has its text.
    ((ending, text),) = tx.all(
        """SELECT ending, text FROM epochs WHERE uid = ? AND ending IS NOT NULL
        ORDER BY epoch DESC LIMIT 1""",
        run.uid,
    )
    result = json.loads(ending)["result"]
    return {"text": result["text"] if result else text.decode()}


def _seal(
    tx: Tx,
    run: RunRow,
    boundary: _Boundary,
    payload: bytes,
    cause: str | None,
    *,
    confidential: bool,
) -> Receipt:
    receipt = Receipt(
        version=_VERSION,
        id="",
        kind=boundary.kind,
        key=run.key,
        run_id=run.run_id,
        epoch=boundary.epoch,
        attempt=boundary.attempt,
        causation_id=cause,
        payload=None if confidential else json.loads(payload),
        payload_digest=digest(payload),
        privacy=Privacy.CONFIDENTIAL if confidential else Privacy.INTERNAL,
        time=datetime.fromtimestamp(tx.now, UTC),
    )
    return attrs.evolve(receipt, id=digest(receipt.to_json()))


def due(tx: Tx, me: str, most: int) -> list[OutboxEntry]:
    """Ours, and those of owners that are gone, in order. A Run's later ones wait for its first."""
    found = tx.all(
        """SELECT uid, position, required, receipt, payload FROM outbox
        WHERE (owner = ? OR owner NOT IN (SELECT id FROM owners WHERE expires_at >= ?))
        AND uid NOT IN (SELECT uid FROM outbox WHERE retry_at > ?)
        ORDER BY uid, position LIMIT ?""",
        *(me, tx.now, tx.now, most),
    )
    return [
        OutboxEntry(uid, position, bool(required), format.decode(Receipt, receipt), payload)
        for uid, position, required, receipt, payload in found
    ]


def settle(
    tx: Tx, done: Sequence[OutboxEntry], failed: Sequence[OutboxEntry], pause: float
) -> None:
    tx.many(
        "DELETE FROM outbox WHERE uid = ? AND position = ?",
        [(one.uid, one.position) for one in done],
    )
    tx.many(
        "UPDATE outbox SET retry_at = ? WHERE uid = ? AND position = ?",
        [(tx.now + pause, one.uid, one.position) for one in failed],
    )


def is_delivered(tx: Tx, uid: str) -> bool | None:
    """`None` while any receipt of the Run still waits."""
    return None if tx.one("SELECT 1 FROM outbox WHERE uid = ? LIMIT 1", uid) else True
