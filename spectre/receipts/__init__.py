"""Receipts and their sinks. docs/observing.md is the guide."""

from spectre._values.receipts import Privacy, Receipt, ReceiptKind, ReceiptMode, Receipts, Sink
from spectre.receipts._sqlite import SQLiteSink

__all__ = ["Privacy", "Receipt", "ReceiptKind", "ReceiptMode", "Receipts", "SQLiteSink", "Sink"]
