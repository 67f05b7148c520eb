"""What a check of a sink works on: a place for it, and receipts that it has never seen."""

import contextlib
import hashlib
import json
import tempfile
import uuid
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from pathlib import Path

import attrs

from spectre.receipts import Privacy, Receipt, ReceiptKind, Sink
from spectre_conformance._subject import SinkSubject


@attrs.frozen
class SinkBench:
    subject: SinkSubject
    folder: Path

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Sink]:
        made = self.subject.sink(self.folder)
        if isinstance(made, contextlib.AbstractAsyncContextManager):
            async with made as sink:
                yield sink
        else:
            yield made


@contextlib.asynccontextmanager
async def open_sink_bench(subject: SinkSubject) -> AsyncIterator[SinkBench]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield SinkBench(subject, Path(folder))


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def new_payload() -> bytes:
    return json.dumps({"text": f'"naïve"\n日本語 🙂 {uuid.uuid4()}'}, ensure_ascii=False).encode()


def new_receipt() -> Receipt:
    payload = {"model": "lab/m", "usage": {"cost": "0.25", "input_tokens": 11, "quality": None}}
    return Receipt(
        version=1,
        id=digest(uuid.uuid4().bytes),
        kind=ReceiptKind.ATTEMPT_TERMINAL,
        key="O'Brien 日本語",
        run_id="conformance",
        epoch=2,
        attempt=3,
        causation_id=digest(b"cause"),
        payload=payload,
        payload_digest=digest(json.dumps(payload, separators=(",", ":")).encode()),
        privacy=Privacy.INTERNAL,
        time=datetime(2025, 1, 2, 3, 4, 5, 678_901, UTC),
    )
