"""Receipts: a durable record, in a sink of your own, of each boundary that a Run crosses."""

import hashlib
from datetime import datetime
from enum import StrEnum
from typing import Any, Protocol

import attrs
import msgspec

from spectre._errors import checks
from spectre._errors.error import SpectreError


class ReceiptKind(StrEnum):
    INPUT_ADMITTED = "input_admitted"
    MODEL_SELECTED = "model_selected"
    ATTEMPT_STARTED = "attempt_started"
    ATTEMPT_TERMINAL = "attempt_terminal"
    ATTEMPT_SUPERSEDED = "attempt_superseded"
    CONSUMER_NEVER_ATTACHED = "consumer_never_attached"


class Privacy(StrEnum):
    INTERNAL = "internal"
    CONFIDENTIAL = "confidential"


class ReceiptMode(StrEnum):
    OBSERVATIONAL = "observational"
    REQUIRED = "required"


@attrs.frozen(kw_only=True)
class Receipt:
    """`id` is a digest of the other fields, and `causation_id` names the Run's previous receipt.

    An `internal` receipt holds its `payload`. A `confidential` one has text in it, so the payload
    is `None` here, and is kept by the sink under `payload_digest`.
    """

    version: int
    id: str
    kind: ReceiptKind
    key: str
    run_id: str
    epoch: int
    attempt: int | None
    causation_id: str | None
    payload: dict[str, Any] | None
    payload_digest: str
    privacy: Privacy
    time: datetime

    def to_json(self) -> bytes:
        """The same bytes for equal receipts."""
        return msgspec.json.encode(self, order="deterministic")

    @staticmethod
    def from_json(data: bytes) -> "Receipt":
        return msgspec.json.decode(data, type=Receipt)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class Sink(Protocol):
    """Where receipts go. Returning acknowledges; raising, or taking too long, does not.

    The two payload methods may be left out for observational receipts without text.
    """

    async def append(self, receipt: Receipt) -> None:
        """Keep a receipt. A repeat is no error, but other content under the same id must raise
        `receipt_conflict`."""

    async def lookup(self, receipt_id: str) -> Receipt | None: ...

    async def put_payload(self, digest: str, payload: bytes) -> None: ...

    async def get_payload(self, digest: str) -> bytes | None: ...


def _mode(mode: ReceiptMode | str) -> ReceiptMode:
    return checks.member(ReceiptMode, "mode", mode)


@attrs.frozen
class Receipts:
    """`observational` receipts are offered once and never hold a call up. `required` ones are
    delivered until acknowledged, and no request is sent before its `attempt_started` is.

    `include_text` puts prompts and replies in the payloads.
    """

    sink: Sink
    mode: ReceiptMode = attrs.field(
        default=ReceiptMode.OBSERVATIONAL, converter=_mode, kw_only=True
    )
    include_text: bool = attrs.field(default=False, validator=checks.flag, kw_only=True)

    def __attrs_post_init__(self) -> None:
        needed = ["append", "lookup"]
        if self.include_text or self.mode is ReceiptMode.REQUIRED:
            needed += ["put_payload", "get_payload"]
        if missing := [name for name in needed if not callable(getattr(self.sink, name, None))]:
            raise SpectreError(
                "invalid_request", f"these receipts need a sink with {' and '.join(missing)}"
            )
